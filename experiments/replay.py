"""The rounds that a policy would have run on a trace, and their price."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, cast

import numpy as np

from drafter.base import Drafter, Proposal, Text
from experiments.pricing import Pricing, amounts
from experiments.trace import Trace, TracedText
from spec.bench import metrics
from spec.bench.intervals import Samples
from spec.engine.request import Request
from spec.engine.round import Round, Seconds
from spec.engine.step import NO_DRAFTS, recorded
from spec.policy.applied import AppliedPolicy
from spec.policy.auto import Auto
from spec.policy.base import Fixed, Policy, Threshold, Tree
from spec.verify import Match, Rule
from target.step.sampling import Sampling


@dataclass(eq=False)
class Replayed(Text):
    """A substitute for a request during replay, with the fields that a planner may read."""

    prompt_ids: list[int] = field(default_factory=list)
    proposals: Sequence[Proposal] = ()  # the n-th has new token n as its anchor
    trees: Sequence[Proposal] = ()
    finish_reason: str | None = None
    rounds: list[Round] = field(default_factory=list)
    rule: Rule = field(default_factory=Match)
    decoding = True

    @property
    def token_ids(self) -> list[int]:
        return self.tokens[len(self.prompt_ids) :]


class TracedDrafter(Drafter):
    """A drafter that gives the proposals that a trace recorded."""

    def __init__(self, trace: Trace) -> None:
        self.name, self.block, self.confident = trace.drafter, trace.block, trace.confident
        self.branches = trace.nodes > 0

    def propose(self, texts: Sequence[Text], k: int) -> list[Proposal]:
        return [text.proposals[len(text.token_ids) - 1].prefix(k) for text in cast(Sequence[Replayed], texts)]

    def propose_tree(self, texts: Sequence[Text], k: int, nodes: int) -> list[Proposal]:
        return [text.trees[len(text.token_ids) - 1].prefix(nodes) for text in cast(Sequence[Replayed], texts)]


def replay_text(trace: Trace, text: TracedText, drafter: Drafter, policy: AppliedPolicy) -> list[Round]:
    tokens, at = [*text.prompt_ids, *text.token_ids[:1]], 1
    replayed = Replayed(
        tokens, [], Sampling(seed=0), prompt_ids=text.prompt_ids, proposals=text.proposals, trees=text.trees
    )
    request = cast(Request, replayed)
    while at < text.end:
        depth, nodes = policy.depth([request], trace.nodes > 0)
        nodes, proposals = min(nodes, trace.nodes), {}
        if depth:
            (proposals[request],) = (
                drafter.propose_tree([request], depth, nodes) if nodes else drafter.propose([request], depth)
            )
        draft = policy.select(proposals).get(request, NO_DRAFTS).prefix(trace.context - len(tokens) - 1)
        path = draft.path(text.token_ids[at : at + len(draft.tokens)])
        outcome = [*text.token_ids[at : at + len(path) + 1], -1][: len(path) + 1]
        if at + len(outcome) >= text.end:
            replayed.finish_reason = text.finish_reason
        kept = min(len(outcome), text.end - at) if text.finish_reason == "stop" else len(outcome)
        costs = trace.tree_rounds if nodes else trace.rounds
        seconds = costs[len(draft.tokens)]._replace(draft=costs[nodes or depth].draft)
        seconds = Seconds(0, seconds.target, 0, seconds.host) if policy.paused else seconds
        replayed.rounds.append(recorded(draft, path, min(len(path), kept), kept, seconds))
        tokens += outcome
        at += len(outcome)
        policy.learn(proposals, seconds)
    return replayed.rounds


def replay(trace: Trace, policy: Policy) -> list[list[Round]]:
    """Returns each text's rounds. They are exact, unless the policy's live choices follow the clock."""
    drafter = TracedDrafter(trace)
    applied = AppliedPolicy(policy.without_lookup(), drafter)  # a trace holds one drafter's drafts
    return [replay_text(trace, text, drafter, applied) for text in trace.texts]


def replayed_generations(trace: Trace, policy: Policy) -> list[dict[str, Any]]:
    """Returns the texts with the policy's rounds, under the keys of generations.jsonl."""
    return [
        {"domain": text.domain, "prompt_ids": text.prompt_ids, "token_ids": text.token_ids[: text.end]}
        | {"rounds": [round._asdict() | {"seconds": round.seconds._asdict()} for round in rounds]}
        for text, rounds in zip(trace.texts, replay(trace, policy), strict=True)
    ]


def priced(trace: Trace, rounds: Sequence[Sequence[Round]]) -> Samples:
    """Returns a sample for each text. The trace's costs are the same in all, so only the acceptance varies."""
    rows = []
    for text, own in zip(trace.texts, rounds, strict=True):
        tokens, seconds = max(text.end - 1, 0), sum(sum(round.seconds) for round in own)
        rows.append(amounts((tokens, tokens * trace.step.target, tokens * sum(trace.step)), tokens, own, seconds))
    return Samples.of(rows, unit="prompts")


def speedup_of(*sums: Any) -> Any:
    """Returns the speedup at the measured speed."""
    pricing = Pricing.of_sums(*sums)
    return pricing.speedup(1 / (pricing.t + pricing.h))


@dataclass(frozen=True)
class Outcome:
    """A policy's rounds on a trace, and their price."""

    name: str
    policy: Policy
    rounds: list[Round]
    samples: Samples

    @cached_property
    def pricing(self) -> Pricing:
        return Pricing.of(self.samples)

    def figures(self) -> dict[str, Any]:
        break_even, _ = self.pricing.break_even()
        return {
            "policy": self.name,
            **{key: metrics.acceptance(self.rounds)[key] for key in ("accepted_length", "acceptance_rate")},
            "speedup": speedup_of(*self.samples.table.sum(0).tolist()),
            "break_even_tps": None if self.policy.adapts else break_even,
        }


def held_out(choices: Sequence[Outcome]) -> dict[str, Any]:
    """Returns the speedup and its interval where each prompt has the choice that suits the other prompts best."""
    tables = np.array([choice.samples.table for choice in choices])  # [choices, prompts, amounts]
    others = tables.sum(1, keepdims=True) - tables if (chosen_apart := tables.shape[1] > 1) else tables
    samples = Samples(tables[speedup_of(*np.moveaxis(others, 2, 0)).argmax(0), range(tables.shape[1])], "prompts")
    figures = {"speedup": speedup_of(*samples.table.sum(0).tolist()), "held_out": chosen_apart}
    return figures | samples.ratio("speedup", speedup_of)


def outcomes(trace: Trace, thresholds: Sequence[float], *others: Policy) -> list[Outcome]:
    """Replays every K, each threshold, policy=auto, and those of the other policies that have a name of their own."""
    policies: list[Policy] = [Fixed(k) for k in range(1, trace.block + 1)]
    policies += [Threshold(threshold=threshold) for threshold in thresholds if trace.confident]
    named = {policy.label(trace.block): policy for policy in (*policies, Auto())}
    trees = (Tree(trace.tree_depth, nodes=nodes) for nodes in range(1, trace.nodes + 1))
    for policy in [*trees, *others]:
        if policy.most(trace.block):
            named.setdefault(policy.label(trace.block), policy)
    replayed = ((name, policy, replay(trace, policy)) for name, policy in named.items())
    return [Outcome(name, policy, [*chain(*rounds)], priced(trace, rounds)) for name, policy, rounds in replayed]
