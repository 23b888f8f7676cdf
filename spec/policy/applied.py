"""A policy at work for one drafter: its K, its planner, and the checks on what the planner returns."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from drafter.base import Drafter, Proposal
from drafter.lookup.drafters import lookup_in, mixed
from spec.engine.request import Request
from spec.engine.round import Seconds
from spec.engine.step import index_in
from spec.policy.base import Planner, Policy, StepResult
from target.base.errors import UserError, mistake_of, shown
from target.models.target import Target

T = TypeVar("T")


def check_policy(policy: object) -> None:
    if not isinstance(policy, Policy):
        raise UserError(f"policy={shown(policy)} should be an instance of spec.Policy, such as spec.Auto().")


class AppliedPolicy:
    """Without a `target`, no measured cost is loaded or saved. `stretch` scales the target's time, as pacing does."""

    def __init__(
        self, policy: Policy, drafter: Drafter | None, target: Target | None = None, stretch: float = 1.0
    ) -> None:
        check_policy(policy)
        self.policy, self.target, self.stretch, self.k, self.planner = policy, target, stretch, 0, Planner()
        self.calling = False  # stays set if an interrupt stops the planner halfway
        self.nodes = 0  # the most in a tree
        mix = mixed(drafter) if drafter and policy.adds_lookup(drafter) else None
        self.drafter = mix or drafter  # who proposes
        self.lookup = lookup_in(self.drafter) if policy.most_copied(1) else None  # who does so alone during a copy
        if drafter:
            policy.check(drafter)
            self.nodes = policy.most_nodes(drafter) if policy.most(drafter.block) else 0
            self.k, self.planner = policy.most(drafter.block), self._new_planner()

    def _new_planner(self) -> Planner:
        if not isinstance(planner := self.policy.planner(), Planner):
            raise mistake_of(self.policy, f"returned {shown(planner)} from `planner`. Return a spec.Planner.")
        if self.target:
            planner.bind(self.target)
        return planner

    def forget(self) -> None:
        """Starts a planner that knows nothing of any text."""
        if self.k:
            earlier, self.planner = self.planner, self._new_planner()
            self.planner.take_costs(earlier)

    def _call(self, method: Callable[..., T], *arguments: object) -> T:
        self.calling = True
        try:
            result = method(*arguments)
        except Exception:
            self.calling = False
            raise
        self.calling = False
        return result

    @property
    def paused(self) -> bool:
        return self.planner.paused

    @property
    def copying(self) -> bool:
        return bool(self.lookup) and self.planner.copying

    def most_rows(self, requests: int, block: int) -> int:
        """Returns the most rows that a step verifies for up to that many requests."""

        def drafts(count: int) -> int:
            tree = self.policy.tree_sizes(count, block)[:1] if self.nodes else ()
            return max(block, *tree, self.policy.most_copied(count) if self.lookup else 0)

        return max(count * (1 + drafts(count)) for count in range(1, requests + 1))

    def depth(self, requests: Sequence[Request], trees: bool = False) -> tuple[int, int]:
        """Returns how deep to draft, and how many nodes if it is to be a tree."""
        if self.calling:
            self.planner = self._new_planner()
        room, copied = self.nodes if trees else 0, 0
        if self.nodes:
            self.planner.room = room
        if lookup := self.lookup:
            self.planner.copied = copied = self.policy.most_copied(len(requests))
            self.planner.matched = min([lookup.matched(one) for one in requests if one.decoding]) if copied else 0
            self.planner.lookup_alone = lookup is self.drafter
        asked, most = self._call(self.planner.depth, tuple(requests), self.k), max(self.k, copied)
        if (depth := index_in(asked, most + 1)) is None:
            raise self._mistake(f"returned {shown(asked)} from `depth`. Return a whole number from 0 to {most}.")
        return depth, min(self.planner.nodes, room) if room and depth else 0

    def select(self, proposals: Mapping[Request, Proposal]) -> dict[Request, Proposal]:
        if not proposals:
            return {}
        selected = self._call(self.planner.select, proposals)
        if not isinstance(selected, list | tuple) or len(selected) != len(proposals):
            raise self._mistake(
                f"returned {shown(selected)} from `select`. Return a list of {len(proposals)} proposals."
            )
        checked = {}
        for (request, whole), part in zip(proposals.items(), selected, strict=True):
            tokens = part.tokens if isinstance(part, Proposal) else None
            if not isinstance(tokens, list) or tokens != whole.tokens[: len(tokens)]:
                raise self._mistake(f"selected {shown(part)} from {whole.tokens}. Return `proposal.prefix(length)`.")
            checked[request] = whole.prefix(len(tokens))
        return checked

    def learn(self, proposals: Mapping[Request, Proposal], seconds: Seconds | None) -> None:
        if seconds and self.stretch != 1:
            seconds = seconds._replace(target=seconds.target * self.stretch)
        rounds = {request: request.rounds[-1] for request in proposals}
        self._call(self.planner.learn, StepResult(proposals, rounds, seconds))

    def _mistake(self, problem: str) -> UserError:
        return mistake_of(self.planner, f"(the planner of {type(self.policy).__name__}) {problem}")
