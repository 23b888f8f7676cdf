"""A user's own drafter, policy, rule, loss or head, named in their config."""

import inspect
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from typing import Any, TypeVar, cast

from drafter.base import Drafter, defines
from drafter.dspark.load import DSparkSpec
from drafter.dspark.user_head import Head
from drafter.settings import DrafterSettings
from drafter.spec import DrafterSpec
from drafter.target_view import TargetSizes
from spec.engine.loop import checked_taps
from spec.engine.step import index_in
from target.base.errors import UserError, mistake_of, shown
from target.kernels.matrix import Packing
from target.models.architecture import Architecture
from target.models.footprint import Footprint
from target.models.target import Target

T = TypeVar("T")


def module_of(name: str) -> str:
    """Returns the longest start of `module.Class` or `module:Class` that names a module, without running it."""
    parts, found = name.replace(":", ".").split(".")[:-1], ""
    for count in range(1, len(parts) + 1):
        module = ".".join(parts[:count])
        if not parts[count - 1].isidentifier() or not (spec := find_spec(module)):
            break
        found = module
        if spec.submodule_search_locations is None:
            break
    return found


def instantiate(group: str, name: str, base: type[T], options: dict[str, Any]) -> T:
    """Builds the class that `group._target_` names."""
    return build_class(f"{group}._target_", name, base, f"{group}.options", options)


def build_class(
    setting: str, name: str, base: type[T], options_setting: str, options: dict[str, Any], *sizes: int
) -> T:
    """Builds a user's class from its name and options. What its module or constructor raises is left as it is."""
    remedy = "Write module.Class, for a module that is installed or in the folder that --config-dir names."
    if not (module := module_of(name)):
        raise UserError(f"{setting}={name} cannot be found. {remedy}")
    loaded, attribute = import_module(module), name[len(module) + 1 :]
    try:
        found = attrgetter(attribute)(loaded)
    except AttributeError as error:
        raise UserError(f"{setting}={name} cannot be found: {module} has no {attribute}. {remedy}") from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UserError(f"{setting}={name} must be a subclass of spec.{base.__name__}.")
    if lacking := sorted(getattr(found, "__abstractmethods__", ())):
        raise UserError(f"{setting}={name} must be a complete subclass of spec.{base.__name__}. Define `{lacking[0]}`.")
    try:
        inspect.signature(found).bind(*sizes, **options)
    except TypeError as error:
        raise UserError(f"{options_setting} do not fit {name}: {error}.") from error
    return found(*sizes, **options)


def with_own_head(spec: DrafterSpec, name: str | None) -> DrafterSpec:
    """Builds the head of a drafter that was trained with a user's. Its files name the class, but never choose code."""
    if not (isinstance(spec, DSparkSpec) and spec.config.own_head):
        if name:
            raise UserError(f"drafter.head={name} is for a drafter that was trained with train.head. Drop it.")
        return spec
    config, options = spec.config, spec.config.own_head.get("options", {})
    if not name:
        trained = shown(config.own_head.get("class"))
        raise UserError(f"{spec.label} was trained with a head of its own, {trained}. Name its class in drafter.head.")
    head = build_class("drafter.head", name, Head, "The drafter's options", options, config.hidden, config.vocab)
    return replace(spec, own_head=head)


def own_drafter(settings: DrafterSettings) -> Drafter:
    drafter = instantiate("drafter", str(settings._target_), Drafter, settings.options)  # type: ignore[type-abstract]
    if drafter.name == Drafter.name:
        drafter.name = type(drafter).__name__
    return drafter


@dataclass(frozen=True)
class PluginSpec(DrafterSpec):
    """The spec of a user's drafter, which already exists when the plan is made, and reports its own sizes."""

    drafter: Drafter
    weights: int
    cache: int  # bytes for each token

    @classmethod
    def of(cls, drafter: Drafter, target: Architecture) -> "PluginSpec":
        sizes = TargetSizes.of(target)
        counts = {
            "`block`, its most drafts in a round": getattr(drafter, "block", None),
            "`weight_bytes`": drafter.weight_bytes(sizes),
            "`cache_bytes`": drafter.cache_bytes(sizes),
        }
        for name, count in counts.items():
            if index_in(count, sys.maxsize) is None:
                raise mistake_of(drafter, f"needs a whole number from 0 up for {name}, and has {shown(count)}.")
        checked_taps(drafter.taps, target.last_tap, f"{type(drafter).__name__}.taps")
        block, weights, cache = map(int, cast(Iterable[int], counts.values()))
        taps = len(drafter.taps) or int(defines(drafter, "bind"))  # it may choose its taps when it binds
        label, confident, branches = type(drafter).__name__, drafter.confident, drafter.branches
        return cls(drafter, weights, cache, label=label, block=block, confident=confident, branches=branches, taps=taps)

    @property
    def borrows_embedding(self) -> bool:
        return defines(self.drafter, "bind")

    def footprint(self, target: Packing) -> Footprint:
        return Footprint(copied=self.weights, cache=self.cache)

    def load(self, target: Target) -> Drafter:
        return self.drafter
