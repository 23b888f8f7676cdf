"""The block-K verify loop. With no drafter it is the baseline."""

import operator
from collections import deque
from collections.abc import Sequence
from itertools import accumulate, pairwise
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from drafter.base import Drafter, Proposal
from spec import verify
from spec.pages import Pages, pages_for
from spec.policy import Fixed
from spec.request import Request, Round, Seconds
from target.batch import PAGE_SIZE, Batch, Chunk, lay_out
from target.capture import Captured
from target.errors import UserError, check_least
from target.models.target import Target
from target.sampling import Sampling, Stream
from target.tokenizer import Tokenizer

DEFAULT_CONTEXT, DEFAULT_BATCH, DEFAULT_CHUNK = 8192, 8, 128
NO_DRAFT = Proposal([])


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
        prefill_chunk: int = DEFAULT_CHUNK,
        share_prefixes: bool = False,
    ) -> None:
        check_least("context", context, 2)
        check_least("batch_size", batch_size, 1)
        check_least("prefill_chunk", prefill_chunk, 1)
        self.target, self.tokenizer, self.drafter, self.policy = target, tokenizer, drafter, policy or Fixed()
        self.context = min(context or DEFAULT_CONTEXT, target.architecture.context)
        self.batch_size, self.prefill_chunk, self.share_prefixes = batch_size, prefill_chunk, share_prefixes
        # Every running request can grow to the full context, so none ever waits for a page.
        pages = batch_size * pages_for(self.context + (drafter.scratch if drafter else 0))
        self.pages, self.cache = Pages(pages, drafter.lookahead if drafter else 0), target.allocate(pages)
        if drafter:
            self.policy.check(drafter)
            if not all(0 <= tap <= target.architecture.depth for tap in drafter.taps):
                raise UserError(f"The drafter taps {drafter.taps}. Use depths from 0 to {target.architecture.depth}.")
            drafter.allocate(pages)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.forward = Captured(target.relay, self._forward)

    @property
    def k(self) -> int:
        """The most drafts in a round."""
        return self.policy.most(self.drafter.block) if self.drafter else 0

    def check(self, prompt_ids: Sequence[int], sampling: Sampling) -> None:
        vocab, window = self.target.architecture.vocab, self.target.architecture.context
        if not len(prompt_ids):
            raise UserError("The prompt is empty. Give at least one token.")
        for setting, ids in (("prompt_ids", prompt_ids), ("stop_ids", sampling.stop_ids)):
            if outside := [token for token in ids if not 0 <= token < vocab]:
                raise UserError(f"{setting} holds {outside[0]}, which this model lacks. Its ids are 0 to {vocab - 1}.")
        if len(prompt_ids) >= self.context:
            more = f", or raise `context` (at most {window})" if self.context < window else ""
            raise UserError(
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
            self._retire(request)
        if not request.finish_reason:
            request.finish("abort")

    def step(self, only: Request | None = None) -> list[Request]:
        """A round for each decoding request and a chunk of the waiting prompts. Returns the requests that advanced.

        Given `only`, the others wait. Requests change only after every model call has succeeded: cache rows past
        `consumed` mean nothing.
        """
        began = perf_counter()
        self._admit()
        active = [request for request in self.running if only in (None, request)]
        if not active:
            return []
        drafting = perf_counter()
        proposals = self._propose(active)
        drafted = perf_counter()
        requests, chunks = self._schedule(active, proposals)
        inputs = (*lay_out(chunks), *self._dice(requests, chunks))
        verifying = perf_counter()
        logits, taps, sampled = self.forward(*inputs)
        self.target.kernels.wait()
        verified = perf_counter()

        outcomes = self._accept(requests, chunks, proposals, logits, sampled)
        observing = perf_counter()
        self._observe(requests, chunks, outcomes, taps)
        observed = perf_counter()

        rounds = [self._commit(*entry) for entry in zip(requests, chunks, outcomes, strict=True)]
        parts = drafted - drafting, verified - verifying, observed - observing
        seconds = Seconds(*parts, perf_counter() - began - sum(parts))
        for request, round in zip(requests, rounds, strict=True):
            if round:
                request.rounds.append(Round(*round, seconds))
        return requests

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.batch_size:
            request = self.waiting.popleft()
            if self.share_prefixes:  # the last token is always run, for its logits
                request.pages = self.pages.share(request.tokens[: len(request.tokens) - 1 + self.pages.lookahead])
                request.consumed = request.shared = len(request.pages) * PAGE_SIZE
            self.running.append(request)

    def _commit(self, request: Request, chunk: Chunk, outcome: list[int]) -> tuple[list[int], int, int] | None:
        """Returns the round's draft, accepted count and length. A chunk of the prompt is no round."""
        decoding = request.decoding
        taken = request.commit(outcome)
        request.consumed += taken if decoding else len(chunk.tokens)
        if self.share_prefixes and (request.finish_reason or not decoding):
            self.pages.publish(request.pages, request.tokens[: request.consumed + self.pages.lookahead])
        if request.finish_reason:
            self._retire(request)
        # A round that the budget cuts short counts in full, as in the paper.
        length = taken if request.finish_reason == "stop" else len(outcome)
        return (list(chunk.tokens[1:]), min(len(outcome) - 1, length), length) if decoding else None

    def _retire(self, request: Request) -> None:
        self.running.remove(request)
        self.pages.release(request.pages)

    def _propose(self, active: list[Request]) -> dict[Request, Proposal]:
        if not self.drafter or not self.k:
            return {}
        scratch = self.drafter.scratch
        ready = [r for r in active if r.decoding and r.consumed + scratch <= self.drafter.context]
        for request in ready:
            self.pages.grow(request.pages, request.consumed + scratch)
        return dict(zip(ready, self.drafter.propose(ready, self.k), strict=True)) if ready else {}

    def _schedule(self, active: list[Request], proposals: dict[Request, Proposal]) -> tuple[list[Request], list[Chunk]]:
        requests, chunks, budget = [], [], self.prefill_chunk
        for request in active:
            start = request.consumed
            if request.decoding:
                proposal = proposals.get(request, NO_DRAFT)
                room = self.context - len(request.tokens) - 1
                draft = proposal.tokens[: min(self.policy.length(proposal), self.k, room)]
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
        return np.array(filters, np.float32), np.array(keys, np.int64)

    def _forward(self, *inputs: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        *batch, filters, keys = inputs
        logits, taps = self.target.forward(Batch(*batch), self.cache, self.drafter.taps if self.drafter else ())
        return logits, taps, None if logits is None else self.target.kernels.sample(logits, filters, keys)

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
            if draft and request.sampling.rule == "ratio" and not request.sampling.greedy:
                q = proposals[request].probabilities
                tested[row] = verify.ratio(draft, logits[row:], q, request.sampling, chunk.start + 1, ops)
        samples, *verdicts = ops.read([sampled, *tested.values()])
        for row, verdict in zip(tested, verdicts, strict=True):
            samples[row : row + len(verdict)] = verdict
        return [verify.match(draft, samples[a:b]) for draft, (a, b) in zip(drafts, pairwise(starts), strict=True)]

    def _observe(
        self, requests: list[Request], chunks: list[Chunk], outcomes: list[list[int]], taps: Tensor | None
    ) -> None:
        if not self.drafter:
            return
        kept, rows, following, row = [], [], [], 0
        for request, chunk, outcome in zip(requests, chunks, outcomes, strict=True):
            count = len(outcome) if request.decoding else len(chunk.tokens)
            kept.append(Chunk(chunk.tokens[:count], chunk.start, chunk.pages))
            following += request.tokens[chunk.start + 1 : chunk.start + 1 + count] + outcome
            rows.append(slice(row, row + count))
            row += len(chunk.tokens)
        if taps is not None:
            taps = taps[rows[0]] if len(rows) == 1 else torch.cat([taps[span] for span in rows])
            taps = taps if self.drafter.on_device else taps.cpu()
        self.drafter.observe(kept, taps, following)
