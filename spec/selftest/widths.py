"""Checks kernels against the reference kernels, and for batch invariance, at real sizes and each tile change."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch

from target.base.errors import last_line
from target.kernels.checks.cases import WIDTHS, Case, all_cases, selected
from target.kernels.checks.compare import exact_reference, outputs_of
from target.kernels.checks.examples import REAL, Sizes
from target.kernels.ops import Kernels

AHEAD = 6  # reference kernels that run at once. At real sizes each expands 100M weights or more.


def cases_by_width(sizes: Sizes, only: Sequence[str], widths: Sequence[int] = WIDTHS) -> list[Sequence[Case]]:
    """Returns each case at every width, the widest first. Cases with mapped weights are left out, as a GPU has none."""
    lists = [selected(all_cases(sizes._replace(rows=rows)), only) for rows in sorted(widths, reverse=True)]
    return [cases for cases in zip(*lists, strict=True) if not cases[0].name.endswith("mapped")]


def reference_outputs(case: Case) -> list[torch.Tensor]:
    return outputs_of(case.prepare(exact_reference())())


def first_problem(ops: Kernels, cases: Sequence[Case], right: list[torch.Tensor]) -> str | None:
    """Returns the first failure among one case's widths, or None.

    A case with fewer rows has the first rows of the widest, so one result of the reference kernel serves all.
    """
    widest: list[torch.Tensor] = []
    for case in cases:
        try:
            found = outputs_of(case.prepare(ops)())
        except Exception as error:  # Triton, its compilers and the driver share no narrower type
            return f"at {case.rows} rows, {last_line(error)}"
        widest = widest or found
        if case.name in ("store", "move", "slide"):  # whose result is a pool, or a table of its pages
            expected = alike = reference_outputs(case)
        else:
            expected, alike = ([tensor[: case.rows] for tensor in tensors] for tensors in (right, widest))
        if problem := case.difference(ops, found, expected):
            return f"at {case.rows} rows, {problem}"
        if not all(map(torch.equal, found, alike)):
            return f"a row's bits depend on the batch: they differ between {case.rows} and {cases[0].rows} rows"
    return None


def check_widths(
    ops: Kernels, only: Sequence[str] = (), sizes: Sizes = REAL, widths: Sequence[int] = WIDTHS
) -> Iterator[tuple[str, Callable[[], str | None]]]:
    """Yields each case's name, and a call that returns its problem."""

    def problem(cases: Sequence[Case], right: Future[list[torch.Tensor]]) -> str | None:
        return first_problem(ops, cases, right.result())

    pool = ThreadPoolExecutor(AHEAD)
    try:
        started = [(cases, pool.submit(reference_outputs, cases[0])) for cases in cases_by_width(sizes, only, widths)]
        yield from ((cases[0].name, partial(problem, cases, right)) for cases, right in started)
    finally:
        pool.shutdown(cancel_futures=True)
