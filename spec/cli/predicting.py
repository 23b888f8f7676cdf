"""The settings of task=predict."""

from dataclasses import dataclass
from typing import Any

from target.base.errors import UserError, check_range


@dataclass
class PredictSettings:
    """The `predict.*` settings."""

    accepted_length: float | None = None
    k: int | None = None
    bits: float | None = None
    expert_bits: float | None = None
    requests: int = 1
    context: int = 1024
    baseline_tps: float | None = None
    verify_ms: float | None = None
    draft_ms: float | None = None
    round_ms: float | None = None
    timed_speedup: float | None = None
    timed_length: float | None = None
    timed_k: int | None = None
    distinct_experts: Any = None  # by width, or the run that counted them

    def __post_init__(self) -> None:
        ranges = dict.fromkeys(["k", "timed_k"], (1.0, 64.0)) | dict.fromkeys(["bits", "expert_bits"], (1, 32))
        ranges |= dict.fromkeys(["accepted_length", "timed_length", "requests", "context"], (1, 1e9))
        ranges |= dict.fromkeys(["baseline_tps", "verify_ms", "round_ms", "timed_speedup"], (0.001, 1e9))
        for name, limits in (ranges | {"draft_ms": (0, 1e9)}).items():
            check_range(f"predict.{name}", getattr(self, name), *limits)
        if (self.timed_speedup is None) != (self.timed_length is None):
            raise UserError("A timed workload needs both predict.timed_speedup and predict.timed_length.")
        if self.baseline_tps is None and (self.verify_ms or self.draft_ms or self.round_ms):
            raise UserError("Milliseconds say little without the plain speed. Add predict.baseline_tps.")
