"""Turns the `train.*` settings into a recipe and a drafter's config, and those into a trainer."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch

from drafter.config import TrainedConfig
from drafter.contents import Contents, plain_config, read_contents
from drafter.dspark.config import DSparkConfig
from drafter.dspark.load import path_of
from drafter.dspark.user_head import Head
from drafter.folder import obstacles, with_head_rows, write_folder
from drafter.formats import read_spec
from drafter.train.build import new_student, parameter_sizes
from drafter.train.examples import Example, HiddenStates
from drafter.train.kernels import TrainingKernels, has_bfloat16
from drafter.train.loss import LOSSES, Loss
from drafter.train.recipe import Recipe, TrainSettings
from drafter.train.shapes import changed_config, fill, new_config
from drafter.train.student import Student
from drafter.train.trainer import Trainer
from drafter.trained import is_carried
from experiments.training.openers import DOMAINS
from experiments.training.provenance import provenance, public_name, without_paths
from spec.cli.settings import Settings
from spec.loading.plugins import build_class
from spec.loading.resolve import ResolvedOptions, resolve
from spec.tasks.common import out_folder, source_of
from spec.tasks.inputs import quiet
from spec.tasks.resume import can_resume
from target.base.errors import UserError, check_choice, shown
from target.checkpoint.hf import Checkpoint
from target.checkpoint.hub import locate
from target.kernels.ops import Kernels
from target.machine.devices import find_devices
from target.models.adaptable import check_rewinds
from target.models.architecture import Architecture
from target.models.load import open_checkpoint
from target.parallel.group import SingleProcess


class FirstDrafter(NamedTuple):
    """The drafter that a run starts from. One that is carried to a new target has another config than its files."""

    config: TrainedConfig
    checkpoint: Checkpoint
    read: Callable[[Kernels], Contents]

    @classmethod
    def named(cls, settings: Settings, target: ResolvedOptions) -> "FirstDrafter":
        files = open_checkpoint(locate(path_of(settings.train.start), "train.start", settings.download))
        spec = read_spec(files, target.checkpoint, target.architecture, settings.drafter)
        return cls(plain_config(spec.config), files, lambda _: read_contents(spec))


@dataclass
class Setup:
    """What a run knows before its target is loaded."""

    settings: Settings
    recipe: Recipe
    architecture: Architecture
    start: FirstDrafter | None
    kernels: TrainingKernels
    ranks: SingleProcess
    epochs: float | None = None  # if given, the corpus of a timed run is as large as can be trained on that often

    @classmethod
    def of(cls, settings: Settings, ranks: SingleProcess, start: FirstDrafter | None = None) -> "Setup":
        """Checks the settings against the headers, and fills them in, so that settings.json has every choice."""
        resuming = can_resume(settings, out_folder(settings))  # which gives the unset ones an unfinished run's values
        with quiet(logging.WARNING):
            target = resolve(settings.target, None, settings.download)
        check_rewinds(target.architecture.rewind_obstacle)
        start = start or (FirstDrafter.named(settings, target) if settings.train.start else None)
        recipe = fill(settings.train, target.architecture, start.config if start else None)
        settings.train = TrainSettings(**asdict(recipe))
        if recipe.batch < ranks.size:
            raise UserError(f"{ranks.size} ranks cannot share train.batch={recipe.batch}. Raise it, or start fewer.")
        if not resuming and without_paths(recipe.head_options, relative_too=False) != recipe.head_options:
            raise UserError("train.head_options are saved in the drafter, and hold an absolute path. Make it relative.")
        if not recipe.corpus:
            for domain in recipe.domains:
                check_choice("train.domains", domain, DOMAINS)
        setup = cls(settings, recipe, target.architecture, start, kernels_for(settings, recipe, ranks), ranks)
        setup.config(), setup.loss(), setup.head()  # for their errors
        return setup

    def config(self) -> TrainedConfig:
        recipe = self.recipe
        config = changed_config(recipe, self.start.config) if self.start else new_config(recipe, self.architecture)
        if not isinstance(config, DSparkConfig):
            return config
        if config.own_head and not recipe.head:
            trained = shown(config.own_head.get("class"))
            raise UserError(f"train.start was trained with a head of its own, {trained}. Name its class in train.head.")
        options = recipe.head_options or config.own_head.get("options", {})
        return replace(config, own_head={"class": recipe.head, "options": options} if recipe.head else {})

    def obstacles(self) -> dict[str, str]:
        return obstacles(self.config(), self.architecture, self.recipe.portable)

    def loss(self) -> Loss:
        name = self.recipe.loss
        name = f"{Loss.__module__}.{LOSSES[name].__name__}" if name in LOSSES else name
        return build_class("train.loss", name, Loss, "train.loss_options", self.recipe.loss_options)  # type: ignore[type-abstract]

    def head(self) -> Head | None:
        """Builds the user's head, with the same first weights on every rank and at every attempt."""
        if not (isinstance(config := self.config(), DSparkConfig) and self.recipe.head):
            return None
        with torch.random.fork_rng([]):
            torch.manual_seed(self.recipe.seed)
            options, sizes = config.own_head["options"], (config.hidden, config.vocab)
            return build_class("train.head", self.recipe.head, Head, "train.head_options", options, *sizes)

    @cached_property
    def first(self) -> Contents | None:
        """The drafter that the run starts from."""
        return self.start.read(self.kernels) if self.start else None

    def unchanged(self, states: HiddenStates, examples: Sequence[Example]) -> Student:
        """Returns the drafter that the run starts from, with its own window and vocabulary, at this run's block."""
        assert self.first
        config = self.first.config
        recipe = replace(self.recipe, draft_vocab=None, window=config.window, theta=config.theta)
        head = self.head() if isinstance(config, DSparkConfig) and config.own_head else None
        return new_student(changed_config(recipe, config), recipe, states, examples, self.kernels, self.first, head)

    def trainer(self, states: HiddenStates, examples: Sequence[Example]) -> Trainer:
        student = new_student(self.config(), self.recipe, states, examples, self.kernels, self.first, self.head())
        foreign = self.start and "training" not in self.start.checkpoint.config.section("spec")
        sizes = parameter_sizes(student) if foreign else {}
        own = {name: size for name, size in sizes.items() if name in student.config.shapes()}
        return Trainer(student, states, examples, self.recipe, self.loss(), self.ranks, own)

    def export(self, folder: Path, drafter: Contents, trainer: Trainer) -> None:
        target = trainer.states.target
        about = provenance(trainer, self.start.checkpoint if self.start else None, drafter is not self.first)
        if self.start and (self.settings.kind.carries or is_carried(self.start.checkpoint)):
            about["carried"] = True
        if self.recipe.portable:
            drafter = with_head_rows(drafter, target.checkpoint, target.architecture)
        name = public_name(source_of(self.settings, target.checkpoint), target.checkpoint)
        write_folder(folder, drafter, target.checkpoint, target.architecture, name, about, located=False)


def kernels_for(settings: Settings, recipe: Recipe, ranks: SingleProcess) -> TrainingKernels:
    """By default the drafter trains on this rank's GPU, or on the last one, unless `device` keeps the run off them."""
    name = settings.device if recipe.device == "auto" and settings.device in ("cpu", "mps") else recipe.device
    try:
        with quiet(logging.WARNING):
            device = find_devices(name, "auto" if name == "auto" else "torch", getattr(ranks, "local_rank", None))[-1]
    except UserError as error:
        raise UserError(str(error).replace("device=", "train.device=")) from error
    exact = settings.target.dtype == "float32"
    mixed = recipe.precision == "bf16" or (recipe.precision == "auto" and has_bfloat16(device) and not exact)
    return TrainingKernels(torch.bfloat16 if mixed else torch.float32, device)
