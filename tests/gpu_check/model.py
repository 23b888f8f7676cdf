"""Stages on a few layers of 2-bit GLM-5.2, at their real widths and with random weights."""

from dataclasses import replace
from statistics import median
from time import perf_counter

import numpy as np
import torch

from spec.engine.precompile import capture_all
from spec.selftest.slice import DEPTH, DRAFTER, SIZES, Slice
from target.kernels.loader import Loader
from target.kernels.ops import compiling
from target.kernels.select import select_kernels
from target.layers.gqa import Heads
from target.models.target import Places, Target
from target.state.pages import pages_for
from target.step import batch
from target.step.batch import MICRO_BATCHES, Chunk, lay_out

TINY = SIZES | {
    **dict(hidden_size=256, vocab_size=320, intermediate_size=256, moe_intermediate_size=256, num_experts_per_tok=2),
    **dict(num_attention_heads=2, q_lora_rank=64, kv_lora_rank=32, qk_nope_head_dim=32, qk_rope_head_dim=16),
    **dict(v_head_dim=128, index_n_heads=2, index_head_dim=32, index_topk=16),
}
TINY_DRAFTER = replace(
    DRAFTER,
    **dict(heads=Heads(256, 2, 2, 32, normed=True, biased=False), masks=DRAFTER.masks[:1], width=64, rank=32),
    **dict(vocab=320, draft_vocab=320, taps=(0, 1), slots=2, mask_token=0),
)


def slice_of(setup, experts=32, depth=None):
    return Slice(setup.sized(experts, 4), depth or setup.sized(DEPTH, 1), setup.sized(SIZES, TINY))


def loaded(checkpoint, ops, places=None):
    return Target(checkpoint.architecture, checkpoint, Loader(checkpoint.weights, ops, repack=False), places=places)


def filled(loop):
    """With the same random keys on any device, as if after a long prompt."""
    for pool in (pool for pools in loop.cache.layers for pool in pools):
        some = torch.randn(1024, *pool.shape[1:], generator=torch.Generator().manual_seed(0)).to(pool)
        pool.copy_(some[torch.arange(len(pool), device=pool.device) % len(some)])
    return loop


def step(loop, rows, after):
    """A call that verifies those rows, and returns their logits. A chunk of a prompt has logits for one."""
    wanted = min(rows, loop.verifier.rows)
    tokens = [(7919 * row + 11) % loop.target.architecture.vocab for row in range(rows)]
    fields = lay_out([Chunk(tokens, after, range(pages_for(loop.context)), wanted)])
    sampling_inputs = np.tile(np.float32([0, 0, 1]), (wanted, 1)), np.zeros(wanted, np.int64)
    return lambda: loop.verifier(fields, sampling_inputs)[0]


def compile_for(loop, calls):
    with compiling(loop.target.piecewise.back_ends) as lists:
        for call in calls if lists else ():
            call()


def seconds_of(call, ops, repeats):
    """The median on the wall clock, once its graph has been captured."""
    times = []
    for _ in range(2 + repeats):
        began = perf_counter()
        call()
        ops.wait()
        times.append(perf_counter() - began)
    return median(times[2:])


def unsound(loop):
    back_ends = loop.target.piecewise.back_ends
    failed = [name for ops in back_ends for name in getattr(ops, "without", ())]
    return failed and f"these kernels failed their trials, as log.txt says: {', '.join(failed)}"


def replay_problem(loop, call, repeats):
    plain = call().clone()
    if not plain.isfinite().all():
        return "its logits are not numbers"
    if differing := sum(not torch.equal(call(), plain) for _ in range(repeats)):
        return f"{differing} of {repeats} replays differ from the plain run"
    recorded = all(replay.replay != replay.step for _, replay in loop.verifier.forward.recordings.values())
    return unsound(loop) or (not recorded and "the step could not be captured")


def invariance(setup):
    """What a user's engine does before its first request."""
    checkpoint, ops = slice_of(setup, 256), setup.kernels()
    options = setup.sized(dict(context=4096, batch_size=8), dict(context=3, batch_size=1, prefill_chunk=3))
    loop = checkpoint.loop(loaded(checkpoint, ops), setup.sized(DRAFTER, None), **options)
    setup.check("each kernel of a real layer", lambda: capture_all(loop) or unsound(loop))
    setup.check("a row's bits at every width", lambda: loop.target.varying)
    setup.note(graphs=len(loop.verifier.forward.recordings), trials=sum(map(len, ops.tried.values())))


def replays(setup):
    checkpoint, ops, repeats = slice_of(setup), setup.kernels(), setup.sized(200, 1)
    target, firsts = loaded(checkpoint, ops), {}
    for overlaps in sorted({ops.overlaps or setup.rehearsal, False}):
        ops.overlaps = overlaps
        loop = filled(checkpoint.loop(target, context=setup.sized(4096, 64)))
        calls = {rows: step(loop, rows, setup.sized(2560, 40)) for rows in setup.sized((1, 8), (2,))}
        compile_for(loop, calls.values())
        for rows, call in calls.items():
            name = f"{rows} rows, {'with' if ops.overlaps else 'without'} dependent launch"
            setup.check(name, lambda loop=loop, call=call: replay_problem(loop, call, repeats))
            firsts.setdefault(rows, []).append(call().clone())
    same = all(torch.equal(found[0], found[-1]) for found in firsts.values())
    setup.check("both ways agree", lambda: not same and "dependent launch changes the logits")


def offload(setup):
    """The `tests` stage holds offloading to the golden tokens. This one replays and times it at real widths."""
    checkpoint, ops, host = slice_of(setup), setup.kernels(), select_kernels(cache="bf16")
    layers = range(checkpoint.architecture.depth)
    target = loaded(checkpoint, ops, Places(experts=dict.fromkeys(layers, host)))
    loop = filled(checkpoint.loop(target, context=setup.sized(4096, 64)))
    calls = {rows: step(loop, rows, setup.sized(2560, 40)) for rows in setup.sized((1, 4), (1,))}
    compile_for(loop, calls.values())
    for rows, call in calls.items():
        setup.check(f"{rows} rows", lambda call=call: replay_problem(loop, call, setup.sized(10, 1)))
        seconds = seconds_of(call, ops, setup.sized(10, 1)) / len(layers)
        headline = f"experts on {host.threads} threads of the host: {seconds * 1e3:.2f} ms a layer for {rows} rows"
        setup.note(rows=rows, layer_seconds=seconds, headline=headline)


def across_two(setup):
    """Layers on two GPUs give the bits of one. Layer 1 shares layer 0's indexer, so the selection crosses too.

    The wide step is cut into micro-batches, which overlap.
    """
    checkpoint, first, last = slice_of(setup, depth=2), setup.kernels(0), setup.kernels(1)
    wide, logits, seconds = setup.sized(MICRO_BATCHES * batch.GPU_CHUNK, 20), [], []
    batch.GPU_CHUNK = setup.sized(batch.GPU_CHUNK, 10)
    for places in (Places(), Places({0: first, 1: last})):
        options = dict(context=setup.sized(8192, 64), batch_size=1, prefill_chunk=wide)
        loop = filled(checkpoint.loop(loaded(checkpoint, last, places), **options))
        compile_for(loop, calls := [step(loop, rows, setup.sized(2560, 40)) for rows in (1, wide)])
        for call in calls[: setup.sized(2, 1)]:
            if problem := replay_problem(loop, call, setup.sized(10, 1)):
                return problem
        logits.append(torch.cat([call().clone() for call in calls]))
        seconds += [] if setup.rehearsal else [seconds_of(calls[1], last, 5)]
    if seconds:
        setup.note(prefill_seconds=seconds, headline=f"prefill on two GPUs: {seconds[0] / seconds[1]:.2f}x one's speed")
    return not torch.equal(*logits) and "the logits differ from one GPU's"
