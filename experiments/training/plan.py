"""Times the target and the trainer for a few steps, and works out how long a run takes and how much disk it needs."""

import shutil
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch

from drafter.train.allocator import keeping_memory
from drafter.train.examples import Example, HiddenStates
from drafter.train.trainer import BLOCK_SHARES, Diverged
from experiments.training.corpus import Corpus
from experiments.training.setup import Setup
from experiments.training.writer import TOGETHER, Writer
from spec.engine.loop import Loop
from target.base.errors import UserError
from target.parallel.group import SingleProcess
from target.step.sampling import Sampling

CORPUS_SHARE = 0.4  # of train.minutes
WORKING_SHARE = 0.88  # of them, that a run with `epochs` has for its corpus and its steps
LEAST_CONVERSATIONS = 8
MOST_STORED = 100e9  # bytes of hidden states that go to disk unasked, if they take at most half of the free space
# With the openers on SmolLM2: a prompt's tokens, those that are written for it, and an answer's share of its limit.
PROMPT, WRITTEN, ANSWERED = 165, 60, 0.8
ATTENTION = 1.15  # how much more a conversation's tokens cost than those timed here, which have next to no context
STATE_FLOATS = 3  # for each parameter, with its optimizer's


class Plan(NamedTuple):
    """A run's size. The seconds and bytes are estimates."""

    conversations: int
    stored: bool  # whether the hidden states go to disk
    corpus_seconds: float
    step_seconds: float
    corpus_bytes: int
    other_bytes: int  # the state, twice while it is replaced, and the drafter


def step_seconds(loop: Loop, requests: int, prompt: int, tokens: int) -> float:
    """Returns the quickest step of a few requests, as the first of each shape also records it."""
    vocab, times = loop.target.architecture.vocab, []
    for attempt in range(2):
        ids = torch.randint(vocab, (requests, prompt), generator=torch.Generator().manual_seed(attempt)).tolist()
        added = [loop.add(own, Sampling(max_new_tokens=tokens, ignore_eos=True)) for own in ids]
        while not all(request.finish_reason for request in added):
            began = time.monotonic()
            if len(loop.step()) == requests:
                times.append(time.monotonic() - began)
    return min(times, default=time.monotonic() - began)


@keeping_memory()
def time_trainer(setup: Setup, writer: Writer, prompt: int, answer: int) -> tuple[float, int]:
    """Returns a step's seconds on random examples, and the parameters' count. It also tries the user's classes."""
    target, taps, generator = writer.loop.target, setup.config().taps, torch.Generator().manual_seed(0)
    tokens = torch.randint(target.architecture.vocab, (prompt + answer,), generator=generator)
    states = torch.randn(len(tokens) - 1, writer.recorder.width, generator=generator).bfloat16()
    trainer = setup.trainer(HiddenStates(target, taps, taps, 0), [Example(tokens, prompt, states)])
    for _ in range(2):
        trainer.position.done, began = len(BLOCK_SHARES) - 1, time.monotonic()  # a block of about the mean length
        try:
            trainer.backward()
        except Diverged as error:
            raise UserError(
                "The loss is not finite before any training. Check train.start, and any loss or head of your own."
            ) from error
        trainer.schedule.step(0, 0)
        trainer.student.kernels.read([next(iter(trainer.student.parameters.values())).sum()])  # waits for a GPU
    return time.monotonic() - began, sum(parameter.numel() for parameter in trainer.student.parameters.values())


def make_plan(setup: Setup, writer: Writer, out: Path, seconds: float | None, reused: Corpus | None) -> Plan:
    """`seconds` are what is left of train.minutes, and `reused` is train.corpus."""
    recipe, loop, ranks = setup.recipe, writer.loop, setup.ranks.size
    prompt = round(fmean([len(ids) for ids, _ in writer.prompts] or [min(PROMPT, loop.context // 2)]))
    answer, chunk = max(2, round(ANSWERED * recipe.answer_tokens)), min(loop.prefill_chunk, loop.context - 1)
    read = ATTENTION * step_seconds(loop, 1, chunk, 1) / chunk
    written = ATTENTION * step_seconds(loop, TOGETHER, 1, min(3, loop.context - 1)) / TOGETHER
    each = 0.0 if reused else (prompt * read + (answer + (0 if writer.prompts else WRITTEN)) * written) / ranks
    share = replace(setup, recipe=replace(recipe, batch=-(-recipe.batch // ranks)), ranks=SingleProcess())
    step, parameters = time_trainer(share, writer, prompt, answer)

    conversations = len(reused.examples) if reused else recipe.conversations or 0
    if not conversations:
        assert seconds is not None
        allowed = (each + setup.epochs * step / recipe.batch) / WORKING_SHARE if setup.epochs else each / CORPUS_SHARE
        conversations = max(LEAST_CONVERSATIONS, round(seconds / allowed))
    size = 0 if reused else conversations * (prompt + answer) * writer.recorder.pool[0].nbytes
    fits = size <= min(MOST_STORED, shutil.disk_usage(out).free / 2)
    stored = recipe.states == "disk" or (recipe.states == "auto" and fits)
    if reused and not (reused.origin and set(setup.config().taps) <= set(reused.origin.taps)):
        stored = False
    if not stored:
        step += recipe.batch / ranks * (prompt + answer) * read
        size = 0 if reused else conversations * (prompt + answer) * torch.int64.itemsize
    other = parameters * (2 * STATE_FLOATS * 4 + 2) + 2 * setup.config().draft_vocab * setup.config().hidden
    return Plan(conversations, stored, conversations * each, step, size, other)


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.2g} {unit}" if seconds < 10 * size else f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} seconds"
