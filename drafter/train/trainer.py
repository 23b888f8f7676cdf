"""Trains any student on examples of its target's own text."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from drafter.train.examples import Blocks, Example, HiddenStates, labels_of
from drafter.train.loss import Drafts, Loss, draft_weights, weighted_mean
from drafter.train.optimizer import optimizers_for
from drafter.train.recipe import Recipe
from drafter.train.schedule import Schedule
from drafter.train.state import Position, read_state, write_state
from drafter.train.student import Outputs, Student
from drafter.train.vocabulary import Scored
from target.base.errors import UserError
from target.models.architecture import stored_ends
from target.parallel.group import SingleProcess

# The drafts that successive steps train, as shares of the block. Early drafts decide most of the accepted length,
# and with causal layers a short block costs less.
BLOCK_SHARES = (0.3, 0.45, 1.0, 0.3, 0.45, 0.6)
MOST_ANCHORS = 256  # in one pass over a held-out answer


class Diverged(UserError):
    """The loss or a gradient has stopped being finite."""


class Pass(NamedTuple):
    """The outputs of a teacher-forced pass, with what they are judged by. Each is [blocks, k, ...]."""

    outputs: Outputs
    labels: Tensor  # among the scored columns, or -1
    supervised: Tensor
    answers: Tensor  # [rows, hidden]: the target's last layer on the answers
    rows: Tensor  # the one of those that gave each label


def rounds_along(runs: list[int]) -> int:
    """Returns how many rounds a text takes, given the drafts accepted at each of its anchors."""
    at = rounds = 0
    while at < len(runs):
        at, rounds = at + 1 + runs[at], rounds + 1
    return rounds


def run_pass(
    student: Student, states: HiddenStates, chosen: Sequence[tuple[Example, Tensor]], k: int, scored: Scored
) -> Pass:
    """Runs k drafts from each of the `chosen` examples' anchors."""
    ops, batch, tokens, supervised, rows, answers = student.kernels, [], [], [], [], list[Tensor]()
    for example, anchors in chosen:
        taps, last = states(example)
        positions, carries = labels_of(example.tokens, torch.arange(len(example.tokens)) >= example.prompt, anchors, k)
        batch.append(Blocks(ops.put(taps[: int(anchors.max())]).to(ops.dtype), anchors, example.tokens))
        tokens.append(example.tokens[torch.cat([anchors[:, None], positions], 1)])
        supervised.append(carries)
        rows.append(sum(map(len, answers)) + positions - 1 - example.prompt)
        answers.append(last[example.prompt :])
    labels = ops.put(student.vocabulary.columns_of((blocks := torch.cat(tokens))[:, 1:], scored))
    outputs = student.run(batch, blocks, scored.columns, labels)
    return Pass(outputs, labels, ops.put(torch.cat(supervised)), torch.cat(answers), ops.put(torch.cat(rows)))


@torch.no_grad()
def count_rounds(student: Student, states: HiddenStates, example: Example) -> int:
    """Returns how many greedy rounds of the whole block an example's answer takes."""
    runs = []
    for anchors in torch.tensor(example.anchors).split(MOST_ANCHORS):
        outputs, labels, supervised, *_ = run_pass(
            student, states, [(example, anchors)], student.config.block, Scored()
        )
        choices = outputs.logits.argmax(-1) if outputs.choices is None else outputs.choices
        runs += ((choices == labels) & supervised).cumprod(1).sum(1).tolist()
    return rounds_along(runs)


class Trainer:
    """Trains a drafter step by step.

    A step's batch depends only on the recipe, the examples and its number, so a resumed run equals an unbroken one.
    """

    def __init__(
        self,
        student: Student,
        states: HiddenStates,
        examples: Sequence[Example],
        recipe: Recipe,
        loss: Loss,
        group: SingleProcess,
        sizes: Mapping[str, float],
    ) -> None:
        """`sizes` are those of any parameters that are not near 1."""
        self.student, self.states, self.examples, self.recipe = student, states, examples, recipe
        self.loss, self.group, self.position, self.latest = loss, group, Position(), math.nan
        ops, target = student.kernels, states.target
        head = stored_ends(target.checkpoint, target.architecture)[1].read_rows(student.vocabulary.ids.numpy()).float()
        self.cap = target.architecture.logit_cap  # under which a shift of all the logits is no longer harmless
        self.target_head = ops.put((head if self.cap else head - head.mean(0)).to(ops.dtype))
        self.optimizers = optimizers_for(student, recipe.optimizer, recipe.lr, sizes)
        self.schedule = Schedule(self.optimizers)

    @property
    def done(self) -> int:
        return self.position.done

    def _batch(self, rng: random.Random) -> Iterator[tuple[Example, Tensor]]:
        recipe, count = self.recipe, len(self.examples)
        places = range(self.done * recipe.batch, (self.done + 1) * recipe.batch)
        epochs = {place // count for place in places}
        orders = {epoch: random.Random(f"{recipe.seed} epoch {epoch}").sample(range(count), count) for epoch in epochs}
        for place in places:
            example = self.examples[orders[place // count][place % count]]
            yield example, torch.tensor(rng.sample(example.anchors, min(recipe.anchors, len(example.anchors))))

    def _drafts(self, done: Pass, scored: Scored) -> Drafts:
        ops, (logits, confidence, *_) = self.student.kernels, done.outputs
        normed = ops.put(self.states.target.normed(done.answers.float())).to(ops.dtype)
        theirs = normed @ self.target_head[scored.columns].T
        theirs = ops.tanh(theirs, self.cap) if self.cap else theirs
        if scored.offsets is not None:
            logits, theirs = logits + ops.put(scored.offsets), theirs + ops.put(scored.offsets)
        p = theirs.float().softmax(-1).index_select(0, done.rows.flatten()).view(logits.shape)
        return Drafts(logits.float(), p, done.labels, None if confidence is None else confidence.float())

    def backward(self) -> None:
        """Backpropagates the next batch. The ranks split it, and all get the whole gradient."""
        student, rng = self.student, random.Random(f"{self.recipe.seed} step {self.done}")
        chosen, share = [*self._batch(rng)], BLOCK_SHARES[self.done % len(BLOCK_SHARES)] if student.prefixes else 1
        scored = student.vocabulary.choose([example for example, _ in chosen], self.recipe.scored, rng)
        mine, k = chosen[self.group.rank :: self.group.size], max(1, round(share * student.config.block))
        done = run_pass(student, self.states, mine, k, scored)
        losses = student.losses(self.loss, self._drafts(done, scored), done.outputs, done.supervised)
        loss = weighted_mean(losses, done.supervised)
        loss.backward()
        for parameter in student.parameters.values():  # a user's loss or head may leave some out
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        weight = draft_weights(done.supervised).sum()
        self.latest = self._average(loss.detach(), weight) if self.group.size > 1 else loss.item()
        if not math.isfinite(self.latest + float(torch.nn.utils.clip_grad_norm_(student.parameters.values(), 1.0))):
            raise Diverged(f"The loss stopped being finite at step {self.done + 1}.")

    def _average(self, loss: Tensor, weight: Tensor) -> float:
        """Averages the gradients and the loss by weight, as the ranks supervise unequal numbers of drafts."""
        gradients = [p.grad for p in self.student.parameters.values() if p.grad is not None]
        together = torch.cat([*(gradient.flatten() for gradient in gradients), loss[None], loss.new_ones(1)]) * weight
        self.group.all_reduce(together)
        *parts, whole, _ = (together / together[-1]).split([*(gradient.numel() for gradient in gradients), 1, 1])
        for gradient, part in zip(gradients, parts, strict=True):
            gradient.copy_(part.view_as(gradient))
        return whole.item()

    def update(self, begins: float, ends: float) -> None:
        """Applies the gradients, in a step that begins and ends at these shares of the run."""
        self.schedule.step(begins, ends)
        self.position.losses.append(self.latest)
        self.position.done += 1

    def save_state(self, path: Path) -> None:
        write_state(path, self.position, self.student.parameters, self.optimizers)

    def load_state(self, path: Path) -> None:
        self.position = read_state(path, self.student.parameters, self.optimizers)
