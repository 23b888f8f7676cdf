"""Qwen3.5, 3.6 and 3.8: three recurrent layers for each one of gated attention, with dense MLPs or experts."""

from dataclasses import replace

from target.checkpoint.config import Config
from target.checkpoint.hf import Shapes
from target.kernels.loader import Loader
from target.layers.common import Mlp, layer_shapes
from target.layers.deltanet import DeltaSizes, GatedDeltaNet, attention_layers
from target.layers.gqa import GatedAttention, Heads
from target.layers.moe import ExpertOffload, Experts, ExpertSizes
from target.layers.rotary import partial_rotary
from target.models.mtp import WithMtp
from target.state.pools import Pool

USUAL_ROTATED = 0.25  # of an attention head


def delta_sizes(config: Config) -> DeltaSizes:
    """A GGUF file has the value heads in another order, in which they take the key heads in turn."""
    keys = "hidden_size linear_num_key_heads linear_num_value_heads linear_key_head_dim linear_value_head_dim"
    hidden, key_heads, heads, key_dim, value_dim = map(config.size, keys.split())
    repeat = 1 if config.section("gguf").get("tiled", bool, False) else heads // key_heads
    taps = config.size("linear_conv_kernel_dim")
    return DeltaSizes(hidden, key_heads, heads, key_dim, value_dim, taps, repeat=repeat).checked(config)


class Qwen35(WithMtp):
    """The dense models. The MTP layer has attention."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.require("attn_output_gate", True)
        config.require("output_gate_type", "swish", "silu")
        self.heads, self.delta = replace(Heads.read(config, normed=True), gated=True), delta_sizes(config)
        self.attends = attention_layers(config, self.depth, ["full_attention"])
        self.experts, self.rotary = self.read_experts(config), partial_rotary(config, self.heads.dim, USUAL_ROTATED)
        self.width = 0 if self.experts else config.size("intermediate_size")
        self.floats = max(self.heads.floats, self.delta.floats) + (
            self.experts.floats if self.experts else 3 * self.width
        )

    def read_experts(self, config: Config) -> ExpertSizes | None:
        return None

    def split_heads(self, ranks: int) -> dict[str, int]:
        """Every rank has all the recurrent key heads, as a GGUF file's value heads do not lie with theirs."""
        heads, values = self.heads, self.delta.values
        self.heads = replace(heads, queries=heads.queries // ranks, keys=heads.keys // ranks)
        self.delta = replace(self.delta, values=values // ranks, first=values // ranks * self.rank)
        return {"attention heads": heads.queries, "key-value heads": heads.keys, "recurrent heads": values}

    def recurs(self, layer: int) -> bool:
        return layer < self.depth and not self.attends[layer]

    def mixer(self, layer: int) -> str:
        return "linear_attn" if self.recurs(layer) else "self_attn"

    def layer_shapes(self, layer: int) -> Shapes:
        mixer = GatedDeltaNet.shapes(self.delta) if self.recurs(layer) else self.heads.shapes()
        mlp = self.experts.shapes() if self.experts else Mlp.shapes(self.hidden, self.width)
        return layer_shapes(self.hidden, mixer, mlp, self.mixer(layer))

    def pools(self, layer: int) -> list[Pool]:
        return self.delta.pools if self.recurs(layer) else self.heads.pools

    def attention(self, weights: Loader, layer: int) -> GatedDeltaNet | GatedAttention:
        if self.recurs(layer):
            return GatedDeltaNet(weights, self.delta, self.eps)
        return GatedAttention(weights, self.heads, self.eps)

    def mlp(self, weights: Loader, layer: int, offload: ExpertOffload | None) -> Mlp | Experts:
        return Experts(weights, self.experts, offload) if self.experts else Mlp(weights)

    def spare(self, name: str) -> bool:
        """A config that was saved again may have lost the MTP layer's key."""
        return name.startswith(("mtp.", f"model.layers.{self.depth}.")) or super().spare(name)


class Qwen35Moe(Qwen35):
    """Every layer has experts, and a shared one behind a gate."""

    def read_experts(self, config: Config) -> ExpertSizes:
        config.require("mlp_only_layers", [])
        routed = ExpertSizes.softmax(config, "moe_intermediate_size", 1.0, normalise=True)
        return replace(routed, gated_width=config.size("shared_expert_intermediate_size"))
