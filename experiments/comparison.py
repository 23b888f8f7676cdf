"""The drafters and policies that task=compare names, and the figures of each pair."""

import logging
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from omegaconf import OmegaConf

from drafter.registry import DSPARK_KINDS, KINDS
from drafter.settings import DrafterSettings
from spec.bench import metrics
from spec.bench.paired import compare
from spec.bench.timing import Arm, Trial
from spec.cli.settings import Settings
from spec.cli.speculating import POLICIES, PolicySettings
from spec.loading.resolve import ResolvedOptions, choice_for, match_for, resolve, settled
from spec.policy.base import Policy
from spec.verify import rule_for, tree_obstacle
from target.base.errors import UserError, check_choice

log = logging.getLogger(__name__)

T = TypeVar("T")

OWN = "own"
CLASS = re.compile(r"[A-Za-z_][\w.]*[.:](?!GGUF$)[A-Z]\w*")
NUMBERS = {"fixed": ("k", int), "tree": ("nodes", int), "auto": ("nodes", int), "threshold": ("threshold", float)}
ROW_KEYS = """
    k nodes adaptive baseline_tps spec_tps speedup speedup_low speedup_high samples sample_unit samples_needed
    accepted_length acceptance_rate accepted_by_position identical mismatches round_seconds departure
""".split()


class Entrant(NamedTuple):
    """One drafter, with the policies that it can take."""

    entry: str  # as it was given
    settings: DrafterSettings
    resolved: ResolvedOptions
    policies: list[Policy]


def own_config(group: str, name: str, schema: type[T]) -> T | None:
    """Reads the user's `group/name.yaml`, from a folder that --config-dir has put on Python's path."""
    files = (Path(folder, group, f"{name}.yaml") for folder in sys.path if name.replace("-", "_").isidentifier())
    if not (file := next((file for file in files if file.is_file()), None)):
        return None
    return cast(T, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(schema), OmegaConf.load(file))))


def names_class(entry: str) -> bool:
    return bool(CLASS.fullmatch(entry)) and not os.path.exists(entry)


def drafter_named(entry: str, own: DrafterSettings, setting: str = "compare.drafters") -> DrafterSettings:
    """An entry is `own`, a kind, a path, kind:path, a config of the user's, or their class.

    A bare kind takes the `drafter.*` settings if they suit it.
    """
    kind, _, path = entry.partition(":")
    if entry == "none":
        raise UserError(f"{setting} has `none`, but the baseline is always timed. Drop it.")
    if entry == OWN:
        return own
    if kind not in KINDS:
        plugin = (
            DrafterSettings(_target_=entry) if names_class(entry) else own_config("drafter", entry, DrafterSettings)
        )
        return plugin or DrafterSettings(path=entry, quant=own.quant)
    if path:
        return DrafterSettings(kind, path, own.quant)
    alike = kind == own.name or {kind, own.name} <= {*DSPARK_KINDS} or {kind, own.name} == {"mix", "model"}
    return replace(own, name=kind) if alike and not own._target_ else DrafterSettings(kind)


def policy_named(entry: str, own: PolicySettings) -> Policy:
    """An entry is `own`, a policy's name, name:number, a config of the user's, or their class."""
    name, _, number = entry.partition(":")
    if entry == OWN:
        return own.build()
    if name not in POLICIES:
        plugin = PolicySettings(_target_=entry) if names_class(entry) else own_config("policy", entry, PolicySettings)
        if plugin:
            return plugin.build()
    check_choice("compare.policies", name, [*POLICIES, OWN])
    key, kind = NUMBERS.get(name, ("", int))
    try:
        given: dict[str, Any] = {key: kind(number)} if number else {}
    except ValueError as error:
        raise UserError(f"compare.policies has {entry!r}, but its {key} should be a number, as in tree:7.") from error
    return PolicySettings(name, **given).build()


def usual_entries(settings: Settings) -> list[str]:
    """Returns the run's own drafter, and those that need no further file."""
    target = resolve(settings.target, None, settings.download)
    has_mtp, match = target.architecture.has_mtp(target.checkpoint), match_for(settings.target, target.checkpoint)
    own = settled(choice_for(settings.target, settings.drafter, match), target.checkpoint.config, has_mtp).kind
    return [OWN, *(kind for kind in ["mtp"] * has_mtp + ["ngram"] if kind != own)]


def entrants(settings: Settings) -> list[Entrant]:
    """Checks every drafter's headers and every policy, before anything is loaded."""
    policies = [policy_named(entry, settings.policy) for entry in dict.fromkeys(settings.compare.policies)]
    found: list[Entrant] = []
    for entry in dict.fromkeys(settings.compare.drafters or usual_entries(settings)):
        drafter = drafter_named(entry, settings.drafter)
        if drafter.name == "none":
            raise UserError("task=compare needs a drafter. Drop drafter=none, or list some in compare.drafters.")
        resolved = resolve(settings.target, drafter, settings.download, settings.cache.dtype)
        assert resolved.drafter
        usual, deepest = resolved.usual_k or resolved.drafter.block, max([0, *(p.k or 0 for p in policies)])
        if deepest > resolved.drafter.block:  # which a drafter with no trained block can reach
            resolved = resolve(settings.target, drafter, settings.download, settings.cache.dtype, deepest)
        own = [replace(policy, k=usual) if policy.leaves_k else policy for policy in policies]
        if entry != OWN and drafter.name != "mix" and not settings.policy.lookup:
            own = [policy.without_lookup() for policy in own]
        found.append(Entrant(entry, drafter, resolved, [*suitable(entry, resolved, dict.fromkeys(own), settings)]))
    if not (found := [entrant for entrant in found if entrant.policies]):
        raise UserError("No drafter can take any of compare.policies. Change one of the two lists.")
    return found


def suitable(
    entry: str, resolved: ResolvedOptions, policies: dict[Policy, None], settings: Settings
) -> Iterator[Policy]:
    assert resolved.drafter
    obstacle = resolved.architecture.tree_obstacle or tree_obstacle([rule_for(settings.sampling())])
    for policy in policies:
        try:
            policy.check(resolved.drafter)
            if policy.needs_trees and (obstacle or not resolved.drafter.branches):
                raise UserError(obstacle or "It drafts only chains.")
        except UserError as error:
            log.warning("Leaving out %s with %s. %s", entry, policy.name, error)
        else:
            yield policy


def labelled(arms: list[tuple[str, Arm]]) -> list[tuple[str, Arm]]:
    """Names each entry's arm by what drafts in it, and by the entry too where two entries have one name."""
    names = [arm.applied.drafter.name for _, arm in arms if arm.applied.drafter]
    entries = Counter(name for name, _ in {*zip(names, (entry for entry, _ in arms), strict=True)})
    return [(n if entries[n] == 1 else f"{n} ({entry})", arm) for n, (entry, arm) in zip(names, arms, strict=True)]


def draft_cost(plain: list[Trial], spec: list[Trial]) -> float | None:
    """Returns a round's time in the drafter, in plain steps."""
    if not (metrics.rounds_of(plain) and metrics.rounds_of(spec)):
        return None
    seconds = metrics.mean_seconds(spec)
    return (seconds["draft"] + seconds["observe"]) / sum(metrics.mean_seconds(plain).values())


def row_of(label: str, plain: Arm, arm: Arm, prompts: int) -> dict[str, Any]:
    """Returns one drafter's figures under one policy, overall and by category."""
    assert arm.loop.drafter
    figures, categories = compare(plain, arm, prompts, {}).figures, {}
    theirs = metrics.by_domain(plain.trials)
    for name, ours in metrics.by_domain(arm.trials).items():
        same = all(a.request.tokens == b.request.tokens for a, b in zip(theirs[name], ours, strict=True))
        categories[name] = figures["domains"][name] | {"draft_cost": draft_cost(theirs[name], ours), "identical": same}
    return {
        "drafter": label,
        "policy": arm.applied.policy.label(arm.loop.drafter.block),
        **{key: figures[key] for key in ROW_KEYS if key in figures},
        "draft_cost": draft_cost(plain.trials, arm.trials),
        "categories": categories,
    }
