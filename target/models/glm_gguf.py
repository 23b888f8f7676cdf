"""Converts a GLM in safetensors to a `glm-dsa` GGUF file that llama.cpp reads too."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gguf

from target.base.errors import check_choice
from target.checkpoint.copies import is_copy
from target.checkpoint.hf import Checkpoint
from target.checkpoint.kinds import block_of
from target.checkpoint.names import MTP_ENDS, NAMES
from target.checkpoint.translations import GLM_SIZES, SIGMOID, SIZES
from target.checkpoint.vocabulary import as_metadata
from target.checkpoint.weight import File, Weight
from target.checkpoint.writer import Entry, header_of, write_gguf
from target.layers.mla import split_kv_b
from target.layers.rotary import rope_settings
from target.models.architecture import Architecture, stored_ends
from target.models.footprint import UNROUNDED
from target.models.glm import Glm
from target.text.tokenizer import Tokenizer

LAYOUT = "glm-dsa"
FILE_TYPES = {
    "q2_k": gguf.LlamaFileType.MOSTLY_Q2_K,
    "q4_k": gguf.LlamaFileType.MOSTLY_Q4_K_S,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
}


class Conversion:
    """The header and tensor list of the GGUF file to write. Creating one makes every check that the headers allow."""

    def __init__(self, source: Checkpoint, glm: Architecture, tokenizer: Tokenizer, name: str, experts: str) -> None:
        check_choice("convert.experts", experts, FILE_TYPES)
        assert isinstance(glm, Glm)
        self.source, self.glm, self.experts = source, glm, experts
        self.mtp = glm.has_mtp(source)
        if self.mtp:
            source.expect(glm.mtp_shapes(), spare=lambda name: True)
        general = {"name": name, "file_type": int(FILE_TYPES[experts]), "quantization_version": gguf.GGML_QUANT_VERSION}
        metadata = {f"general.{key}": value for key, value in general.items()}
        metadata |= {f"{LAYOUT}.{key}": value for key, value in self._sizes().items()}
        self.entries = list(self._entries())
        self.header = header_of(LAYOUT, metadata | as_metadata(tokenizer, glm.vocab), self.entries)

    def write(self, path: Path, threads: int) -> None:
        files = {weight.source.path for weight in self.source.weights.values() if isinstance(weight.source, File)}
        origin = sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files)
        write_gguf(path, self.header, self.entries, repr(origin), threads)

    def _sizes(self) -> dict[str, Any]:
        glm, config, latent, experts = self.glm, self.source.config, self.glm.latent, self.glm.experts
        rope, dense = rope_settings(config), glm.sparse.count(False)
        inexpressible = {
            "scaled rotary frequencies": rope.get("rope_type", str) != "default",
            "rotary pairs that are not neighbours": not (latent.interleaved and latent.index_interleaved),
            "dense layers after sparse ones": any(glm.sparse[:dense]),
        }
        if features := [feature for feature, present in inexpressible.items() if present]:
            raise config.error(f"a {LAYOUT} file cannot hold {' or '.join(features)}. Run the safetensors as they are.")
        return {theirs: config.size(ours) for ours, theirs in (SIZES | GLM_SIZES).items()} | {
            "block_count": glm.depth + self.mtp,
            "nextn_predict_layers": int(self.mtp),
            "leading_dense_block_count": dense,
            "context_length": glm.context,
            "feed_forward_length": glm.width,
            "vocab_size": glm.vocab,
            "attention.head_count_kv": 1,
            "attention.kv_lora_rank": latent.kv_rank,
            "attention.key_length": latent.kv_rank + latent.rope,
            "attention.value_length": latent.kv_rank,
            "attention.key_length_mla": latent.nope + latent.rope,
            "attention.value_length_mla": latent.value,
            "attention.layer_norm_rms_epsilon": glm.eps,
            "attention.indexer.types": glm.indexed,
            "rope.freq_base": rope.get("rope_theta", float, 10000.0),
            "expert_shared_count": experts.shared,
            "expert_gating_func": SIGMOID,
            "expert_weights_norm": experts.normalise,
            "expert_weights_scale": experts.scale,
            "expert_group_count": 1,
            "expert_group_used_count": 1,
        }

    def _entries(self) -> Iterator[Entry]:
        glm, latent, weights = self.glm, self.glm.latent, self.source.weights
        stacks: dict[str, list[str]] = {}
        for name in glm.shapes() | (glm.mtp_shapes() if self.mtp else {}):
            stacks.setdefault(NAMES[LAYOUT].to_gguf(name), []).append(name)
        for (part, stored), end in zip(MTP_ENDS, stored_ends(self.source, glm), strict=True):
            name = f"model.layers.{glm.depth}.{part}"
            if self.mtp and name in weights and not is_copy(weights[name], end):
                stacks[f"blk.{glm.depth}.{stored}"] = [name]
        # Older builds of llama.cpp want an indexer on every layer, so a layer without one gets a copy from below.
        for part in latent.indexer_shapes():
            below: list[str] = []
            for name in (f"model.layers.{layer}.self_attn.{part}" for layer in range(glm.depth + self.mtp)):
                if below := [name] if name in weights else below:
                    stacks[NAMES[LAYOUT].to_gguf(name)] = below
        for stored, names in stacks.items():
            stack = [weights[name] for name in names]
            if names[0].endswith("kv_b_proj.weight"):
                shapes = (latent.heads, latent.kv_rank, latent.nope), (latent.heads, latent.value, latent.kv_rank)
                for half, (part, shape) in enumerate(zip("kv", shapes, strict=True)):
                    name = NAMES[LAYOUT].to_gguf(names[0].replace("kv_b", f"{part}_b"))
                    yield Entry(name, first_fitting(shape, "q8_0"), shape, partial(self._half, stack[0], half))
            elif "_exps" in stored:
                kind = first_fitting(stack[0].shape, self.experts, "q8_0")
                yield Entry(stored, kind, (len(stack), *stack[0].shape), stack.copy)
            else:
                exact = len(stack[0].shape) == 1 or names[0].endswith(UNROUNDED)
                yield Entry(
                    stored, "f32" if exact else first_fitting(stack[0].shape, "q8_0"), stack[0].shape, stack.copy
                )

    def _half(self, joined: Weight, half: int) -> list[Weight]:
        return [Weight.of(split_kv_b(joined.read(), self.glm.latent)[half])]


def first_fitting(shape: tuple[int, ...], *kinds: str) -> str:
    """Returns the first of the types whose blocks divide a row exactly, or else f32."""
    return next((kind for kind in kinds if shape[-1] % block_of(kind)[0] == 0), "f32")
