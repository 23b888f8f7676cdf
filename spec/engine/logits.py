"""From a step's logits to each request's new tokens: penalties, masks, the rule, and log-probabilities."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spec.engine.request import Logprob, Request
from spec.engine.step import Entry, StepPlan, kept_tokens, launch_rule
from spec.reply.guide import Rows, allowed
from target.base.errors import NotFinite, UserError
from target.kernels.ops import Kernels
from target.step.penalties import paths_of
from target.step.sampling import uniform

LOWEST = -9999.0  # the log-probability of a token that has no chance, as JSON has no infinity


class Outcome(NamedTuple):
    """What a step adds to one request. An unfinished prompt adds no tokens."""

    tokens: list[int]
    logprobs: Sequence[Logprob] = ()
    prompt_logprobs: Sequence[Logprob] = ()
    error: UserError | None = None
    path: Sequence[int] = ()  # the entry's rows whose samples were followed


def accept(
    plan: StepPlan, logits: Tensor | None, sampled: Tensor | None, ops: Kernels, guided: Mapping[Request, Rows]
) -> list[Outcome]:
    """Returns each entry's outcome, from one read of the device, and one more for each that asks for log-probabilities.

    Penalties and masks stay out of the captured step, whose shapes would otherwise follow the text, so they sample
    again. The step's own samples then only say which rows were finite.
    """
    if logits is None or sampled is None:
        return [Outcome([]) for _ in plan.entries]
    unchanged, changed, launched = {}, False, {}
    on_host = {request for request in guided if masks_on_host(request, logits)}
    for entry in plan.entries:
        sampling = entry.logit_rows.stop > entry.logit_rows.start
        if entry.scored or (sampling and entry.sampling.logprobs is not None):
            unchanged[entry.request] = (
                logits[entry.logit_rows.start - entry.scored : entry.logit_rows.stop].cpu().numpy().copy()
            )
        if sampling:
            changed |= adjust(logits, entry, None if entry.request in on_host else guided.get(entry.request), ops)
        if entry.proposal.tokens and not entry.tree and (tensor := launch_rule(entry, logits, ops)) is not None:
            launched[entry.request] = tensor
    again = [sample_again(logits, plan, ops)] if changed else []
    values = ops.read([sampled, *again, *launched.values()])
    checks, samples, tested = values[0], values[changed], dict(zip(launched, values[1 + changed :], strict=True))

    outcomes = []
    for entry in plan.entries:
        request, rows = entry.request, entry.logit_rows
        if request in on_host:
            resample_forbidden(samples, logits, plan, entry, guided[request])
        tokens, path = samples[rows], [*range(rows.stop - rows.start)]
        if entry.tree:
            path = [*followed(entry, samples)]
            tokens = [tokens[row] for row in path]
        elif entry.proposal.tokens:
            tokens = kept_tokens(entry, [max(token, 0) for token in tokens], tested.get(request), logits.shape[1])
        outcome = as_far_as_sound(entry, tokens, path, checks, samples[rows], guided.get(request), ops.cache)
        outcomes.append(
            scored(entry, outcome, unchanged[request]) if request in unchanged and not outcome.error else outcome
        )
    return outcomes


def followed(entry: Entry, samples: list[int]) -> Iterator[int]:
    """Yields the entry's rows from the anchor's on, each the child that holds the last one's sample."""
    row, first = 0, entry.logit_rows.start
    if first < entry.logit_rows.stop:
        yield row
    for child, (token, parent) in enumerate(zip(entry.draft, entry.proposal.edges, strict=True), 1):
        if parent + 1 == row and token == samples[first + row]:
            yield (row := child)


def sample_again(logits: Tensor, plan: StepPlan, ops: Kernels) -> Tensor:
    return ops.fused.sample(logits, *(ops.put(torch.from_numpy(inputs)) for inputs in plan.sampling_inputs))


def masks_on_host(request: Request, logits: Tensor) -> bool:
    """Unless a filter follows the mask, a sample that the mask allows is already right. A CPU mends only the others."""
    sampling = request.sampling
    unfiltered = sampling.greedy or (not sampling.top_k and sampling.top_p == 1 and not sampling.min_p)
    return logits.is_cpu and unfiltered and request.rule.keeps_text


def resample_forbidden(samples: list[int], logits: Tensor, plan: StepPlan, entry: Entry, rows: Rows) -> None:
    """Draws again among the allowed tokens, with the same noise, as far as the drafts are right."""
    for own in followed(entry, samples):
        row, mask = entry.logit_rows.start + own, rows.masks[own]
        if mask is not None and samples[row] >= 0 and not allowed(mask, samples[row]):
            ids = np.unpackbits(mask.view(np.uint8), count=logits.shape[1], bitorder="little").view(bool).nonzero()[0]
            scores = logits.numpy()[row, ids]
            if len(ids) > 1 and not entry.sampling.greedy:
                noise = np.log(-np.log(uniform(plan.sampling_inputs[1][row : row + 1], ids)))
                scores = scores - entry.sampling.filters[0] * noise
            samples[row] = int(ids[scores.argmax()])


def as_far_as_sound(
    entry: Entry,
    tokens: list[int],
    path: list[int],
    checks: list[int],
    samples: list[int],
    rows: Rows | None,
    cache: str,
) -> Outcome:
    """Ends the tokens before a row that is not finite, or where the grammar is stuck.

    A request fails only when that row is its anchor's, so a wrong draft cannot fail it. A chunk that does not end its
    prompt has a row just for this check, which comes before its pages are shared.
    """
    first, request = entry.logit_rows.start, entry.request
    if -1 in checks[entry.logit_rows.stop - entry.chunk.logits : first + min(len(tokens), 1)]:
        read = entry.chunk.start + len(entry.chunk.tokens) - len(entry.draft)
        return Outcome([], error=NotFinite.after(read, cache))
    if -1 in (own := [checks[first + row] for row in path]):
        tokens = tokens[: own.index(-1)]
    if rows and tokens:
        if rows.problem and not rows.draft:
            problem = f"The constraint cannot be met after {len(request.token_ids)} tokens: {rows.problem}."
            return Outcome([], error=UserError(problem))
        tokens = tokens[: len(rows.draft)] if rows.problem else tokens
        for at, token in enumerate(tokens):
            if not allowed(rows.masks[path[at]], token):  # which only a lossy rule would keep
                tokens = [*tokens[:at], samples[path[at]]]
                break
    return Outcome(tokens, path=path[: len(tokens)])


def scored(entry: Entry, outcome: Outcome, logits: np.ndarray) -> Outcome:
    request, sampling, done = entry.request, entry.sampling, len(entry.request.prompt_logprobs)
    following = request.prompt_ids[done + 1 : done + 1 + entry.scored]
    own = [logits[entry.scored + row] for row in outcome.path]
    new = [] if sampling.logprobs is None else score(own, outcome.tokens, sampling.logprobs)
    return outcome._replace(logprobs=new, prompt_logprobs=score(logits, following, sampling.prompt_logprobs or 0))


def adjust(logits: Tensor, entry: Entry, rows: Rows | None, ops: Kernels) -> bool:
    """Applies, in place, the request's masks, bias, penalties and min_p. Returns whether it has any."""
    masks = rows.masks[: entry.chunk.logits - entry.scored] if rows else []
    if masked := [mask for mask in masks if mask is not None]:
        bits = np.stack([np.full_like(masked[0], -1) if mask is None else mask for mask in masks])
        ops.mask(logits[entry.logit_rows], ops.put(torch.from_numpy(bits)))
    if adjusted := entry.sampling.adjusted:
        arrays = entry.request.penalties(len(entry.draft))[None], paths_of(entry.draft, entry.proposal.edges)
        ops.penalise(logits[entry.logit_rows], *(ops.put(torch.from_numpy(array)) for array in arrays))
    return adjusted or bool(masked)


def score(logits: Iterable[np.ndarray], tokens: Sequence[int], count: int) -> list[Logprob]:
    """Scores token n by row n of the logits. Each row is computed alone, so the result is batch-invariant."""
    scores = []
    for row, token in zip(logits, tokens, strict=False):
        shifted = row - row.max()
        values = np.fmax(shifted - np.log(np.exp(shifted).sum()), LOWEST)
        best = np.argpartition(-values, min(count, len(values)) - 1)[:count].tolist() if count else []
        top = sorted(((id, float(values[id])) for id in best), key=lambda pair: (-pair[1], pair[0]))
        scores.append(Logprob(token, float(values[token]), top))
    return scores
