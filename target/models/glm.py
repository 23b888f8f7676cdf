"""GlmMoeDsa, the architecture of GLM-5.2."""

from dataclasses import replace

from target.base.constants import LATENT_EPS
from target.checkpoint.config import Config
from target.checkpoint.hf import Shapes
from target.kernels.loader import Loader
from target.layers.common import Mlp, layer_shapes
from target.layers.decoder import Attention
from target.layers.mla import LatentAttention, LatentSizes
from target.layers.moe import ExpertOffload, Experts, ExpertSizes
from target.layers.rotary import read_rotary
from target.models.mtp import WithMtp
from target.state.pools import Pool


def indexed_layers(config: Config, depth: int) -> list[bool]:
    """Returns whether each layer runs an indexer. The others reuse the selection of the nearest one below."""
    if "indexer_types" in config:
        return config.flags("indexer_types", "full", "shared", depth)
    if "index_topk_pattern" in config:
        pattern = config.values["index_topk_pattern"]
        kinds = ("F", "S") if isinstance(pattern, str) else ("full", "shared")
        listed = Config({"index_topk_pattern": list(pattern) if isinstance(pattern, str) else pattern}, config.path)
        return listed.flags("index_topk_pattern", *kinds, depth)
    every, offset = config.size("index_topk_freq", 1), config.size("index_skip_topk_offset", 2, least=0)
    return [max(layer - offset + 1, 0) % every == 0 for layer in range(depth)]


def sparse_layers(config: Config, depth: int) -> list[bool]:
    """Returns whether each layer has experts."""
    if "mlp_layer_types" in config:
        return config.flags("mlp_layer_types", "sparse", "dense", depth)
    return [layer >= config.size("first_k_dense_replace", least=0) for layer in range(depth)]


class Glm(WithMtp):
    """Latent attention that an indexer makes sparse, a mixture of experts, and an optional MTP layer."""

    experts: ExpertSizes
    rotates = True

    def __init__(self, config: Config, latent_eps: float = LATENT_EPS, indexer: bool = True) -> None:
        super().__init__(config)
        self.latent = LatentSizes.read(config, latent_eps, self.rotates)
        config.require("scoring_func", "sigmoid")
        config.require("n_group", 1)
        self.experts = ExpertSizes.deepseek(config, "sigmoid")
        self.width = config.size("intermediate_size")
        self.rotary = read_rotary(config, self.latent.rope or 2)
        self.mtp_shares_index = config.get("index_share_for_mtp_iteration", bool, False)
        self.indexed = indexed_layers(config, self.depth)
        if not self.indexed[0]:
            raise config.error("layer 0 shares an indexer, but none lies below it. Correct 'indexer_types'.")
        self.indexer = indexer and not self.lacks_indexer
        if indexer and not self.indexer and self.context > self.latent.index_top_k:
            self.context = self.latent.index_top_k  # up to which an indexer would select every position
            self.context_note = (
                f"The file lacks the model's indexer, so its context ends at {self.context:,} tokens. "
                "target.indexer=false goes on with dense attention, which is not the true model."
            )
        self.scores_positions = self.runs_indexer(0)
        self.floats = self.latent.floats + self.experts.floats + 3 * self.width
        self.sparse = sparse_layers(config, self.depth)

    @classmethod
    def read(cls, config: Config, latent_eps: float, indexer: bool) -> "Glm":
        return cls(config, latent_eps, indexer)

    @property
    def lacks_indexer(self) -> bool:
        """Whether the model has an indexer that its file has lost, as the ds4 port's have."""
        return self.latent.kv_b == "absorbed"

    def split_heads(self, ranks: int) -> dict[str, int]:
        heads = self.latent.heads
        self.latent = replace(self.latent, heads=heads // ranks)
        return {"attention heads": heads}

    def runs_indexer(self, layer: int) -> bool:
        """An indexer whose top-k covers the whole context would select every position. MTP's layer has its own."""
        return self.indexer and self.context > self.latent.index_top_k and (layer >= self.depth or self.indexed[layer])

    def selection_into(self, layer: int) -> int:
        return self.latent.index_top_k if layer and self.runs_indexer(0) and not self.runs_indexer(layer) else 0

    def has_experts(self, layer: int) -> bool:
        return layer >= self.depth or self.sparse[layer]

    def caveats(self) -> list[str]:
        if self.indexer or self.context <= self.latent.index_top_k:
            return [self.context_note] if self.context_note else []
        return [
            f"Attention is dense, with no indexer. Up to {self.latent.index_top_k:,} tokens of prompt and answer that "
            "is the true model. Past them it sees positions that the model would leave out, so the text may differ "
            "and get worse, and each step slows as the text grows."
        ]

    def pools(self, layer: int) -> list[Pool]:
        return self.latent.pools(self.runs_indexer(layer))

    def layer_shapes(self, layer: int) -> Shapes:
        attention = self.latent.shapes() | (self.latent.indexer_shapes() if self.runs_indexer(layer) else {})
        mlp = self.experts.shapes() if self.has_experts(layer) else Mlp.shapes(self.hidden, self.width)
        return layer_shapes(self.hidden, attention, mlp)

    def spare(self, name: str) -> bool:
        """Some files copy an indexer onto layers that share one."""
        return name.partition(".self_attn.")[2] in self.latent.indexer_shapes() or super().spare(name)

    def attention(self, weights: Loader, layer: int) -> Attention:
        return LatentAttention(weights, self.latent, self.runs_indexer(layer))

    def mlp(self, weights: Loader, layer: int, offload: ExpertOffload | None) -> Mlp | Experts:
        return Experts(weights, self.experts, offload) if self.has_experts(layer) else Mlp(weights, self.experts.limit)
