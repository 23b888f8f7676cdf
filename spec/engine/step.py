"""The record that goes through a step, and the checks on what a drafter or a rule adds to it."""

import functools
import logging
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from drafter.base import Drafter, Proposal, depths_of
from spec.engine.request import Request
from spec.engine.round import Round, Seconds
from spec.verify import Accepted, Rule
from target.base.errors import mistake_of, shown
from target.kernels.ops import Kernels
from target.state.layer_state import Move
from target.step.batch import Chunk, lay_out, slot_at
from target.step.sampling import Sampling, Stream

log = logging.getLogger(__name__)

NO_DRAFTS = Proposal([])


@dataclass(slots=True)
class Entry:
    """One request's part of a step: its anchor and drafts, or a chunk of its prompt."""

    request: Request
    chunk: Chunk
    proposal: Proposal  # the drafts that are verified
    row: int  # its first row in the batch
    logit_rows: slice  # those that sample
    scored: int = 0  # the logit rows before those, which only score the prompt
    tree: list[int] | None = None  # the drafts' parents, unless they are a chain

    @property
    def draft(self) -> list[int]:
        return self.proposal.tokens

    @property
    def sampling(self) -> Sampling:
        return self.request.sampling

    @property
    def position(self) -> int:
        """The position of the first draft."""
        return self.chunk.start + 1


class StepPlan(NamedTuple):
    """What the scheduler hands to the target."""

    entries: list[Entry]
    batch: list[np.ndarray]  # the fields of a `Batch`
    sampling_inputs: list[np.ndarray]  # the filters and the noise key of each row that samples

    @classmethod
    def of(cls, entries: list[Entry], batch_size: int) -> "StepPlan":
        filters, keys = [], []
        for entry in entries:
            sampling, (tokens, start, _, count) = entry.request.sampling, entry.chunk
            filters += [sampling.filters] * count
            if sampling.greedy:
                keys += [0] * count
            else:
                offsets = [0, *depths_of(entry.tree)] if entry.tree else range(len(tokens) - count, len(tokens))
                keys += [sampling.key(Stream.TARGET, start + 1 + offset) for offset in offsets]
        chunks, trees = [entry.chunk for entry in entries], [entry.tree for entry in entries]
        batch = lay_out(chunks, batch_size if len(entries) > 1 else 1, trees)
        return cls(entries, batch, [np.array(filters, np.float32).reshape(-1, 3), np.array(keys, np.int64)])

    def moves(self, paths: Iterable[Sequence[int]]) -> list[Move]:
        """Returns the rows that are not at their positions, of those that each entry keeps."""
        return [
            Move(
                line, start + row, start + at, slot_at(pages, start + row), slot_at(pages, start + at), entry.row + row
            )
            for line, (entry, path) in enumerate(zip(self.entries, paths, strict=True))
            if entry.tree
            for _, start, pages, _ in [entry.chunk]
            for at, row in enumerate(path)
            if row != at
        ]


def recorded(proposal: Proposal, kept: Sequence[int], accepted: int, length: int, seconds: Seconds) -> Round:
    """Returns a round that has the `kept` drafts first."""
    if proposal.parents:
        proposal = proposal.subtree([*kept, *(node for node in range(len(proposal.tokens)) if node not in kept)])
    return Round(proposal.tokens, accepted, length, seconds, proposal.edges)


def launch_rule(entry: Entry, logits: Tensor, ops: Kernels) -> Tensor | None:
    rule = entry.request.rule
    if type(rule).launch is Rule.launch:  # on cold caches, even slicing the logits costs 1% of a small model's round
        return None
    if (tensor := rule.launch(entry, logits[entry.logit_rows], ops)) is None:
        return None
    if not isinstance(tensor, Tensor):
        raise mistake_of(rule, f"returned {shown(tensor)} from `launch`. Return one tensor, or None.")
    return ops.put(tensor)


def kept_tokens(entry: Entry, samples: list[int], tested: object, vocab: int) -> list[int]:
    """Asks the rule, and returns the drafts that it keeps with the bonus token."""
    rule, draft = entry.request.rule, entry.proposal.tokens
    accepted = rule.accept(entry, samples.copy(), tested)
    if not isinstance(accepted, Accepted):
        raise mistake_of(rule, f"returned {shown(accepted)} from `accept`. Return spec.Accepted(count, bonus).")
    if (count := index_in(accepted.count, len(draft) + 1)) is None:
        raise mistake_of(rule, f"accepted {shown(accepted.count)} drafts of {len(draft)}. Count from 0 to that many.")
    if (bonus := index_in(accepted.bonus, vocab)) is None:
        raise mistake_of(rule, f"gave {shown(accepted.bonus)}, outside the vocabulary. Its ids are 0 to {vocab - 1}.")
    tokens = [*draft[:count], bonus]
    if (rule.keeps_text or (rule.keeps_distribution and entry.sampling.greedy)) and tokens != samples[: count + 1]:
        claim = "keeps_text" if rule.keeps_text else "keeps_distribution"
        raise mistake_of(rule, f"sets `{claim}`, but gave {tokens} where the target's own tokens are {samples}.")
    return tokens


def index_in(value: object, stop: int) -> int | None:
    """Returns the value as an int if it is a whole number from 0 up to `stop`, and otherwise None."""
    try:
        index = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        return None
    return index if 0 <= index < stop else None


@functools.cache
def warn_of_nan(drafter: str) -> None:
    log.warning(
        "The %s drafter computes NaN or infinity, so its drafts will fail. Check its weights, or try cache.dtype=f32.",
        drafter,
    )


def checked_proposals(
    drafter: Drafter, requests: list[Request], proposals: object, depth: int, nodes: int, vocab: int
) -> dict[Request, Proposal]:
    """Returns each request's proposal as plain lists: a chain of at most `depth`, or a tree of at most `nodes`."""
    if not isinstance(proposals, Iterable) or len(listed := list(proposals)) != len(requests):
        raise mistake_of(drafter, f"returned {shown(proposals)} for {len(requests)} texts. Return a Proposal for each.")
    checked = {}
    for request, proposal in zip(requests, listed, strict=True):
        if not isinstance(proposal, Proposal):
            raise mistake_of(drafter, f"returned {shown(proposal)} for a text. Return a spec.Proposal.")
        most = min(depth, nodes or depth) if proposal.parents is None else nodes
        try:
            tokens = [operator.index(token) for token in proposal.tokens[:most]]
            confidences = None if proposal.confidences is None else [float(c) for c in proposal.confidences[:most]]
        except (TypeError, ValueError) as error:
            raise mistake_of(
                drafter,
                f"proposed {shown(proposal.tokens)} with the confidences {shown(proposal.confidences)}. "
                "Give a flat list of token ids, and one of numbers or None.",
            ) from error
        if confidences and not math.isfinite(sum(confidences)):
            warn_of_nan(drafter.name)
            confidences = [0.0] * len(confidences)
        if tokens and not 0 <= min(tokens) <= max(tokens) < vocab:
            raise mistake_of(
                drafter, f"proposed {tokens}, outside the target's vocabulary. Its ids are 0 to {vocab - 1}."
            )
        q = proposal.probabilities if request.needs_probabilities else None
        if q is not None and not (isinstance(q, Tensor) and q.shape[1:] == (vocab,) and len(q) >= len(tokens)):
            raise mistake_of(drafter, f"gave as probabilities {shown(q)}. Give a tensor [{len(tokens)}, {vocab}].")
        parents = checked_parents(drafter, proposal, tokens, depth, nodes)
        checked[request] = Proposal(tokens, confidences, None if q is None else q[: len(tokens)], parents)
    return checked


def checked_parents(
    drafter: Drafter, proposal: Proposal, tokens: list[int], depth: int, nodes: int
) -> list[int] | None:
    if proposal.parents is None:
        return None
    if not nodes:
        raise mistake_of(drafter, "returned `parents` from `propose`. Return a tree only from `propose_tree`.")
    try:
        parents = [operator.index(parent) for parent in proposal.parents[:nodes]]
    except TypeError:
        parents = [0]
    ordered = len(parents) == len(tokens) and all([-1 <= parent < node for node, parent in enumerate(parents)])
    if not ordered or len({*zip(parents, tokens, strict=True)}) < len(tokens) or max([0, *depths_of(parents)]) > depth:
        raise mistake_of(
            drafter,
            f"proposed {tokens} with the parents {shown(proposal.parents)}. Give each draft an earlier one, or -1 for "
            f"the anchor, with no two siblings alike and at most {depth} in a path.",
        )
    return parents
