"""What the configs of all the drafters that are trained on a target's hidden states have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from target.checkpoint.config import Config
from target.checkpoint.hf import Shapes
from target.layers.common import Mlp, layer_shapes, under
from target.layers.gqa import Heads
from target.layers.rotary import Rotary, rotary_of

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
TRAINING_ONLY = "verifier_lm_head.weight", "verifier_norm.weight"  # the target's, for speculators' loss


@dataclass(frozen=True, kw_only=True)
class TrainedConfig(ABC):
    """A drafter's layers, vocabulary and taps, whatever format it came in."""

    format: str
    heads: Heads
    width: int
    eps: float
    theta: float
    scaling: dict[str, Any] = field(default_factory=dict)  # the rest of `rope_parameters`, if RoPE is scaled
    context: int
    vocab: int
    draft_vocab: int
    taps: tuple[int, ...]
    tap_width: int | None = None  # the target's hidden size; None means the drafter's
    target_depth: int | None = None
    confidence: bool = False
    mapping: str = "offsets"  # what d2t holds; see `Corrections`

    chained = False  # whether each draft takes a pass

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def depth(self) -> int: ...

    @property
    @abstractmethod
    def window(self) -> int:
        """The sliding layers' window, or 0 if there are none."""

    @property
    @abstractmethod
    def block(self) -> int: ...

    @abstractmethod
    def shapes(self) -> Shapes: ...

    @property
    def whole_vocabulary(self) -> bool:
        """Whether the method allows no reduced vocabulary."""
        return False

    @property
    def hidden(self) -> int:
        return self.heads.hidden

    @property
    def target_hidden(self) -> int:
        return self.tap_width or self.hidden

    @property
    def rotary(self) -> Rotary:
        return rotary_of(
            Config({"rope_type": "default", "rope_theta": self.theta} | self.scaling, Path("drafter")), self.heads.dim
        )

    def layer_shapes(self, layer: int) -> Shapes:
        mlp = Mlp.shapes(self.hidden, self.width)
        return under(f"layers.{layer}", layer_shapes(self.hidden, self.heads.shapes(), mlp))

    def borrowable(self) -> Shapes:
        """Returns the shapes of the tensors that a file may omit, and borrow from the target."""
        return {EMBEDDING: (self.vocab, self.hidden), HEAD: (self.draft_vocab, self.hidden)}

    def spare(self, name: str) -> bool:
        """Returns whether a file may hold this tensor, though `shapes` lacks it."""
        return name in ("d2t", "t2d", *TRAINING_ONLY) or name.endswith("rotary_emb.inv_freq")

    def vocabulary_map(self) -> Shapes:
        return {"d2t": (self.draft_vocab,), "t2d": (self.vocab,)} if self.draft_vocab < self.vocab else {}
