"""A DSpark drafter's shape, whatever format it came in."""

from dataclasses import dataclass, field
from typing import Any

from drafter.config import TrainedConfig
from target.checkpoint.hf import Shapes
from target.layers.common import under

OWN = "own_head."  # starts the names of a user's head's tensors


@dataclass(frozen=True)
class AttentionMask:
    """The positions that a layer's slots attend to. The default is the whole context and the whole block."""

    window: int | None = None
    causal: bool = False  # a slot sees no later slot
    trailing: bool = False  # the window ends at the slot, not at the anchor
    symmetric: bool = False  # the window also hides the slots that lie as far ahead

    def attention_range(self, anchor: int, slot: int, slots: int) -> tuple[int, int]:
        """Returns the start and stop of the positions that a slot attends to. Slot s lies at position anchor + s."""
        window_end = anchor + slot + 1 if self.trailing else anchor
        start = 0 if self.window is None else window_end - self.window
        ahead = 1 if self.causal else self.window if self.symmetric and self.window else slots
        return max(start, 0), anchor + min(slot + ahead, slots)


@dataclass(frozen=True, kw_only=True)
class DSparkConfig(TrainedConfig):
    """The sizes, slot layout and heads of a DSpark, DFlash or DFlash2 drafter."""

    masks: tuple[AttentionMask, ...]  # one for each layer
    slots: int  # `block_size` in the files
    anchor_first: bool  # otherwise the fill-in layout, whose slot 0 predicts nothing
    mask_token: int
    markov: str | None  # vanilla, gated or rnn
    rank: int
    confidence_with_markov: bool
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0  # 0 is none
    conv_taps: int = 0  # this and the next three are DFlash2's
    conv_group: int = 0
    selector_rank: int = 0
    shortlist: int = 0
    own_head: dict[str, Any] = field(default_factory=dict)  # the `class` and `options` of a user's

    @property
    def name(self) -> str:
        return "DSpark" if self.markov else "DFlash2" if self.shortlist else "DFlash"

    @property
    def depth(self) -> int:
        return len(self.masks)

    @property
    def window(self) -> int:
        return max(mask.window or 0 for mask in self.masks)

    @property
    def causal(self) -> bool:
        return all(mask.causal for mask in self.masks)

    @property
    def mixes_masks(self) -> bool:
        """Whether some layers are causal and some are not."""
        return len({mask.causal for mask in self.masks}) > 1

    @property
    def whole_vocabulary(self) -> bool:
        return bool(self.shortlist)

    @property
    def first_slot(self) -> int:
        """The slot that predicts the first draft."""
        return 0 if self.anchor_first else 1

    @property
    def block(self) -> int:
        return self.slots - self.first_slot

    def spare(self, name: str) -> bool:
        return super().spare(name) or (bool(self.own_head) and name.startswith(OWN))

    def slots_for(self, k: int) -> int:
        """Returns how many slots must run for k drafts. Later slots can be left out only if every layer is causal."""
        return k + self.first_slot if self.causal else self.slots

    def shapes(self) -> Shapes:
        hidden, rank = self.hidden, self.rank
        shapes: Shapes = {
            "fc.weight": (hidden, len(self.taps) * self.target_hidden),
            "hidden_norm.weight": (hidden,),
            "norm.weight": (hidden,),
        }
        for layer in range(self.depth):
            shapes |= self.layer_shapes(layer)
            for name in ("attention_conv", "mlp_conv") if self.conv_taps else ():
                deltas = 2 * self.conv_taps * hidden // self.conv_group
                conv = {"base_kernel": (2, self.conv_taps, hidden), "kernel_projection.weight": (deltas, hidden)}
                shapes |= under(f"layers.{layer}.{name}", conv)
        if self.shortlist:
            codes = dict.fromkeys(["predecessor_codebook", "successor_codebook"], (self.vocab, self.selector_rank))
            shapes |= under("candidate_selector", codes | {"hidden_projection.weight": (self.selector_rank, hidden)})
        if self.markov:
            shapes["markov_head.markov_w1.weight"] = (self.vocab, rank)
            shapes["markov_head.markov_w2.weight"] = (self.draft_vocab, rank)
        if self.markov == "gated":
            shapes |= under("markov_head.gate_proj", {"weight": (rank, hidden + rank), "bias": (rank,)})
        if self.markov == "rnn":
            shapes |= under("markov_head.joint_proj", {"weight": (3 * rank, 2 * rank + hidden), "bias": (3 * rank,)})
        if self.confidence:
            inputs = hidden + rank if self.confidence_with_markov else hidden
            shapes |= under("confidence_head.proj", {"weight": (1, inputs), "bias": (1,)})
        return shapes | self.vocabulary_map()
