"""Granite's mixture of experts."""

from dataclasses import replace

from target.checkpoint.config import Config
from target.layers.gqa import Heads
from target.layers.moe import ExpertSizes
from target.models.llama import Llama


def multiplier(config: Config, key: str) -> float:
    if not (value := config.get(key, float, 1.0)) > 0:
        raise config.error(f"'{key}' is {value}, and should be above 0. Correct it.")
    return value


class GraniteMoe(Llama):
    """Llama with experts, and with multipliers on the embedding, the scores, each sublayer's output and the logits."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.embedding_scale = multiplier(config, "embedding_multiplier")
        self.logit_scale = 1 / multiplier(config, "logits_scaling")

    def read_heads(self, config: Config) -> Heads:
        scale, out_scale = multiplier(config, "attention_multiplier"), multiplier(config, "residual_multiplier")
        return replace(Heads.read(config, normed=False), scale=scale, out_scale=out_scale)

    def read_experts(self, config: Config) -> ExpertSizes:
        return ExpertSizes.softmax(
            config, "intermediate_size", multiplier(config, "residual_multiplier"), normalise=True
        )
