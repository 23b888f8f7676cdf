"""Training text that the target writes for itself, kept on disk with the hidden states that it had."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from drafter.base import Drafter, Proposal, Text
from drafter.train.examples import Example
from experiments.training.openers import opener
from spec.engine.loop import Loop
from spec.engine.request import Request
from target.batch import PAGE_SIZE, Chunk
from target.errors import UserError
from target.files import atomic, check_space
from target.kernels.reference import slots_of
from target.models.target import Target
from target.progress import progress
from target.sampling import Sampling
from target.tokenizer import Tokenizer

TOGETHER = 32  # conversations in a step
SHARD = 64  # conversations in a file; an interruption loses only the unfinished files
PROMPT_TOKENS = 72
MARK = "\ue000"  # stands for the user's words while the template is rendered

Conversation = Iterator[Request]  # each request in turn, once the one before has finished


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
    """Has the target write conversations, with continuous batching, and records their hidden states."""

    def __init__(
        self,
        target: Target,
        tokenizer: Tokenizer,
        taps: Sequence[int],
        prompts: list[list[int]],
        answer_tokens: int,
        thinking: bool | None = None,
    ) -> None:
        """The target writes the prompts too if `prompts` is empty. Its last layer's output is kept after the taps."""
        self.tokenizer, self.prompts, self.answer_tokens = tokenizer, prompts, answer_tokens
        self.thinking = thinking
        if not prompts and not (tokenizer.backend and MARK in tokenizer.render(MARK)):
            raise UserError("This target has no tokenizer to write prompts with. Give prompts=FILE with prompt_ids.")
        self.recorder = Recorder([*taps, target.architecture.depth], target.architecture.hidden)
        context = answer_tokens + max(map(len, prompts), default=4 * PROMPT_TOKENS)
        self.loop = Loop(target, tokenizer, self.recorder, context=context, batch_size=TOGETHER, share_prefixes=True)

    def converse(self, number: int, seed: int) -> Conversation:
        rng = random.Random(f"{seed} {number}")
        temperature = 0.0
        if self.prompts:
            prompt = self.prompts[number % len(self.prompts)]
            temperature = 0.0 if number < len(self.prompts) else 0.7  # a second greedy answer would add nothing
        else:
            domain, start, ending = opener(rng)
            before = self.tokenizer.render(MARK, self.thinking).partition(MARK)[0]
            stop = {"math": ["?"], "code": ["\n"], "chat": ["\n\n"]}[domain]
            sampling = Sampling(
                max_new_tokens=PROMPT_TOKENS, temperature=0.9, top_k=40, seed=rng.getrandbits(31), stop=stop
            )
            yield (turn := self.loop.add(self.tokenizer.encode(before + start), sampling))
            asked = "?" if domain == "math" and "?" in self.tokenizer.decode(turn.token_ids[-1:]) else ""
            prompt = self.tokenizer.chat((start + turn.text).rstrip() + asked + ending, self.thinking)
        sampling = Sampling(
            max_new_tokens=self.answer_tokens, temperature=temperature, top_k=40, seed=rng.getrandbits(31)
        )
        yield self.loop.add(prompt, sampling)

    def write(self, numbers: Sequence[int], seed: int) -> Iterator[tuple[int, Example]]:
        """Yields each conversation's number and example, in the order that they end."""
        pending: dict[Request, tuple[int, Conversation]] = {}
        queue = list(reversed(numbers))
        while queue or pending:
            while queue and len(pending) < TOGETHER:
                conversation = self.converse(number := queue.pop(), seed)
                pending[next(conversation)] = number, conversation
            for request in self.loop.step():
                if request.finish_reason:
                    number, conversation = pending.pop(request)
                    if following := next(conversation, None):
                        pending[following] = number, conversation
                    else:
                        yield number, self.recorder.example(request)


def shard_path(folder: Path, shard: int) -> Path:
    return folder / f"{shard:05}.safetensors"


def write_corpus(folder: Path, writer: Writer, conversations: int, seed: int, rank: int = 0, ranks: int = 1) -> None:
    """Writes this rank's share of the shards that the folder lacks."""
    mine = [number for number in range(conversations) if number // SHARD % ranks == rank]
    numbers = [number for number in mine if not shard_path(folder, number // SHARD).exists()]
    tokens = writer.answer_tokens + round(fmean([len(prompt) for prompt in writer.prompts] or [PROMPT_TOKENS]))
    size = ranks * len(numbers) * tokens * writer.recorder.pool[0].nbytes
    check_space(folder, size, "The corpus", "Free some space, or lower train.conversations.")
    open_shards: dict[int, dict[int, Example]] = {}
    with progress("Writing training text", len(mine), len(mine) - len(numbers)) as advance:
        for number, example in writer.write(numbers, seed):
            shard = number // SHARD
            examples = open_shards.setdefault(shard, {})
            examples[number] = example
            if len(examples) == min(SHARD, conversations - shard * SHARD):
                save_shard(shard_path(folder, shard), [examples[number] for number in sorted(examples)])
                del open_shards[shard]
            advance()


def save_shard(path: Path, examples: list[Example]) -> None:
    tensors = {
        "tokens": torch.cat([example.tokens for example in examples]),
        "lengths": torch.tensor([[len(example.tokens), example.prompt] for example in examples]),
        "states": torch.cat([example.states for example in examples]),
    }
    with atomic(path) as partial:
        save_file(tensors, partial, {"format_version": "1"})


def read_corpus(folder: Path) -> list[Example]:
    """Returns the examples of every shard, with their states mapped from disk rather than read."""
    examples: list[Example] = []
    for path in sorted(folder.glob("[0-9]*.safetensors")):
        shard = load_file(path)
        lengths, prompts = shard["lengths"].T.tolist()
        states = shard["states"].split([length - 1 for length in lengths])
        examples += map(Example, shard["tokens"].split(lengths), prompts, states)
    return examples
