"""Speculative decoding. docs/python.md describes these names, which are the public interface."""

from drafter.base import Drafter, Proposal
from spec.engine import Engine
from spec.policy import Auto, Fixed, Threshold
from spec.results import Run
from spec.runs import Runs
from target.errors import UserError
from target.sampling import Sampling

__all__ = ["Auto", "Drafter", "Engine", "Fixed", "Proposal", "Run", "Runs", "Sampling", "Threshold", "UserError"]
