"""What every family has in common: an embedding, layers on a residual stream, and an output head."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from torch import Tensor

from target.base.constants import MOST_LAYERS
from target.checkpoint.config import Config
from target.checkpoint.hf import Checkpoint, Shapes
from target.checkpoint.weight import Weight
from target.kernels.loader import Loader
from target.layers.common import Norm, under
from target.layers.decoder import AnyLayer, Attention, FeedForward, Layer
from target.layers.moe import ExpertOffload, ExpertSizes
from target.layers.residual import Residual
from target.layers.rotary import Rotary, context_of
from target.state.pools import Pool, span_of

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


class Architecture(ABC):
    """A family's sizes, as its config gives them, and how to build its layers."""

    rotary: Rotary
    floats: int  # activation floats per token in a layer's attention and MLP, for the memory plan
    experts: ExpertSizes | None = None
    embedding_scale = logit_scale = 1.0
    logit_cap = 0.0  # if not 0, the logits become cap * tanh(logits / cap)
    layer_inputs_width = 0  # of the embeddings that the layers have of their own, all together
    rank = 0  # under tensor parallelism
    native = True  # whether it runs on our kernels, and so can be planned, packed and split
    scores_positions = False  # whether a row scores every earlier position in memory, as an indexer does
    residual = Residual()
    lends_layers = False  # whether its usual drafters are made of its own layers, as in drafter/deepseek_v4
    tree_obstacle: str | None = None  # why it cannot verify a tree
    rewind_obstacle: str | None = None  # why it cannot verify any draft
    context_note: str | None = None  # why its context is shorter than the model's, and how to go on

    def __init__(self, config: Config) -> None:
        config.require("hidden_act", "silu")
        self.hidden = config.size("hidden_size")
        self.depth = config.size("num_hidden_layers")
        if self.depth > MOST_LAYERS:
            raise config.error(f"'num_hidden_layers' is {self.depth}, past the limit of {MOST_LAYERS:,}. Correct it.")
        self.vocab = config.size("vocab_size")
        self.context = context_of(config)
        self.eps = config.get("rms_norm_eps", float)
        if self.eps < 0:
            raise config.error(f"'rms_norm_eps' is {self.eps}, and should be 0 or more. Correct it.")
        self.tied = config.get("tie_word_embeddings", bool, False)

    @classmethod
    def read(cls, config: Config, latent_eps: float, indexer: bool) -> "Architecture":
        """Reads the family's sizes from a config. A family without latent attention ignores the two options."""
        return cls(config)

    @abstractmethod
    def split_heads(self, ranks: int) -> dict[str, int]:
        """Keeps one rank's share of the heads, for tensor parallelism. Returns the counts that were divided."""

    @abstractmethod
    def layer_shapes(self, layer: int) -> Shapes: ...

    @abstractmethod
    def pools(self, layer: int) -> Sequence[Pool]: ...

    @abstractmethod
    def layer(self, weights: Loader, layer: int, offload: ExpertOffload | None = None) -> AnyLayer: ...

    @property
    def all_pools(self) -> list[Pool]:
        return [pool for layer in range(self.depth) for pool in self.pools(layer)]

    @property
    def span(self) -> int:
        return span_of(self.all_pools)

    @property
    def recurrent(self) -> bool:
        return any(pool.recurrent for pool in self.all_pools)

    def cache_owner(self, layer: int) -> int:
        """Returns the layer whose pools this one reads."""
        return layer

    @property
    def last_cut(self) -> int | None:
        """The last layer that can be a device's first, if some must stay with the one whose cache they read."""
        return min((owner for layer in range(self.depth) if (owner := self.cache_owner(layer)) != layer), default=None)

    def layer_inputs(self, weights: Loader) -> Callable[[Tensor, Tensor], Tensor] | None:
        """Loads what makes `Step.layer_inputs` from the tokens and their embeddings."""
        return None

    @property
    def last_tap(self) -> int:
        """The tap that the final norm reads."""
        return self.depth + self.residual.last_taps

    @property
    def head(self) -> str:
        """The name of the output head's tensor."""
        return EMBEDDING if self.tied else HEAD

    def selection_into(self, layer: int) -> int:
        """Returns the width of the indexer's selection that this layer takes from one below, or 0."""
        return 0

    @classmethod
    def declares_mtp(cls, config: Config) -> bool:
        """Returns whether the config alone promises an MTP layer that the engine can run."""
        return False

    @classmethod
    def template(cls, checkpoint: Checkpoint, stored: str) -> str | None:
        """Returns a chat template to use in place of the checkpoint's."""
        return None

    def has_mtp(self, checkpoint: Checkpoint) -> bool:
        return False

    def drafter_shapes(self, config: Config) -> Shapes:
        """Returns the shapes of the drafter that the config promises beside the target."""
        return {}

    def caveats(self) -> list[str]:
        """Returns a note for each way in which this differs from the model that was trained."""
        return []

    def spare(self, name: str) -> bool:
        """Returns whether a checkpoint may hold this tensor though the target does not read it."""
        return name.endswith("rotary_emb.inv_freq") or (self.tied and name == f"{HEAD}.weight")

    def first_shapes(self) -> Shapes:
        """Returns the shapes of what lies before the first layer."""
        return {f"{EMBEDDING}.weight": (self.vocab, self.hidden)}

    def final_shapes(self) -> Shapes:
        """Returns the shapes of what lies between the last layer and the head."""
        return under("model", {"norm.weight": (self.hidden,)} | self.residual.shapes())

    def shapes(self) -> Shapes:
        shapes = self.first_shapes() | self.final_shapes()
        if not self.tied:
            shapes[f"{HEAD}.weight"] = (self.vocab, self.hidden)
        for layer in range(self.depth):
            shapes |= under(f"model.layers.{layer}", self.layer_shapes(layer))
        return shapes


class PreNorm(Architecture):
    """An architecture with one residual stream."""

    def mixer(self, layer: int) -> str:
        """Returns the name of the layer's attention among its tensors."""
        return "self_attn"

    @abstractmethod
    def attention(self, weights: Loader, layer: int) -> Attention: ...

    @abstractmethod
    def mlp(self, weights: Loader, layer: int, offload: ExpertOffload | None) -> FeedForward: ...

    def layer(self, weights: Loader, layer: int, offload: ExpertOffload | None = None) -> AnyLayer:
        return Layer(
            Norm(weights / "input_layernorm", self.eps),
            self.attention(weights / self.mixer(layer), layer),
            Norm(weights / "post_attention_layernorm", self.eps),
            self.mlp(weights / "mlp", layer, offload),
        )


def stored_ends(checkpoint: Checkpoint, architecture: Architecture) -> tuple[Weight, Weight]:
    """Returns the embedding and the output head as the file has them, for drafters that borrow their rows."""
    return checkpoint.weights[f"{EMBEDDING}.weight"], checkpoint.weights[f"{architecture.head}.weight"]
