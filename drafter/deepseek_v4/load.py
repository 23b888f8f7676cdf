"""Checks that a V4 drafter fits its target, estimates its memory, and loads it."""

import logging
from dataclasses import dataclass, replace

from drafter.base import Drafter, chosen_block
from drafter.config import EMBEDDING
from drafter.constants import LONGEST_BLOCK
from drafter.deepseek_v4.dspark import V4DSpark
from drafter.deepseek_v4.mtp import V4Mtp
from drafter.dspark.config import AttentionMask, DSparkConfig
from drafter.ends import OwnEnds
from drafter.mtp import USUAL_BLOCK
from drafter.spec import DrafterSpec
from target.base.errors import UserError
from target.checkpoint.config import Config
from target.checkpoint.finite import check_finite
from target.checkpoint.hf import Checkpoint, Shapes
from target.checkpoint.names import MTP_ENDS
from target.kernels.loader import Loader
from target.kernels.matrix import Packing
from target.layers.gqa import Heads
from target.models.deepseek_v4 import DeepSeekV4
from target.models.footprint import FLOAT, Footprint, weigh
from target.models.target import Target
from target.step.batch import PAGE_SIZE

log = logging.getLogger(__name__)

OWN = {"dspark": "mtp.0.main_proj.weight", "mtp": "mtp.0.e_proj.weight"}  # a tensor that tells each kind


def check_kind(kind: str, held: str | None, target: Config) -> None:
    """Refuses a kind of drafter that the target's own files do not hold."""
    if kind == held:
        return
    if held:
        release = (
            "a preview of DeepSeek V4, with MTP and no DSpark"
            if held == "mtp"
            else "a release of DeepSeek V4 with DSpark and no MTP"
        )
        raise target.error(f"this is {release}. Use drafter={held}.")
    raise target.error(
        f"it holds no drafter. Set drafter.path to the {'MTP' if kind == 'mtp' else 'DSpark'} file of its release, "
        "make one with task=adapt, or use drafter=ngram or drafter=none."
    )


def kind_in(files: Checkpoint) -> str | None:
    return next((kind for kind, name in OWN.items() if name in files), None)


def check_release(files: Checkpoint, target: Checkpoint, v4: DeepSeekV4, kind: str) -> None:
    """A GGUF target says which release it is only if it has `general.version`."""
    norm = files.weights.get("mtp.0.input_layernorm.weight")
    ours, theirs = (getattr(one, "metadata", one.config).values.get("general.version") for one in (files, target))
    if norm and norm.shape != (v4.hidden,):
        problem = f"its hidden size is {norm.shape[0]}, and the target's is {v4.hidden}"
    elif ours and theirs and ours != theirs:
        problem = f"its version is {ours}, and the target's is {theirs}"
    elif kind_in(target) not in (None, kind):
        problem = f"the target's own is drafter={kind_in(target)}"
    else:
        return
    raise UserError(
        f"The drafter {files.path} is from another release of DeepSeek V4: {problem}. Use the target's own."
    )


def dspark_config(files: Checkpoint, v4: DeepSeekV4) -> DSparkConfig:
    keys, stages = files.config, sum(f"mtp.{stage}.input_layernorm.weight" in files for stage in range(v4.depth))
    block, noise = keys.size("dspark_block_size"), keys.size("dspark_noise_token_id", least=0)
    taps = [layer + 1 for layer in keys.items("dspark_target_layer_ids", int)]
    markov = files.weights.get(f"mtp.{stages - 1}.markov_head.markov_w1.weight")
    if not (markov and taps and 0 < min(taps) <= max(taps) <= v4.depth and noise < v4.vocab and block <= LONGEST_BLOCK):
        raise keys.error(
            f"its DSpark has {stages} stages, {'a' if markov else 'no'} Markov head, a block of {block}, the noise "
            f"token {noise} and the taps {taps}, which do not suit this target. Fetch the target's own."
        )
    return DSparkConfig(
        format="DeepSeek V4",
        heads=Heads(v4.hidden, v4.sizes.heads, 1, v4.sizes.dim, False, False),
        width=v4.experts.width,
        eps=v4.eps,
        theta=0,  # its layers have the target's RoPE
        context=v4.context,
        vocab=v4.vocab,
        draft_vocab=v4.vocab,
        taps=tuple(taps),
        confidence=True,
        masks=(AttentionMask(v4.sizes.window),) * stages,
        slots=block,
        anchor_first=True,
        mask_token=noise,
        markov="vanilla",
        rank=markov.shape[-1],
        confidence_with_markov=True,
    )


@dataclass(frozen=True)
class V4Spec(DrafterSpec):
    """The headers of a V4 drafter, which is made of the target's kind of layers."""

    files: Checkpoint
    v4: DeepSeekV4
    shapes: Shapes
    config: DSparkConfig | None  # None for MTP
    quant: str
    ends: OwnEnds

    @classmethod
    def read(
        cls, files: Checkpoint, target: Checkpoint, v4: DeepSeekV4, kind: str, k: int | None, quant: str
    ) -> "V4Spec":
        if files is target:
            check_kind(kind, kind_in(target), target.config)
        elif (held := kind_in(files)) != kind:
            remedy = f"Use drafter={held}" if held else "Give a drafter's file"
            raise UserError(f"{files.path} holds no drafter of the kind `{kind}`. {remedy}.")
        check_release(files, target, v4, kind)
        config = dspark_config(files, v4) if kind == "dspark" else None
        shapes = v4.dspark_shapes(config.depth, len(config.taps), config.rank) if config else v4.mtp_shapes()
        parts = tuple(part for end in MTP_ENDS for part in end)
        files.expect(shapes, spare=lambda name: not name.startswith("mtp.") or name.removeprefix("mtp.0.") in parts)
        block = config.block if config else chosen_block(k, USUAL_BLOCK)
        taps = len(config.taps) if config else v4.residual.streams
        own = "the target's own DSpark" if config else "the target's MTP layer"
        label = own if files is target else files.label
        ends = OwnEnds.read(files, "mtp.0", target, v4)
        return cls(files, v4, shapes, config, quant, ends, label=label, block=block, taps=taps, confident=bool(config))

    @property
    def borrows_embedding(self) -> bool:
        return EMBEDDING not in self.ends.names

    def footprint(self, target: Packing) -> Footprint:
        v4, weights = self.v4, [(name, self.files.weights[name]) for name in self.shapes]
        weights += self.ends.weights.items()
        pools = v4.pools(v4.depth) * (self.config.depth if self.config else 1)
        newest = 0 if self.config else FLOAT * v4.residual.streams * v4.hidden // (PAGE_SIZE * v4.span)
        return replace(
            weigh(weights, target._replace(quant=self.quant), pools, 2 * v4.residual.streams * v4.hidden), cache=newest
        )

    def load(self, target: Target) -> Drafter:
        log.info("Drafter: %s, for %d drafts", self.label, self.block)
        if target.kernels.device.type != "meta":  # where kernels are only listed, and weights have no values
            check_finite(self.files, (name for name in self.shapes if ".experts." not in name))
        weights = Loader(self.files.weights, target.kernels, self.quant, target.weights.repack)
        ends = self.ends.load(target, self.quant)
        if not self.config:
            return V4Mtp(self.v4, weights, *ends, self.block)
        return V4DSpark(self.config, self.v4, weights, *ends)
