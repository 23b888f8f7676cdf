"""The block-K verify loop. With no drafter it is the baseline."""

import operator
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple, cast

from torch import Tensor

from drafter.base import Drafter, Feedback, Proposal, defines
from drafter.cached import attach
from drafter.target_view import TargetView
from spec.engine.constraints import Constraints
from spec.engine.logits import Outcome, accept
from spec.engine.memory import Memory
from spec.engine.options import DEFAULT_CONTEXT, EngineOptions
from spec.engine.request import Request
from spec.engine.round import Seconds
from spec.engine.scheduler import Scheduler
from spec.engine.sources import Sources
from spec.engine.step import Entry, StepPlan, checked_proposals, index_in, recorded
from spec.engine.stopwatch import Stopwatch
from spec.engine.tap_buffer import TapBuffer
from spec.engine.undo import Undo
from spec.engine.verifier import Verified, Verifier
from spec.policy.applied import AppliedPolicy
from spec.policy.base import Fixed, Policy
from spec.reply.guide import Rows
from spec.verify import Rule, rule_for, tree_obstacle
from target.base.errors import TooLong, UserError, shown
from target.models.target import Target
from target.step.sampling import Sampling
from target.text.tokenizer import Tokenizer


class Drafts(NamedTuple):
    """What drafting adds to a round."""

    proposed: dict[Request, Proposal]
    selected: dict[Request, Proposal]  # what the policy and any grammar left of those
    masks: dict[Request, Rows]
    planned: bool  # whether the policy was asked
    resting: bool  # whether the drafter is paused, or lookup has drafted alone
    typical: bool  # whether the round's time says what such a round costs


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
        block, scratch, lookahead = (drafter.block, drafter.tree_scratch, drafter.lookahead) if drafter else (0, 0, 0)
        capacity = sizes.capacity(self.context, self.prefill_chunk, target.architecture.span, block, scratch)
        self.cache = target.allocate(capacity, lookahead)
        self.store, self.tap_buffer = self.cache.store, None
        if drafter:
            attach(drafter, self.store)
            self.tap_buffer = TapBuffer(drafter, target.kernels, target.architecture.hidden, capacity)
            self.store.states.append(self.tap_buffer)
        self.verifier, self.policy = Verifier(target, self.cache, drafter), policy or Fixed()
        self.scheduler = Scheduler(self.store, sizes, self.context, self.prefill_chunk, block, scratch)
        self.waiting, self.running = self.scheduler.waiting, self.scheduler.running
        self.sources = Sources(tokenizer, sizes if drafter else EngineOptions(), self.context)
        self.memory, self.gives_feedback = Memory(drafter, self.scheduler), defines(drafter, "feedback")
        self.constraints = Constraints(tokenizer, target.architecture.vocab)
        self.undo, self.watch = Undo(self.scheduler, self.constraints), Stopwatch()
        self.active: list[Request] = []  # the requests in the last step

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
        self.verifier.rows = applied.most_rows(self.batch_size, block)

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
        self.sources.predicted(sampling)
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
        self.sources.lend(request)
        self.undo.recover()
        if sampling.max_new_tokens or request.unscored:
            self.memory.note(ids)
            self.waiting.append(request)
        else:
            request.finish("length")
        return request

    def abort(self, request: Request) -> None:
        self.undo.recover()
        if request.finish_reason:
            return
        with self.undo([request]):
            if request in self.waiting:
                self.waiting.remove(request)
            elif request in self.running:
                self._retire(request)
            self.constraints.guides.pop(request, None)
            request.finish("abort")

    def step(self, only: Request | None = None, policy: AppliedPolicy | None = None) -> list[Request]:
        """Runs a round for each decoding request and a chunk of the prompts. Returns the requests that advanced.

        Given `only`, the others wait. `policy` replaces the loop's own for this step. Whatever stops a step, it has
        committed whole or not at all. Most of its time goes to writing cache rows past `consumed`, which mean nothing.
        """
        self.undo.recover()
        try:
            requests = [only] if only else chain(self.running, self.waiting)
            return self._round(only, policy or self.policy_for(request.rule for request in requests))
        except BaseException:
            self.undo.recover()
            raise

    def _round(self, only: Request | None, policy: AppliedPolicy) -> list[Request]:
        self.watch.start()
        if not (active := self._schedule(only, policy)):
            return []
        drafts = self._draft(active, policy)
        with self.undo():
            plan = self.scheduler.schedule(active, drafts.selected)
        logits, taps, sampled = self.watch.time("target", self._verify, plan)
        outcomes = accept(plan, logits, sampled, self.target.kernels, drafts.masks)
        with self.undo(active):
            if moves := plan.moves(outcome.path for outcome in outcomes):
                self.store.commit(moves, self.batch_size * policy.k)
            if self.tap_buffer:
                self.watch.time("observe", self.tap_buffer.take, plan.entries, outcomes, taps, drafts.resting)
            seconds = self._commit(plan, outcomes, logits)
        advanced = [entry.request for entry in plan.entries]
        if failed := [request.error for request in advanced if request.error]:
            raise RequestFailed(failed[0], advanced)
        for request in advanced:
            if request.finish_reason:
                self.sources.remember(request)
        if drafts.planned:
            policy.learn(drafts.proposed, seconds if drafts.typical else None)
        self.watch.stop()
        return advanced

    def _schedule(self, only: Request | None, policy: AppliedPolicy) -> list[Request]:
        copied = policy.policy.most_copied(1) if policy.lookup else 0
        self.scheduler.block = max(self.drafter.block, policy.nodes, copied) if self.drafter else 0
        with self.undo():
            self.scheduler.admit(patient=only is None)
        self.active = [request for request in self.running if only in (None, request)]
        return self.active

    def _draft(self, active: list[Request], policy: AppliedPolicy) -> Drafts:
        """Drafts for the requests that are past their prompt, and within the drafter's context."""
        last = policy.drafter.context - policy.drafter.scratch if policy.drafter and policy.k else -1
        ready = [request for request in active if request.consumed <= last and request.decoding]
        trees = self.takes_trees(policy, [request.rule for request in active])
        depth, nodes = policy.depth(active, trees) if ready else (0, 0)
        proposed = self.watch.time("draft", self._propose, policy, ready, depth, nodes) if depth else {}
        selected = policy.select(proposed)
        masks = self.constraints.apply(active, selected, max(depth, policy.k), max(nodes, policy.k))
        forced = not depth and any([rows.draft for rows in masks.values()])  # which would pass for a slow plain step
        resting = bool(ready) and (policy.copying or (not depth and policy.paused))
        return Drafts(proposed, selected, masks, bool(ready), resting, len(ready) == len(active) and not forced)

    def _propose(self, policy: AppliedPolicy, ready: list[Request], depth: int, nodes: int) -> dict[Request, Proposal]:
        drafter = policy.lookup if policy.copying else policy.drafter
        assert self.tap_buffer and drafter
        with self.undo():
            self.tap_buffer.catch_up([] if policy.copying else ready)
            for request in ready:
                self.store.reserve(request, request.consumed + (drafter.tree_scratch if nodes else drafter.scratch))
        for request in ready:
            request.weighs_noise = request.rule.foreseen and policy.policy.weighs_noise
        proposals = drafter.propose_tree(ready.copy(), depth, nodes) if nodes else drafter.propose(ready.copy(), depth)
        return checked_proposals(drafter, ready, proposals, depth, nodes, self.target.architecture.vocab)

    def _verify(self, plan: StepPlan) -> Verified:
        verified = self.verifier(plan.batch, plan.sampling_inputs)
        self.target.kernels.wait()
        return verified

    def _commit(self, plan: StepPlan, outcomes: list[Outcome], logits: Tensor | None) -> Seconds:
        """Gives the requests their tokens and rounds."""
        counts = [self._extend(*entry) for entry in zip(plan.entries, outcomes, strict=True)]
        if self.store.recurrent:
            self.watch.time("target", self._fold)
        for entry, count in zip(plan.entries, counts, strict=True):
            request = entry.request
            if (request.finish_reason or not count) and request.consumed > entry.chunk.start:
                self.store.publish(request, leaving=bool(request.finish_reason))
            if request.finish_reason:
                self._retire(request)
        if self.gives_feedback:
            self.watch.time("observe", self._feed_back, plan, outcomes, counts, logits)
        if self.tap_buffer:  # a GPU has only begun to observe
            self.watch.time("observe", self.target.kernels.wait)
        seconds = self.watch.read()
        for entry, outcome, count in zip(plan.entries, outcomes, counts, strict=True):
            if count:
                kept = [row - 1 for row in outcome.path[1:]]
                entry.request.rounds.append(recorded(entry.proposal, kept, *count, seconds))
        return seconds

    def _fold(self) -> None:
        assert self.store.recurrent
        self.store.recurrent.advance()
        self.target.kernels.wait()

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

    def _extend(self, entry: Entry, outcome: Outcome) -> tuple[int, int] | None:
        """Returns the round's accepted drafts and its length. A chunk of the prompt is no round."""
        request, decoding, tokens = entry.request, entry.request.decoding, outcome.tokens
        request.prompt_logprobs += outcome.prompt_logprobs
        if outcome.error or (tokens and not request.sampling.max_new_tokens):  # it may only score its prompt
            request.error = outcome.error
            request.finish("error" if outcome.error else "length")
            return None
        taken = request.commit(tokens, outcome.logprobs)
        request.consumed += taken if decoding else len(entry.chunk.tokens)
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


def checked_taps(taps: object, depth: int, name: str) -> list[int]:
    depths = [index_in(tap, depth + 1) for tap in taps] if isinstance(taps, Iterable) else [None]
    if None in depths:
        raise UserError(f"{name} is {shown(taps)}. Use a list of depths from 0 to {depth}, the target's layer count.")
    return cast(list[int], depths)
