"""What steps cost on this machine, measured on the real ones as they run, and cached between runs.

Costs are measured separately by batch size and context length. An unmeasured draft length gets an optimistic cost, so
that it is tried. A copy tries multiples of 8 rows, up to twice the widest that has been measured. The target's are
cached in `costs-v1/` under `SPEC_CACHE`, as JSON with `format_version` 1, the `identity` of the machine, kernels and
target, and `curves` of `seconds` by rows for each `load`. A damaged or deleted file is measured again.

Other work on the machine can distort the measured costs. So a curve is measured again when a step is 1.5 times as fast
as it predicts, and a cached one also before it may cause a pause.
"""

import contextlib
import hashlib
import json
import logging
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

from target.base.errors import UserError
from target.base.files import cache_folder, read_json, write_json
from target.kernels.source import source_digest
from target.machine.devices import name_of
from target.machine.names import cpu_name
from target.models.target import Target

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
FIRST_SAMPLES = 3  # the least of these counts, as a width's first steps also record it
CACHED_SAMPLES = 8  # what a point from an earlier run counts for
HOPE = 0.03  # an unmeasured row gets this optimistic share of a step as its cost, so that it is tried
SPARSE = 8  # from so many drafts on, only some widths are tried, and those between them are interpolated
OUTLIER, PACE_RATE, POINT_RATE = 0.25, 0.3, 0.04
# A step this many times as fast as a curve predicts shows that the machine was busy when it was measured.
REFUTING = 1.5
WAIT_RATE = 0.05
SHORT_CONTEXT = 256
SAVE_SECONDS = 10

Load = tuple[int, int]  # the number of requests in half-octaves, and their mean context in octaves


def load_of(requests: int, tokens: int) -> Load:
    return round(2 * math.log2(requests)), (tokens // requests // SHORT_CONTEXT).bit_length()


@dataclass
class Curve:
    """Seconds by a whole number of drafts. The machine's drift goes into `pace`, so that it does not bend the curve."""

    points: dict[int, float] = field(default_factory=dict)
    samples: dict[int, int] = field(default_factory=dict)
    pace: float = 1.0
    last: int = -1  # the point that took the last sample
    cached: bool = False  # whether an earlier run measured it

    def knows(self, drafts: int) -> bool:
        return self.samples.get(drafts, 0) >= FIRST_SAMPLES

    @property
    def widest(self) -> int:
        return max(filter(self.knows, self.points), default=0)

    def _point(self, drafts: int, trend: float = 0) -> float:
        if self.knows(drafts):
            return self.points[drafts]
        known = [at for at in self.points if self.knows(at)]
        if below := [at for at in known if at < drafts]:
            first, last = min(below), max(below)
            if drafts >= SPARSE and (above := min((at for at in known if at > drafts), default=0)):
                return self.points[last] + (self.points[above] - self.points[last]) * (drafts - last) / (above - last)
            slope = (self.points[last] - self.points[first]) / max(last - first, 1)
            return self.points[last] + max(HOPE * self.points[last], trend * slope) * (drafts - last)
        return self.points[min(known)] * (1 + drafts) / (1 + min(known)) if known else 0.0

    def seconds(self, drafts: int) -> float:
        return self.pace * self._point(drafts)

    def table(self, most: int, trend: float = 0) -> list[float]:
        """Returns the seconds by drafts, smoothed and never falling, as a planner would seek out the dips of noise.

        A point with many samples is smoothed less, as a curve has real bends: where a kernel needs another pass, say.
        Each row past the measured ones costs at least `trend` times their slope.
        """
        raw = [self.pace * self._point(drafts, trend) for drafts in range(most + 1)]
        weights = [max(2, self.samples.get(drafts, 0) / 4) for drafts in range(1, most)]
        inner = [(a + w * b + c) / (w + 2) for w, a, b, c in zip(weights, raw, raw[1:], raw[2:], strict=False)]
        inner = [raw[at] if at + 1 >= SPARSE and not self.knows(at + 1) else mean for at, mean in enumerate(inner, 1)]
        return list(accumulate([raw[0], *inner, raw[-1]][: len(raw)], max))

    def refuted_by(self, drafts: float, seconds: float) -> bool:
        """Noise only adds time, so a step far below the curve is right, and the curve is wrong."""
        return self.knows(0) and seconds * REFUTING < self.seconds(min(math.floor(drafts), self.widest))

    def add(self, drafts: float, seconds: float, rate: float = POINT_RATE) -> None:
        """`drafts` is the mean over a step's requests. The nearest whole number takes the sample."""
        at = round(drafts)
        if not self.knows(at):
            self.points[at] = min(self.points.get(at, math.inf), seconds / self.pace)
            self.samples[at], self.last = self.samples.get(at, 0) + 1, at
            return
        expected = self.points[at]
        if drafts != at:
            expected += abs(drafts - at) * (self._point(at + (1 if drafts > at else -1)) - expected)
        error = max(-OUTLIER, min(math.log(seconds / (self.pace * expected)), OUTLIER))
        self.pace *= math.exp(PACE_RATE * error)
        if at != self.last:  # only a change of width tells a point's error from the machine's drift
            self.samples[at] += 1
            rate = max(rate, 1 / self.samples[at])
        self.points[at], self.last = self.points[at] * math.exp(rate * error), at


class Waits:
    """The seconds that each further row of a step waits for experts on disk.

    A step's misses vary too much for a `Curve`, which takes a fast step for the truth. But each step shows which row
    first needed each missing expert, and so what every narrower step would have waited.
    """

    def __init__(self) -> None:
        self.seconds: list[float] = []  # by row
        self.samples: list[int] = []

    def add(self, waits: Sequence[float]) -> None:
        new = len(waits) - len(self.seconds)
        self.seconds += [0.0] * new
        self.samples += [0] * new
        for row, seconds in enumerate(waits):
            self.samples[row] += 1
            self.seconds[row] += (seconds - self.seconds[row]) * max(WAIT_RATE, 1 / self.samples[row])

    def of(self, rows: int) -> float:
        """Returns a step's wait. A row past the measured ones is given none, so that it is tried."""
        return sum(self.seconds[:rows])


def identity_of(target: Target) -> dict[str, Any]:
    """Returns everything that decides a step's cost."""
    weights = target.checkpoint.weights.values()
    return {
        "cpu": cpu_name(),
        "kernels": [target.kernels.name, target.kernels.threads, target.kernels.exact, target.kernels.cache],
        "source": source_digest(),
        "tuning": dict(target.kernels.tuning),
        "devices": [name_of(ops.device) for ops in target.piecewise.back_ends],
        "layers": [len(stage.layers) for stage in target.stages],
        "target": [target.label, target.quant, target.weights.repack, sum(weight.size for weight in weights)],
        **({"expert_cache": target.expert_cache.size} if target.expert_cache else {}),
    }


class Profile:
    """The target's curve under each load. With no identity it is not cached."""

    def __init__(self, identity: dict[str, Any] | None = None) -> None:
        self.identity, self.saved = identity, -math.inf
        self.curves: dict[Load, Curve] = {}
        if identity and self.path.exists():
            try:
                self.curves = self._read()
            except (UserError, ValueError, TypeError, KeyError, AttributeError, OverflowError):
                log.warning(
                    "The cost profile %s is damaged or from another machine, so the costs are measured again.",
                    self.path,
                )

    @property
    def path(self) -> Path:
        name = hashlib.sha256(json.dumps(self.identity).encode()).hexdigest()[:16]
        return cache_folder() / f"costs-v{FORMAT_VERSION}" / f"{name}.json"

    def _read(self) -> dict[Load, Curve]:
        stored, curves = read_json(self.path), {}
        if (stored["format_version"], stored["identity"]) != (FORMAT_VERSION, self.identity):
            raise ValueError
        for entry in stored["curves"]:
            points = {int(width) - 1: float(seconds) for width, seconds in entry["seconds"].items()}
            if not all(drafts >= 0 and 1e-9 < seconds < 1e6 for drafts, seconds in points.items()):
                raise ValueError
            requests, context = map(int, entry["load"])
            curves[requests, context] = Curve(points, dict.fromkeys(points, CACHED_SAMPLES), cached=True)
        return curves

    def save(self) -> None:
        """Saves the curves at most every 10 s, and ignores write errors."""
        if not self.identity or time.monotonic() - self.saved < SAVE_SECONDS:
            return
        curves = [
            {"load": load, "seconds": {at + 1: c.pace * c.points[at] for at in sorted(c.points) if c.knows(at)}}
            for load, c in self.curves.items()
        ]
        with contextlib.suppress(OSError):
            write_json(self.path, {"format_version": FORMAT_VERSION, "identity": self.identity, "curves": curves})
        self.saved = time.monotonic()
