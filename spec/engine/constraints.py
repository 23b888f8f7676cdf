"""Applies the requests' grammars to a step: they change its drafts, and give each verify row a mask."""

import threading
from collections.abc import Sequence

import torch.nn.functional as F

from drafter.base import Proposal
from spec.engine.request import Request, format_of
from spec.engine.step import NO_DRAFTS
from spec.reply.guide import Grammar, Guide, Rows, allowed, compiled
from spec.reply.vocabulary import Vocabulary
from target.step.sampling import Sampling
from target.text.tokenizer import Tokenizer


class Constraints:
    """Keeps a guide for each constrained request. A guide can always be made again from the request's tokens."""

    def __init__(self, tokenizer: Tokenizer, vocab: int) -> None:
        self.tokenizer, self.vocab = tokenizer, vocab
        self.vocabulary: Vocabulary | None = None
        self.building = threading.Lock()
        self.guides: dict[Request, Guide] = {}

    def grammar(self, prompt_ids: Sequence[int], sampling: Sampling) -> Grammar:
        """Compiles a constraint, or refuses it. A server calls this from other threads, so that no step waits."""
        if not self.vocabulary:
            with self.building:
                self.vocabulary = self.vocabulary or Vocabulary(self.tokenizer, self.vocab)
        format = format_of(prompt_ids, sampling, self.tokenizer)
        return compiled(self.vocabulary, format, sampling.json_schema, sampling.regex, sampling.cache_salt)

    def apply(
        self, active: list[Request], selected: dict[Request, Proposal], k: int, nodes: int
    ) -> dict[Request, Rows]:
        """Puts the forced tokens into the `selected` drafts and cuts off the forbidden ones. Returns the masks."""
        found = {}
        for request in [request for request in active if request.sampling.constrained]:
            sampling, proposal = request.sampling, selected.get(request, NO_DRAFTS)
            guide = self.guides.pop(request, None) or Guide(self.grammar(request.prompt_ids, sampling))
            most, text = k if request.decoding else 0, (request.tokens, len(request.prompt_ids))
            if proposal.parents:
                proposed = [*zip(proposal.tokens, proposal.parents, strict=True)]
                rows = guide.tree(*text, proposed, k, nodes, sampling.draft_forced)
            else:
                rows = guide.rows(*text, proposal.tokens, most, sampling.draft_forced)
            self.guides[request], found[request], draft = guide, rows, rows.draft  # only now is it in a known state
            if proposal.parents:
                selected[request] = Proposal(draft, parents=rows.parents)
                continue
            # Rejection sampling must see a forbidden draft fail, or its next token would be biased.
            if draft and request.rule.keeps_text and not allowed(rows.masks[-2], draft[-1]):
                draft = draft[:-1]
            selected[request] = with_drafts(proposal, draft, rows.forced)
        return found


def with_drafts(proposal: Proposal, draft: list[int], forced: Sequence[int]) -> Proposal:
    """Returns a proposal of these drafts. Those that are `forced`, as all past the drafter's own are, are certain."""
    pairs = enumerate(zip(draft, proposal.tokens, strict=False))
    own = proposal.prefix(next((n for n, (a, b) in pairs if a != b), len(draft)))
    if not forced:
        return own
    added = len(draft) - len(own.tokens)
    if (q := own.probabilities) is not None:
        q = F.pad(q, (0, 0, 0, added)).clone()
        for row in forced:
            q[row] = 0
            q[row, draft[row]] = 1
    return Proposal(draft, None if own.confidences is None else own.confidences + [1.0] * added, q)
