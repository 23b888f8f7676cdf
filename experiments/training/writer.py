"""Has the target write conversations for itself, and records the hidden states that it has on them."""

import random
from collections.abc import Generator, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from drafter.adapt.tokens import MARK
from drafter.base import Drafter, Proposal, Text
from drafter.train.examples import Example
from experiments.training.openers import DOMAINS, choose_domain, opener, passage_opener
from spec.engine.loop import Loop
from spec.engine.request import Request
from target.base.errors import UserError
from target.kernels.reference.deepseek import slots_of
from target.models.target import Target
from target.step.batch import PAGE_SIZE, Chunk
from target.step.sampling import Sampling
from target.text.tokenizer import Tokenizer

TOGETHER = 32  # conversations in a step
PROMPT_TOKENS, PASSAGE_TOKENS = 72, 200  # the most that the target writes into a prompt, and into a passage
LONGEST_PROMPT = 1280
# Each run of conversations draws on passages of its own. The first run is held out, so training sees none of those.
RUN, RUN_PASSAGES = 128, 24

Prompts = Sequence[tuple[list[int], str]]  # each with its domain
Conversation = Generator[Request, None, tuple[Request, str]]  # yields what it waits for; returns its answer and domain


class Recorder(Drafter):
    """A drafter that drafts nothing, and keeps every committed row's taps in its slot."""

    block = 0

    def __init__(self, taps: Sequence[int], hidden: int) -> None:
        self.taps, self.width = taps, len(taps) * hidden

    def allocate(self, pages: int) -> None:
        self.pool = torch.empty(pages * PAGE_SIZE, self.width, dtype=torch.bfloat16)

    def observe(self, chunks: Sequence[Chunk], taps: Tensor | None, next_tokens: Sequence[int]) -> None:
        assert taps is not None
        slots = [slots_of(torch.tensor(c.pages), torch.arange(c.start, c.start + len(c.tokens))) for c in chunks]
        self.pool[torch.cat(slots)] = taps.bfloat16()

    def propose(self, texts: Sequence[Text], k: int) -> list[Proposal]:
        return [Proposal([]) for _ in texts]

    def example(self, request: Request) -> Example:
        """Returns a request's tokens and taps. Call it before the next step, which may reuse the request's pages."""
        states = self.pool[slots_of(torch.tensor(request.pages), torch.arange(request.consumed))]
        return Example(torch.tensor(request.tokens), len(request.prompt_ids), states)


class Writer:
    """Writes conversations with continuous batching. Each depends only on its number and the seed."""

    def __init__(
        self,
        target: Target,
        tokenizer: Tokenizer,
        taps: Sequence[int],
        prompts: Prompts,
        domains: Sequence[str],
        answer_tokens: int,
        seed: int,
        thinking: bool | None,
    ) -> None:
        """With no `prompts`, the target writes its own, in `domains`."""
        self.tokenizer, self.prompts, self.domains = tokenizer, prompts, domains
        self.answer_tokens, self.seed, self.thinking = answer_tokens, seed, thinking
        if not prompts and not (tokenizer.backend and MARK in tokenizer.render(MARK)):
            raise UserError("This target has no tokenizer to write prompts with. Give prompts=FILE with prompt_ids.")
        self.recorder = Recorder([*taps, target.architecture.last_tap], target.architecture.hidden)
        context = answer_tokens + max((len(ids) for ids, _ in prompts), default=LONGEST_PROMPT)
        self.loop = Loop(target, tokenizer, self.recorder, context=context, batch_size=TOGETHER, share_prefixes=True)
        self.passages: dict[str, tuple[str, Request]] = {}

    def _add(self, ids: list[int], tokens: int, temperature: float, rng: random.Random, **more: object) -> Request:
        """Queues a prompt. One that we wrote loses its start if the target's context is short."""
        ids = ids if self.prompts else ids[-max(self.loop.context - tokens, self.loop.context // 2) :]
        options = {"max_new_tokens": tokens, "temperature": temperature, "top_k": 40, "seed": rng.getrandbits(31)}
        return self.loop.add(ids, Sampling(**options | more))  # type: ignore[arg-type]

    def _passage(self, name: str) -> tuple[str, Request]:
        if name not in self.passages:
            start = passage_opener(rng := random.Random(f"{self.seed} passage {name}"))
            self.passages[name] = start, self._add(self.tokenizer.encode(start), PASSAGE_TOKENS, 0.9, rng, top_k=100)
        return self.passages[name]

    def _prompt(self, number: int, domain_name: str, rng: random.Random) -> Generator[Request, None, str]:
        domain, passages = DOMAINS[domain_name], []
        for index in rng.sample(range(RUN_PASSAGES), rng.choice(domain.passages)):
            start, request = self._passage(f"{number // RUN} {index}")
            yield request
            passages.append((start + (request.text[: request.text.rfind(".") + 1] or request.text)).strip())
        start, ending = opener(rng, domain, passages)
        if ending is None:
            return start
        before = self.tokenizer.render(MARK, self.thinking).partition(MARK)[0]
        yield (turn := self._add(self.tokenizer.encode(before + start), PROMPT_TOKENS, 0.9, rng, stop=[domain.stop]))
        stopped = domain.stop.strip() if domain.stop in self.tokenizer.decode(turn.token_ids[-1:]) else ""
        return (start + turn.text).rstrip() + stopped + ending

    def converse(self, number: int) -> Conversation:
        rng, temperature = random.Random(f"{self.seed} {number}"), 0.0
        if self.prompts:
            prompt, domain = self.prompts[number % len(self.prompts)]
            temperature = 0.0 if number < len(self.prompts) else 0.7  # a second greedy answer would add nothing
        else:
            domain = choose_domain(rng, self.domains)
            prompt = self.tokenizer.chat((yield from self._prompt(number, domain, rng)), self.thinking)
        yield (answer := self._add(prompt, self.answer_tokens, temperature, rng))
        return answer, domain

    def write(self, numbers: Iterable[int]) -> Iterator[tuple[int, Example]]:
        """Yields each conversation's number and example, in the order that they end."""
        queue, waiting = iter(numbers), list[tuple[int, Conversation, Request | None]]()
        while True:
            while len(waiting) < TOGETHER and (number := next(queue, None)) is not None:
                waiting.append((number, self.converse(number), None))
            if not waiting:
                return
            before, waiting = waiting, []
            for number, conversation, request in before:
                try:
                    while request is None or request.finish_reason:
                        request = next(conversation)
                    waiting.append((number, conversation, request))
                except StopIteration as end:
                    answer, domain = end.value
                    yield number, self.recorder.example(answer)._replace(domain=domain)
            if waiting:
                self.loop.step()
