"""Times other tiles for each of GLM-5.2's matrices and for each fused kernel, and writes the best to tuning.json."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple, cast, get_args

import torch
from torch import Tensor

from experiments.gpu_check.kernels import TINY
from experiments.gpu_check.model import slice_of
from experiments.gpu_check.stage import Setup
from spec.selftest.kernels import Clock
from target.base.errors import last_line
from target.base.files import write_json
from target.kernels.checks.cases import case_named
from target.kernels.checks.compare import ROUNDED, difference, outputs_of
from target.kernels.checks.examples import REAL
from target.kernels.checks.inputs import Inputs
from target.kernels.checks.values import attention as varied_attention
from target.kernels.cuda.fused.ops import TritonFusions
from target.kernels.cuda.ops import TritonKernels
from target.kernels.cuda.tiles import MANY, Tiles, attention_name, name_of
from target.kernels.cuda.tuning import FORMAT_VERSION, Changes
from target.kernels.fusions import Activation, Routed
from target.kernels.matrix import Matrix
from target.kernels.ops import compiling
from target.step.batch import GPU_CHUNK

MARGIN = 1.05  # by which other tiles must beat the default ones, as less may be noise
ROTATED_BYTES, MOST_COPIES = 1 << 30, 32  # so that no weight is still in the L2 cache when its turn comes
# For each kernel that is not a product: the case that calls it, and the tile sizes to vary.
KERNELS = {
    "index": ("fused index", "chunks warps"),
    "sample": ("fused sample", "chunks warps"),
    "dispatch": ("mixture iq2_xxs iq3_xxs", "warps"),
    **{name: (f"fused {name}", "warps") for name in ("add_norm", "activate", "heads", "latents", "scores")},
}


Calls = Sequence[Callable[[], Any]]
Entry = dict[str, Any]


class Job(NamedTuple):
    """A kernel or a matrix, and the tile sizes to vary for it."""

    name: str  # in the table
    varied: str
    calls: Callable[[int], Calls]  # given the rows, it returns calls that are timed in turn, and checked by the first
    widths: tuple[int, ...] = (1, 4, 16, 33)
    timed: tuple[int, ...] = (1, 4)


def candidates(setup: Setup, job: Job, tiles: Tiles) -> list[dict[str, int]]:
    """The default tiles, and then every other choice."""
    choices = {name: get_args(Changes.model_fields[name].annotation) for name in job.varied.split()}
    every = [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]
    return [{}, *(changes for changes in every if tiles._replace(**changes) != tiles)][: setup.sized(None, 2)]


def kernel_jobs(setup: Setup, usual: TritonKernels) -> Iterator[Job]:
    sizes = setup.sized(REAL, TINY)

    @cache
    def prepared(called: str, rows: int) -> Calls:
        return [case_named(called, sizes._replace(rows=rows)).prepare(usual)]

    @cache
    def grouped(rows: int) -> Calls:
        """Qwen3-8B's heads."""
        make, pool = Inputs(usual, rows, ragged=False), Inputs(usual, rows).blank_pool(*qwen3[1:])
        call = varied_attention(make, make.blank(*qwen3[::2]), pool, pool.clone(), make.blank_keys(sizes.context), 0.1)
        return [partial(usual.attention, *call)]

    qwen3, latent = setup.sized((32, 8, 128), (2, 1, 16)), attention_name(sizes.heads, 1, sizes.latent + sizes.rope)
    yield Job(attention_name(*qwen3), "splits", grouped)
    yield Job(latent, "latent_splits span", partial(prepared, "fused latent_attention"))
    for name, (called, varied) in KERNELS.items():
        job = Job(name, varied, partial(prepared, called))
        yield job._replace(timed=(33,)) if name == "scores" else job  # with few rows it joins a product's launch


def matrix_jobs(setup: Setup, ops: TritonKernels) -> Iterator[Job]:
    """The calls of a real layer. Each has copies of its matrix, which last until the next job's are made."""
    target = slice_of(setup, 64, depth=1).load(ops)
    layer, fused = cast(Any, target.layers[0]), TritonFusions(ops)
    attention, mlp, sizes = layer.attention, layer.mlp, layer.attention.sizes
    held: dict[int, list[Matrix]] = {}

    def copies(matrix: Any) -> list[Matrix]:
        if ops.listing is None and id(matrix) not in held:
            count = max(1, min(ROTATED_BYTES // sum(part.copy.nbytes for part in matrix), setup.sized(MOST_COPIES, 1)))
            held.clear()
            held[id(matrix)] = [tuple(replace(part, copy=part.copy.clone()) for part in matrix) for _ in range(count)]
        return held.get(id(matrix), [matrix])

    def dense(matrix: Matrix, rows: int) -> Calls:
        x = Inputs(ops).floats(rows, matrix[0].inputs).to(torch.bfloat16 if fused.takes_bf16(matrix) else torch.float32)
        return [partial(lambda own: fused.total(fused.project(x, own)), copy) for copy in copies(matrix)]

    def keys(rows: int) -> Calls:
        make = Inputs(ops)
        q, angles = make.floats(rows, sizes.heads * (sizes.nope + sizes.rope)), make.floats(rows, 2, sizes.rope // 2)
        return [partial(fused.absorb, q, copy, sizes.heads, angles, True) for copy in copies(attention.key)]

    def values(rows: int) -> Calls:
        x = Inputs(ops).floats(rows, sizes.heads, sizes.kv_rank).bfloat16()
        return [partial(fused.per_head, x, copy, True) for copy in copies(attention.value)]

    def routed(gated: bool, rows: int) -> Calls:
        make, matrix = Inputs(ops), mlp.routed[0 if gated else 1]
        x, logits = make.floats(rows, sizes.hidden), make.floats(rows, mlp.sizes.routed)
        chosen = fused.dispatch(x, logits, mlp.routing, None, None, Activation(), mlp.routed)
        x = x if gated else make.floats(rows, mlp.sizes.top_k, mlp.sizes.width)
        return [partial(fused.routed, x, Routed(copy, copy), chosen, gated) for copy in copies(matrix)]

    for gated, matrix in ((True, mlp.routed.gate_up), (False, mlp.routed.down)):
        yield Job(
            name_of(matrix), "warps ahead" if fused.in_cuda_c(mlp.routed, gated) else "outputs", partial(routed, gated)
        )
    yield Job(name_of(attention.key), "outputs", keys)
    yield Job(name_of(attention.value), "outputs", values)
    each_layer = attention.out, attention.query, attention.down, mlp.shared.gate_up, mlp.shared.down
    for matrix in (*each_layer, target.head, attention.indexer.query)[: setup.sized(None, 1)]:
        yield Job(name_of(matrix), "outputs programs", partial(dense, matrix))
    for matrix in each_layer[: setup.sized(None, 1)]:
        chunk = setup.sized(GPU_CHUNK, MANY + 1)
        yield Job(name_of(matrix), "tall_rows", partial(dense, matrix), (1, chunk), (chunk,))


def rejection(job: Job, right: list[Tensor]) -> str | None:
    """`right` is the widest result with the default tiles, which `references` holds to the reference kernels."""
    *others, widest = (outputs_of(job.calls(rows)[0]()) for rows in job.widths)
    if not all(torch.equal(few, many[: len(few)]) for found in others for few, many in zip(found, widest, strict=True)):
        return "a row's bits depend on the batch"
    right += [] if right else widest
    return difference(tuple(widest), tuple(right), ROUNDED)


def seconds(job: Job, clock: Clock) -> dict[int, float]:
    def each(calls: Calls) -> float:
        return clock.seconds(lambda: [call() for call in calls]) / len(calls)

    return {rows: each(job.calls(rows)) for rows in job.timed}


def best_of(entries: list[Entry]) -> Entry:
    """The first has the default tiles."""
    totals = [sum(entry["seconds"].values()) if "seconds" in entry else math.inf for entry in entries]
    return entries[totals.index(min(totals))] if MARGIN * min(totals) < totals[0] else entries[0]


def tune(setup: Setup, ops: TritonKernels, job: Job, clock: Clock) -> Entry:
    setup.starting(job.name)
    entries: list[Entry] = []
    right: list[Tensor] = []
    for changes in candidates(setup, job, ops.tiles):
        ops.tuning = {job.name: changes}
        try:
            problem = rejection(job, right)
        except Exception as error:  # a tile may not compile, or not fit
            problem = last_line(error)
        entries.append({"tiles": changes} | ({"rejected": problem} if problem else {"seconds": seconds(job, clock)}))
        if problem and not changes:
            break
    setup.check(job.name, lambda: entries[0].get("rejected"))
    return {"name": job.name, "best": best_of(entries), "candidates": entries}


def tuning(setup: Setup) -> None:
    ops, table = setup.kernels().unguarded(), []
    jobs, clock = [*matrix_jobs(setup, ops), *kernel_jobs(setup, ops)], Clock(ops, setup.sized(5, 1))
    if setup.rehearsal:
        jobs = [job._replace(widths=(1, 2), timed=(1,)) if job.varied != "tall_rows" else job for job in jobs]
    with compiling([ops]) as lists:
        for job in jobs if lists else ():
            for changes, rows in product(candidates(setup, job, ops.tiles), job.widths):
                ops.tuning = {job.name: changes}
                job.calls(rows)[0]()
    gpu = "rehearsal" if setup.rehearsal else torch.cuda.get_device_name(ops.device)
    for job in jobs:
        table.append(tune(setup, ops, job, clock))
        whole = {"format_version": FORMAT_VERSION, "gpu": gpu, "defaults": ops.tiles._asdict(), "entries": table}
        write_json(setup.results.out / "tuning.json", whole)
    pairs = [(entry["candidates"][0], entry["best"]) for entry in table if 1 in entry["best"].get("seconds", {})]
    default, best = (sum(pair[side]["seconds"][1] for pair in pairs) for side in range(2))
    setup.note(
        headline=f"one row through each of {len(pairs)} kernels: {default * 1e6:.0f} us, or {best * 1e6:.0f} tuned"
    )
