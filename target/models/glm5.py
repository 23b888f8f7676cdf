"""GLM-5.3-Flash: recurrent layers and sparse latent attention, inside hyper-connections, with no rotary positions."""

from dataclasses import replace

from target.base.constants import LATENT_EPS, MOST_LAYERS
from target.base.errors import Unsupported
from target.checkpoint.config import Config
from target.checkpoint.hf import Shapes
from target.kernels.loader import Loader
from target.layers.common import Mlp, layer_shapes
from target.layers.decoder import AnyLayer, Attention
from target.layers.deltanet import DeltaSizes, KimiDelta, attention_layers
from target.layers.hyper import HyperLayer, HyperSizes, MeanStreams
from target.layers.moe import ExpertOffload
from target.layers.pooled_mla import PooledLatentAttention, index_pools, pooling_shapes
from target.models.glm import Glm, indexed_layers
from target.state.pools import Pool
from target.step.batch import PAGE_SIZE

ATTENTION = "deepseek_sparse_attention", "indexed_attention", "full_attention"
# The release's keys under `linear_attn_config`, and those that transformers saves.
KDA = {
    "num_heads": "linear_num_heads",
    "head_dim": "linear_head_dim",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
}
USUAL_FLOOR = -5.0


def delta_sizes(config: Config) -> DeltaSizes:
    released = config.section("linear_attn_config")
    heads, dim, taps = (
        released.size(ours) if ours in released else config.size(theirs) for ours, theirs in KDA.items()
    )
    floor = released.values.get("gate_lower_bound", config.values.get("linear_lower_bound", USUAL_FLOOR))
    usual = USUAL_FLOOR if len(released.values) > 0 and released.get("safe_gate", bool, True) else 0.0
    floor = Config({"gate_lower_bound": floor}, config.path).get("gate_lower_bound", float, usual)
    return DeltaSizes(config.size("hidden_size"), heads, heads, dim, dim, taps, dim, floor=floor).checked(config)


class Glm5(Glm):
    """Its MTP layer has sparse attention, and one ordinary residual."""

    rotates = False

    def __init__(self, config: Config, latent_eps: float = LATENT_EPS, indexer: bool = True) -> None:
        """`latent_eps` settles a dispute about GLM-5.2, and does not apply here."""
        for key, supported in {
            "qk_rope_head_dim": 0,
            "index_kpool_always_select_tail": True,
            "attention_bias": False,
        }.items():
            config.require(key, supported)
        config.require("index_kpool", *(size for size in range(2, PAGE_SIZE + 1) if PAGE_SIZE % size == 0))
        depth, self.ratio = config.size("num_hidden_layers", most=MOST_LAYERS), config.size("index_kpool", 16)
        self.attends = attention_layers(config, depth, ATTENTION)
        if any(attends > own for attends, own in zip(self.attends, indexed_layers(config, depth), strict=True)):
            raise Unsupported(f"{config.path}: some layers share another's indexer, which is not supported here.")
        own = {"indexer_types": ["full"] * depth, "index_share_for_mtp_iteration": False}
        super().__init__(replace(config, values=config.values | own), config.get("rms_norm_eps", float), indexer)
        if self.latent.index_top_k % self.ratio:
            raise config.error(
                f"'index_topk' should be a multiple of 'index_kpool', which is {self.ratio}. Correct it."
            )
        self.delta, self.hyper = delta_sizes(config), HyperSizes.read(config, self.eps)
        self.experts = replace(self.experts, limit=max(config.get("swiglu_limit", float), 0))
        self.residual = MeanStreams(self.hyper)
        self.floats += self.delta.floats + 3 * self.hyper.streams * self.hidden

    def split_heads(self, ranks: int) -> dict[str, int]:
        heads = self.delta.values
        self.delta = replace(self.delta, keys=heads // ranks, values=heads // ranks)
        return super().split_heads(ranks) | {"recurrent heads": heads}

    def recurs(self, layer: int) -> bool:
        return layer < self.depth and not self.attends[layer]

    def selection_into(self, layer: int) -> int:
        return 0

    def _index_pools(self, layer: int) -> list[Pool]:
        return index_pools(self.latent, self.ratio, layer >= self.depth) if self.runs_indexer(layer) else []

    def pools(self, layer: int) -> list[Pool]:
        return self.delta.pools if self.recurs(layer) else self.latent.pools(False) + self._index_pools(layer)

    def layer_shapes(self, layer: int) -> Shapes:
        attention = self.latent.shapes()
        if self.runs_indexer(layer):
            attention |= self.latent.indexer_shapes() | pooling_shapes(self.latent, self.ratio)
        mlp = self.experts.shapes() if self.has_experts(layer) else Mlp.shapes(self.hidden, self.width)
        shapes = layer_shapes(self.hidden, KimiDelta.shapes(self.delta) if self.recurs(layer) else attention, mlp)
        return shapes | (self.hyper.layer_shapes() if layer < self.depth else {})

    def spare(self, name: str) -> bool:
        return name.partition(".self_attn.")[2] in pooling_shapes(self.latent, self.ratio) or super().spare(name)

    def attention(self, weights: Loader, layer: int) -> Attention:
        if self.recurs(layer):
            return KimiDelta(weights, self.delta, self.eps)
        return PooledLatentAttention(weights, self.latent, self._index_pools(layer))

    def layer(self, weights: Loader, layer: int, offload: ExpertOffload | None = None) -> AnyLayer:
        if layer >= self.depth:
            return super().layer(weights, layer, offload)
        attention, mlp = self.attention(weights / "self_attn", layer), self.mlp(weights / "mlp", layer, offload)
        return HyperLayer.of(weights, self.hyper, attention, mlp)
