"""Loads a target: first the headers and every check, then the bytes."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

from target.base.constants import LATENT_EPS
from target.base.errors import UserError
from target.base.files import read_json
from target.base.progress import no_progress, progress
from target.checkpoint.config import Config
from target.checkpoint.copies import is_copy
from target.checkpoint.gguf import GgufCheckpoint
from target.checkpoint.hf import Checkpoint, Shapes
from target.checkpoint.hub import cached
from target.checkpoint.hub_ids import hub_id
from target.checkpoint.nested import text_config
from target.checkpoint.outline import Outline
from target.checkpoint.remote import locate_headers
from target.checkpoint.vocabulary import GgufTokenizer
from target.kernels.ops import Kernels
from target.layers.moe import EXPERT_COUNTS
from target.models.architecture import EMBEDDING, HEAD, Architecture
from target.models.glm_gguf import Conversion
from target.models.registry import FAMILIES, family_of
from target.models.target import Target
from target.text.tokenizer import Tokenizer

TENSORS, MOST_EXPERTS = "*.safetensors*", 1 << 17
QUICK_BYTES = 2 << 30  # less than this loads with no progress bar
SAMPLED = 16  # tensors whose first bytes go into a fingerprint


def open_checkpoint(path: Path) -> Checkpoint:
    return Checkpoint(path) if path.is_dir() else GgufCheckpoint(path)


def open_unfetched(path: str, setting: str, shapes_of: Callable[[Config], Shapes]) -> Checkpoint:
    """Opens a model for a plan, and downloads no weights. If they are not here, its config or headers stand in."""
    file = locate_headers(path, setting)
    if file.suffix.lower() != ".json":
        return open_checkpoint(file)
    if cached(path, setting) if hub_id(path) else (file.name == "config.json" and any(file.parent.glob(TENSORS))):
        return open_checkpoint(file.parent)
    return Outline(config := text_config(Config(read_json(file), file)), shapes_of(config))


def shapes_in(config: Config, latent_eps: float = LATENT_EPS, indexer: bool = True) -> Shapes:
    """Returns the shapes of the tensors that a config promises, with those of any drafter."""
    config.require("model_type", *FAMILIES)
    architecture = FAMILIES[config.get("model_type", str)].architecture.read(config, latent_eps, indexer)
    if architecture.experts and architecture.experts.routed * architecture.depth > MOST_EXPERTS:
        raise config.error(f"it has more than {MOST_EXPERTS:,} experts in all its layers. Correct it.")
    return architecture.shapes() | architecture.drafter_shapes(config)


def label_of(path: str, checkpoint: Checkpoint) -> str:
    """Names a checkpoint as the user did, because a download's own folder is named by its hash."""
    return checkpoint.label if checkpoint.path.is_file() else Path(path).absolute().name


def fingerprint(checkpoint: Checkpoint) -> str:
    """Tells models apart by a sample of their bytes. Version 1 files hold it; `checkpoint_digest` knows every byte."""
    weights = sorted(checkpoint.weights.items())
    digest = hashlib.sha256(json.dumps(checkpoint.config.values, sort_keys=True).encode())
    digest.update(repr([(name, weight.kind, weight.shape) for name, weight in weights]).encode())
    for _, weight in weights[:: max(1, len(weights) // SAMPLED)]:
        digest.update(weight.bytes.reshape(-1)[:4096].tobytes())
    return digest.hexdigest()[:16]


def read_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    tokenizer = (
        GgufTokenizer(checkpoint.metadata) if isinstance(checkpoint, GgufCheckpoint) else Tokenizer(checkpoint.path)
    )
    if (family := family_of(checkpoint.config)) and (own := family.architecture.template(checkpoint, tokenizer.source)):
        tokenizer.source = own
    return tokenizer


def read_architecture(checkpoint: Checkpoint, latent_eps: float = LATENT_EPS, indexer: bool = True) -> Architecture:
    config = checkpoint.config
    if "fc.weight" in checkpoint:
        raise config.error("this is a drafter, not a target. Give it as drafter.path.")
    config.require("model_type", *FAMILIES)
    for key in ("num_hidden_layers", "n_routed_experts", *EXPERT_COUNTS):
        if config.size(key, 0, least=0) > len(checkpoint):
            raise config.error(f"'{key}' exceeds the number of tensors. Take config and weights from one model.")
    architecture = FAMILIES[config.get("model_type", str)].architecture.read(config, latent_eps, indexer)
    architecture.tied = architecture.tied and tie(checkpoint)
    checkpoint.expect(architecture.shapes(), architecture.spare)
    return architecture


def tie(checkpoint: Checkpoint) -> bool:
    """Returns whether one matrix is both embedding and head. As in transformers, a head that differs is not tied."""
    weights, embedding, head = checkpoint.weights, f"{EMBEDDING}.weight", f"{HEAD}.weight"
    if head in weights and embedding not in weights:  # a file may keep the matrix under either name
        weights[embedding] = weights.pop(head)
    return head not in weights or is_copy(weights[head], weights[embedding])


def conversion_of(source: Checkpoint, name: str, experts: str) -> Conversion:
    family = FAMILIES.get(source.config.get("model_type", str))
    if source.path.is_file() or not (family and family.conversion):
        raise UserError(f"task=convert takes a GLM-5.2 in safetensors, and {source.path} is not one. Set target.path.")
    return family.conversion(source, read_architecture(source), read_tokenizer(source), name, experts)


def page_in(target: Target) -> None:
    """Reads the memory-mapped weights now, so that no timed run waits for the disk when it first needs an expert."""
    weights = [weight for ops in target.piecewise.back_ends if isinstance(ops, Kernels) for weight in ops.in_place]
    if target.architecture.tied and target.link.leads and target.head[0].copy is not None:
        # The head's copy has the table's bytes, and a step looks up only a few of its rows.
        table = target.checkpoint.weights[f"{EMBEDDING}.weight"]
        weights = [weight for weight in weights if weight is not table]
    weights.sort(key=lambda weight: (id(weight.source), weight.offset))  # in file order, for sequential reads
    total, unshown = sum(weight.size for weight in weights), 0
    with progress("Reading the weights", total) if total > QUICK_BYTES else no_progress() as advance:
        for weight in weights:
            weight.page_in()
            if (unshown := unshown + weight.size) > total // 500 or weight is weights[-1]:
                advance(unshown)
                unshown = 0
