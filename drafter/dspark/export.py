"""A DSpark or DFlash drafter as a `dflash` GGUF file, which llama.cpp runs."""

import logging
from pathlib import Path
from typing import Any

import gguf

from drafter.config import EMBEDDING, HEAD
from drafter.dspark.config import DSparkConfig
from drafter.dspark.formats import dflash2_keys
from drafter.dspark.load import DSparkSpec
from drafter.dspine.config import DSpineConfig
from drafter.trained import draft_ids
from target.base.errors import UserError
from target.checkpoint.kinds import block_of
from target.checkpoint.names import NAMES
from target.checkpoint.vocabulary import as_metadata
from target.checkpoint.weight import Weight
from target.checkpoint.writer import Entry, header_of, write_gguf
from target.layers.rotary import Rotary
from target.models.load import fingerprint
from target.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

LAYOUT = "dflash"
NARROWER = "a block drafter of another width than its target"
FILE_TYPES = {"q8_0": gguf.LlamaFileType.MOSTLY_Q8_0, "f16": gguf.LlamaFileType.MOSTLY_F16}
FILE_TYPES |= {"f32": gguf.LlamaFileType.ALL_F32}


def beyond_gguf(config: DSparkConfig) -> list[str]:
    """Returns what the drafter has that a GGUF file cannot hold."""
    heads, sliding = config.heads, [mask for mask in config.masks if mask.window]
    inexpressible = {
        f"a {config.markov} Markov head": config.markov not in (None, "vanilla"),
        "anchor-first slots with no Markov head": config.anchor_first and not config.markov,
        NARROWER: bool(config.tap_width),
        "attention biases": heads.biased,
        "rotary pairs that are neighbours": heads.interleaved,
        "causal layers beside others that are not": config.mixes_masks,
        "a window that hides later slots": any(mask.symmetric and not mask.causal for mask in sliding),
        "DSpine's injections": isinstance(config, DSpineConfig),
        "a head of your own": bool(config.own_head),
    }
    return [feature for feature, present in inexpressible.items() if present]


def sizes_of(config: DSparkConfig) -> dict[str, Any]:
    heads, sliding = config.heads, [mask for mask in config.masks if mask.window]
    if features := beyond_gguf(config):
        raise UserError(f"A {LAYOUT} GGUF file cannot hold {' or '.join(features)}. Use the drafter's folder as it is.")
    if not all(mask.trailing for mask in sliding):
        log.warning(
            "In a GGUF file a window ends at each slot, and this drafter's ends at the anchor. "
            "So from %d tokens of context on, some drafts will differ.",
            max((sliding[0].window or 0) - config.slots + 1, 1),
        )
    gain = {"rope.scaling.attn_factor": float(config.rotary.gain)} if config.scaling else {}
    optional = {
        "embedding_scale": config.embedding_scale != 1 and float(config.embedding_scale),
        "logit_scale": config.logit_scale != 1 and float(config.logit_scale),
        "final_logit_softcapping": float(config.logit_cap),
        **dflash2_keys(config),
    }
    window = {
        "attention.sliding_window": sliding[0].window if sliding else None,
        "attention.sliding_window_pattern": [bool(mask.window) for mask in config.masks],
    }
    return (
        (window if sliding else {})
        | gain
        | {key: value for key, value in optional.items() if value}
        | {
            "block_count": len(config.masks),
            "context_length": config.context,
            "embedding_length": config.hidden,
            "feed_forward_length": config.width,
            "attention.head_count": heads.queries,
            "attention.head_count_kv": heads.keys,
            "attention.key_length": heads.dim,
            "attention.value_length": heads.dim,
            "attention.causal": config.masks[0].causal,
            "attention.layer_norm_rms_epsilon": config.eps,
            "rope.freq_base": float(config.theta),
            "block_size": config.slots,
            "target_layers": list(config.taps),
            "sample_from_anchor": config.anchor_first,
            "has_confidence_head": config.confidence,
        }
    )


def export_gguf(drafter: DSparkSpec, tokenizer: Tokenizer, kind: str, path: Path, threads: int) -> None:
    """Writes a drafter as a GGUF file.

    llama.cpp borrows the target's head only for a whole vocabulary, so a reduced one gets a copy of its rows.
    """
    assert drafter.checkpoint
    config, own = drafter.config, {EMBEDDING, HEAD} - set(drafter.borrowed)
    weights = {name: drafter.weights[name] for name in [*config.shapes(), *sorted(own)] if name not in ("d2t", "t2d")}
    if config.draft_vocab < config.vocab:
        ids = draft_ids(drafter.checkpoint, config)
        weights |= {"d2t": Weight.of(ids)} | ({} if HEAD in own else {HEAD: drafter.target_head.gather(ids.numpy())})
    if config.scaling:  # a factor for each pair can hold any kind of scaling
        plain = Rotary.plain(config.theta, config.heads.dim)
        weights["rope_freqs.weight"] = Weight.of(plain.frequencies / config.rotary.frequencies)

    def entry(name: str, weight: Weight) -> Entry:
        packs = len(weight.shape) == 2 and weight.shape[1] % block_of(kind)[0] == 0 and "confidence" not in name
        stored = "i64" if name == "d2t" else kind if packs else "f32"
        return Entry(NAMES[LAYOUT].to_gguf(name), stored, weight.shape, lambda: [weight])

    entries = [entry(*item) for item in weights.items()]
    metadata: dict[str, Any] = {"general.type": "model", "general.name": drafter.label}
    metadata["general.file_type"] = int(FILE_TYPES[kind])
    metadata |= {f"{LAYOUT}.{key}": value for key, value in sizes_of(config).items()}
    metadata |= as_metadata(tokenizer, config.vocab) | {"tokenizer.ggml.mask_token_id": config.mask_token}
    write_gguf(path, header_of(LAYOUT, metadata, entries), entries, fingerprint(drafter.checkpoint), threads)
