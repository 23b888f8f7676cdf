"""Gemma 4: sliding and global attention, with experts beside the MLP or with embeddings for each layer."""

import math
import re
from dataclasses import replace
from typing import Any

from target.base.errors import Unsupported
from target.checkpoint.config import Config
from target.checkpoint.hf import Shapes
from target.kernels.loader import Loader
from target.layers.common import Mlp, under
from target.layers.moe import ExpertOffload, Experts, ExpertSizes
from target.layers.rotary import Rotary, proportional_rotary
from target.layers.sandwich import LayerEmbeddings, SandwichLayer
from target.layers.sliding import SlidingAttention, SlidingHeads
from target.models.architecture import Architecture
from target.state.pools import Pool

SLIDING, GLOBAL = "sliding_attention", "full_attention"
USUAL_ROPES: dict[str, dict[str, Any]] = {
    SLIDING: {"rope_theta": 1e4},
    GLOBAL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def global_sizes(config: Config, slides: list[bool]) -> Config:
    """Returns the keys in which the global layers differ. A config that was saved again has them for each layer."""
    if "per_layer_config" not in config:
        keys = config.values.get("num_global_key_value_heads") if config.get("attention_k_eq_v", bool, False) else None
        return Config({"head_dim": config.size("global_head_dim", 512), "num_key_value_heads": keys}, config.path)
    listed = config.section("per_layer_config")
    own = {name.lstrip("0") or "0": listed.section(name).values for name in listed.values}
    last = own.get(str(slides.index(False)), {}) if False in slides else {}
    if last.keys() - {"head_dim", "num_key_value_heads"} or any(
        own.get(str(n), {}) != ({} if slide else last) for n, slide in enumerate(slides)
    ):
        raise Unsupported(f"{config.path}: 'per_layer_config' may give only the global layers' heads, and alike.")
    return Config(last, config.path)


def heads_of(config: Config, kind: str, own: Config) -> SlidingHeads:
    hidden, queries = config.size("hidden_size"), config.size("num_attention_heads")
    keys, dim = (own.size(key, config.size(key)) for key in ("num_key_value_heads", "head_dim"))
    if queries % keys:
        raise config.error(f"{queries} attention heads cannot share {keys} key-value heads. Correct the counts.")
    rope = Config(config.section("rope_parameters").get(kind, dict, USUAL_ROPES[kind]), config.path)
    window = config.size("sliding_window") if kind == SLIDING else 0
    alike = kind == GLOBAL and config.get("attention_k_eq_v", bool, False)
    return SlidingHeads(hidden, queries, keys, dim, proportional_rotary(rope, dim).frequencies, window, alike)


class Gemma4(Architecture):
    """The layers from `caching` on read the cache of the last layer of their kind before those."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.require("hidden_activation", "gelu_pytorch_tanh")
        config.require("use_bidirectional_attention", "vision")
        config.require("attention_bias", False)
        usual = [(layer + 1) % 6 > 0 for layer in range(self.depth)]
        self.slides = config.flags("layer_types", SLIDING, GLOBAL, self.depth) if "layer_types" in config else usual
        self.slides[-1] = (
            self.slides[-1] and "gguf" in config
        )  # as transformers overrules a config, and llama.cpp does not
        self.sliding = heads_of(config, SLIDING, config)
        self.whole = heads_of(config, GLOBAL, global_sizes(config, self.slides))
        self.caching = self.depth - config.size("num_kv_shared_layers", 0, least=0, most=self.depth)
        if {*self.slides} != {*self.slides[: self.caching]}:
            raise config.error("'num_kv_shared_layers' leaves a kind of layer with no cache to read. Correct it.")
        self.width, self.doubles = config.size("intermediate_size"), config.get("use_double_wide_mlp", bool, False)
        self.own_width = config.size("hidden_size_per_layer_input", 0, least=0)
        self.layer_inputs_width = self.depth * self.own_width
        if self.own_width:
            config.require("vocab_size_per_layer_input", self.vocab)
        if config.get("enable_moe_block", bool, False):
            counted = replace(config, values=config.values | {"num_experts_per_tok": config.size("top_k_experts")})
            self.experts = replace(
                ExpertSizes.softmax(counted, "moe_intermediate_size", 1.0, True), gelu=True, scaled=True
            )
        self.tied, self.rotary = config.get("tie_word_embeddings", bool, True), Rotary(self.sliding.frequencies[:1])
        self.embedding_scale, self.logit_cap = self.hidden**0.5, config.get("final_logit_softcapping", float, 0.0)
        mlp = 3 * self.width * (1 + self.doubles) + (self.experts.floats if self.experts else 0)
        self.floats = max(self.sliding.floats, self.whole.floats) + mlp + 4 * (self.hidden + self.layer_inputs_width)

    def split_heads(self, ranks: int) -> dict[str, int]:
        counts = {
            "attention heads": self.whole.queries,
            "key-value heads": math.gcd(self.sliding.keys, self.whole.keys),
        }
        self.sliding, self.whole = (
            replace(heads, queries=heads.queries // ranks, keys=heads.keys // ranks)
            for heads in (self.sliding, self.whole)
        )
        return counts

    def heads(self, layer: int) -> SlidingHeads:
        return self.sliding if self.slides[layer] else self.whole

    def cache_owner(self, layer: int) -> int:
        return max(n for n in range(min(layer + 1, self.caching)) if self.slides[n] == self.slides[layer])

    def pools(self, layer: int) -> list[Pool]:
        return self.heads(layer).pools if layer < self.caching else []

    def first_shapes(self) -> Shapes:
        own = LayerEmbeddings.shapes(self.vocab, self.hidden, self.depth, self.own_width) if self.own_width else {}
        return super().first_shapes() | under("model", own)

    def layer_inputs(self, weights: Loader) -> LayerEmbeddings | None:
        return LayerEmbeddings(weights, self.eps) if self.own_width else None

    def layer_shapes(self, layer: int) -> Shapes:
        mlp = Mlp.shapes(self.hidden, self.width * (2 if self.doubles and layer >= self.caching else 1))
        shapes = SandwichLayer.shapes(self.hidden, bool(self.experts), self.own_width)
        shapes |= under("self_attn", self.heads(layer).shapes(layer < self.caching))
        return shapes | under("mlp", mlp | (self.experts.shapes() if self.experts else {}))

    def layer(self, weights: Loader, layer: int, offload: ExpertOffload | None = None) -> SandwichLayer:
        attention = SlidingAttention(weights / "self_attn", self.heads(layer), self.eps, layer < self.caching)
        experts = Experts(weights / "mlp", self.experts, offload) if self.experts else None
        return SandwichLayer(
            weights, self.eps, attention, experts, range(layer * self.own_width, (layer + 1) * self.own_width)
        )

    def spare(self, name: str) -> bool:
        """A layer that reads another's cache may still carry the tensors for its own."""
        unused = re.fullmatch(r"model\.layers\.(\d+)\.self_attn\.(k_proj|v_proj|k_norm)\.weight", name)
        return bool(unused and self.caching <= int(unused[1]) < self.depth) or super().spare(name)
