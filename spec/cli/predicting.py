"""The settings of task=predict."""

from dataclasses import dataclass
from typing import Any

from target.base.errors import UserError, check_choice, check_range

WORKLOADS = "chat", "code", "math", "editing"


@dataclass
class PredictSettings:
    """The `predict.*` settings."""

    workload: str | None = None
    """The kind of text to forecast: chat, code, math or editing. By default it is a mix of the first three."""
    accepted_length: float | None = None
    """The tokens that a round yields, as you measured them at predict.k, or else at the drafter's whole block."""
    k: int | None = None
    """The number of drafts in every round. By default the forecast recommends one."""
    bits: int | float | str | None = None
    """The bits for each weight, or a type such as Q4_K_M or FP8. By default it is a quantized file's own, or else the
    best usual type that fits."""
    expert_bits: int | float | str | None = None
    """The bits for each weight of a routed expert, or their type, where it differs from the other weights'."""
    requests: int = 1
    """The number of requests that run at once."""
    context: int = 1024
    """The number of tokens that each request already holds."""
    baseline_tps: float | None = None
    """The plain speed that you measured, in tokens a second over all requests."""
    verify_ms: float | None = None
    """The milliseconds that you measured for a verify pass. It needs predict.baseline_tps."""
    draft_ms: float | None = None
    """The milliseconds that you measured for a round's drafting. It needs predict.baseline_tps."""
    round_ms: float | None = None
    """The milliseconds that you measured for a whole round. It needs predict.baseline_tps."""
    timed_speedup: float | None = None
    """The speedup that you measured on one workload. With predict.timed_length, it fixes the cost of a round."""
    timed_length: float | None = None
    """The accepted length on the workload that gave predict.timed_speedup."""
    timed_k: int | None = None
    """The K at which you took your timings, if it was not predict.k, or else the drafter's whole block."""
    distinct_experts: Any = None
    """The folder of a task=bench run, or its counts of a layer's distinct experts by rows, as {2: 13.5, 4: 22}."""

    def __post_init__(self) -> None:
        if self.workload is not None:
            check_choice("predict.workload", self.workload, WORKLOADS)
        ranges = dict.fromkeys(["k", "timed_k"], (1.0, 64.0))
        ranges |= {name: (1, 32) for name in ("bits", "expert_bits") if not isinstance(getattr(self, name), str)}
        ranges |= dict.fromkeys(["accepted_length", "timed_length", "requests", "context"], (1, 1e9))
        ranges |= dict.fromkeys(["baseline_tps", "verify_ms", "round_ms", "timed_speedup"], (0.001, 1e9))
        for name, limits in (ranges | {"draft_ms": (0, 1e9)}).items():
            check_range(f"predict.{name}", getattr(self, name), *limits)
        if (self.timed_speedup is None) != (self.timed_length is None):
            raise UserError("A timed workload needs both predict.timed_speedup and predict.timed_length.")
        if self.baseline_tps is None and (self.verify_ms or self.draft_ms or self.round_ms):
            raise UserError("Milliseconds say little without the plain speed. Add predict.baseline_tps.")
