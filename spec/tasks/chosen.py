"""Gives a command the drafter and the policy that task=tune chose for its model."""

from dataclasses import replace
from pathlib import Path

from spec.cli.settings import Settings
from spec.cli.speculating import PolicySettings
from spec.loading.tuned import tuned_for
from spec.tasks.resume import changed_setting, is_unfinished
from target.parallel.group import ProcessGroup


def take_choice(settings: Settings, group: ProcessGroup | None) -> None:
    """Is for a command that names neither. A run that began before the choice was made goes on as it began."""
    if not (settings.tune.use and "tune.use" in settings.kind.reads.split() and settings.keeps_text):
        return
    out = Path(settings.out).expanduser() if settings.out else None
    if out and is_unfinished(settings, out) and not changed_setting(settings, out):
        return
    if not (choice := tuned_for(settings.target, settings.machine(group), settings.cache.dtype)):
        return
    if settings.kind.paired and not choice.policy:  # there would be nothing to time
        return
    if settings.kind.serves and settings.server.requests > 1:
        choice = choice.under_load()
    settings.drafter, settings.policy = choice.drafter, replace(PolicySettings("auto"), **choice.policy)
    choice.announce("tune.use=false")
