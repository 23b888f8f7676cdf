"""Times all 78 layers of 2-bit GLM-5.2, of which eight have weights of their own, and finds each kernel's cost."""

from collections import defaultdict
from time import perf_counter

import torch

from drafter.base import Text
from spec import Sampling
from spec.selftest.kernels import Clock
from spec.selftest.slice import DEPTH, DRAFTER, REAL_DEPTH
from target.state.pages import pages_for
from target.step.batch import GPU_CHUNK, Batch, Chunk, lay_out
from tests.gpu_check.model import TINY_DRAFTER, compile_for, filled, loaded, seconds_of, slice_of, step, unsound
from tests.gpu_check.stage import NotRun

DISTINCT, NEEDED_BYTES = 8, 45 << 30  # a multiple of DEPTH, so that a layer and its repeats index alike


def repeat_layers(architecture):
    own, made = architecture.layer, {}

    def layer(weights, number, offload):
        if number < DISTINCT:
            made[number] = own(weights, number, offload)
        return made[number % DISTINCT]

    architecture.layer = layer


def name_of(launch):
    """A product is named with its matrix."""
    name, options = launch.kernel.__name__, launch.options
    if name == "experts":
        return f"experts {'gate and up' if options['GATED'] else 'down'}"
    values = dict(zip(launch.kernel.arg_names, launch.arguments, strict=False))
    if name == "multiply":
        return f"multiply {options['KIND']} {values['groups']}x{values['outputs']}x{values['inputs']}"
    if name == "project":
        return f"project {options['KIND']} {values['outputs'] + values['next_outputs']}x{options['INPUTS']}"
    return values.get("OP", name)


def profile(loop, clock, rows, after, layers):
    """Seconds of each kind of launch in the first layers and the head, replayed alone in a graph."""
    target, ops, whole = loop.target, loop.target.kernels, loop.target.stages
    chunk = Chunk(range(rows), after, range(pages_for(loop.context)), min(rows, loop.verifier.rows))
    batch, groups = Batch(*(ops.put(torch.from_numpy(field.copy())) for field in lay_out([chunk]))), defaultdict(list)
    target.stages, ops.launches = [whole[0]._replace(layers=whole[0].layers[:layers])], []
    target.forward(batch, loop.cache)
    target.stages, launches, ops.launches = whole, ops.launches, None
    for launch in launches:
        launch(ops.device)
        groups[name_of(launch)].append(launch)

    def run(group):
        return lambda: [ops.launch(kernel, grid, *arguments, **options) for kernel, grid, arguments, options in group]

    costs = {name: {"launches": len(group), "seconds": clock.seconds(run(group))} for name, group in groups.items()}
    return dict(sorted(costs.items(), key=lambda item: -item[1]["seconds"]))


def layers(setup):
    ops, depth, repeats = setup.kernels(), setup.sized(REAL_DEPTH, 1), setup.sized(10, 1)
    if not setup.rehearsal and (free := torch.cuda.mem_get_info(ops.device)[0]) < NEEDED_BYTES:
        raise NotRun(f"it needs {NEEDED_BYTES >> 30} GiB of the GPU, and {free >> 30} are free")
    checkpoint, chunk = slice_of(setup, 256, depth), setup.sized(GPU_CHUNK, 4)
    repeat_layers(checkpoint.architecture)
    setup.starting("loading")
    began, target = perf_counter(), loaded(checkpoint, ops)
    ops.wait()
    size, seconds = sum(part.copy.nbytes for part in ops.parts.values()), perf_counter() - began
    setup.note(
        loaded_bytes=size, load_seconds=seconds, headline=f"loading from memory: {size / seconds / 1e9:.1f} GB/s"
    )

    contexts, widths = setup.sized(((2560, 32768), (1, 2, 4, 8, 9)), ((40,), (1, 2)))
    drafter, verified = setup.sized((DRAFTER, 4), (TINY_DRAFTER, 2))  # the rows of a round of three drafts
    for after in contexts:
        # As in a run with that context, since the indexer's grid follows the page table.
        context = after + chunk
        loop = filled(checkpoint.loop(target, drafter, context=context, batch_size=1, prefill_chunk=chunk))
        calls = {rows: step(loop, rows, after) for rows in (chunk, *widths)}
        text = Text([0] * after, list(range(pages_for(context))), Sampling())
        calls["draft"] = lambda loop=loop, text=text: loop.drafter.propose([text], min(3, loop.drafter.block))
        setup.starting(f"steps after {after} tokens")
        compile_for(loop, calls.values())
        times = {name: seconds_of(call, ops, 1 if name == chunk else repeats) for name, call in calls.items()}
        finite = bool(calls[1]().isfinite().all())
        setup.check(f"after {after} tokens", lambda loop=loop, ok=finite: unsound(loop) or (not ok and "not numbers"))
        costs = ", ".join(f"{rows} rows {times[rows] / times[1]:.2f}" for rows in widths[1:])
        setup.note(
            layers=depth,
            context=after,
            step_seconds=times,
            step_bytes=checkpoint.step_bytes(),
            headline=f"{depth} random layers after {after:,} tokens: {1 / times[1]:.1f} t/s; in steps, {costs}; "
            f"a round {(times[verified] + times['draft']) / times[1]:.2f}; a draft {times['draft'] * 1e3:.1f} ms; "
            f"prefill {chunk / times[chunk]:,.0f} t/s",
        )
        for rows, count in setup.sized([(1, depth), (4, depth), (chunk, DEPTH)], [(1, depth)]):
            setup.starting(f"the profile of {rows} rows after {after} tokens")
            clock = Clock(ops, setup.sized(5, 1))
            setup.note(context=after, rows=rows, layers=count, profile=profile(loop, clock, rows, after, count))
