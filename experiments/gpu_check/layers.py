"""Times whole models with random weights, of which a few layers have their own, and finds each kernel's cost."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, cast

import torch

from drafter.base import Text
from drafter.dspark.published import PUBLISHED
from experiments.gpu_check.model import (
    TINY_DRAFTER,
    check_start,
    compile_for,
    filled,
    replay_problem,
    same_text,
    seconds_of,
    slice_of,
    step,
    unsound,
)
from experiments.gpu_check.stage import Setup
from spec import Sampling, Tree
from spec.engine.loop import Loop
from spec.loading.options import presets
from spec.selftest.kernels import Clock
from spec.selftest.random_model import RandomCheckpoint
from spec.selftest.slice import DEPTH, DRAFTER, REAL_DEPTH
from target.kernels.cuda.graphs import Launch
from target.kernels.cuda.ops import TritonKernels
from target.state.pages import pages_for
from target.step.batch import GPU_CHUNK, Batch, Chunk, lay_out

QWEN3, QWEN3_DRAFTER = presets()["qwen3_8b"].config, PUBLISHED["deepseek-ai/dspark_qwen3_8b_block7"]
TINY_QWEN3 = dict(hidden_size=256, vocab_size=320, intermediate_size=256, num_hidden_layers=1, head_dim=32)
TINY_QWEN3 |= dict(num_attention_heads=2, num_key_value_heads=1)
ROOMY_GIB = 60  # a smaller GPU gets fewer of GLM-5.2's experts, and no long context


def name_of(launch: Launch) -> str:
    """A product is named with its matrix."""
    name, options = launch.kernel.__name__, launch.options
    if name == "experts":
        return f"experts {'gate and up' if options['GATED'] else 'down'}"
    values = dict(zip(launch.kernel.arg_names, launch.arguments, strict=False))
    if name == "multiply":
        return f"multiply {options['KIND']} {values['groups']}x{values['outputs']}x{values['inputs']}"
    if name == "project":
        return f"project {options['KIND']} {values['outputs'] + values['next_outputs']}x{options['INPUTS']}"
    return str(values.get("OP", name))


def profile(loop: Loop, clock: Clock, rows: int, after: int, layers: int) -> dict[str, dict[str, float]]:
    """Seconds of each kind of launch in the first layers and the head, replayed alone in a graph."""
    target, ops, whole = loop.target, cast(TritonKernels, loop.target.kernels), loop.target.stages
    chunk = Chunk(range(rows), after, range(pages_for(loop.context)), min(rows, loop.verifier.rows))
    batch, groups = Batch(*(ops.put(torch.from_numpy(field.copy())) for field in lay_out([chunk]))), defaultdict(list)
    target.stages, ops.launches = [whole[0]._replace(layers=whole[0].layers[:layers])], []
    target.forward(batch, loop.cache)
    target.stages, launches, ops.launches = whole, cast(list[Launch], ops.launches), None
    for launch in launches:
        launch(ops.device)
        groups[name_of(launch)].append(launch)

    def run(group: list[Launch]) -> Callable[[], object]:
        def launch_all() -> None:
            for kernel, grid, arguments, options in group:
                ops.launch(kernel, grid, *arguments, **options)

        return launch_all

    costs = {name: {"launches": len(group), "seconds": clock.seconds(run(group))} for name, group in groups.items()}
    return dict(sorted(costs.items(), key=lambda item: -item[1]["seconds"]))


def time_steps(setup: Setup, checkpoint: RandomCheckpoint, loop: Loop, after: int, label: str) -> None:
    """Times steps of several widths, a draft and a chunk of a prompt, each after that many tokens."""
    ops, depth, chunk, drafter = loop.target.kernels, checkpoint.architecture.depth, loop.prefill_chunk, loop.drafter
    assert drafter
    widths, k = setup.sized((1, 2, 4, 8, 16, 20, 32), (1, 2)), min(3, drafter.block, setup.sized(3, 1))
    loop.verifier.rows = max(widths)
    text = Text([0] * after, list(range(pages_for(loop.context))), Sampling())
    calls: dict[int | str, Callable[[], Any]] = {rows: step(loop, rows, after) for rows in (chunk, *widths)}
    calls["draft"] = partial(drafter.propose, [text], k)
    setup.starting(f"steps after {after} tokens")
    compile_for(loop, calls.values())
    times = {name: seconds_of(call, ops, 1 if name == chunk else setup.sized(10, 1)) for name, call in calls.items()}
    setup.check(f"after {after} tokens", lambda: unsound(loop) or (not calls[1]().isfinite().all() and "not numbers"))
    costs = ", ".join(f"{rows} rows {times[rows] / times[1]:.2f}" for rows in widths[1:])
    setup.note(
        **dict(layers=depth, context=after, step_seconds=times, step_bytes=checkpoint.step_bytes()),
        headline=f"{label}, random weights, after {after:,} tokens: {1 / times[1]:.1f} t/s; in steps, {costs}; "
        f"a round at K={k} {(times[k + 1] + times['draft']) / times[1]:.2f}; prefill {chunk / times[chunk]:,.0f} t/s",
    )
    for rows, count in setup.sized([(1, depth), (4, depth), (chunk, DEPTH)], [(1, depth)]):
        setup.starting(f"the profile of {rows} rows after {after} tokens")
        clock = Clock(ops, setup.sized(5, 1))
        setup.note(context=after, rows=rows, layers=count, profile=profile(loop, clock, rows, after, count))


def qwen3(setup: Setup) -> None:
    """Qwen3-8B in bfloat16 with its drafter's sizes: a user's start, the text under trees, and the speeds."""
    checkpoint = RandomCheckpoint(QWEN3 | setup.sized({}, TINY_QWEN3), {"": "bf16"}, distinct=DEPTH)
    contexts, chunk = setup.sized(((64, 8192), GPU_CHUNK), ((8,), 3))
    options = dict(
        context=max(contexts) + chunk, batch_size=1, prefill_chunk=chunk, policy=Tree(nodes=setup.sized(7, 2))
    )
    loop = filled(
        checkpoint.loop(checkpoint.load(setup.kernels()), setup.sized(QWEN3_DRAFTER, TINY_DRAFTER), **options)
    )
    if not setup.rehearsal:
        check_start(setup, loop)
    for after in contexts:
        time_steps(setup, checkpoint, loop, after, "Qwen3-8B")
    setup.check("replays", partial(replay_problem, loop, setup.sized(8, 1), max(contexts), setup.sized(100, 2)))
    setup.check("the same text with trees", partial(same_text, loop, *setup.sized((1500, 64), (2, 3))))


def layers(setup: Setup) -> None:
    """All 78 layers of 2-bit GLM-5.2."""
    ops, chunk, roomy = setup.kernels(), setup.sized(GPU_CHUNK, 4), setup.has_gib(ROOMY_GIB)
    experts, distinct = (256, 2 * DEPTH) if roomy else (64, DEPTH)
    checkpoint = slice_of(setup, experts, setup.sized(REAL_DEPTH, 1), distinct=distinct)
    setup.starting("loading")
    began, target = perf_counter(), checkpoint.load(ops)
    ops.wait()
    size, seconds = (
        sum(part.copy.nbytes for part in ops.parts.values() if part.copy is not None),
        perf_counter() - began,
    )
    setup.note(
        loaded_bytes=size, load_seconds=seconds, headline=f"loading from memory: {size / seconds / 1e9:.1f} GB/s"
    )
    for after in setup.sized((2560, 32768)[: 1 + roomy], (40,)):
        # As in a run with that context, since the indexer's grid follows the page table.
        options = dict(context=after + chunk, batch_size=1, prefill_chunk=chunk)
        loop = filled(checkpoint.loop(target, setup.sized(DRAFTER, TINY_DRAFTER), **options))
        time_steps(setup, checkpoint, loop, after, f"2-bit GLM-5.2 with {experts} experts")
