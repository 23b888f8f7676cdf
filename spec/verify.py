"""Acceptance rules, which decide how many of a round's drafts are kept and which token follows them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from target.base.errors import UserError, shown
from target.step.sampling import RULE_NAMES, Sampling, Stream, uniform

if TYPE_CHECKING:
    from torch import Tensor

    from drafter.base import Proposal
    from target.kernels.ops import Kernels


UNFILTERED = 1, 0, 1
LEAST_CHANCE = 1e-30


@dataclass(slots=True)
class Accepted:
    """A rule's decision: the first `count` drafts are kept, and the `bonus` token follows them."""

    count: int
    bonus: int


class Drafted(Protocol):
    """What a rule reads of one request's round."""

    @property
    def draft(self) -> list[int]: ...

    @property
    def proposal(self) -> Proposal: ...

    @property
    def sampling(self) -> Sampling: ...

    @property
    def position(self) -> int: ...


class Rule(ABC):
    """Judges the drafts of one request in one round. A round with no drafts takes the target's sample unasked.

    A rule is labelled lossy unless it claims to keep the text or the distribution.
    """

    keeps_text = False  # whether it emits only the target's own samples, which the engine checks
    keeps_distribution = False  # whether its tokens are distributed as the target's
    shares_noise = True  # whether drafters may sample with the target's noise
    needs_probabilities = False  # whether drafters should give the distributions that they drew from
    fresh_noise = False  # whether it reads drafts that it may not keep, whose noise must then not be used again
    allows_lookahead = False  # whether a policy may look at later drafts when it decides to verify one
    takes_trees = False  # whether it only follows the target's samples, which the engine can do through a tree

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def lossy(self) -> bool:
        return not (self.keeps_text or self.keeps_distribution)

    @property
    def foreseen(self) -> bool:
        """Whether the noise tells a drafter which drafts will pass, and a policy may act on that."""
        return self.shares_noise and self.allows_lookahead

    @property
    def penalises_drafts(self) -> bool:
        """Whether drafters apply the bias, penalties and min_p. By default they do only if no text can change."""
        return self.keeps_text

    def for_sampling(self, sampling: Sampling) -> Rule:
        """Returns the rule that a request with these settings gets."""
        return self

    def launch(self, entry: Drafted, logits: Tensor, ops: Kernels) -> Tensor | None:
        """Does any work that needs the logits [drafts + 1, vocab], on their device. Row n predicts draft n."""
        return None

    @abstractmethod
    def accept(self, entry: Drafted, samples: list[int], tested: Any) -> Accepted:
        """Decides on the host, from the target's sample for each row, and from what `launch` returned, as a list."""


class Match(Rule):
    """Keeps the drafts that equal the target's own samples, so the drafter cannot change the text."""

    keeps_text = keeps_distribution = allows_lookahead = takes_trees = True

    def accept(self, entry: Drafted, samples: list[int], tested: None) -> Accepted:
        return first_mismatch(entry.draft, samples)


class Ratio(Rule):
    """Rejection sampling, as in the DSpark paper: a draft passes with chance p/q, or is replaced from the residual."""

    keeps_distribution = needs_probabilities = True
    shares_noise = False

    def for_sampling(self, sampling: Sampling) -> Rule:
        return Match() if sampling.greedy else self

    def launch(self, entry: Drafted, logits: Tensor, ops: Kernels) -> Tensor:
        return ratio_test(entry.draft, logits, entry.proposal.probabilities, entry.sampling, entry.position, ops)

    def accept(self, entry: Drafted, samples: list[int], tested: list[int]) -> Accepted:
        return first_mismatch(entry.draft, [*tested, samples[-1]])


class Block(Rule):
    """Block verification (Sun et al., arXiv 2403.10444), which keeps the longest prefix that passes whole.

    Given the drafts up to k, they are kept with chance w_k = min(1, w_(k-1) p / q). That follows backward from the last
    draft, so it also holds where earlier drafts decide how many there are.
    """

    keeps_distribution = needs_probabilities = fresh_noise = True
    shares_noise = False

    def for_sampling(self, sampling: Sampling) -> Rule:
        return Match() if sampling.greedy else self

    def launch(self, entry: Drafted, logits: Tensor, ops: Kernels) -> Tensor:
        """Returns three rows: each draft's w, the mass of the residual before it, and a token from that residual."""
        import torch

        from drafter.draws import plain

        count, sampling, given = len(entry.draft), entry.sampling, entry.proposal.probabilities
        filters, unfiltered, failing, draft, noise = rule_inputs(
            entry.draft, sampling, entry.position, [np.inf] * count, ops
        )
        p = ops.distribution(logits[:count], filters)
        q = ops.zeros(*p.shape) if given is None else ops.put(given[:count].detach().float().contiguous())
        if given is not None:  # a draft whose chances are not finite counts as a fixed guess
            q = q.where(q.sum(1, keepdim=True).isfinite(), torch.zeros_like(q).scatter(1, draft[:, None], 1))
        found = ops.zeros(3, count)
        (ws, masses, tokens), weighted, drafted, w = plain(found), plain(p), plain(q), 1.0
        for k, token in enumerate(entry.draft):
            if given is None:
                drafted[k, token] = 1
            weighted[k] *= w
            ws[k] = w = (weighted[k, token] / drafted[k, token].clip(min=LEAST_CHANCE)).clip(max=1)
        masses[:] = (weighted - drafted).clip(min=0).sum(1)
        tokens[:] = plain(ops.fused.sample(ops.residual(p, q, draft, failing), unfiltered, noise))
        return found

    def accept(self, entry: Drafted, samples: list[int], tested: list[list[float]]) -> Accepted:
        ws, masses, tokens = tested
        coins = uniform(np.array([entry.sampling.key(Stream.COIN, entry.position)]), np.arange(len(ws))).tolist()
        passed = [
            k for k, (coin, chance) in enumerate(zip(coins, thresholds(ws, masses), strict=True), 1) if coin < chance
        ]
        count = max(passed, default=0)
        return Accepted(count, int([*tokens, samples[-1]][count]))


def thresholds(ws: Sequence[float], masses: Sequence[float]) -> list[float]:
    """Returns the chance that each prefix passes block verification."""
    pairs = zip(ws, masses[1:], strict=False)
    return [*(mass / (mass + 1 - w) if mass + 1 - w > 0 else 1 for w, mass in pairs), ws[-1]]


RULES = dict(zip(RULE_NAMES, (Match(), Ratio(), Block()), strict=True))


def named_rule(sampling: Sampling) -> Rule:
    """Returns the rule that results name."""
    if not isinstance(sampling.rule, str | Rule):
        raise UserError(
            f"rule={shown(sampling.rule)} is no rule. Give {', '.join(RULES)}, or an instance of spec.Rule."
        )
    return RULES[sampling.rule] if isinstance(sampling.rule, str) else sampling.rule


def rule_for(sampling: Sampling) -> Rule:
    """Returns the rule that judges the drafts."""
    return named_rule(sampling).for_sampling(sampling)


def rule_labels(sampling: Sampling) -> dict[str, Any]:
    """Returns what every result says of its rule."""
    return {"rule": named_rule(sampling).name, "lossy": rule_for(sampling).lossy}


def tree_obstacle(rules: Sequence[Rule]) -> str | None:
    """Says why these rules cannot verify a tree, or returns None if they can."""
    for rule in rules:
        if not rule.takes_trees:
            return f"The rule `{rule.name}` cannot verify a tree. Use verify.rule=match, policy=auto or policy=fixed."
    return None


def first_mismatch(draft: list[int], tokens: list[int]) -> Accepted:
    count = 0
    while count < len(draft) and draft[count] == tokens[count]:
        count += 1
    return Accepted(count, tokens[count])


def rule_inputs(draft: list[int], sampling: Sampling, position: int, coins: Any, kernels: Kernels) -> list[Tensor]:
    """Returns, for each draft on the device: the filters, none, its coin, its token, and a correction's noise key."""
    import torch

    keys = [sampling.key(Stream.CORRECTION, position + k) for k in range(len(draft))]
    floats = [
        np.array(value, np.float32) for value in ([sampling.filters] * len(draft), [UNFILTERED] * len(draft), coins)
    ]
    return [kernels.put(torch.from_numpy(array)) for array in (*floats, np.array(draft), np.array(keys))]


def ratio_test(
    draft: list[int], logits: Tensor, q: Tensor | None, sampling: Sampling, position: int, kernels: Kernels
) -> Tensor:
    """Returns, on the device, each draft that passes and a correction for each that fails.

    `position` is the first draft's, and a q of None means one-hot.
    """
    count, positions = len(draft), range(position, position + len(draft))
    coins = uniform(np.array([sampling.key(Stream.COIN, at) for at in positions]), np.zeros(1))
    filters, unfiltered, chances, tokens, noise = rule_inputs(draft, sampling, position, coins, kernels)
    p = kernels.distribution(logits[:count], filters)
    q = None if q is None else kernels.put(q[:count].detach().float().contiguous())
    return kernels.fused.sample(kernels.residual(p, q, tokens, chances), unfiltered, noise)
