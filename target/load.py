"""Loads a target: first the headers and every check, then the bytes."""

import hashlib
import json
from contextlib import nullcontext
from pathlib import Path

from target.checkpoint.gguf import GgufCheckpoint
from target.checkpoint.hf import Checkpoint
from target.checkpoint.vocabulary import GgufTokenizer
from target.kernels.reference import Kernels
from target.models.decoder import EMBEDDING, Architecture
from target.models.glm import LATENT_EPS, Glm
from target.models.granite import GraniteMoe
from target.models.llama import Llama
from target.models.moe import EXPERT_COUNTS
from target.models.qwen import Qwen2, Qwen3, Qwen3Moe
from target.models.target import Target
from target.progress import progress
from target.tokenizer import Tokenizer

QUICK_BYTES = 2 << 30  # less than this loads with no progress bar
GROUPED = {"llama": Llama, "qwen2": Qwen2, "qwen3": Qwen3, "qwen3_moe": Qwen3Moe, "granitemoe": GraniteMoe}
NATIVE = "glm_moe_dsa", *GROUPED
SAMPLED = 16  # tensors whose first bytes go into a fingerprint


def open_checkpoint(path: Path) -> Checkpoint:
    return Checkpoint(path) if path.is_dir() else GgufCheckpoint(path)


def fingerprint(checkpoint: Checkpoint) -> str:
    weights = sorted(checkpoint.weights.items())
    digest = hashlib.sha256(json.dumps(checkpoint.config.values, sort_keys=True).encode())
    digest.update(repr([(name, weight.kind, weight.shape) for name, weight in weights]).encode())
    for _, weight in weights[:: max(1, len(weights) // SAMPLED)]:
        digest.update(weight.bytes.reshape(-1)[:4096].tobytes())
    return digest.hexdigest()[:16]


def read_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    return GgufTokenizer(checkpoint.metadata) if isinstance(checkpoint, GgufCheckpoint) else Tokenizer(checkpoint.path)


def read_architecture(checkpoint: Checkpoint, latent_eps: float = LATENT_EPS, indexer: bool = True) -> Architecture:
    config = checkpoint.config
    if "fc.weight" in checkpoint:
        raise config.error("this is a drafter, not a target. Give it as drafter.path.")
    config.require("model_type", *NATIVE)
    for key in ("num_hidden_layers", "n_routed_experts", *EXPERT_COUNTS):
        if config.size(key, 0, least=0) > len(checkpoint):
            raise config.error(f"'{key}' exceeds the number of tensors. Take config and weights from one model.")
    family = GROUPED.get(config.get("model_type", str))
    architecture = family(config) if family else Glm(config, latent_eps, indexer)
    checkpoint.expect(architecture.shapes(), architecture.spare)
    return architecture


def page_in(target: Target) -> None:
    """Reads what was left in its file. Otherwise whichever timed run first needed an expert would wait for the disk."""
    weights = [weight for ops in target.relay.back_ends if isinstance(ops, Kernels) for weight in ops.in_place]
    if target.architecture.tied and target.link.leads and target.head[0].copy is not None:
        table = target.checkpoint.weights[
            f"{EMBEDDING}.weight"
        ]  # the head's copy has its bytes, and a step reads a row
        weights = [weight for weight in weights if weight is not table]
    weights.sort(key=lambda weight: (id(weight.source), weight.offset))  # as a disk likes it
    total, unshown = sum(weight.size for weight in weights), 0
    with progress("Reading the weights", total) if total > QUICK_BYTES else nullcontext(int) as advance:
        for weight in weights:
            weight.page_in()
            if (unshown := unshown + weight.size) > total // 500 or weight is weights[-1]:
                advance(unshown)
                unshown = 0
