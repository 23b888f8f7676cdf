"""The least time in which a later turn could begin: the target's prefill of its new tokens, at their position."""

import uuid
from collections.abc import Sequence
from itertools import pairwise
from time import perf_counter
from typing import NamedTuple

from spec.bench.departure import common_prefix
from spec.engine.loop import Loop
from spec.prompts.chat import HERE
from spec.prompts.messages import Message
from spec.prompts.records import Prompt
from target.step.sampling import Sampling


class Prefill(NamedTuple):
    """The tokens of a prompt that follow the model's last reply, and the seconds in which the target reads them."""

    tokens: int
    seconds: float


def prefills_of(turns: Sequence[tuple[Sequence[Message], Message]], loop: Loop, thinking: bool | None) -> list[Prefill]:
    """Takes what each turn added and its reply, and times all but the first in a loop with no drafter.

    What is new follows from the text alone, so that a server's miss of its cache cannot pass for new work.
    """
    sampling, prefills = Sampling(max_new_tokens=1, cache_salt=uuid.uuid4().hex), []
    history = [*turns[0][0]]
    for (_, reply), (added, _) in pairwise(turns):
        marked = [*history, reply | {"content": reply["content"] + HERE}, *added]
        history += reply, *added
        ids, other = (Prompt(messages).ids(loop.tokenizer, thinking) for messages in (history, marked))
        prefills.append(timed_from(min(common_prefix(ids, other), len(ids) - 1), ids, sampling, loop))
    return prefills


def timed_from(position: int, ids: list[int], sampling: Sampling, loop: Loop) -> Prefill:
    request, scheduler = loop.add(ids, sampling), loop.scheduler
    try:
        while request.consumed < position and not request.finish_reason:
            # The first step finds how much is cached, and the last must end at the position.
            scheduler.prefill_chunk = min(position - request.consumed, loop.prefill_chunk) if request.consumed else 1
            loop.step(request)
        scheduler.prefill_chunk, tokens, began = loop.prefill_chunk, len(ids) - request.consumed, perf_counter()
        while not request.finish_reason:
            loop.step(request)
        return Prefill(tokens, perf_counter() - began)
    finally:
        scheduler.prefill_chunk = loop.prefill_chunk
        loop.abort(request)
