"""Sampling settings, and the keyed noise that makes a seed give one text.

A token is the argmax of its filtered log-probability plus Gumbel noise. The noise is a hash of (seed, stream,
position, token id), so it does not depend on the batch, on earlier draws, or on who draws: a drafter that uses the
target's stream tends to pick the target's token.
"""

import hashlib
import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import numpy as np

from target.errors import UserError, check_choice, check_least, check_range

GREEDY_BELOW = 1e-5
MOST_PENALTY = 10_000
RULE_NAMES = "match", "ratio"


class Stream(IntEnum):
    """Labels that give each use of a seed its own independent noise."""

    TARGET = 0
    DRAFT = 1  # this and the next two serve the ratio rule, which needs independent draws
    COIN = 2
    CORRECTION = 3
    PROMPT = 4  # derives each prompt's seed from the run's


def fresh_seed() -> int:
    return secrets.randbits(31)


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How one request is decoded."""

    max_new_tokens: int = 128
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    seed: int = field(default_factory=fresh_seed)
    stop: Sequence[str] = ()
    stop_ids: Sequence[int] = ()  # beside the checkpoint's own
    ignore_eos: bool = False  # ignores the checkpoint's stop tokens, not `stop` or `stop_ids`
    rule: Any = "match"  # one of RULE_NAMES, or a `spec.Rule`
    repetition_penalty: float = 1.0  # divides a positive logit and multiplies a negative one; the prompt counts
    frequency_penalty: float = 0.0  # is subtracted for each time that the token was generated
    presence_penalty: float = 0.0  # is subtracted once
    logprobs: int | None = None  # keeps each new token's log-probability, and those of this many likeliest

    def __post_init__(self) -> None:
        check_least("max_new_tokens", self.max_new_tokens, 0)
        check_least("temperature", self.temperature, 0)
        check_least("top_k", self.top_k, 0)
        check_least("logprobs", self.logprobs, 0)
        if isinstance(self.rule, str):
            check_choice("verify.rule", self.rule, RULE_NAMES)
        if math.isinf(self.temperature):
            raise UserError("temperature=inf is out of range. Use a finite number.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"top_p={self.top_p} is out of range. Use a number above 0, and at most 1.")
        check_range("repetition_penalty", self.repetition_penalty, 0.01, MOST_PENALTY)
        for name in ("frequency_penalty", "presence_penalty"):
            check_range(name, getattr(self, name), -MOST_PENALTY, MOST_PENALTY)
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop))
        if "" in self.stop:
            raise UserError("stop holds an empty string, which would match at once. Remove it.")

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW

    @property
    def penalised(self) -> bool:
        return self.repetition_penalty != 1 or self.frequency_penalty != 0 or self.presence_penalty != 0

    @property
    def filters(self) -> tuple[float, float, float]:
        """The temperature, top-k and top-p as the sampling kernels take them, within float32's range."""
        return 0.0 if self.greedy else min(self.temperature, 1e30), min(self.top_k, 2**30), max(self.top_p, 1e-30)

    def derived(self, number: int) -> "Sampling":
        """Returns the settings for one of several texts. Text 0 keeps the seed, and each other derives its own."""
        return replace(self, seed=self.key(Stream.PROMPT, number) % 2**31) if number else self

    def key(self, stream: Stream, position: int) -> int:
        digest = hashlib.blake2b(b"%d %d %d" % (self.seed, stream, position), digest_size=8).digest()
        return int.from_bytes(digest, "little", signed=True)


def uniform(keys: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Returns a number in (0, 1) for each key and token: the token-th output of SplitMix64 started at the key."""
    z = keys.astype(np.uint64) + (tokens.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return (((z ^ z >> np.uint64(31)) >> np.uint64(12)) + 0.5) * 2.0**-52
