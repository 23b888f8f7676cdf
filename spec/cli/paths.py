"""Finds a mistake in a path before anything slow is imported, with the error that reading it would give."""

from os.path import exists, expanduser
from pathlib import Path

from spec.cli.settings import Settings
from spec.cli.unused import case_for
from spec.prompts.corpus import corpus_files
from target.base.files import read_bytes
from target.checkpoint.hub_ids import check_found
from target.machine.limits import launched


def check_paths(settings: Settings) -> None:
    """Ranks are left to find it later, when they can tell each other."""
    if launched():
        return
    for key, path in {"target.path": settings.target.path, "drafter.path": settings.drafter.path}.items():
        if path is not None and not case_for(key, settings):
            check_found(path, key)
    if settings.prompts is not None and not case_for("prompts", settings) and not exists(expanduser(settings.prompts)):
        read_bytes(Path(settings.prompts).expanduser())
    if settings.corpus and not case_for("lookup.corpus", settings):
        corpus_files(settings.corpus)
