"""Speculative decoding. docs/python.md and docs/extending.md describe these names, which are the public interface."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from spec.cli.packages import claim as _claim

if TYPE_CHECKING:
    from drafter.base import Drafter, Feedback, Proposal
    from drafter.dspark.user_head import Head
    from drafter.train.loss import Loss
    from spec.api import Engine
    from spec.policy.auto import Auto
    from spec.policy.base import Fixed, Planner, Policy, Threshold, Tree
    from spec.results.read import Run, Runs
    from spec.verify import Accepted, Rule
    from target.base.errors import UserError
    from target.step.sampling import Sampling

__all__ = [
    "Accepted",
    "Auto",
    "Drafter",
    "Engine",
    "Feedback",
    "Fixed",
    "Head",
    "Loss",
    "Planner",
    "Policy",
    "Proposal",
    "Rule",
    "Run",
    "Runs",
    "Sampling",
    "Threshold",
    "Tree",
    "UserError",
]

_MODULES = {
    "drafter.base": ("Drafter", "Feedback", "Proposal"),
    "drafter.dspark.user_head": ("Head",),
    "drafter.train.loss": ("Loss",),
    "spec.api": ("Engine",),
    "spec.policy.auto": ("Auto",),
    "spec.policy.base": ("Fixed", "Planner", "Policy", "Threshold", "Tree"),
    "spec.results.read": ("Run", "Runs"),
    "spec.verify": ("Accepted", "Rule"),
    "target.base.errors": ("UserError",),
    "target.step.sampling": ("Sampling",),
}

_claim("target", "drafter")


def __getattr__(name: str) -> Any:
    """Imports each name at its first use, so that reading a run loads neither torch nor any model."""
    if name == "Engine":
        _claim("conf")  # which holds its presets
    for module, names in _MODULES.items():
        if name in names:
            with resolve_name("target.base.imports:importing")():
                return resolve_name(f"{module}:{name}")
    raise AttributeError(f"module 'spec' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
