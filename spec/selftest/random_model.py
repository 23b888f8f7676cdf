"""A checkpoint with random weights, for checking and timing a model that is not here."""

import re
from copy import copy
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from drafter.dspark.config import DSparkConfig
from drafter.dspark.drafter import DSpark
from spec.engine.loop import Loop
from target.checkpoint.config import Config
from target.checkpoint.hf import Checkpoint, Shapes
from target.checkpoint.synthetic import random_weight
from target.checkpoint.vocabulary import GgufTokenizer
from target.checkpoint.weight import Weight
from target.kernels.loader import Loader
from target.kernels.ops import Kernels
from target.layers.moe import ExpertOffload
from target.models.registry import FAMILIES
from target.models.target import Places, Target

LAYER = re.compile(r"(?<=^model\.layers\.)\d+")


class RandomCheckpoint(Checkpoint):
    """A model with random weights, each in the type that `kinds` has for the first of its keys that the name holds.

    If `distinct` is set, only so many layers have weights of their own, and the others repeat them.
    """

    def __init__(
        self, values: dict[str, Any], kinds: dict[str, str], header_only: bool = False, distinct: int | None = None
    ) -> None:
        self.path, self.config, self.header_only = Path("slice"), Config(values, Path("slice")), header_only
        self.architecture = architecture = FAMILIES[values["model_type"]].architecture(self.config)
        self.distinct, shapes = distinct or architecture.depth, architecture.shapes()
        sources = {name: LAYER.sub(lambda found: str(int(found[0]) % self.distinct), name) for name in shapes}
        own = random_weights({name: shapes[name] for name in sources.values()}, kinds, header_only)
        self.weights = {name: own[source] for name, source in sources.items()}

    def load(self, ops: Kernels, places: Places | None = None) -> Target:
        architecture, made = copy(self.architecture), {}

        def layer(weights: Loader, number: int, offload: ExpertOffload | None = None) -> Any:
            if number < self.distinct:
                made[number] = self.architecture.layer(weights, number, offload)
            return made[number % self.distinct]

        vars(architecture)["layer"] = layer
        return Target(architecture, self, Loader(self.weights, ops, repack=False), places=places)

    def loop(self, target: Target, drafter: DSparkConfig | None = None, **options: Any) -> Loop:
        tokenizer = GgufTokenizer(Config({"general.architecture": "glm-dsa"}, self.path))
        if drafter is None:
            return Loop(target, tokenizer, **options)
        weights = random_weights(drafter.shapes(), {"": "q8_0"}, self.header_only)
        weights["embed_tokens.weight"] = self.weights["model.embed_tokens.weight"]
        loaded = DSpark(drafter, Loader(weights, target.kernels, repack=False), target.head)
        return Loop(target, tokenizer, loaded, **options)

    def step_bytes(self) -> int:
        """Returns the bytes of weights that one token reads."""
        chosen = experts.top_k / experts.routed if (experts := self.architecture.experts) else 1
        read = {name: weight.size for name, weight in self.weights.items() if "embed_tokens" not in name}
        return int(sum(size * (chosen if ".experts." in name else 1) for name, size in read.items()))


def random_weights(shapes: Shapes, kinds: dict[str, str], header_only: bool) -> dict[str, Weight]:
    """Returns random weights. Matrices repeat every so often to spare the host's memory, but a GPU copies each."""
    made = cache(random_weight)
    return {
        name: replace(made(next(kinds[part] for part in kinds if part in name), shape, n % 61, header_only))
        if len(shape) > 1
        else Weight.of(torch.ones(shape))
        for n, (name, shape) in enumerate(shapes.items())
    }
