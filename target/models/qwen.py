"""Qwen2, Qwen3 and Qwen3-MoE."""

from dataclasses import replace

from target.checkpoint.config import Config
from target.layers.gqa import Heads
from target.layers.moe import ExpertSizes
from target.models.llama import Llama


class Qwen2(Llama):
    """Llama with biases on the queries, keys and values."""

    def read_heads(self, config: Config) -> Heads:
        return replace(Heads.read(config, normed=False), biased=True, out_unbiased=True)


class Qwen3(Llama):
    """Llama with a norm on each query and key head."""

    def read_heads(self, config: Config) -> Heads:
        return Heads.read(config, normed=True)


class Qwen3Moe(Qwen3):
    """Qwen3 with experts in every `decoder_sparse_step`-th layer, apart from `mlp_only_layers`."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.sparse_step = config.size("decoder_sparse_step", 1)
        self.dense = set(config.items("mlp_only_layers", int, []))

    def read_experts(self, config: Config) -> ExpertSizes:
        return ExpertSizes.softmax(config, "moe_intermediate_size", 1.0, config.get("norm_topk_prob", bool, False))

    def experts_of(self, layer: int) -> ExpertSizes | None:
        return None if layer in self.dense or (layer + 1) % self.sparse_step else self.experts
