"""Times the whole loop on a few layers of 2-bit GLM-5.2 and the published drafter, all with random weights."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import torch

from drafter.dspark.config import DSparkConfig
from drafter.dspark.drafter import DSpark
from drafter.dspark.published import PUBLISHED
from spec.bench.timing import fixed_at
from spec.engine.loop import Loop
from spec.engine.precompile import precompile
from target.checkpoint.config import Config
from target.checkpoint.hf import Checkpoint, Shapes
from target.checkpoint.synthetic import random_weight
from target.checkpoint.vocabulary import GgufTokenizer
from target.checkpoint.weight import Weight
from target.kernels.loader import Loader
from target.kernels.ops import Kernels
from target.models.glm import Glm
from target.models.target import Target
from target.step.batch import GPU_CHUNK
from target.step.sampling import Sampling

DEPTH, REAL_DEPTH = 4, 78  # one layer in four runs an indexer, as in the real model
ROUNDS = 6
DRAFTER = replace(PUBLISHED["RedHatAI/GLM-5.2-speculator.dspark"], taps=tuple(range(DEPTH + 1)))
SIZES = {
    **dict(hidden_size=6144, vocab_size=154880, intermediate_size=12288, max_position_embeddings=1 << 20),
    **dict(num_attention_heads=64, q_lora_rank=2048, kv_lora_rank=512, qk_nope_head_dim=192, qk_rope_head_dim=64),
    **dict(v_head_dim=256, index_n_heads=32, index_head_dim=128, index_topk=2048, rms_norm_eps=1e-5),
    **dict(moe_intermediate_size=2048, num_experts_per_tok=8, n_shared_experts=1, routed_scaling_factor=2.5),
    "first_k_dense_replace": 0,
    "gguf": {"kv_b": "split"},
}
# UD-IQ2_XXS's types, by the first of these that a tensor's name holds.
KINDS = {
    **dict.fromkeys(["embed_tokens", "lm_head"], "q4_k"),
    **dict.fromkeys(["mlp.gate.", "weights_proj"], "f32"),
    "shared_experts.down": "q6_k",
    **dict.fromkeys(["shared_experts", "q_a_proj", "o_proj"], "q5_k"),
    "down_proj": "iq3_xxs",
    "experts": "iq2_xxs",
    "": "q8_0",
}


class Slice(Checkpoint):
    """A checkpoint of a few layers at GLM-5.2's sizes and types, with random weights."""

    def __init__(
        self, experts: int, depth: int = DEPTH, sizes: dict[str, Any] = SIZES, header_only: bool = False
    ) -> None:
        indexers = ["shared" if layer % DEPTH else "full" for layer in range(depth)]
        values = sizes | {"n_routed_experts": experts, "num_hidden_layers": depth, "indexer_types": indexers}
        self.path, self.config, self.header_only = Path("slice"), Config(values, Path("slice")), header_only
        self.architecture = Glm(self.config)
        self.weights = random_weights(self.architecture.shapes(), KINDS, header_only)

    def loop(self, target: Target, drafter: DSparkConfig | None = None, **options: Any) -> Loop:
        tokenizer = GgufTokenizer(Config({"general.architecture": "glm-dsa"}, self.path))
        if drafter is None:
            return Loop(target, tokenizer, **options)
        weights = random_weights(drafter.shapes(), {"": "q8_0"}, self.header_only)
        weights["embed_tokens.weight"] = self.weights["model.embed_tokens.weight"]
        loaded = DSpark(drafter, Loader(weights, target.kernels, repack=False), target.head)
        return Loop(target, tokenizer, loaded, **options)

    def step_bytes(self) -> int:
        """Returns the bytes of weights that one token reads."""
        chosen = self.architecture.experts.top_k / self.architecture.experts.routed
        read = {name: weight.size for name, weight in self.weights.items() if "embed_tokens" not in name}
        return int(sum(size * (chosen if ".experts." in name else 1) for name, size in read.items()))


def random_weights(shapes: Shapes, kinds: dict[str, str], header_only: bool) -> dict[str, Weight]:
    """Returns random weights. Matrices repeat every so often to spare the host's memory, but a GPU copies each."""
    made = cache(random_weight)
    return {
        name: replace(made(next(kinds[part] for part in kinds if part in name), shape, n % 61, header_only))
        if len(shape) > 1
        else Weight.of(torch.ones(shape))
        for n, (name, shape) in enumerate(shapes.items())
    }


def time_slice(ops: Kernels, bandwidth: float) -> dict[str, Any]:
    """Times prefill, decode, verify and draft. A CPU gets fewer experts and a shorter prompt, to finish sooner."""
    gpu = ops.device.type == "cuda"
    checkpoint, chunks, chunk = Slice(256 if gpu else 16), 3, GPU_CHUNK if gpu else 128
    target = Target(checkpoint.architecture, checkpoint, Loader(checkpoint.weights, ops, repack=False))
    precompile(loop := checkpoint.loop(target, DRAFTER, context=4096, batch_size=1, prefill_chunk=chunk))
    request, prefills = loop.add(range(chunks * chunk), Sampling(max_new_tokens=1000)), []
    while not request.decoding:
        began = perf_counter()
        loop.step()
        prefills.append(perf_counter() - began)
    for k in [0] * ROUNDS + [7] * ROUNDS:
        loop.step(policy=fixed_at(k, loop))
    # On a CPU the first step of each shape records it.
    plain, drafting = ([r.seconds for r in request.rounds[first + 2 : first + ROUNDS]] for first in (0, ROUNDS))
    step = median(seconds.target for seconds in plain)
    return {
        "experts": checkpoint.architecture.experts.routed,
        "context": chunks * chunk,
        "prefill_chunk": chunk,
        "decode_seconds": step,
        "bandwidth_share": checkpoint.step_bytes() / step / bandwidth,
        "eight_rows": median(seconds.target for seconds in drafting) / step,
        "extrapolated_prefill_tps": chunk / (median(prefills[1:]) * REAL_DEPTH / DEPTH),
        "draft_seconds": median(seconds.draft for seconds in drafting),
    }
