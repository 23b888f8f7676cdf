"""Progress bars, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from target.base.errors import printable

FIRST_LOG_SECONDS, LOG_SECONDS = 2, 30


@contextmanager
def progress(title: str, total: float, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `advance(steps=1, note="")`. It draws only when called, so no thread competes with a measurement.

    Without a terminal it prints a line with the time left, soon after the start and then every half minute.
    """
    from rich.console import Console  # which most runs never need
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    title = printable(title)
    console = Console(stderr=True, force_jupyter=False, markup=False, highlight=False)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(24), TaskProgressColumn())
    tail = (TimeRemainingColumn(elapsed_when_finished=True), TextColumn("{task.fields[note]}", markup=False))
    with Progress(*columns, *tail, console=console, auto_refresh=False, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total, completed=done, note="")
        began = time.monotonic()
        due = began + FIRST_LOG_SECONDS

        def advance(steps: float = 1, note: str = "") -> None:
            nonlocal due
            bar.update(task, advance=steps, note=note, refresh=True)
            now, completed = time.monotonic(), bar.tasks[0].completed
            if not console.is_terminal and now > due and done < completed < total:
                due = now + LOG_SECONDS
                left = timedelta(seconds=round((now - began) * (total - completed) / (completed - done)))
                console.print(f"{title}: {completed / total:.0%}, {left} left. {note}".rstrip(), soft_wrap=True)

        yield advance


@contextmanager
def no_progress() -> Iterator[Callable[..., None]]:
    """Stands in for `progress` where the work is too quick to need a bar."""
    yield do_nothing


def do_nothing(*_: object) -> None:
    pass
