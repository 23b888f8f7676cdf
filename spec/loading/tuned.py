"""What task=tune chose for a model on this machine, and where that is kept, so that later runs find it.

Choices are in `tuned-v1/` under `SPEC_CACHE`, as JSON with `format_version` 1, the `drafter` and `policy` settings, and
`facts` that identify the weights. A plug-in is never kept as the choice, as only a command may name code to run.
"""

import logging
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from os.path import exists, expanduser, isabs, realpath
from pathlib import Path
from typing import Any

from drafter.adapt import store
from drafter.settings import DrafterSettings
from spec.loading.choices import choose_packing
from spec.loading.options import Machine, TargetSettings
from spec.loading.resolve import open_target
from spec.policy.auto import Auto
from spec.policy.base import Fixed, Policy, Tree
from target.base.errors import UserError
from target.base.files import read_json, write_json
from target.checkpoint.digests import digest_of, stamp_of
from target.checkpoint.hf import Checkpoint
from target.machine.devices import find_devices, name_of
from target.machine.limits import default_threads
from target.machine.names import cpu_name
from target.models.load import fingerprint

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
TUNED: dict[str, type[Policy]] = {"auto": Auto, "fixed": Fixed, "tree": Tree}


@dataclass(frozen=True)
class Choice:
    """A drafter, and the `policy.*` settings for it."""

    drafter: DrafterSettings
    policy: dict[str, Any] = field(default_factory=dict)

    def built(self) -> Policy:
        options = dict(self.policy)
        return TUNED[options.pop("name", "auto")](**options)

    def under_load(self) -> "Choice":
        """It was timed on one request at a time. With more, only a policy that can pause is sure not to lose."""
        return self if self.built().adapts else replace(self, policy={"name": "auto"})

    def announce(self, remedy: str) -> None:
        log.warning("Using what task=tune chose for this model: %s. %s leaves it out.", " ".join(self.words), remedy)

    @property
    def policy_label(self) -> str:
        sizes = (f"{'K' if key == 'k' else key}={value}" for key, value in self.policy.items() if key != "name")
        return " ".join([self.built().name, *sizes])

    @property
    def words(self) -> tuple[str, ...]:
        """The same, for the command line."""
        usual, drafter = asdict(DrafterSettings()), asdict(self.drafter)
        named, options = drafter.pop("name"), {f"options.{key}": value for key, value in drafter.pop("options").items()}
        changed = {key: value for key, value in drafter.items() if value != usual[key]} | options
        return (
            *([] if self.drafter._target_ else [f"drafter={named}"]),
            *(f"drafter.{key}={value}" for key, value in changed.items()),
            *(f"policy{'' if key == 'name' else f'.{key}'}={value}" for key, value in self.policy.items()),
        )


def whole_path(path: str) -> str:
    return realpath(expanduser(path)) if exists(expanduser(path)) else path


def folder() -> Path:
    return store.store_folder().with_name(f"tuned-v{FORMAT_VERSION}")


def file_for(target: TargetSettings, machine: Machine, cache: str) -> Path:
    """A choice holds for one model, packed and placed in one way."""
    devices = [name_of(device) for device in find_devices(machine.device, machine.kernels)]
    offload = machine.offload_experts, machine.offload_layers, machine.offload_cache_gib
    where = cpu_name(), devices, machine.kernels, machine.threads or default_threads(), offload
    model = whole_path(target.path or target.preset.source), *choose_packing(target, cache)
    return folder() / f"{digest_of([model, where, machine.group.size if machine.group else 1])[:32]}.json"


def facts_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns what would outdate a choice: other weights, or a drafter that task=adapt has made since."""
    adapted = store.adapted_for(checkpoint)
    return {"target": fingerprint(checkpoint), "adapted": adapted and digest_of(stamp_of(adapted))}


def keep(choice: Choice, target: TargetSettings, machine: Machine, cache: str, checkpoint: Checkpoint) -> bool:
    """Returns whether it was kept. A class of the user's is not, as only their command may name code to run."""
    file, drafter = file_for(target, machine, cache), choice.drafter
    if drafter._target_ or drafter.head:
        file.unlink(missing_ok=True)
        return False
    anywhere = replace(choice, drafter=replace(drafter, path=drafter.path and whole_path(drafter.path)))
    write_json(file, {"format_version": FORMAT_VERSION, "facts": facts_of(checkpoint)} | asdict(anywhere))
    return True


def tuned_for(target: TargetSettings, machine: Machine, cache: str) -> Choice | None:
    """Returns the choice for this model, if one is kept and still holds."""
    if not (folder().exists() and (file := file_for(target, machine, cache)).exists()):
        return None
    with suppress(UserError, LookupError, TypeError, ValueError, AttributeError):
        stored = read_json(file)
        choice = Choice(drafter := DrafterSettings(**stored["drafter"]), stored["policy"])
        gone = drafter.path and isabs(drafter.path) and not exists(drafter.path)
        usable = choice.built() and not (drafter._target_ or drafter.head or gone)
        if usable and stored["facts"] == facts_of(open_target(target, download=False)):
            return choice
    log.warning("The choice of task=tune is not used, as its files have changed. Tune again, or delete %s.", file)
    return None
