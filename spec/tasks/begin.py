"""What comes before every task."""

from importlib import import_module

from spec.cli.settings import Settings
from spec.tasks.chosen import take_choice
from spec.tasks.upgrade import set_aside_outdated
from target.base.imports import importing
from target.parallel.group import ProcessGroup


def begin(settings: Settings, group: ProcessGroup | None) -> None:
    if settings.tune.wanted:
        take_choice(settings, group)
    if group and settings.kind.data_parallel:
        group.attempt(lambda: None if group.rank else set_aside_outdated(settings))
    else:
        set_aside_outdated(settings)
    with importing():
        task = import_module(settings.kind.module)
    task.run(settings, group)
