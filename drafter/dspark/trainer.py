"""Trains a DSpark drafter on examples of its target's own text."""

import math
import random
from dataclasses import asdict, replace
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from drafter.dspark.formats import as_speculators
from drafter.dspark.heads import Chain, Link
from drafter.dspark.loss import Blocks, block_loss, draft_weights, labels_of, teacher_force
from drafter.dspark.model import Backbone
from drafter.dspark.recipe import Recipe, read_start
from drafter.dspark.student import ALL, W1, W2, Student
from drafter.train.examples import Example
from drafter.train.optimizer import Muon
from drafter.train.schedule import Schedule
from drafter.train.state import read_state, write_state
from drafter.trained import draft_ids
from target.checkpoint.hf import WEIGHTS
from target.checkpoint.loader import Loader
from target.errors import UserError
from target.files import atomic, write_json
from target.kernels.reference import Kernels
from target.models.decoder import stored_ends
from target.models.target import Target
from target.parallel.group import SingleProcess

WEIGHT_DECAY = 0.05
# The drafts that successive steps train, as shares of the block. Early drafts decide most of the accepted length,
# and with causal layers a short block costs less.
BLOCK_SHARES = (0.3, 0.45, 1.0, 0.3, 0.45, 0.6)
COMMON_SHARE = 0.7  # the share of `train.scored` that goes to the commonest tokens


class Scored(NamedTuple):
    """The part of the draft vocabulary that a step scores."""

    columns: Tensor | slice = ALL
    offsets: Tensor | float = 0.0  # for each logit, the log of how many tokens it stands for


class Pass(NamedTuple):
    """The outputs of a teacher-forced pass, with their labels."""

    links: list[Link]
    labels: Tensor  # [blocks, k] in the draft vocabulary, -1 outside it
    supervised: Tensor  # [blocks, k]


def rounds_along(runs: list[int]) -> int:
    """Returns how many rounds a text takes, given the drafts accepted at each of its anchors."""
    at = rounds = 0
    while at < len(runs):
        at, rounds = at + 1 + runs[at], rounds + 1
    return rounds


class Trainer:
    """Trains a drafter step by step.

    A step depends only on the recipe, the examples and its number, so a resumed run equals an unbroken one.
    """

    def __init__(
        self, target: Target, examples: list[Example], recipe: Recipe, group: SingleProcess | None = None
    ) -> None:
        self.group = group or SingleProcess()
        self.target, self.examples, self.recipe, self.done = target, examples, recipe, 0
        self.losses: list[float] = []  # of the steps that the log has yet to report
        answers = torch.cat([example.tokens[example.prompt :] for example in examples])
        everything = torch.cat([example.tokens for example in examples])
        counts = torch.bincount(torch.cat([answers] * 4 + [everything]), minlength=target.architecture.vocab)
        ranked = counts.argsort(descending=True, stable=True)
        self.config = recipe.config(target.architecture, mask_token=int(ranked[-1]))
        self.ids, places = ranked[: self.config.draft_vocab].sort()
        self.by_count = places.argsort()  # the draft vocabulary's columns, the commonest first
        self.index_of = torch.full_like(counts, -1).index_copy(0, self.ids, torch.arange(len(self.ids)))
        # The first position is an attention sink, far larger than the rest, so it is left out of the scale.
        taps = torch.cat([example.states[1:, : -self.config.hidden] for example in examples[:64]]).float()
        tap_scale = taps.square().mean(0).sqrt().clamp(min=1e-6)
        embedding, head = stored_ends(target.checkpoint, target.architecture)
        table = embedding.read() if embedding.kind == "bf16" else embedding.read().float()
        self.student = Student(self.config, table, head.read_rows(self.ids.numpy()), tap_scale, recipe.seed)
        if recipe.start:
            self._adopt(recipe.start)
        self.optimizers = self._optimizers()
        self.schedule = Schedule(self.optimizers, recipe.steps)

    def _adopt(self, start: str) -> None:
        checkpoint, config = read_start(start, self.config)
        self.config = replace(self.config, mask_token=config.mask_token)
        ids = draft_ids(checkpoint, config) if config.draft_vocab < config.vocab else torch.arange(config.vocab)
        names = self.student.parameters.keys() & checkpoint.weights.keys()
        self.student.adopt({name: checkpoint[name] for name in names}, self.index_of[ids])

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        rest, lr = dict(self.student.parameters), self.recipe.lr
        matrices = [rest.pop(name) for name in list(rest) if name.startswith(("fc", "layers")) and rest[name].ndim == 2]
        free = [rest.pop(name) for name in list(rest) if name in (W1, W2) or rest[name].ndim == 1]
        groups = [{"params": free, "lr": lr / 2}, {"params": list(rest.values()), "lr": lr / 10}]
        if self.recipe.optimizer == "adamw":
            groups.append({"params": matrices, "lr": lr / 10, "weight_decay": WEIGHT_DECAY})
        adam = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0, fused=True)
        return [adam, Muon(matrices, lr, WEIGHT_DECAY)] if self.recipe.optimizer == "muon" else [adam]

    def _choose(self, examples: list[Example], rng: random.Random) -> Scored:
        """Chooses the tokens to score: the commonest, those of these examples, and a sample for the rest."""
        size, wanted = len(self.ids), self.recipe.scored
        if not 0 < wanted < size:
            return Scored()
        seen = self.index_of[torch.cat([example.tokens for example in examples])]
        common = int(COMMON_SHARE * wanted)
        sure = torch.cat([self.by_count[:common], seen[seen >= 0]]).unique()
        rest = sorted(set(range(size)) - set(sure.tolist()))
        drawn = rng.sample(rest, min(len(rest), wanted - common))
        offsets = [0.0] * len(sure) + [math.log(len(rest) / len(drawn)) for _ in drawn]
        return Scored(torch.tensor(sure.tolist() + drawn), torch.tensor(offsets))

    def _run(self, examples: list[Example], anchors: list[Tensor], k: int, scored: Scored) -> Pass:
        sequences, tokens, supervised = [], [], []
        for example, chosen in zip(examples, anchors, strict=True):
            answer = torch.arange(len(example.tokens)) >= example.prompt
            positions, carries = labels_of(example.tokens, answer, chosen, k)
            sequences.append(Blocks(example.states[: int(chosen.max()), : -self.config.hidden].float(), chosen))
            tokens.append(example.tokens[torch.cat([chosen[:, None], positions], 1)])
            supervised.append(carries)
        blocks = torch.cat(tokens)
        head = {"lm_head.weight": self.student.head[scored.columns]}
        weights = Loader(self.student.tensors(blocks.unique(), scored.columns) | head, Kernels())
        backbone, chain = Backbone(self.config, weights), Chain(self.config, weights)
        links = teacher_force(backbone, chain, self.student.embedding, sequences, blocks)
        links = [link._replace(logits=link.logits + scored.offsets) for link in links]
        ids = self.ids[scored.columns]
        index_of = torch.full_like(self.index_of, -1).index_copy(0, ids, torch.arange(len(ids)))
        return Pass(links, index_of[blocks[:, 1:]], torch.cat(supervised))

    def _teacher(self, examples: list[Example], anchors: list[Tensor], k: int, scored: Scored) -> list[Tensor]:
        """Returns the target's distribution over the scored tokens, for each draft."""
        states, rows, offset = [], [], 0
        for example, chosen in zip(examples, anchors, strict=True):
            states.append(example.states[example.prompt :, -self.config.hidden :].float())
            rows.append(offset + (chosen[:, None] - example.prompt + torch.arange(k)).clamp(max=len(states[-1]) - 1))
            offset += len(states[-1])
        normed = self.target.normed(torch.cat(states))
        p = (normed @ self.student.head[scored.columns].T + scored.offsets).softmax(-1)
        return [p.index_select(0, column) for column in torch.cat(rows).T]

    def backward(self) -> float:
        """Backpropagates the next batch and returns its loss. The ranks split it, and all get the whole gradient."""
        recipe, count = self.recipe, len(self.examples)
        examples, anchors, rng = [], [], random.Random(f"{recipe.seed} step {self.done}")
        for place in range(self.done * recipe.batch, (self.done + 1) * recipe.batch):
            order = random.Random(f"{recipe.seed} epoch {place // count}").sample(range(count), count)
            examples.append(example := self.examples[order[place % count]])
            choices = range(example.prompt, len(example.tokens) - 1)
            anchors.append(torch.tensor(rng.sample(choices, min(recipe.anchors, len(choices)))))
        share = BLOCK_SHARES[self.done % len(BLOCK_SHARES)] if recipe.window else 1
        k = max(1, round(share * recipe.block))

        mine, scored = slice(self.group.rank, None, self.group.size), self._choose(examples, rng)
        batch = examples[mine], anchors[mine], k, scored
        links, labels, supervised = self._run(*batch)
        loss = block_loss(recipe.loss, links, self._teacher(*batch), labels, supervised)["loss"]
        loss.backward()
        return self._average(loss.detach(), draft_weights(supervised).sum()) if self.group.size > 1 else loss.item()

    def _average(self, loss: Tensor, weight: Tensor) -> float:
        """Averages the gradients and the loss by weight, as the ranks supervise unequal numbers of drafts."""
        gradients = [p.grad for p in self.student.parameters.values() if p.grad is not None]
        together = torch.cat([*(gradient.flatten() for gradient in gradients), loss[None], torch.ones(1)]) * weight
        self.group.all_reduce(together)
        *parts, whole, _ = (together / together[-1]).split([*(gradient.numel() for gradient in gradients), 1, 1])
        for gradient, part in zip(gradients, parts, strict=True):
            gradient.copy_(part.view_as(gradient))
        return whole.item()

    def step(self) -> float:
        """Makes one update, and returns its loss."""
        loss = self.backward()
        if not math.isfinite(loss):
            raise UserError(f"The loss diverged at step {self.done}. Start a new run with a lower train.lr.")
        torch.nn.utils.clip_grad_norm_(self.student.parameters.values(), 1.0)
        self.schedule.step(self.done)
        self.done += 1
        return loss

    @torch.no_grad()
    def accepted_length(self, examples: list[Example]) -> float:
        """Returns the accepted length of greedy rounds with the whole block, along the examples' answers."""
        tokens = rounds = 0
        for example in examples:
            anchors = torch.arange(example.prompt, len(example.tokens) - 1)
            links, labels, supervised = self._run([example], [anchors], self.config.block, Scored())
            right = (torch.stack([link.logits.argmax(-1) for link in links], 1) == labels) & supervised
            tokens, rounds = tokens + len(anchors), rounds + rounds_along(right.cumprod(1).sum(1).tolist())
        return tokens / rounds

    def save_state(self, path: Path) -> None:
        write_state(path, self.done, self.losses, self.student.parameters, self.optimizers)

    def load_state(self, path: Path) -> None:
        self.done, self.losses = read_state(path, self.student.parameters, self.optimizers)

    @torch.no_grad()
    def export(self, folder: Path, target_name: str) -> None:
        """Writes the speculators format. The embedding and the head's rows are the target's, so they are left out."""
        tensors = {name: tensor.bfloat16().contiguous() for name, tensor in self.student.tensors().items()}
        if self.config.draft_vocab < self.config.vocab:
            tensors |= {"d2t": self.ids - torch.arange(len(self.ids)), "t2d": self.index_of >= 0}
        architectures = self.target.checkpoint.config.items("architectures", str, [])
        config = as_speculators(self.config, target_name, architectures, asdict(self.recipe))
        with atomic(folder) as partial:
            write_json(partial / "config.json", config)
            save_file(tensors, partial / WEIGHTS, {"format": "pt"})
