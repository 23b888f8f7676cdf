"""The block-K verify loop. With no drafter it is the baseline."""

import operator
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from drafter.base import Drafter, Proposal
from spec import verify
from spec.backlog import Backlog, rows_of
from spec.costs import Profile, identity_of
from spec.logprobs import Logprob, score
from spec.pages import Pages, pool_size
from spec.penalties import penalise
from spec.policy import Auto, Fixed
from spec.request import Request, Round, Seconds
from spec.roster import Roster
from spec.scheduler import Scheduler, Steady
from target.batch import Batch, Chunk, lay_out
from target.capture import captured
from target.errors import TooLong, UserError, check_least
from target.models.target import Target
from target.padding import pad_rows, padded
from target.sampling import Sampling, Stream
from target.tokenizer import Tokenizer

DEFAULT_CONTEXT, DEFAULT_BATCH = 8192, 8

Verified = tuple[Tensor | None, Tensor | None, Tensor | None]  # logits, taps and samples


class Loop:
    def __init__(
        self,
        target: Target,
        tokenizer: Tokenizer,
        drafter: Drafter | None = None,
        policy: Fixed | None = None,
        *,
        context: int | None = None,
        batch_size: int = DEFAULT_BATCH,
        prefill_chunk: int | None = None,
        cache_tokens: int | None = None,
        share_prefixes: bool = False,
    ) -> None:
        check_least("context", context, 2)
        check_least("batch_size", batch_size, 1)
        check_least("prefill_chunk", prefill_chunk, 1)
        self.target, self.tokenizer, self.drafter, self.policy = target, tokenizer, drafter, policy or Fixed()
        self.context = min(context or DEFAULT_CONTEXT, target.architecture.context)
        self.batch_size, self.share_prefixes = batch_size, share_prefixes
        self.prefill_chunk = prefill_chunk or target.kernels.prefill_chunk
        self.verify_rows = batch_size * (1 + (drafter.block if drafter else 0))  # the most in a step
        self.cache_tokens, scratch = cache_tokens, drafter.scratch if drafter else 0
        pages = pool_size(self.context, scratch, batch_size, cache_tokens)
        self.pages, self.cache = Pages(pages, drafter.lookahead if drafter else 0), target.allocate(pages)
        if drafter:
            self.policy.check(drafter)
            if not all(0 <= tap <= target.architecture.depth for tap in drafter.taps):
                raise UserError(f"The drafter taps {drafter.taps}. Use depths from 0 to {target.architecture.depth}.")
            drafter.allocate(pages)
        self.backlog = Backlog(drafter) if drafter else None
        round_slots = max(drafter.block, scratch) if drafter else 0
        self.roster = Roster(self.pages, self.backlog, batch_size, round_slots, self.context + scratch, share_prefixes)
        self.waiting, self.running = self.roster.waiting, self.roster.running
        self.unbilled = 0.0  # seconds that the last step spent after its clock was read, which count in the next
        self.forward = captured(target.relay, self._forward)

    @property
    def k(self) -> int:
        """The most drafts in a round."""
        return self.policy.most(self.drafter.block) if self.drafter else 0

    @cached_property
    def scheduler(self) -> Scheduler:
        return Scheduler(Profile(identity_of(self.target)))

    def check(self, prompt_ids: Sequence[int], sampling: Sampling) -> None:
        vocab, window = self.target.architecture.vocab, self.target.architecture.context
        if not len(prompt_ids):
            raise UserError("The prompt is empty. Give at least one token.")
        for setting, ids in (("prompt_ids", prompt_ids), ("stop_ids", sampling.stop_ids)):
            if outside := [token for token in ids if not 0 <= token < vocab]:
                raise UserError(f"{setting} holds {outside[0]}, which this model lacks. Its ids are 0 to {vocab - 1}.")
        if len(prompt_ids) >= self.context:
            more = f", or raise `context` (at most {window})" if self.context < window else ""
            raise TooLong(
                f"The prompt has {len(prompt_ids)} tokens, which leaves no room in a context of {self.context}. "
                f"Shorten it{more}."
            )
        if sampling.stop and not self.tokenizer.backend:
            raise UserError("`stop` needs a tokenizer, and this checkpoint has none. Use stop_ids.")

    def add(self, prompt_ids: Sequence[int], sampling: Sampling | None = None) -> Request:
        """Queues a prompt. The returned request fills up as `step` is called."""
        sampling = sampling or Sampling()
        ids = [operator.index(token) for token in prompt_ids]
        self.check(ids, sampling)
        request = Request(ids, sampling, self.tokenizer, self.context)
        if sampling.max_new_tokens:
            self.waiting.append(request)
        else:
            request.finish("length")
        return request

    def abort(self, request: Request) -> None:
        if request in self.waiting:
            self.waiting.remove(request)
        elif request in self.running:
            self.roster.retire(request)
            self.target.check_cache()
        if not request.finish_reason:
            request.finish("abort")

    def step(self, only: Request | None = None) -> list[Request]:
        """A round for each decoding request and a chunk of the waiting prompts. Returns the requests that advanced.

        Given `only`, the others wait. Requests change only after every model call has succeeded: cache rows past
        `consumed` mean nothing.
        """
        began = perf_counter() - self.unbilled
        if self.cache_tokens:  # otherwise every request can fill its context
            self.roster.make_room()
        self.roster.admit()
        active = [request for request in self.running if only in (None, request)]
        if not active:
            return []
        ready = self._ready(active)
        planner, depth = self._plan(ready)
        drafting = perf_counter()
        proposals = self._propose(ready, depth)
        drafted = perf_counter()
        lengths = planner.lengths(proposals) if proposals else []
        drafts = {r: p.tokens[: min(length, depth)] for (r, p), length in zip(proposals.items(), lengths, strict=True)}
        requests, chunks = self._schedule(active, drafts)
        dice = self._dice(requests, chunks)
        fields = lay_out(chunks, self.batch_size if len(chunks) > 1 else 1)
        verifying = perf_counter()
        logits, taps, sampled = self.run_target(fields, dice)
        self.target.kernels.wait()
        verified = perf_counter()

        unpenalised = self._unpenalised(requests, chunks, logits)
        if logits is not None and any([request.sampling.penalised for request in requests]):
            sampled = self._penalise(requests, chunks, logits, dice)
        outcomes = self._accept(requests, chunks, proposals, logits, sampled)
        scores = [
            score(unpenalised[request], outcome, request.sampling.logprobs or 0) if request in unpenalised else []
            for request, outcome in zip(requests, outcomes, strict=True)
        ]
        observing = perf_counter()
        alone = len(ready) == len(requests)  # with no prompt, and no request past the drafter's window
        self._observe(requests, chunks, outcomes, taps, hold=planner.paused and alone)
        observed = perf_counter()

        rounds = [self._commit(*entry) for entry in zip(requests, chunks, outcomes, scores, strict=True)]
        parts = drafted - drafting, verified - verifying, observed - observing
        seconds = Seconds(*parts, (ended := perf_counter()) - began - sum(parts))
        for request, round in zip(requests, rounds, strict=True):
            if round:
                request.rounds.append(Round(*round, seconds))
        planner.learn(proposals, seconds if alone else None)
        self.unbilled = perf_counter() - ended
        return requests

    def _commit(
        self, request: Request, chunk: Chunk, outcome: list[int], scores: list[Logprob]
    ) -> tuple[list[int], int, int] | None:
        """Returns the round's draft, accepted count and length. A chunk of the prompt is no round."""
        decoding = request.decoding
        taken = request.commit(outcome, scores)
        request.consumed += taken if decoding else len(chunk.tokens)
        if request.finish_reason or not decoding:
            self.roster.publish(request)
        if request.finish_reason:
            self.roster.retire(request)
            self.target.check_cache()
        # A round that the budget cuts short counts in full, as in the paper.
        length = taken if request.finish_reason == "stop" else len(outcome)
        return (list(chunk.tokens[1:]), min(len(outcome) - 1, length), length) if decoding else None

    def _ready(self, active: list[Request]) -> list[Request]:
        """The requests that the drafter can draft for."""
        if not self.drafter or not self.k:
            return []
        last = self.drafter.context - self.drafter.scratch
        return [request for request in active if request.decoding and request.consumed <= last]

    def _plan(self, ready: list[Request]) -> tuple[Scheduler | Steady, int]:
        """Who applies the policy in this step, and how many drafts it asks for."""
        planner = self.scheduler if ready and isinstance(self.policy, Auto) else Steady(self.policy)
        return planner, planner.depth(ready, self.k) if ready else 0

    def _propose(self, ready: list[Request], depth: int) -> dict[Request, Proposal]:
        if not (self.drafter and self.backlog and depth):
            return {}
        self.backlog.flush()
        for request in ready:
            self.pages.grow(request.pages, request.consumed + self.drafter.scratch)
        return dict(zip(ready, self.drafter.propose(ready, depth), strict=True))

    def _schedule(self, active: list[Request], drafts: dict[Request, list[int]]) -> tuple[list[Request], list[Chunk]]:
        requests, chunks, budget = [], [], self.prefill_chunk
        for request in active:
            start = request.consumed
            if request.decoding:
                draft = drafts.get(request, [])[: self.context - len(request.tokens) - 1]
                if not all(0 <= token < self.target.architecture.vocab for token in draft):
                    raise UserError(f"The drafter proposed {draft}, outside the target's vocabulary.")
                tokens, logits = [request.tokens[-1], *draft], 1 + len(draft)
            elif budget:
                tokens = request.tokens[start : start + budget]
                budget, logits = budget - len(tokens), int(start + len(tokens) == len(request.tokens))
            else:
                continue
            self.pages.grow(request.pages, start + len(tokens))
            requests.append(request)
            chunks.append(Chunk(tokens, start, request.pages, logits))
        return requests, chunks

    @staticmethod
    def _dice(requests: list[Request], chunks: list[Chunk]) -> tuple[np.ndarray, np.ndarray]:
        """The filters and the noise key of each row that samples. The key is for the position that it predicts."""
        filters, keys = [], []
        for request, chunk in zip(requests, chunks, strict=True):
            sampling, stop = request.sampling, chunk.start + len(chunk.tokens) + 1
            filters += [sampling.filters] * chunk.logits
            keys += [0 if sampling.greedy else sampling.key(Stream.TARGET, p) for p in range(stop - chunk.logits, stop)]
        return np.array(filters, np.float32).reshape(-1, 3), np.array(keys, np.int64)

    def run_target(self, fields: Sequence[np.ndarray], dice: Sequence[np.ndarray]) -> Verified:
        """On a GPU the rows are padded, and their count alone decides the step's shape."""
        if not self.target.relay.pads:
            return self.forward(*fields, *dice)
        (*by_row, logit_rows), rows = fields, len(fields[0])
        by_row, wanted = pad_rows(by_row), len(logit_rows)
        sampling = (padded(field, min(len(by_row[0]), self.verify_rows)) for field in (logit_rows, *dice))
        logits, taps, sampled = self.forward(*by_row, *sampling)
        assert logits is not None and sampled is not None
        taps = None if taps is None else taps[:rows]
        return (logits[:wanted], taps, sampled[:wanted]) if wanted else (None, taps, None)

    def _forward(self, *inputs: Tensor) -> Verified:
        *batch, filters, keys = inputs
        logits, taps = self.target.forward(Batch(*batch), self.cache, self.drafter.taps if self.drafter else ())
        return logits, taps, None if logits is None else self.target.kernels.sample(logits, filters, keys)

    @staticmethod
    def _unpenalised(requests: list[Request], chunks: list[Chunk], logits: Tensor | None) -> dict[Request, np.ndarray]:
        """A copy of the logits of each request that keeps log-probabilities."""
        copies, row = {}, 0
        for request, chunk in zip(requests, chunks, strict=True):
            if logits is not None and request.sampling.logprobs is not None:
                copies[request] = logits[row : row + chunk.logits].cpu().numpy().copy()
            row += chunk.logits
        return copies

    def _penalise(
        self, requests: list[Request], chunks: list[Chunk], logits: Tensor, dice: Sequence[np.ndarray]
    ) -> Tensor:
        """Samples again. Penalties stay out of the recorded step, whose shapes would otherwise follow the text."""
        ops, row = self.target.kernels, 0
        for request, chunk in zip(requests, chunks, strict=True):
            if chunk.logits and request.sampling.penalised:
                penalise(logits[row:], request, chunk.tokens[1:] if request.decoding else (), ops)
            row += chunk.logits
        return ops.sample(logits, *(ops.put(torch.from_numpy(array)) for array in dice))

    def _accept(
        self,
        requests: list[Request],
        chunks: list[Chunk],
        proposals: dict[Request, Proposal],
        logits: Tensor | None,
        sampled: Tensor | None,
    ) -> list[list[int]]:
        """What each chunk adds to its request, from one read of the device. An unfinished prompt adds none."""
        if logits is None or sampled is None:
            return [[] for _ in requests]
        ops, tested = self.target.kernels, {}
        drafts = [list(chunk.tokens[1:]) * request.decoding for request, chunk in zip(requests, chunks, strict=True)]
        starts = list(accumulate((chunk.logits for chunk in chunks), initial=0))
        for request, chunk, draft, row in zip(requests, chunks, drafts, starts, strict=False):
            if draft and request.sampling.rejects:
                q = proposals[request].probabilities
                tested[row] = verify.ratio(draft, logits[row:], q, request.sampling, chunk.start + 1, ops)
        samples, *verdicts = ops.read([sampled, *tested.values()])
        for row, verdict in zip(tested, verdicts, strict=True):
            samples[row : row + len(verdict)] = verdict
        return [verify.match(draft, samples[a:b]) for draft, (a, b) in zip(drafts, pairwise(starts), strict=True)]

    def _observe(
        self, requests: list[Request], chunks: list[Chunk], outcomes: list[list[int]], taps: Tensor | None, hold: bool
    ) -> None:
        if not self.backlog:
            return
        if self.backlog.full or not hold:
            self.backlog.flush()
        if hold:
            return self.backlog.hold(requests, taps)
        rows: list[int] = []
        kept, following, row = [], [], 0
        for request, chunk, outcome in zip(requests, chunks, outcomes, strict=True):
            count = len(outcome) if request.decoding else len(chunk.tokens)
            kept.append(Chunk(chunk.tokens[:count], chunk.start, chunk.pages))
            following += request.tokens[chunk.start + 1 : chunk.start + 1 + count] + outcome
            rows += range(row, row + count)
            row += len(chunk.tokens)
        self.backlog.observe(kept, None if taps is None else rows_of(taps, rows), following)
