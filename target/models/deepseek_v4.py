"""DeepSeek V4: hyper-connections, compressed attention, and clamped experts that the first layers choose by token."""

from dataclasses import replace
from pathlib import Path

from target.checkpoint.config import Config
from target.checkpoint.hf import Checkpoint, Shapes
from target.kernels.loader import Loader
from target.layers.common import layer_shapes, under
from target.layers.compressed import HEAVY, SPARSE, CompressedAttention, CompressedSizes
from target.layers.hyper import HyperLayer, HyperSizes, Streams
from target.layers.moe import ExpertOffload, Experts, ExpertSizes
from target.layers.rotary import Rotary, rope_settings, rotary_of
from target.models.architecture import Architecture
from target.state.pools import Pool

RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": SPARSE, "heavily_compressed_attention": HEAVY}
TEMPLATE = Path(__file__).with_suffix(".jinja")
WIDEST_WINDOW = 1 << 14


def as_released(config: Config) -> Config:
    """Returns the release's keys, which transformers replaces with its own when it saves a config."""
    values, depth = dict(config.values), config.size("num_hidden_layers")
    if "compress_ratios" not in config and "layer_types" in config:
        for kind in RATIOS:
            config.section("compress_rates").require(kind, RATIOS[kind])
        values["compress_ratios"] = [RATIOS.get(kind, -1) for kind in config.items("layer_types", str, count=depth)]
    if "mlp_layer_types" in config:
        hashed = config.flags("mlp_layer_types", "hash_moe", "moe", depth)
        Config({"mlp_layer_types": hashed}, config.path).require("mlp_layer_types", sorted(hashed, reverse=True))
        values["num_hash_layers"] = sum(hashed)
    if "qk_rope_head_dim" not in config and "partial_rotary_factor" in config:
        values["qk_rope_head_dim"] = round(config.size("head_dim") * config.get("partial_rotary_factor", float))
    if "compress" in (ropes := config.section("rope_parameters")):
        compress = ropes.section("compress").values | {"partial_rotary_factor": None}
        values |= {"rope_theta": ropes.section("main").get("rope_theta", float), "rope_parameters": compress}
        values["compress_rope_theta"] = compress.get("rope_theta")
    return replace(config, values=values)


def attention_sizes(config: Config, eps: float) -> CompressedSizes:
    keys = "hidden_size num_attention_heads head_dim q_lora_rank o_groups o_lora_rank"
    hidden, heads, dim, q_rank, groups, o_rank = map(config.size, keys.split())
    index = config.size("index_n_heads"), config.size("index_head_dim"), config.size("index_topk")
    if heads % groups:
        raise config.error(f"'o_groups' is {groups}, which does not divide its {heads} heads. Correct it.")
    window = config.size("sliding_window", most=WIDEST_WINDOW)
    return CompressedSizes(hidden, heads, dim, q_rank, groups, o_rank, window, *index, eps)


def expert_sizes(config: Config) -> ExpertSizes:
    config.require("scoring_func", "sqrtsoftplus")
    return replace(ExpertSizes.deepseek(config, "sqrtsoftplus"), limit=max(config.get("swiglu_limit", float), 0))


class DeepSeekV4(Architecture):
    """Its drafters are made of its own layers: those from `depth` on have a window alone, and a biased router."""

    experts: ExpertSizes
    scores_positions = lends_layers = True

    def __init__(self, config: Config) -> None:
        super().__init__(config := as_released(config))
        config.require("num_key_value_heads", 1)
        for key in ("attention_bias", "mlp_bias"):
            config.require(key, False)
        self.sizes, self.experts = attention_sizes(config, self.eps), expert_sizes(config)
        self.hyper = HyperSizes.read(config, self.eps)
        self.residual = Streams(self.hyper)
        self.ratios = config.items("compress_ratios", int)[: self.depth]
        self.hashed = config.size("num_hash_layers", least=0)
        if len(self.ratios) < self.depth or set(self.ratios) - set(RATIOS.values()):
            raise config.error(f"'compress_ratios' should give 0, {SPARSE} or {HEAVY} for each layer. Correct it.")
        rope = config.size("qk_rope_head_dim", most=min(self.sizes.dim, self.sizes.index_dim))
        scaled = rope_settings(config).values | {"rope_theta": config.get("compress_rope_theta", float)}
        self.rotary = rotary_of(
            Config({"rope_type": "default", "rope_theta": config.get("rope_theta", float)}, config.path), rope
        )
        self.compressed_rotary = Rotary(rotary_of(Config(scaled, config.path), rope).frequencies)  # with no gain
        self.floats = self.sizes.floats + self.experts.floats + 3 * self.hyper.streams * self.hidden

    def split_heads(self, ranks: int) -> dict[str, int]:
        heads, groups = self.sizes.heads, self.sizes.groups
        self.sizes = replace(self.sizes, heads=heads // ranks, groups=groups // ranks)
        return {"groups of attention heads": groups}

    def ratio(self, layer: int) -> int:
        return self.ratios[layer] if layer < self.depth else 0

    def mixture(self, layer: int) -> ExpertSizes:
        return replace(self.experts, hashed=self.vocab if layer < min(self.hashed, self.depth) else 0)

    def pools(self, layer: int) -> list[Pool]:
        return self.sizes.pools(self.ratio(layer))

    def layer_shapes(self, layer: int) -> Shapes:
        shapes = layer_shapes(self.hidden, self.sizes.shapes(self.ratio(layer)), self.mixture(layer).shapes())
        return shapes | self.hyper.layer_shapes()

    def end_shapes(self) -> Shapes:
        return {"norm.weight": (self.hidden,)} | self.residual.shapes()

    def layer(self, weights: Loader, layer: int, offload: ExpertOffload | None = None) -> HyperLayer:
        rotary = self.compressed_rotary if self.ratio(layer) else self.rotary
        attention = CompressedAttention(weights / "self_attn", self.sizes, self.ratio(layer), rotary.frequencies)
        return HyperLayer.of(weights, self.hyper, attention, Experts(weights / "mlp", self.mixture(layer), offload))

    def spare(self, name: str) -> bool:
        return name.startswith("mtp.") or super().spare(name)

    @classmethod
    def declares_mtp(cls, config: Config) -> bool:
        """A release with DSpark still declares one MTP layer."""
        return config.size("num_nextn_predict_layers", 0, least=0) > 0 and "dspark_block_size" not in config

    @classmethod
    def template(cls, checkpoint: Checkpoint, stored: str) -> str | None:
        """The releases have none, and the one in llama.cpp's files leaves tools' results out of order."""
        if stored and not checkpoint.path.is_file():
            return None
        config = checkpoint.config
        preview = len(config.get("compress_ratios", list, [])) == config.size("num_hidden_layers") + 1
        return "{%- set preview = true -%}" * preview + TEMPLATE.read_text(encoding="utf-8")

    def has_mtp(self, checkpoint: Checkpoint) -> bool:
        return "mtp.0.e_proj.weight" in checkpoint

    def mtp_shapes(self) -> Shapes:
        joints: Shapes = dict.fromkeys(["e_proj.weight", "h_proj.weight"], (self.hidden, self.hidden))
        norms: Shapes = dict.fromkeys(["enorm.weight", "hnorm.weight"], (self.hidden,))
        return under("mtp.0", self.layer_shapes(self.depth) | self.end_shapes() | joints | norms)

    def dspark_shapes(self, stages: int, taps: int, rank: int) -> Shapes:
        first: Shapes = {"main_proj.weight": (self.hidden, taps * self.hidden), "main_norm.weight": (self.hidden,)}
        heads: Shapes = {f"markov_head.markov_w{n}.weight": (self.vocab, rank) for n in (1, 2)}
        heads["confidence_head.proj.weight"] = (1, self.hidden + rank)
        shapes = under("mtp.0", first) | under(f"mtp.{stages - 1}", heads | self.end_shapes())
        for stage in range(stages):
            shapes |= under(f"mtp.{stage}", self.layer_shapes(self.depth))
        return shapes

    def drafter_shapes(self, config: Config) -> Shapes:
        """The ratios go on past the target's layers, with one for each of the drafter's."""
        if "dspark_block_size" not in config:
            return self.mtp_shapes() if self.declares_mtp(config) else {}
        taps = config.items("dspark_target_layer_ids", int)
        stages = len(config.get("compress_ratios", list, [])) - self.depth
        return self.dspark_shapes(max(stages, 1), len(taps), config.size("dspark_markov_rank"))
