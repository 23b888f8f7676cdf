"""Reads a DSpark or DFlash drafter's headers, estimates its memory, and loads it.

The shipped drafter was trained by task=train on SmolLM2-135M's own answers, in three runs. The last had
train.conversations=8192 train.minutes=84 train.window=1024 train.theta=1e6 train.draft_vocab=16384 train.loss=pace
train.batch=16 train.lr=0.008 train.portable=false. It has twice the default vocabulary, as summaries copy rare words.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

from drafter.corrections import Corrections
from drafter.dspark.config import DSparkConfig
from drafter.dspark.drafter import DSpark
from drafter.dspark.formats import read_config
from drafter.dspark.published import PUBLISHED
from drafter.dspark.user_head import DSparkWithHead, Head
from drafter.trained import TrainedSpec, check_files, check_pair
from target.checkpoint.hf import Checkpoint
from target.checkpoint.weight import File, Weight
from target.kernels.loader import Loader
from target.kernels.matrix import Matrix, Packing
from target.models.architecture import Architecture, stored_ends
from target.models.footprint import Footprint, weigh
from target.models.target import Target

SHIPPED = Path(__file__).with_name("shipped")  # for SmolLM2-135M-Instruct and the stand-in


def path_of(name: str) -> str:
    """Returns a drafter's path or hub id, from that or from `shipped`."""
    return str(SHIPPED) if name == "shipped" else name


def inspect(checkpoint: Checkpoint, corrections: Corrections | None = None) -> DSparkConfig:
    """Returns a drafter's config after every check that needs no target."""
    check_files(checkpoint, config := (corrections or Corrections()).apply(read_config(checkpoint)))
    return config


def with_tables(weights: Loader) -> Loader:
    """Gives the codebooks the suffix that `Loader.table` looks for."""
    tables = {f"{name}.weight": weight for name, weight in weights.tensors.items() if name.endswith("_codebook")}
    return replace(weights, tensors={**weights.tensors, **tables})


@dataclass(frozen=True)
class DSparkSpec(TrainedSpec):
    """The headers of a DSpark, DFlash or DFlash2 drafter that fits its target."""

    config: DSparkConfig
    own_head: Head | None = None

    @classmethod
    def read(
        cls,
        checkpoint: Checkpoint,
        target: Checkpoint,
        architecture: Architecture,
        corrections: Corrections | None = None,
    ) -> "DSparkSpec":
        config = inspect(checkpoint, corrections)
        check_pair(config, architecture, str(checkpoint.path))
        return cls.of(checkpoint.label, config, checkpoint.weights, stored_ends(target, architecture)[1], checkpoint)

    @classmethod
    def published(cls, repo: str, target: Checkpoint, architecture: Architecture) -> "DSparkSpec":
        config = PUBLISHED[repo]
        shapes = config.shapes() | ({} if config.format == "z-lab" else config.borrowable())  # z-lab's hold neither
        weights = {name: Weight(File(Path(repo)), 0, "bf16", shape) for name, shape in shapes.items()}
        label = f"{repo} (not downloaded; planned from its published sizes)"
        return cls.of(label, config, weights, stored_ends(target, architecture)[1], None)

    @classmethod
    def of(
        cls, label: str, config: DSparkConfig, weights: Mapping[str, Weight], head: Weight, files: Checkpoint | None
    ) -> "DSparkSpec":
        block, confident, taps = config.block, config.confidence, len(config.taps)
        return cls(config, weights, head, files, label=label, block=block, confident=confident, taps=taps)

    def own_footprint(self, weights: Mapping[str, Weight], packing: Packing) -> Footprint:
        config, pools = self.config, self.config.heads.pools * self.config.depth
        floats = config.heads.floats + 3 * config.width + 5 * config.hidden + 2 * sum(p.heads * p.dim for p in pools)
        layers = weigh(weights.items(), packing, pools, floats)
        # The context's keys and values have a matrix of their own.
        context = weigh(
            [item for item in weights.items() if item[0].endswith(("k_proj.weight", "v_proj.weight"))], packing
        )
        return replace(layers, copied=layers.copied + context.copied, repeated=context.weights - context.copied)

    def facts(self) -> list[str]:
        config, windows = self.config, [mask.window for mask in self.config.masks if mask.window]
        return [
            f"{config.depth} layers" + (f" ({len(windows)} sliding over {windows[0]})" if windows else ""),
            f"{'anchor-first' if config.anchor_first else 'fill-in'} layout with {config.block} drafts",
            self.head_fact(),
            "confidence head" if config.confidence else "no confidence head",
        ]

    def head_fact(self) -> str:
        config = self.config
        head = f"{config.markov} Markov head of rank {config.rank}" if config.markov else "no Markov head"
        return f"a selector among {config.shortlist} tokens" if config.shortlist else head

    def build(self, weights: Loader, head: Matrix | None) -> DSpark:
        inputs = self.config, with_tables(weights), head
        return DSparkWithHead(*inputs, self.own_head) if self.own_head else DSpark(*inputs)


def load_dspark(checkpoint: Checkpoint, target: Target, quant: str = "none") -> DSpark:
    spec = replace(DSparkSpec.read(checkpoint, target.checkpoint, target.architecture), quant=quant)
    return cast(DSpark, spec.load(target))
