"""Carries an unfinished run over a release that ships other weights, so that no result mixes two drafters."""

import logging
from copy import deepcopy
from pathlib import Path

from drafter.dspark.load import SHIPPED
from spec.cli.settings import Settings
from spec.cli.unused import matches
from spec.loading.resolve import resolve
from spec.results.format import JOURNAL, SETTINGS
from spec.tasks.inputs import DRAFTER_FILES, drafter_path, quiet
from spec.tasks.resume import changed_setting, is_unfinished
from target.base.errors import UserError
from target.base.files import locked, read_json, rename
from target.checkpoint.digests import checkpoint_digest
from target.models.load import open_checkpoint

log = logging.getLogger(__name__)


def is_outdated(settings: Settings, out: Path) -> bool:
    """Returns whether the run in `out` began with other shipped weights than these.

    A journaled run that noted no inputs is older than these weights. A training state or a stored trace needs none.
    """
    if not matches("target.name", settings.kind.reads):  # then each of its targets has a run of its own
        return False
    noted = read_json(out / SETTINGS).get("inputs", {}).get(DRAFTER_FILES)
    if not noted and (settings.kind.trains or settings.replay.trace or not (out / JOURNAL).exists()):
        return False
    with quiet(logging.WARNING):
        target = resolve(settings.target, None, settings.download)
        path = drafter_path(settings, target.checkpoint)
    return path == str(SHIPPED) and noted != checkpoint_digest(open_checkpoint(SHIPPED))


def set_aside_outdated(settings: Settings) -> None:
    """Renames this command's unfinished run if it is outdated, so that the command begins again."""
    if not (settings.out and is_unfinished(settings, out := Path(settings.out).expanduser().resolve())):
        return
    if changed_setting(deepcopy(settings), out) or not is_outdated(settings, out):
        return
    if (kept := out.with_name(f"{out.name}.earlier-drafter")).exists():
        raise UserError(f"The shipped drafter has changed, so out={out} must begin again. Move {kept} away first.")
    with locked(out, wait=False):
        rename(out, kept)
    log.warning("The shipped drafter has changed since this run began, so it begins again. Its work is in %s.", kept)
