"""The rounds that a policy would have run on a trace, and their price."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from statistics import fmean
from typing import Any, cast

from drafter.base import Proposal, Text
from experiments.pricing import Pricing
from experiments.trace import Trace, TracedText
from spec import metrics, verify
from spec.costs import Profile
from spec.policy import Auto, Fixed, Threshold
from spec.request import Request, Round, Seconds
from spec.scheduler import Scheduler, Steady
from target.sampling import Sampling


@dataclass(eq=False)
class Replayed(Text):
    """As much of a request as a scheduler reads."""

    consumed: int = 0
    finish_reason: str | None = None
    rounds: list[Round] = field(default_factory=list)


def replay_text(trace: Trace, text: TracedText, planner: Scheduler | Steady, most: int) -> list[Round]:
    replayed, at = Replayed([*text.prompt_ids, *text.token_ids[:1]], [], Sampling(seed=0)), 1
    request = cast(Request, replayed)
    while at < text.end:
        replayed.consumed, whole = len(replayed.tokens) - 1, text.proposals[at - 1]
        depth = planner.depth([request], most)
        proposal = Proposal(whole.tokens[:depth], whole.confidences and whole.confidences[:depth])
        proposals = {request: proposal} if depth else {}
        length = planner.lengths(proposals)[0] if depth else 0
        draft = proposal.tokens[:length][: trace.context - len(replayed.tokens) - 1]
        outcome = verify.match(draft, [*text.token_ids[at : at + len(draft) + 1], -1, -1])
        if at + len(outcome) >= text.end:
            replayed.finish_reason = text.finish_reason
        kept = min(len(outcome), text.end - at) if text.finish_reason == "stop" else len(outcome)
        seconds = trace.rounds[len(draft)]._replace(draft=trace.rounds[depth].draft)
        seconds = Seconds(0, seconds.target, 0, seconds.host) if planner.paused else seconds
        replayed.rounds.append(Round(draft, min(len(outcome) - 1, kept), kept, seconds))
        replayed.tokens += outcome
        at += len(outcome)
        planner.learn(proposals, seconds)
    return replayed.rounds


def replay(trace: Trace, policy: Fixed) -> list[list[Round]]:
    """Each text's rounds. They are exact, but under policy=auto, whose live choices follow the clock."""
    policy.check(trace)
    planner = Scheduler(Profile()) if isinstance(policy, Auto) else Steady(policy)
    return [replay_text(trace, text, planner, policy.most(trace.block)) for text in trace.texts]


def price(trace: Trace, rounds: Sequence[Round]) -> Pricing:
    step, tokens = trace.step, sum(max(text.end - 1, 0) for text in trace.texts)
    target, whole = fmean(r.seconds.target for r in rounds), fmean(sum(r.seconds) for r in rounds)
    return Pricing(tokens / len(rounds), step.target, target / step.target, sum(step) - step.target, whole - target)


@dataclass(frozen=True)
class Outcome:
    policy: Fixed
    rounds: list[Round]
    pricing: Pricing

    @property
    def name(self) -> str:
        if isinstance(self.policy, Threshold):
            return f"threshold {self.policy.threshold:g}"
        return f"K={self.policy.k}" if type(self.policy) is Fixed else self.policy.name

    def figures(self) -> dict[str, Any]:
        pricing, (break_even, _) = self.pricing, self.pricing.break_even()
        return {
            "policy": self.name,
            **{key: metrics.acceptance(self.rounds)[key] for key in ("accepted_length", "acceptance_rate")},
            "speedup": pricing.speedup(1 / (pricing.t + pricing.h)),
            "break_even_tps": None if isinstance(self.policy, Auto) else break_even,
        }


def outcomes(trace: Trace, thresholds: Sequence[float], *others: Fixed) -> list[Outcome]:
    """Of every K first, then each threshold, policy=auto, and the others."""
    policies = [Fixed(k) for k in range(1, trace.block + 1)]
    policies += [Threshold(threshold=threshold) for threshold in thresholds if trace.confident]
    replayed = ((policy, [*chain(*replay(trace, policy))]) for policy in dict.fromkeys([*policies, Auto(), *others]))
    return [Outcome(policy, rounds, price(trace, rounds)) for policy, rounds in replayed]
