"""A policy at work for one drafter: its K, its planner, and the checks on what the planner returns."""

from collections.abc import Mapping, Sequence

from drafter.base import Drafter, Proposal
from spec.engine.request import Request
from spec.engine.round import Seconds
from spec.engine.step import index_in
from spec.policy.base import Planner, Policy, StepResult
from target.errors import UserError, mistake_of, shown
from target.models.target import Target


def check_policy(policy: object) -> None:
    if not isinstance(policy, Policy):
        raise UserError(f"policy={shown(policy)} is no policy. Give an instance of spec.Policy, such as spec.Auto().")


class AppliedPolicy:
    """Without a `target`, no measured cost is loaded or saved. `stretch` scales the target's time, as pacing does."""

    def __init__(
        self, policy: Policy, drafter: Drafter | None, target: Target | None = None, stretch: float = 1.0
    ) -> None:
        check_policy(policy)
        self.policy, self.stretch, self.k, self.planner = policy, stretch, 0, Planner()
        if not drafter:
            return
        policy.check(drafter)
        self.k, self.planner = policy.most(drafter.block), policy.planner()
        if not isinstance(self.planner, Planner):
            raise mistake_of(policy, f"returned {shown(self.planner)} from `planner`. Return a spec.Planner.")
        if target:
            self.planner.bind(target)

    @property
    def paused(self) -> bool:
        return self.planner.paused

    def depth(self, requests: Sequence[Request]) -> int:
        asked = self.planner.depth(tuple(requests), self.k)
        if (depth := index_in(asked, self.k + 1)) is None:
            raise self._mistake(f"returned {shown(asked)} from `depth`. Return a whole number from 0 to {self.k}.")
        return depth

    def select(self, proposals: Mapping[Request, Proposal]) -> dict[Request, Proposal]:
        if not proposals:
            return {}
        selected = self.planner.select(proposals)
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
        self.planner.learn(StepResult(proposals, {request: request.rounds[-1] for request in proposals}, seconds))

    def _mistake(self, problem: str) -> UserError:
        return mistake_of(self.planner, f"(the planner of {type(self.policy).__name__}) {problem}")
