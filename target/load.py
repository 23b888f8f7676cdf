"""Loads a target: first the headers and every check, then the bytes."""

from pathlib import Path

from target.checkpoint.gguf import GgufCheckpoint
from target.checkpoint.hf import Checkpoint
from target.checkpoint.loader import Loader
from target.checkpoint.vocabulary import GgufTokenizer
from target.kernels.reference import Kernels
from target.models.decoder import Architecture, Target
from target.models.glm import LATENT_EPS, Glm
from target.models.llama import Llama
from target.tokenizer import Tokenizer


def open_checkpoint(path: Path) -> Checkpoint:
    return Checkpoint(path) if path.is_dir() else GgufCheckpoint(path)


def read_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    return GgufTokenizer(checkpoint.metadata) if isinstance(checkpoint, GgufCheckpoint) else Tokenizer(checkpoint.path)


def read_architecture(checkpoint: Checkpoint, latent_eps: float = LATENT_EPS, indexer: bool = True) -> Architecture:
    config = checkpoint.config
    if "fc.weight" in checkpoint:
        raise config.error("this is a drafter, not a target. Give it as drafter.path.")
    config.require("model_type", "glm_moe_dsa", "llama", "qwen3")
    for key in ("num_hidden_layers", "n_routed_experts"):
        if config.size(key, 0, least=0) > len(checkpoint):
            raise config.error(f"'{key}' exceeds the number of tensors. Take config and weights from one model.")
    glm = config.get("model_type", str) == "glm_moe_dsa"
    architecture = Glm(config, latent_eps, indexer) if glm else Llama(config)
    checkpoint.expect(architecture.shapes(), architecture.spare)
    return architecture


def load_target(
    checkpoint: Checkpoint, kernels: Kernels, quant: str = "none", latent_eps: float = LATENT_EPS
) -> Target:
    weights = Loader(checkpoint.weights, kernels, quant, checkpoint.small)
    return Target(read_architecture(checkpoint, latent_eps), checkpoint, weights)
