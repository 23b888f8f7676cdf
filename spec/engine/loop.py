"""The block-K verify loop. With no drafter it is the baseline."""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from time import perf_counter
from typing import Any, TypeVar, cast

import numpy as np
from torch import Tensor

from drafter.base import Drafter, Feedback, Proposal, defines
from drafter.target_view import TargetView
from spec.engine.constraints import Constraints
from spec.engine.logits import Outcome, decide
from spec.engine.memory import Memory
from spec.engine.options import DEFAULT_CONTEXT, EngineOptions
from spec.engine.pages import Pages, pool_size
from spec.engine.recent import RecentPages, recent_pages
from spec.engine.request import Request
from spec.engine.round import Round, Seconds
from spec.engine.scheduler import SCORED_ROWS, Scheduler
from spec.engine.step import Entry, StepPlan, checked_proposals, index_in, recorded
from spec.engine.tap_buffer import TapBuffer
from spec.engine.undo import Undo
from spec.policy.applied import AppliedPolicy
from spec.policy.base import Fixed, Policy
from spec.verify import Rule, rule_for, tree_obstacle
from target.batch import PAGE_SIZE, Batch
from target.capture import captured
from target.errors import TooLong, UserError, shown
from target.models.target import Target
from target.padding import pad_rows, padded
from target.sampling import Sampling
from target.tokenizer import Tokenizer

T = TypeVar("T")
Verified = tuple[Tensor | None, Tensor | None, Tensor | None]  # logits, taps and samples


class RequestFailed(UserError):
    """A step has ended some requests with an error. It is complete all the same, and `advanced` is its result."""

    def __init__(self, cause: UserError, advanced: Sequence[Request] = ()) -> None:
        super().__init__(str(cause))
        self.advanced = advanced


class Loop:
    """Runs requests in one batch, a round at a time. The keyword arguments are the `EngineOptions`."""

    def __init__(
        self,
        target: Target,
        tokenizer: Tokenizer,
        drafter: Drafter | None = None,
        policy: Policy | None = None,
        **options: Any,
    ) -> None:
        self.target, self.tokenizer, self.drafter = target, tokenizer, drafter
        self.options = sizes = EngineOptions(**options)
        self.context = min(sizes.context or DEFAULT_CONTEXT, target.architecture.context)
        self.batch_size, self.prefill_chunk = sizes.batch_size, sizes.prefill_chunk or target.kernels.prefill_chunk
        if drafter:
            drafter.bind(TargetView(target, drafter))
            checked_taps(drafter.taps, target.architecture.last_tap, f"{type(drafter).__name__}.taps")
        self.policy = policy or Fixed()
        block, scratch, lookahead = (drafter.block, drafter.tree_scratch, drafter.lookahead) if drafter else (0, 0, 0)
        span, ahead = target.architecture.block_pages, 1 + max(block, scratch)
        pages = pool_size(self.context, scratch, self.batch_size, sizes.cache_tokens, span)
        recent = {
            reach: recent_pages(reach, pages, sizes, self.prefill_chunk, ahead) for reach in target.architecture.reaches
        }
        self.pages, self.cache, self.tap_buffer = Pages(pages, lookahead, span), target.allocate(pages, recent), None
        if drafter:
            drafter.recent = self.cache.recent
            drafter.allocate(pages)
            hidden = target.architecture.hidden
            self.tap_buffer = TapBuffer(
                drafter, target.kernels, hidden, pages, self.prefill_chunk, sizes.share_prefixes
            )
        self.scheduler = Scheduler(self.pages, self.tap_buffer, sizes, self.context, self.prefill_chunk, block, scratch)
        if recent:
            remap = partial(target.remap, self.cache)
            self.scheduler.recent = RecentPages(recent, span * PAGE_SIZE, sizes.share_prefixes, remap)
        self.waiting, self.running = self.scheduler.waiting, self.scheduler.running
        self.memory, self.gives_feedback = Memory(drafter, self.scheduler), defines(drafter, "feedback")
        self.constraints = Constraints(tokenizer, target.architecture.vocab)
        self.undo: Undo | None = None  # set while the requests or their pages are being changed
        self.active: list[Request] = []  # the requests in the last step
        self.unbilled = 0.0  # seconds that the last step spent after its clock was read, which count in the next
        self.forward = captured(target.piecewise, self._forward)

    @property
    def policy(self) -> Policy:
        """Setting it starts a new planner, which has learnt nothing."""
        return self.applied.policy

    @policy.setter
    def policy(self, policy: Policy) -> None:
        applied = AppliedPolicy(policy, self.drafter, self.target)
        self.takes_trees(applied, [])
        self.steady: AppliedPolicy | None = None  # replaces a default policy where the text depends on the drafts
        self.applied, block = applied, self.drafter.block if self.drafter else 0
        self.verify_rows = policy.most_rows(self.batch_size, block) if applied.nodes else self.batch_size * (1 + block)

    def policy_for(self, rules: Iterable[Rule]) -> AppliedPolicy:
        return self.steady if self.steady and not all([rule.keeps_text for rule in rules]) else self.applied

    @property
    def k(self) -> int:
        """The most drafts in a round, or on one path of a tree."""
        return self.applied.k

    def check(self, prompt_ids: Sequence[int], sampling: Sampling, new_tokens: int = 1) -> None:
        """Refuses a prompt that the target cannot read, or that leaves no room for `new_tokens`."""
        vocab, window = self.target.architecture.vocab, self.target.architecture.context
        if not len(prompt_ids):
            raise UserError("The prompt is empty. Give at least one token.")
        biased = [token for token, _ in sampling.logit_bias]
        for setting, ids in (("prompt_ids", prompt_ids), ("stop_ids", sampling.stop_ids), ("logit_bias", biased)):
            if outside := [token for token in ids if not 0 <= token < vocab]:
                raise UserError(f"{setting} holds {outside[0]}, which this model lacks. Its ids are 0 to {vocab - 1}.")
        if len(prompt_ids) + new_tokens > self.context:
            more = f", or raise `context` (at most {window})" if self.context < window else ""
            raise TooLong(
                f"The prompt has {len(prompt_ids)} tokens, which leaves no room in a context of {self.context}. "
                f"Shorten it{more}. {self.target.architecture.context_note or ''}".rstrip()
            )
        if sampling.stop and not self.tokenizer.backend:
            raise UserError("`stop` needs a tokenizer, and this checkpoint has none. Use stop_ids.")
        self.takes_trees(self.applied, [rule_for(sampling)])
        if sampling.constrained:
            self.constraints.grammar(prompt_ids, sampling)

    def takes_trees(self, policy: AppliedPolicy, rules: Sequence[Rule]) -> bool:
        """Returns whether the target and these rules can verify a tree, and refuses a policy that needs one if not."""
        if not policy.nodes:
            return False
        obstacle = self.target.architecture.tree_obstacle or tree_obstacle(rules)
        if obstacle and policy.policy.needs_trees:
            raise UserError(obstacle)
        return not obstacle

    def add(self, prompt_ids: Sequence[int], sampling: Sampling | None = None) -> Request:
        """Queues a prompt. The returned request fills up as `step` is called."""
        sampling = sampling or Sampling()
        if not isinstance(sampling, Sampling):
            raise UserError(f"sampling={shown(sampling)} should be an instance of spec.Sampling.")
        ids = token_ids(prompt_ids)
        self.check(ids, sampling, min(sampling.max_new_tokens, 1) if sampling.prompt_logprobs is not None else 1)
        request = Request(ids, sampling, self.tokenizer, self.context)
        self._recover()
        if sampling.max_new_tokens or request.unscored:
            self.memory.note(ids)
            self.waiting.append(request)
        else:
            request.finish("length")
        return request

    def abort(self, request: Request) -> None:
        self._recover()
        if request.finish_reason:
            return
        self.undo = Undo.before(self.scheduler, [request])
        if request in self.waiting:
            self.waiting.remove(request)
        elif request in self.running:
            self._retire(request)
        self.constraints.guides.pop(request, None)
        request.finish("abort")
        self.undo = None

    def step(self, only: Request | None = None, policy: AppliedPolicy | None = None) -> list[Request]:
        """Runs a round for each decoding request and a chunk of the prompts. Returns the requests that advanced.

        Given `only`, the others wait. `policy` replaces the loop's own for this step. Whatever stops a step, it has
        committed whole or not at all. Most of its time goes to writing cache rows past `consumed`, which mean nothing.
        """
        self._recover()
        try:
            return self._step(only, policy)
        except BaseException:
            self._recover()
            raise

    def _recover(self) -> None:
        if self.undo:
            self.undo.restore(self.scheduler)
            self.constraints.guides.clear()
            self.undo = None

    def _step(self, only: Request | None, policy: AppliedPolicy | None) -> list[Request]:
        began = perf_counter() - self.unbilled
        policy = policy or self.policy_for(one.rule for one in ([only] if only else chain(self.running, self.waiting)))

        # Schedule
        self.scheduler.block = max(self.drafter.block, policy.nodes) if self.drafter else 0
        self._guarded(self.scheduler.admit, only is None)
        self.active = active = [request for request in self.running if only in (None, request)]
        if not active:
            return []
        ready = self._draftable(active) if policy.k else []
        trees = self.takes_trees(policy, [request.rule for request in active])
        depth, nodes = policy.depth(active, trees) if ready else (0, 0)
        proposals, drafting = timed(self._propose, policy.drafter, ready, depth, nodes)
        selected = policy.select(proposals)
        guided = self.constraints.apply(active, selected, max(depth, policy.k), max(nodes, policy.k))
        plan = self._guarded(self.scheduler.schedule, active, selected)

        # Launch
        (logits, taps, sampled), verifying = timed(self._verify, plan)
        outcomes = decide(plan, logits, sampled, self.target.kernels, guided)

        # Finish
        self.undo = Undo.before(self.scheduler, active)
        if moves := [
            move
            for entry, done in zip(plan.entries, outcomes, strict=True)
            if entry.tree
            for move in entry.moves(done.path)
        ]:
            self.target.move_rows(self.cache, moves, self.batch_size * policy.k)
        _, observing = timed(self._observe, plan, outcomes, taps, bool(ready) and not depth and policy.paused)
        counts = [self._commit(*entry) for entry in zip(plan.entries, outcomes, strict=True)]
        if self.gives_feedback:
            observing += timed(self._feed_back, plan, outcomes, counts, logits)[1]
        ended = perf_counter()
        seconds = Seconds(drafting, verifying, observing, ended - began - drafting - verifying - observing)
        for entry, outcome, count in zip(plan.entries, outcomes, counts, strict=True):
            if count:
                draft = recorded(entry.proposal, [row - 1 for row in outcome.path[1:]])
                entry.request.rounds.append(Round(draft, *count, seconds))
        self.undo = None

        advanced = [entry.request for entry in plan.entries]
        if failed := [request.error for request in advanced if request.error]:
            raise RequestFailed(failed[0], advanced)
        if ready:  # forced drafts alone would pass for a slow plain step
            typical = len(ready) == len(active) and (depth or not any([rows.draft for rows in guided.values()]))
            policy.learn(proposals, seconds if typical else None)
        self.unbilled = perf_counter() - ended
        return advanced

    def _guarded(self, change: Callable[..., T], *arguments: object) -> T:
        """Runs a change to the queue or the pages, which `_recover` undoes if it is stopped halfway."""
        self.undo = Undo.before(self.scheduler)
        result = change(*arguments)
        self.undo = None
        return result

    def _draftable(self, active: list[Request]) -> list[Request]:
        """Returns the requests that are past their prompt, and within the drafter's context."""
        assert self.drafter
        last = self.drafter.context - self.drafter.scratch
        return [request for request in active if request.decoding and request.consumed <= last]

    def _propose(
        self, drafter: Drafter | None, ready: list[Request], depth: int, nodes: int
    ) -> dict[Request, Proposal]:
        if not (depth and drafter and self.tap_buffer):
            return {}
        self._guarded(self._make_ready, ready, drafter.tree_scratch if nodes else drafter.scratch)
        proposals = drafter.propose_tree(ready.copy(), depth, nodes) if nodes else drafter.propose(ready.copy(), depth)
        return checked_proposals(drafter, ready, proposals, depth, nodes, self.target.architecture.vocab)

    def _make_ready(self, ready: list[Request], scratch: int) -> None:
        assert self.tap_buffer
        self.tap_buffer.catch_up(ready)
        for request in ready:
            self.scheduler.grow(request, request.consumed + scratch)

    def _verify(self, plan: StepPlan) -> Verified:
        verified = self.run_target(plan.batch, plan.sampling_inputs)
        self.target.kernels.wait()
        return verified

    def run_target(self, fields: Sequence[np.ndarray], sampling_inputs: Sequence[np.ndarray]) -> Verified:
        """Runs the captured step. On a GPU the rows are padded, and their count alone decides its shape."""
        if not self.target.piecewise.pads:
            return self.forward(*fields, *sampling_inputs)
        (*by_row, logit_rows), rows = fields, len(fields[0])
        by_row, wanted = pad_rows(by_row), len(logit_rows)
        room = max(self.verify_rows + SCORED_ROWS * (wanted > self.verify_rows), wanted)
        sampling = (padded(field, min(len(by_row[0]), room)) for field in (logit_rows, *sampling_inputs))
        logits, taps, sampled = self.forward(*by_row, *sampling)
        assert logits is not None and sampled is not None
        taps = None if taps is None else taps[:rows]
        return (logits[:wanted], taps, sampled[:wanted]) if wanted else (None, taps, None)

    def _forward(self, *inputs: Tensor) -> Verified:
        *batch, filters, keys = inputs
        logits, taps = self.target.forward(Batch(*batch), self.cache, self.drafter.taps if self.drafter else ())
        ops = self.target.kernels
        return logits, taps, None if logits is None else ops.finite(logits, ops.fused.sample(logits, filters, keys))

    def _observe(self, plan: StepPlan, outcomes: list[Outcome], taps: Tensor | None, paused: bool) -> None:
        if self.tap_buffer:
            self.tap_buffer.take(plan.entries, outcomes, taps, paused)

    def _feed_back(self, plan: StepPlan, outcomes: list[Outcome], counts: Sequence[object], logits: Tensor) -> None:
        assert self.drafter
        rounds = []
        for entry, outcome, count in zip(plan.entries, outcomes, counts, strict=True):
            if count:
                tokens, rows = entry.request.tokens[entry.position :], logits[entry.logit_rows]
                accepted = [row - 1 for row in outcome.path[1 : len(outcome.tokens)]][: len(tokens)]
                rows = rows if self.drafter.on_device else rows.cpu()
                rounds.append(Feedback(entry.request, entry.proposal, accepted, tokens, rows))
        if rounds:
            self.drafter.feedback(rounds)

    def _commit(self, entry: Entry, outcome: Outcome) -> tuple[int, int] | None:
        """Returns the round's accepted drafts and its length. A chunk of the prompt is no round."""
        request, decoding, tokens = entry.request, entry.request.decoding, outcome.tokens
        request.prompt_logprobs += outcome.prompt_logprobs
        if outcome.error or (tokens and not request.sampling.max_new_tokens):  # it may only score its prompt
            request.error = outcome.error
            request.finish("error" if outcome.error else "length")
            self._retire(request)
            return None
        taken = request.commit(tokens, outcome.logprobs)
        request.consumed += taken if decoding else len(entry.chunk.tokens)
        if request.finish_reason or not decoding:
            self.scheduler.publish(request, leaving=bool(request.finish_reason))
        if request.finish_reason:
            self._retire(request)
        # A round that the budget cuts short counts in full, as in the paper.
        length = taken if request.finish_reason == "stop" else len(tokens)
        return (min(len(tokens) - 1, length), length) if decoding else None

    def _retire(self, request: Request) -> None:
        self.scheduler.retire(request)
        self.constraints.guides.pop(request, None)


def token_ids(prompt_ids: Iterable[int]) -> list[int]:
    try:
        return [operator.index(token) for token in prompt_ids]
    except TypeError as error:
        raise UserError(f"prompt_ids={shown(prompt_ids)} should be a flat list of token ids.") from error


def timed(work: Callable[..., T], *arguments: object) -> tuple[T, float]:
    began = perf_counter()
    return work(*arguments), perf_counter() - began


def checked_taps(taps: object, depth: int, name: str) -> list[int]:
    depths = [index_in(tap, depth + 1) for tap in taps] if isinstance(taps, Iterable) else [None]
    if None in depths:
        raise UserError(f"{name} is {shown(taps)}. Use a list of depths from 0 to {depth}, the target's layer count.")
    return cast(list[int], depths)
