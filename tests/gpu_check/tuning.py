"""Times other tiles for each of GLM-5.2's matrices and its attention, and writes the best to tuning.json."""

import json
from dataclasses import replace
from functools import partial

import torch

from spec.selftest.kernels import Clock
from spec.selftest.widths import cases_by_width, first_problem, reference_outputs
from target.batch import Chunk
from target.kernels.cases import REAL, ROUNDED, difference, last_line
from target.kernels.cuda.guarded import sizes_of
from target.kernels.cuda.ops import TritonKernels
from target.kernels.reference import compiling
from tests.gpu_check.kernels import TINY
from tests.gpu_check.model import loaded, slice_of

FORMAT_VERSION = 1
ROTATED_BYTES, MOST_COPIES = 1 << 30, 32  # so that no weight is still in the L2 cache when its turn comes


def products_of(setup, rows):
    """The arguments of each distinct product in a real step."""
    ops, found = setup.kernels().unguarded(), {}
    target, own = loaded(slice_of(setup, 64, depth=1), ops), ops.multiply

    def multiply(out, x, part, ids, first, add):
        found.setdefault((part.kind, sizes_of(part)), (out, x, part, ids, add))
        own(out, x, part, ids, first, add)

    def run():
        found.clear()
        target.logits(Chunk(range(rows), 0, range(4), rows), target.allocate(4))

    ops.multiply = multiply
    with compiling([ops]) as lists:
        if lists:
            run()
    run()
    return list(found.values())


def product(ops, arguments, rows, part=None):
    like, x, own, ids, add = arguments
    out, (ids, add) = ops.empty(rows, *like.shape[1:]), (None if t is None else t[:rows] for t in (ids, add))
    ops.multiply(out, x[:rows], part or own, ids, None, add)
    return out


def rejection(ops, arguments, widths):
    """The default tiles' result is the reference, and `references` holds those to the reference kernels."""
    *others, widest = (product(ops, arguments, rows) for rows in widths)
    if not all(torch.equal(out, widest[: len(out)]) for out in others):
        return "a row's bits depend on the batch"
    return difference(widest.flatten(), arguments[0].flatten(), ROUNDED)


def time_jobs(setup, name, candidates, reject, seconds):
    """The first candidate has the default tiles."""
    setup.starting(name)
    entries = []
    for changes, ops in candidates:
        try:
            problem = reject(ops)
        except Exception as error:  # a tile may not compile, or not fit
            problem = last_line(error)
        entries.append({"tiles": changes} | ({"rejected": problem} if problem else {"seconds": seconds(ops)}))
    setup.check(name, lambda: entries[0].get("rejected"))
    best = min(entries, key=lambda entry: sum(entry.get("seconds", {1: 1e9}).values()))
    return {"name": name, "best": best, "candidates": entries}


def tuning(setup):
    usual = setup.kernels().unguarded()
    widths, timed = setup.sized(((1, 4, 16, 33), (1, 4)), ((1, 2), (1,)))
    clock, table = Clock(usual, setup.sized(5, 1)), []

    def candidates(*changes):
        made = [(change, TritonKernels(usual.device, usual.tiles._replace(**change))) for change in ({}, *changes)]
        for _, ops in made:
            ops.cache = usual.cache
        return made

    def add(entry):
        table.append(entry)
        gpu = "rehearsal" if setup.rehearsal else torch.cuda.get_device_name(usual.device)
        whole = {"format_version": FORMAT_VERSION, "gpu": gpu, "defaults": usual.tiles._asdict(), "entries": table}
        (setup.results.out / "tuning.json").write_text(json.dumps(whole, indent=1) + "\n")

    grid = [dict(outputs=outputs, programs=programs) for outputs in (32, 64, 128) for programs in (256, 512, 1024)]
    tilings = candidates(*setup.sized(grid, [dict(programs=1)]))
    products = products_of(setup, widths[-1])[: setup.sized(None, 2)]
    with compiling([ops for _, ops in tilings]) as lists:
        for _, ops in tilings if lists else ():
            for arguments in products:
                for rows in widths:
                    product(ops, arguments, rows)
    for arguments in products:
        part = arguments[2]
        count = setup.sized(max(1, min(ROTATED_BYTES // part.copy.nbytes, MOST_COPIES)), 2)
        copies = [replace(part, copy=part.copy.clone()) for _ in range(count)]

        def seconds(ops, arguments=arguments, copies=copies):
            clock.ops = ops
            runs = {rows: lambda rows=rows: [product(ops, arguments, rows, copy) for copy in copies] for rows in timed}
            return {rows: clock.seconds(run) / len(copies) for rows, run in runs.items()}

        name = f"{part.kind} {part.groups}x{part.outputs}x{part.inputs}"
        add(time_jobs(setup, name, tilings, partial(rejection, arguments=arguments, widths=widths), seconds))

    cases = cases_by_width(setup.sized(REAL, TINY), ["attention"], widths)[0]

    def attention_seconds(ops):
        clock.ops = ops
        return {case.rows: clock.seconds(case.prepare(ops)) for case in cases if case.rows in timed}

    splits = candidates(*setup.sized([dict(splits=8), dict(splits=16)], [dict(splits=1)]))
    add(
        time_jobs(
            setup,
            "attention",
            splits,
            partial(first_problem, cases=cases, right=reference_outputs(cases[0])),
            attention_seconds,
        )
    )
    pairs = [(entry["candidates"][0], entry["best"]) for entry in table if "seconds" in entry["candidates"][0]]
    default, best = (sum(pair[side]["seconds"][1] for pair in pairs) for side in range(2))
    setup.note(
        headline=f"one row through each of {len(pairs)} kernels: {default * 1e6:.0f} us, or {best * 1e6:.0f} tuned"
    )
