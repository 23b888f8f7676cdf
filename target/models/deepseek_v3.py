"""DeepSeek V3.2 and V3, from which GLM-5.2 differs little: their experts come in groups, and V3 has no indexer."""

from dataclasses import replace
from typing import Any

from target.base.constants import LATENT_EPS
from target.base.errors import Unsupported
from target.checkpoint.config import Config
from target.models.glm import Glm

NORM_EPS = 1e-6  # of the latent norms


class DeepSeekV32(Glm):
    """Every layer has an indexer, whose rotary pairs are not neighbours."""

    def __init__(self, config: Config, latent_eps: float = LATENT_EPS, indexer: bool = True) -> None:
        """GLM's `latent_eps` is a default that does not apply here."""
        config.require("topk_method", "noaux_tc")
        config.require("moe_layer_freq", 1)
        config.require("attention_bias", False)
        if "q_lora_rank" not in config:
            raise Unsupported(f"{config.path}: 'q_lora_rank' is missing, and only low-rank queries are supported.")
        values = {"indexer_rope_interleave": False} | config.values | {"n_group": 1} | self.implied(config)
        super().__init__(replace(config, values=values), NORM_EPS if latent_eps == LATENT_EPS else latent_eps, indexer)
        experts, groups = self.experts, config.size("n_group", 1)
        if (kept := config.size("topk_group", groups)) < groups:
            if experts.routed % groups or (size := experts.routed // groups) < 2 or kept * size < experts.top_k:
                raise config.error(f"{experts.routed} experts do not suit 'n_group' and 'topk_group'. Correct them.")
            self.experts = replace(experts, groups=groups, kept=kept)

    def implied(self, config: Config) -> dict[str, Any]:
        """Returns the keys of GLM's that this family's configs leave out."""
        return {}


class DeepSeekV3(DeepSeekV32):
    """V3, V3.1 and R1. A config that keeps an `index_topk` is of a later model, relabelled to run with no indexer."""

    def implied(self, config: Config) -> dict[str, Any]:
        top_k = config.size("index_topk", 1)
        return {"index_n_heads": 1, "index_head_dim": config.size("qk_rope_head_dim"), "index_topk": top_k}

    @property
    def lacks_indexer(self) -> bool:
        return self.latent.index_top_k > 1

    def runs_indexer(self, layer: int) -> bool:
        return False

    def caveats(self) -> list[str]:
        return super().caveats() if self.lacks_indexer else []
