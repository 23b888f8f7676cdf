"""Progress bars, on standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from target.errors import printable

LOG_SECONDS = 30


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `advance(steps=1, note="")`. It draws only when called, so no thread competes with a measurement.

    Without a terminal it prints a line now and then.
    """
    title = printable(title)
    console = Console(stderr=True, force_jupyter=False, markup=False, highlight=False)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(24), TaskProgressColumn())
    tail = (TimeRemainingColumn(elapsed_when_finished=True), TextColumn("{task.fields[note]}", markup=False))
    with Progress(*columns, *tail, console=console, auto_refresh=False, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total, completed=done, note="")
        logged = time.monotonic()

        def advance(steps: int = 1, note: str = "") -> None:
            nonlocal logged
            bar.update(task, advance=steps, note=note, refresh=True)
            if not console.is_terminal and time.monotonic() - logged > LOG_SECONDS:
                logged = time.monotonic()
                console.print(f"{title}: {bar.tasks[0].percentage:.0f}% {note}", soft_wrap=True)

        yield advance
