"""How many distinct experts the rows of a pass activate."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from spec.results.read import Run
from target.base.errors import UserError, shown

# Neighbouring tokens choose alike, so n of them activate as many experts as n ** OVERLAP independent ones would. Counts
# at eight rows give 0.68 for granite's 32 experts (0.78 at two), and 0.80 for a model with 256.
OVERLAP = 0.76
NEARLY_ALL = 0.999


@dataclass(frozen=True)
class Routing:
    """A mixture's routing. `measured` has a layer's mean distinct experts by width, as task=bench counts them."""

    experts: int
    top_k: int
    measured: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        before = float(self.top_k)
        for width, count in sorted(self.measured.items()):
            most = min(width * self.top_k, self.experts)
            if not 0.98 * before <= count <= most:  # a mean over few answers may dip a little
                raise UserError(
                    f"predict.distinct_experts gives {count:g} for {width} rows, and this model would have "
                    f"{before:g} to {most}. Give the distinct_experts that task=bench wrote for it."
                )
            before = count

    def independent(self, count: float) -> float:
        """Returns how many independent rows would activate that many experts."""
        return math.log1p(-min(count / self.experts, NEARLY_ALL)) / math.log1p(-self.top_k / self.experts)

    def _rows(self, width: float) -> float:
        """Returns how many independent rows this many consecutive ones count as."""
        known = {1: 1.0} | {n: self.independent(count) for n, count in sorted(self.measured.items()) if n > 1}
        widths, rows = np.log([*known]), np.maximum.accumulate(np.log([*known.values()]))
        slope = rows[-1] / widths[-1] if len(known) > 1 else OVERLAP
        return math.exp(np.interp(at := math.log(width), widths, rows) + slope * max(at - widths[-1], 0))

    def distinct(self, width: float, requests: int = 1) -> float:
        if self.top_k == self.experts:
            return self.experts
        return self.experts * (1 - math.pow(1 - self.top_k / self.experts, requests * self._rows(width)))

    def missed(self, width: int, requests: int, cached: float) -> float:
        """Returns a pass's misses in a cache of this share of the experts, which holds those of the last tokens."""
        held = cached * self.experts
        if held >= NEARLY_ALL * self.experts:
            return 0
        if held <= (step := self.distinct(1, requests)):
            return self.distinct(width, requests) - held / step * (2 * step - self.distinct(2, requests))
        low, high = 1.0, 1e9
        while high > 1.0001 * low:
            middle = math.sqrt(low * high)
            low, high = (middle, high) if self.distinct(middle, requests) < held else (low, middle)
        return self.distinct(low + width, requests) - self.distinct(low, requests)

    def busiest(self, distinct: float, gpus: int) -> float:
        """Returns how many of those experts the busiest GPU has, if each holds a share. The others wait for it."""
        mean = distinct / gpus
        return min(mean + math.sqrt(mean * (1 - distinct / self.experts) * math.log(gpus)), distinct)


def read_counts(given: object) -> dict[int, float]:
    """Reads predict.distinct_experts: a mapping from widths, or the run folder whose summary has one."""
    try:
        if (text := str(given).strip()).startswith("{"):
            counts = json.loads(re.sub(r"""['"]?(\d+)['"]?\s*:""", r'"\1":', text))
        else:
            path = Path(text).expanduser()
            counts = Run(path.parent if path.is_file() else path).summary["distinct_experts"]
        if min(counts := {int(width): float(count) for width, count in counts.items()}) >= 1:
            return counts
    except (KeyError, ValueError, TypeError, UserError):
        pass
    raise UserError(
        f"predict.distinct_experts={shown(text)} gives no counts. Give the folder of a task=bench run on a mixture, "
        "or a layer's mean distinct experts by rows, as in '{2: 13.5, 4: 22}'."
    )
