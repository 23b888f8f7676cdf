"""Stages on a few layers of 2-bit GLM-5.2, at their real widths and with random weights."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from experiments.gpu_check.stage import Setup
from spec.bench.timing import fixed_at
from spec.engine.loop import Loop
from spec.engine.precompile import capture_all
from spec.selftest.slice import DEPTH, DRAFTER, SIZES, Slice
from target.kernels.ops import Kernels, compiling
from target.kernels.select import select_kernels
from target.layers.gqa import Heads
from target.models.target import Places
from target.state.pages import pages_for
from target.step import batch
from target.step.batch import MICRO_BATCHES, Chunk, lay_out
from target.step.sampling import Sampling

Call = Callable[[], Tensor]

TINY = SIZES | {
    **dict(hidden_size=256, vocab_size=320, intermediate_size=256, moe_intermediate_size=256, num_experts_per_tok=2),
    **dict(num_attention_heads=2, q_lora_rank=64, kv_lora_rank=32, qk_nope_head_dim=32, qk_rope_head_dim=16),
    **dict(v_head_dim=128, index_n_heads=2, index_head_dim=32, index_topk=16),
}
TINY_DRAFTER = replace(
    DRAFTER,
    heads=Heads(256, 2, 2, 32, normed=True, biased=False),
    masks=DRAFTER.masks[:1],
    width=64,
    rank=32,
    vocab=320,
    draft_vocab=320,
    taps=(0, 1),
    slots=2,
    mask_token=0,
)


def slice_of(setup: Setup, experts: int = 32, depth: int | None = None, **options: Any) -> Slice:
    return Slice(setup.sized(experts, 4), depth or setup.sized(DEPTH, 1), setup.sized(SIZES, TINY), **options)


def glm_loop(setup: Setup, ops: Kernels) -> Loop:
    checkpoint = slice_of(setup, 256 if setup.has_gib(60) else 64, header_only=ops.device.type == "meta")
    options = setup.sized(dict(context=4096, batch_size=8), dict(context=3, batch_size=1, prefill_chunk=3))
    return checkpoint.loop(checkpoint.load(ops), setup.sized(DRAFTER, None), **options)


def filled(loop: Loop) -> Loop:
    """With the same random keys on any device, as if after a long prompt."""
    for pool in (pool for pools in loop.cache.layers for pool in pools):
        some = torch.randn(1024, *pool.shape[1:], generator=torch.Generator().manual_seed(0)).to(pool)
        pool.copy_(some[torch.arange(len(pool), device=pool.device) % len(some)])
    return loop


def step(loop: Loop, rows: int, after: int, seed: int = 11) -> Call:
    """A call that verifies those rows, and returns their logits. A chunk of a prompt has logits for one."""
    wanted = min(rows, loop.verifier.rows)
    tokens = [(7919 * row + seed) % loop.target.architecture.vocab for row in range(rows)]
    fields = lay_out([Chunk(tokens, after, range(pages_for(loop.context)), wanted)])
    sampling_inputs = np.tile(np.array([0, 0, 1], np.float32), (wanted, 1)), np.zeros(wanted, np.int64)
    return lambda: cast(Tensor, loop.verifier(fields, sampling_inputs)[0])


def compile_for(loop: Loop, calls: Iterable[Callable[[], object]]) -> None:
    with compiling(loop.target.back_ends) as lists:
        for call in calls if lists else ():
            call()


def seconds_of(call: Callable[[], object], ops: Kernels, repeats: int) -> float:
    """The median on the wall clock, once its graph has been captured."""
    times = []
    for _ in range(2 + repeats):
        began = perf_counter()
        call()
        ops.wait()
        times.append(perf_counter() - began)
    return median(times[2:])


def unsound(loop: Loop) -> str:
    return " ".join(loop.target.fallbacks())


def replay_problem(loop: Loop, rows: int, after: int, repeats: int) -> str:
    """Two texts take turns, so each finds the other's cache rows, and logits of NaN. A race would let those through."""
    calls, plain, differing = [step(loop, rows, after, seed) for seed in (11, 12)], [], 0
    compile_for(loop, calls[:1])
    for call in calls:
        loop.verifier.forward.recordings.clear()
        plain.append(call().clone())
    if not all(logits.isfinite().all() for logits in plain):
        return "its logits are not numbers"
    for turn in range(repeats):
        differing += not torch.equal(logits := calls[turn % 2](), plain[turn % 2])
        logits.fill_(torch.nan)
    return f"{differing} of {repeats} replays differ from the plain run" if differing else unsound(loop)


def check_start(setup: Setup, loop: Loop) -> None:
    """Does what a user's engine does before its first request."""

    def problem() -> str:
        capture_all(loop)
        return unsound(loop)

    setup.check("each kernel of a real layer", problem)
    setup.check("a row's bits at every width", lambda: loop.target.varying)


def same_text(loop: Loop, prompt: int, tokens: int) -> str | None:
    """Answers a prompt of that length, with and without drafts."""
    ids, texts = [7 * n % loop.target.architecture.vocab for n in range(prompt)], []
    for policy in (fixed_at(0, loop), loop.applied):
        request = loop.add(ids, Sampling(max_new_tokens=tokens, ignore_eos=True))
        while not request.finish_reason:
            loop.step(policy=policy)
        texts.append(request.token_ids)
    return None if texts[0] == texts[1] else "speculation changed the text"


def invariance(setup: Setup) -> None:
    check_start(setup, loop := glm_loop(setup, ops := setup.kernels()))
    setup.note(graphs=len(loop.verifier.forward.recordings), trials=sum(map(len, ops.tried.values())))


def replays(setup: Setup) -> None:
    checkpoint, ops, repeats = slice_of(setup), setup.kernels(), setup.sized(200, 1)
    target, after, firsts = checkpoint.load(ops), setup.sized(2560, 40), defaultdict(list)
    for overlaps in sorted({ops.overlaps or setup.rehearsal, False}):
        ops.overlaps = overlaps
        loop = filled(checkpoint.loop(target, context=setup.sized(4096, 64)))
        for rows in setup.sized((1, 8), (2,)):
            name = f"{rows} rows, {'with' if ops.overlaps else 'without'} dependent launch"
            setup.check(name, partial(replay_problem, loop, rows, after, repeats))
            firsts[rows].append(step(loop, rows, after)().clone())
    same = all(torch.equal(found[0], found[-1]) for found in firsts.values())
    setup.check("both ways agree", lambda: not same and "dependent launch changes the logits")


def offload(setup: Setup) -> None:
    """Replays and times a step whose experts are on the host."""
    checkpoint, ops, host = slice_of(setup), setup.kernels(), select_kernels(cache="bf16")
    layers = range(checkpoint.architecture.depth)
    target, after = checkpoint.load(ops, Places(experts=dict.fromkeys(layers, host))), setup.sized(2560, 40)
    loop = filled(checkpoint.loop(target, context=setup.sized(4096, 64)))
    for rows in setup.sized((1, 4), (1,)):
        setup.check(f"{rows} rows", partial(replay_problem, loop, rows, after, setup.sized(10, 1)))
        seconds = seconds_of(step(loop, rows, after), ops, setup.sized(10, 1)) / len(layers)
        headline = f"experts on {host.threads} threads of the host: {seconds * 1e3:.2f} ms a layer for {rows} rows"
        setup.note(rows=rows, layer_seconds=seconds, headline=headline)


def across_two(setup: Setup) -> str | None:
    """Layers on two GPUs give the bits of one. Layer 1 shares layer 0's indexer, so the selection crosses too.

    The wide step is cut into micro-batches, which overlap.
    """
    checkpoint, first, last = slice_of(setup, depth=2), setup.kernels(0), setup.kernels(1)
    wide, logits, seconds = setup.sized(MICRO_BATCHES * batch.GPU_CHUNK, 20), [], []
    batch.GPU_CHUNK = setup.sized(batch.GPU_CHUNK, 10)
    for places in (Places(), Places({0: first, 1: last})):
        options: dict[str, Any] = dict(context=setup.sized(8192, 64), batch_size=1, prefill_chunk=wide)
        loop = filled(checkpoint.loop(checkpoint.load(last, places), **options))
        compile_for(loop, calls := [step(loop, rows, setup.sized(2560, 40)) for rows in (1, wide)])
        for rows in (1, wide)[: setup.sized(2, 1)]:
            if problem := replay_problem(loop, rows, setup.sized(2560, 40), setup.sized(10, 1)):
                return problem
        logits.append(torch.cat([call().clone() for call in calls]))
        seconds += [] if setup.rehearsal else [seconds_of(calls[1], last, 5)]
    if seconds:
        setup.note(prefill_seconds=seconds, headline=f"prefill on two GPUs: {seconds[0] / seconds[1]:.2f}x one's speed")
    return None if torch.equal(*logits) else "the logits differ from one GPU's"
