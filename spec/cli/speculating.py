"""The settings of the policy, of lookup and of the acceptance rule."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from pkgutil import resolve_name
from typing import Any

from spec.engine.options import USUAL_MEMORY
from spec.policy.base import Policy
from spec.verify import Rule
from target.base.errors import UserError, check_choice
from target.step.sampling import several

# Their classes in spec.policy, each imported when it is built, as auto's module imports torch.
POLICIES = {"auto": "auto:Auto", "fixed": "base:Fixed", "threshold": "base:Threshold", "tree": "base:Tree"}


def own(group: str, name: str, base: type, options: dict[str, Any]) -> Any:
    from spec.loading.plugins import instantiate  # which imports torch

    return instantiate(group, name, base, options)


@dataclass
class PolicySettings:
    """The `policy.*` settings."""

    name: str | None = None
    """How many drafts the target verifies: `auto`, `fixed`, `tree` or `threshold`. The default is `auto`. It is `fixed`
    in a sweep, with only `policy.k`, or where the text depends on the drafts, and `tree` with only `policy.nodes`. See
    docs/drafters.md#policies."""
    k: int | None = None
    """The most drafts in a round, or the depth of a tree. By default it is the drafter's block, or under `fixed` the
    preset's K."""
    threshold: float | None = None
    """Under `policy=threshold`, the drafts end before the first whose confidence is below this. The default is 0.4."""
    nodes: int | None = None
    """The most drafts in a tree, up to 64. The default is 15, but under `auto` it is `policy.k` if given, and otherwise
    7 on a CPU, or a longer block. 0 keeps `auto` to chains."""
    lookup: bool | None = None
    """Whether lookup drafts beside the drafter under `auto`. By default it joins the built-in drafters, and not your
    own."""
    _target_: str | None = None
    """A policy class of your own, as `module.Class`. See docs/extending.md#policies."""
    options: dict[str, Any] = field(default_factory=dict)
    """The arguments of that class, each as `policy.options.NAME=VALUE`."""

    def build(self) -> Policy:
        if self._target_:
            options = self.options if self.k is None else {"k": self.k} | self.options
            return own("policy", self._target_, Policy, options)
        check_choice("policy", name := self.name or "fixed", POLICIES)
        kind = resolve_name(f"spec.policy.{POLICIES[name]}")
        owners = {"threshold": "threshold", "nodes": "tree", "lookup": "auto"}
        given = {key: value for key in owners if (value := getattr(self, key)) is not None}
        for key in given.keys() - {taken.name for taken in fields(kind)}:
            raise UserError(f"policy.{key} has no effect under this policy. Add policy={owners[key]}.")
        return kind(self.k, **given)


@dataclass
class LookupSettings:
    """The `lookup.*` settings."""

    corpus: Any = field(default_factory=list)
    """Text files, or folders of them, that lookup also drafts from, as `[src,notes.md]`. All of a server's clients
    share them. See docs/drafters.md#lookup."""
    memory: int = USUAL_MEMORY
    """How many tokens of earlier replies a server or a chat keeps for lookup. 0 keeps none."""

    def __post_init__(self) -> None:
        self.corpus = [*map(str, several(self.corpus))]


@dataclass
class VerifySettings:
    """The `verify.*` settings."""

    rule: str = "match"
    """How drafts are accepted. `match` keeps the target's text, and `ratio` and `block` keep its distribution. See
    docs/architecture.md#why-the-drafter-never-changes-the-text."""
    _target_: str | None = None
    """A rule class of your own, as `module.Class`. See docs/extending.md#rules."""
    options: dict[str, Any] = field(default_factory=dict)
    """The arguments of that class, each as `verify.options.NAME=VALUE`."""

    @cached_property
    def built(self) -> str | Rule:
        """The value of `Sampling.rule`. A user's rule is made once."""
        if not self._target_:
            if self.options:
                raise UserError("verify.options are for a rule of your own. Add verify._target_, or drop them.")
            return self.rule
        if self.rule != VerifySettings.rule:
            raise UserError(f"verify.rule={self.rule} and verify._target_ each name a rule. Drop one.")
        return own("verify", self._target_, Rule, self.options)
