"""Runs texts in transformers' own caches, one for each, with the calls that its `generate` makes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from target.state.layer_state import LayerState, Text

CACHE_NAMES = "cache", "state", "mems", "past_buckets_states"  # by which models return a cache, and take it back

Rows = tuple[Tensor, list[Tensor]]  # the last rows' logits, and each tap's hidden states for all the rows


def rows_of(out: Any, count: int, wanted: int, taps: Sequence[int]) -> Rows:
    """Takes a pass's last `count` rows. Of Gemma 3n's several streams, it takes the one that layers read."""
    states = [out.hidden_states[tap] for tap in taps]
    return out.logits[0, -wanted:].float(), [state.flatten(0, -3)[0, -count:].float() for state in states]


@dataclass
class OwnCache:
    """What a model keeps of one text."""

    tokens: list[int] = field(default_factory=list)
    arguments: dict[str, Any] = field(default_factory=dict)  # the cache, by the name that the model takes it under
    attributes: list[Tensor | None] = field(default_factory=list)  # what it would keep in its modules


class Reader:
    """Feeds a model the tokens that follow those in an `OwnCache`."""

    takes_chunks = True  # whether the model goes on from a cache by several tokens at once

    def __init__(self, model: Any, cache_class: Callable[..., Any]) -> None:
        self.model, self.new_cache = model, partial(cache_class, config=model.config.get_text_config(decoder=True))
        self.parameters = signature(model.forward).parameters
        # RecurrentGemma keeps its state in attributes of its modules. A first pass shows which ones.
        self.attributes = [(part, name) for part in model.modules() for name, v in vars(part).items() if v is None]
        self.read(OwnCache(), [1, 2])
        self.attributes = [(part, name) for part, name in self.attributes if torch.is_tensor(getattr(part, name))]

    def accepted(self, **arguments: object) -> dict[str, Any]:
        """Returns those of these arguments that the model takes."""
        return {name: value for name, value in arguments.items() if name in self.parameters}

    def read(self, cache: OwnCache, tokens: list[int], wanted: int = 1, taps: Sequence[int] = ()) -> Rows:
        if self.takes_chunks or not cache.tokens:
            return self._pass(cache, tokens, wanted, taps)
        logits, states = zip(*(self._pass(cache, [token], 1, taps) for token in tokens), strict=True)
        return torch.cat(logits[-wanted:]), [torch.cat(rows) for rows in zip(*states, strict=True)]

    def _pass(self, cache: OwnCache, tokens: list[int], wanted: int, taps: Sequence[int]) -> Rows:
        model, first = self.model, not cache.tokens
        if first:
            cache.arguments = {"cache": self.new_cache()} if model._supports_default_dynamic_cache() else {}
            cache.attributes = [None] * len(self.attributes)
        for (part, name), value in zip(self.attributes, cache.attributes, strict=True):
            setattr(part, name, value)
        ids = torch.tensor([cache.tokens + tokens], device=model.device)
        given = {"attention_mask": torch.ones_like(ids), **cache.arguments}
        given |= self.accepted(position_ids=torch.arange(ids.shape[1], device=ids.device)[None])
        inputs = model.prepare_inputs_for_generation(
            ids, next_sequence_length=len(tokens), is_first_iteration=first, use_cache=True, **given
        )
        inputs |= self.accepted(logits_to_keep=wanted)
        out = model(**inputs | {"output_hidden_states": bool(taps), "return_dict": True})
        cache.tokens += tokens
        cache.arguments |= {name: out[name] for name in CACHE_NAMES if name in out}
        cache.attributes = [getattr(part, name) for part, name in self.attributes]
        return rows_of(out, len(tokens), wanted, taps)


class OwnCaches(LayerState):
    """Holds each running text's cache, by its first page. The pages themselves hold nothing, so none is shared.

    A pass changes the cache for good. If the step is then interrupted, the text is read again up to where it was.
    """

    def __init__(self, reader: Reader, chunk: int) -> None:
        self.reader, self.chunk = reader, chunk
        self.caches: dict[int, OwnCache] = {}
        self.tokens: dict[int, list[int]] = {}  # each text's, which outlast a cache that a pass has left half changed

    def read(self, page: int, start: int, tokens: list[int], wanted: int, taps: Sequence[int]) -> Rows:
        cache, earlier = self.caches.pop(page, OwnCache()), self.tokens.get(page, [])[:start]
        if len(cache.tokens) != start:
            cache = OwnCache()
            for at in range(0, start, self.chunk):
                self.reader.read(cache, earlier[at : at + self.chunk])
        rows = self.reader.read(cache, tokens, wanted, taps)
        self.tokens[page], self.caches[page] = cache.tokens, cache
        return rows

    def settled(self, text: Text) -> int:
        return 0

    def release(self, text: Text, lost: Sequence[int]) -> None:
        for page in text.pages[:1]:
            self.caches.pop(page, None)
            self.tokens.pop(page, None)

    def clear(self) -> None:
        self.caches.clear()
        self.tokens.clear()
