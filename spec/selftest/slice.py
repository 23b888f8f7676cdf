"""Times the whole loop on a few layers of 2-bit GLM-5.2 and the published drafter, all with random weights."""

from dataclasses import replace
from statistics import median
from time import perf_counter
from typing import Any

from drafter.dspark.published import PUBLISHED
from spec.bench.timing import fixed_at
from spec.engine.precompile import precompile
from spec.selftest.random_model import RandomCheckpoint
from target.kernels.ops import Kernels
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


class Slice(RandomCheckpoint):
    """A few layers at GLM-5.2's sizes and types."""

    def __init__(
        self,
        experts: int,
        depth: int = DEPTH,
        sizes: dict[str, Any] = SIZES,
        header_only: bool = False,
        distinct: int | None = None,
    ) -> None:
        """`distinct` must be a multiple of DEPTH, so that a layer and its repeats index alike."""
        indexers = ["shared" if layer % DEPTH else "full" for layer in range(depth)]
        values = sizes | {"n_routed_experts": experts, "num_hidden_layers": depth, "indexer_types": indexers}
        super().__init__(values | {"model_type": "glm_moe_dsa"}, KINDS, header_only, distinct)


def time_slice(ops: Kernels, bandwidth: float) -> dict[str, Any]:
    """Times prefill, decode, verify and draft. A CPU gets fewer experts and a shorter prompt, to finish sooner."""
    gpu = ops.device.type == "cuda"
    checkpoint, chunks, chunk = Slice(experts := 256 if gpu else 16), 3, GPU_CHUNK if gpu else 128
    precompile(loop := checkpoint.loop(checkpoint.load(ops), DRAFTER, context=4096, batch_size=1, prefill_chunk=chunk))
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
        "experts": experts,
        "context": chunks * chunk,
        "prefill_chunk": chunk,
        "decode_seconds": step,
        "bandwidth_share": checkpoint.step_bytes() / step / bandwidth,
        "eight_rows": median(seconds.target for seconds in drafting) / step,
        "extrapolated_prefill_tps": chunk / (median(prefills[1:]) * REAL_DEPTH / DEPTH),
        "draft_seconds": median(seconds.draft for seconds in drafting),
    }
