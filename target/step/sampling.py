"""Sampling settings, and the keyed noise that makes a seed give one text.

A token is the argmax of its filtered log-probability plus Gumbel noise. The noise is a hash of (seed, stream,
position, token id), so it does not depend on the batch, on earlier draws, or on who draws: a drafter that uses the
target's stream tends to pick the target's token.
"""

import hashlib
import json
import math
import numbers
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import numpy as np

from target.base.errors import UserError, check_choice, check_least, check_range, shown

GREEDY_BELOW = 1e-5
MOST_PENALTY = 10_000
MOST_SCHEMA, MOST_REGEX = 100_000, 10_000  # characters
RULE_NAMES = "match", "ratio", "block"
NO_SEED = None, -1  # these ask for a fresh seed, as in llama.cpp and vLLM


class Stream(IntEnum):
    """Labels that give each use of a seed its own independent noise."""

    TARGET = 0
    DRAFT = 1  # this and the next two serve the ratio rule, which needs independent draws
    COIN = 2
    CORRECTION = 3
    PROMPT = 4  # derives each prompt's seed from the run's
    ROUND = 5  # the drafts' noise under a rule that needs it fresh in each round


class ExactSeed(int):
    """A seed that is used as it stands, even one of NO_SEED, as that of a stored run must be."""


def fresh_seed() -> int:
    return secrets.randbits(31)


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How one request is decoded."""

    max_new_tokens: int = 128
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    seed: int = field(default_factory=fresh_seed)  # None or -1 draws a fresh one
    stop: Sequence[str] = ()
    stop_ids: Sequence[int] = ()  # beside the checkpoint's own
    ignore_eos: bool = False  # ignores the checkpoint's stop tokens, not `stop` or `stop_ids`
    rule: Any = "match"  # one of RULE_NAMES, or a `spec.Rule`
    repetition_penalty: float = 1.0  # divides a positive logit and multiplies a negative one; the prompt counts
    frequency_penalty: float = 0.0  # is subtracted for each time that the token was generated
    presence_penalty: float = 0.0  # is subtracted once
    logprobs: int | None = None  # keeps each new token's log-probability, and those of this many likeliest

    prompt_logprobs: int | None = None  # the same for each token of the prompt but the first
    min_p: float = 0.0  # drops tokens below this share of the likeliest one's chance, before top_k and top_p
    logit_bias: Any = ()  # a mapping from token id to what is added to its logit, which is kept as pairs
    json_schema: Any = None  # a dict, a pydantic model or JSON text, which is kept as text
    regex: str | None = None
    draft_forced: bool = True  # whether tokens that a grammar forces are verified as drafts
    # Requests share what is kept between them, such as cache pages, only if their salts are equal. A server folds the
    # client's API key into it.
    cache_salt: str | None = field(default=None, repr=False)
    prediction: str | None = field(default=None, repr=False)  # text that the answer may copy, for lookup to draft from
    reply: Any = None  # internal: the `ReplyFormat` of a chat, where stop strings apply to the content alone

    def __post_init__(self) -> None:
        for name, value in self._normalised().items():
            object.__setattr__(self, name, value)
        for name in ("max_new_tokens", "temperature", "top_k", "logprobs", "prompt_logprobs"):
            check_least(name, getattr(self, name), 0)
        if isinstance(self.rule, str):
            check_choice("verify.rule", self.rule, RULE_NAMES)
        if math.isinf(self.temperature):
            raise UserError("temperature=inf is out of range. Use a finite number.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"top_p={self.top_p} is out of range. Use a number above 0, and at most 1.")
        check_range("min_p", self.min_p, 0, 1)
        check_range("repetition_penalty", self.repetition_penalty, 0.01, MOST_PENALTY)
        for name in ("frequency_penalty", "presence_penalty"):
            check_range(name, getattr(self, name), -MOST_PENALTY, MOST_PENALTY)
        for _, bias in self.logit_bias:
            check_range("logit_bias", bias, -MOST_PENALTY, MOST_PENALTY)
        if not all(isinstance(stop, str) for stop in self.stop):
            raise UserError(f"stop={shown(self.stop)} should be text, or a list of texts. Ids go in stop_ids.")
        if self.regex is not None and not (isinstance(self.regex, str) and len(self.regex) <= MOST_REGEX):
            raise UserError(f"regex={shown(self.regex)} should be text of at most {MOST_REGEX:,} characters.")
        if not isinstance(self.cache_salt, str | None) or self.cache_salt == "":
            raise UserError("cache_salt should be text that is not empty. Give some, or leave it out.")
        if not isinstance(self.prediction, str | None):
            raise UserError(f"prediction={shown(self.prediction)} should be text.")
        if self.regex is not None and self.json_schema is not None:
            raise UserError("Give only one of json_schema and regex.")
        if self.constrained and self.ignore_eos:
            raise UserError("A constrained answer must be able to end, so it cannot have ignore_eos. Drop one.")

    def _normalised(self) -> dict[str, Any]:
        """Returns the fields in their plain and immutable types, so that no step can trip over one."""
        reals = "temperature top_p min_p repetition_penalty frequency_penalty presence_penalty".split()
        found: dict[str, Any] = {name: real(name, getattr(self, name)) for name in reals}
        if not isinstance(self.seed, ExactSeed):
            seed = None if self.seed is None else whole("seed", self.seed)
            found["seed"] = fresh_seed() if seed in NO_SEED else seed
        found["top_k"], unlimited = whole("top_k", self.top_k), self.max_new_tokens == math.inf
        found["max_new_tokens"] = 2**62 if unlimited else whole("max_new_tokens", self.max_new_tokens)
        for name in ("logprobs", "prompt_logprobs"):
            found[name] = None if getattr(self, name) is None else whole(name, getattr(self, name))
        found["stop"] = tuple(stop for stop in several(self.stop) if stop != "")
        found["stop_ids"] = tuple(whole("stop_ids", token) for token in several(self.stop_ids))
        try:
            biases = dict(self.logit_bias or ()).items()
        except (TypeError, ValueError) as error:
            raise UserError(f"logit_bias={shown(self.logit_bias)} should map token ids to numbers.") from error
        ids = (int(id) if isinstance(id, str) and id.isdecimal() and len(id) < 20 else id for id, _ in biases)
        by_id = {whole("logit_bias", id): real("logit_bias", bias) for id, (_, bias) in zip(ids, biases, strict=True)}
        found["logit_bias"] = tuple(sorted(by_id.items()))
        found["json_schema"] = None if self.json_schema is None else schema_text("json_schema", self.json_schema)
        return found

    @property
    def constrained(self) -> bool:
        return (
            self.json_schema is not None or self.regex is not None or bool(self.reply and self.reply.constrains_calls)
        )

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW

    @property
    def penalised(self) -> bool:
        return self.repetition_penalty != 1 or self.frequency_penalty != 0 or self.presence_penalty != 0

    @property
    def uses_min_p(self) -> bool:
        return self.min_p > 0 and not self.greedy

    @property
    def adjusted(self) -> bool:
        """Whether `Kernels.penalise` has anything to do."""
        return self.penalised or bool(self.logit_bias) or self.uses_min_p

    @property
    def filters(self) -> tuple[float, float, float]:
        """The temperature, top-k and top-p as the sampling kernels take them, within float32's range."""
        return 0.0 if self.greedy else min(self.temperature, 1e30), min(self.top_k, 2**30), max(self.top_p, 1e-30)

    def derived(self, number: int) -> "Sampling":
        """Returns the settings for one of several texts. Text 0 keeps the seed, and each other derives its own."""
        return replace(self, seed=self.key(Stream.PROMPT, number) % 2**31) if number else self

    def endless(self, tokens: int) -> "Sampling":
        """Returns settings that give exactly so many tokens: nothing stops them, and so no grammar applies."""
        stops: dict[str, Any] = {"stop": (), "stop_ids": (), "json_schema": None, "regex": None, "reply": None}
        return replace(self, max_new_tokens=tokens, ignore_eos=True, **stops)

    def key(self, stream: Stream, position: int) -> int:
        digest = hashlib.blake2b(b"%d %d %d" % (self.seed, stream, position), digest_size=8).digest()
        return int.from_bytes(digest, "little", signed=True)


def real(name: str, value: Any) -> float:
    if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
        raise UserError(f"{name}={shown(value)} should be a number.")
    return float(value)


def whole(name: str, value: Any) -> int:
    if not (isinstance(value, numbers.Integral) or real(name, value).is_integer()):
        raise UserError(f"{name}={shown(value)} should be a whole number.")
    return int(value)


def several(value: Any) -> tuple[Any, ...]:
    return (
        ()
        if value is None
        else tuple(value)
        if isinstance(value, Iterable) and not isinstance(value, str)
        else (value,)
    )


def schema_text(name: str, schema: Any) -> str:
    """Returns a JSON Schema as text, from a dict, a pydantic model or text."""
    try:
        if hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        schema = json.loads(schema) if isinstance(schema, str) else schema
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False, default=dict)
        text.encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"{name} is not valid JSON: {error}.") from error
    if not isinstance(schema, Mapping | bool):
        raise UserError(f"{name} should be a JSON Schema, which is an object, and is {shown(schema)}.")
    if len(text) > MOST_SCHEMA:
        raise UserError(f"{name} has {len(text):,} characters, and the limit is {MOST_SCHEMA:,}. Shorten it.")
    return text


def uniform(keys: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Returns a number in (0, 1) for each key and token: the token-th output of SplitMix64 started at the key."""
    z = keys.astype(np.uint64) + (tokens.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return (((z ^ z >> np.uint64(31)) >> np.uint64(12)) + 0.5) * 2.0**-52
