"""Loads a target: first the headers and every check, then the bytes."""

from target.checkpoint.hf import Checkpoint
from target.checkpoint.loader import Loader
from target.kernels.reference import Kernels
from target.models.decoder import Architecture, Target
from target.models.glm import LATENT_EPS, Glm
from target.models.llama import Llama


def read_architecture(checkpoint: Checkpoint, latent_eps: float = LATENT_EPS) -> Architecture:
    config = checkpoint.config
    config.require("model_type", "glm_moe_dsa", "llama", "qwen3")
    if config.size("num_hidden_layers") > len(checkpoint):
        raise config.error("'num_hidden_layers' exceeds the number of tensors. Take config and weights from one model.")
    architecture = Glm(config, latent_eps) if config.get("model_type", str) == "glm_moe_dsa" else Llama(config)
    checkpoint.expect(architecture.shapes(), architecture.spare)
    return architecture


def load_target(
    checkpoint: Checkpoint, kernels: Kernels, quant: str = "none", latent_eps: float = LATENT_EPS
) -> Target:
    return Target(read_architecture(checkpoint, latent_eps), checkpoint, Loader(checkpoint, kernels, quant))
