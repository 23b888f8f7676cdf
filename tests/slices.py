"""python -m tests.slices BUILD FOLDER [NAME ...]: Qwen and Gemma 4 beside llama.cpp.

A slice has a few layers of the real width, with random weights, and the same share of the vocabulary. The tool
llama-quantize in BUILD says which type Q4_K_M gives each tensor. The files and the results go to FOLDER.
"""

import random
import re
import subprocess
import sys
from pathlib import Path
from statistics import median

import numpy as np
import torch

from experiments.llama_cpp import find
from spec import Engine, Fixed, Sampling
from target.checkpoint.gguf import GgufCheckpoint
from target.checkpoint.kinds import block_of
from target.checkpoint.shards import read_shards
from target.checkpoint.synthetic import BLOCKS, random_blocks
from target.checkpoint.writer import Entry, header_of, padded
from target.models.load import shapes_in
from tests.support import RELEASES, Scripted


def qwen(layers, hidden, heads, keys, values):
    return {
        **{"block_count": layers, "embedding_length": hidden, "nextn_predict_layers": 0, "rope.dimension_count": 64},
        **{"attention.head_count": heads, "attention.head_count_kv": keys, "rope.dimension_sections": [11, 11, 10, 0]},
        **{"attention.key_length": 256, "attention.value_length": 256, "ssm.state_size": 128, "ssm.group_count": 16},
        **{"ssm.time_step_rank": values, "ssm.inner_size": 128 * values},
        "attention.recurrent_layers": [layer % 4 < 3 for layer in range(layers)],
    }


GEMMA = {
    **{"block_count": 6, "embedding_length": 2816, "feed_forward_length": 2112, "attention.head_count": 16},
    **{"attention.head_count_kv": [8] * 5 + [2], "attention.sliding_window_pattern": [True] * 5 + [False]},
    **{
        key + end: size
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count")
        for end, size in (("", 512), ("_swa", 256))
    },
    **{
        "attention.sliding_window": 1024,
        "expert_count": 128,
        "expert_used_count": 8,
        "expert_feed_forward_length": 704,
    },
}
EXPERTS = {
    "expert_count": 256,
    "expert_used_count": 8,
    "expert_feed_forward_length": 512,
    "expert_shared_feed_forward_length": 512,
}
# The tiny file whose other keys it has, its vocabulary, and its sizes.
SLICES = {
    "qwen3.8-27b": ("qwen3_5", 248320 * 8 // 64, qwen(8, 5120, 24, 4, 48) | {"feed_forward_length": 17408}),
    "qwen3.5-35b-a3b": ("qwen3_5_moe", 248320 * 8 // 40, qwen(8, 2048, 16, 2, 32) | EXPERTS),
    "gemma-4-26b-a4b": ("gemma4_moe", 262144 * 6 // 30 // 64 * 64, GEMMA),
}
JOINED = {"in_proj_qk.": "in_proj_qkv.", "in_proj_v.": "in_proj_qkv.", "conv1d_qk.": "conv1d.", "conv1d_v.": "conv1d."}
FLOATS = re.compile("conv1d|ffn_gate_inp")
PROMPT, NEW, ROUNDS = 512, 64, 40


def metadata_of(name):
    tiny, vocab, sizes = SLICES[name]
    metadata = read_shards(RELEASES / tiny / "model.gguf").metadata
    layout, known = metadata.pop("general.architecture"), len(metadata["tokenizer.ggml.tokens"])
    for key, more in {
        "tokens": [f"[{n}]" for n in range(known, vocab)],
        "token_type": [1] * vocab,
        "scores": [0.0] * vocab,
    }.items():
        if (key := f"tokenizer.ggml.{key}") in metadata:
            metadata[key] = (metadata[key] + more)[:vocab]
    return layout, metadata | {f"{layout}.{key}": value for key, value in sizes.items()}


def stored_shapes(checkpoint):
    shapes, gemma = {}, checkpoint.layout == "gemma4"
    for name, shape in shapes_in(checkpoint.config).items():
        for part, whole in JOINED.items():
            name = name.replace(part, whole)
        stored = checkpoint.stored_name(re.sub(r"(experts\.\d+\.)(gate|up)", r"\1gate_up", name) if gemma else name)
        shapes[stored] = (shapes.get(stored, (0,))[0] + shape[0], *shape[1:])
    experts = checkpoint.config.values.get("num_experts")
    shapes |= {name: (experts, shape[0] // experts, shape[1]) for name, shape in shapes.items() if "_exps.w" in name}
    return shapes | ({"rope_freqs.weight": (256,)} if gemma else {})


def values_of(entry, rng):
    """The embedding is as large as the layers' outputs, so that tokens differ in the experts that they choose."""
    if entry.name == "rope_freqs.weight":
        return np.where(np.arange(256) < 64, 1, 1e30).astype(np.float32)
    if len(entry.shape) == 1:
        return np.full(
            entry.shape, -0.05 if entry.name.endswith("ssm_a") else 0.25 if "_q_norm" in entry.name else 1, np.float32
        )
    spread = (
        1
        if entry.name == "token_embd.weight" and entry.shape[1] != GEMMA["embedding_length"]
        else entry.shape[-1] ** -0.5
    )
    count = torch.Size(entry.shape).numel() // block_of(entry.kind)[0]
    blocks = random_blocks(entry.kind, count if entry.kind == "f32" else min(count, BLOCKS), rng, spread)
    return np.resize(blocks, (count, blocks.shape[1]))


def write_slice(name, path, build):
    def write(entries, values=False):
        with path.open("wb") as file:
            file.write(header_of(layout, metadata, entries))
            for entry in entries:
                stop = file.tell() + padded(entry.size)
                if values:
                    values_of(entry, rng).tofile(file)
                file.truncate(file.seek(stop))

    (layout, metadata), rng = metadata_of(name), np.random.default_rng(0)
    ends = ["token_embd.weight"] + ["output.weight"] * (layout != "gemma4")
    write([Entry(end, "f16", (SLICES[name][1], 32), list) for end in ends])
    shapes = stored_shapes(GgufCheckpoint(path)).items()
    write(
        entries := [
            Entry(name, "f32" if len(shape) == 1 or FLOATS.search(name) else "f16", shape, list)
            for name, shape in shapes
        ]
    )
    line = find(build, "llama-quantize"), "--dry-run", path, "Q4_K_M"
    listed = subprocess.run(line, capture_output=True, text=True, check=True).stderr
    kinds = dict(re.findall(r"\] (\S+) +- \[.*MiB \((\w+)\)", listed))
    write([entry._replace(kind=kinds.get(entry.name, entry.kind).lower()) for entry in entries], values=True)


def time_rounds(path, prompt):
    """Times rounds whose three drafts are all accepted, which makes the commit longest, in turns with plain steps."""
    plain, sampling = (
        Engine.load(path, None, batch_size=1),
        dict(max_new_tokens=4 * ROUNDS + 8, ignore_eos=True, temperature=5, seed=0),
    )
    text = plain.generate(prompt, **sampling).tokens
    engines = plain, Engine(plain.target, plain.tokenizer, Scripted(text, 3), Fixed(3), batch_size=1)
    requests = [engine.add(prompt, Sampling(**sampling)) for engine in engines]
    while len(requests[1].rounds) < ROUNDS:
        for engine in engines:
            engine.step()
    assert requests[1].tokens == text[: len(requests[1].tokens)] and requests[1].rounds[-1].accepted == 3
    ratios = [sum(round.seconds) / sum(step.seconds) for step, round in zip(*(r.rounds for r in requests), strict=True)]
    print(f"A round of 3 drafts takes {median(ratios):.2f} plain steps, as the median of {ROUNDS} pairs.")
    if recurrent := Engine(plain.target, plain.tokenizer, Scripted(text, 15), Fixed(15), batch_size=1).store.recurrent:
        share = sum(pool.nbytes for pool in recurrent.log.pools) / sum(pool[0].nbytes for pool in recurrent.pools)
        print(f"The log for 15 drafts takes {share:.2f} of a state.")


if __name__ == "__main__":
    build, folder = map(Path, sys.argv[1:3])
    folder.mkdir(exist_ok=True)
    for name in sys.argv[3:] or SLICES:
        if not (path := folder / f"{name}.gguf").exists():
            write_slice(name, path, build)
        prompt = random.Random(0).choices(range(400, SLICES[name][1]), k=PROMPT)
        line = "task=peer", f"target.path={path}", f"peer.build={build}", "drafter=none", f"prompt_ids={prompt}"
        line += (
            f"max_new_tokens={NEW}",
            "ignore_eos=true",
            "temperature=5",
            "seed=0",
            "repeats=5",
            f"out={folder / name}",
        )
        subprocess.run([sys.executable, "-m", "spec.run", *line], check=True)
        time_rounds(path, prompt)
