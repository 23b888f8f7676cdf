"""A drafter that learns from request to request. As in Token Recycling, it drafts what last followed each token.

python -m spec.run --config-dir examples task=bench drafter=recycling
"""

from spec import Drafter, Proposal


class Recycling(Drafter):
    def __init__(self, block=3):
        self.block, self.following = block, {}

    def propose(self, texts, k):
        return [Proposal(self.chain(text, k)) for text in texts]

    def chain(self, text, k):
        tokens = text.tokens[-1:]
        while len(tokens) <= k and (key := (text.sampling.cache_salt, tokens[-1])) in self.following:
            tokens.append(self.following[key])
        return tokens[1:]

    def feedback(self, rounds):
        """The target has also said what would follow each rejected draft, which costs nothing to keep."""
        for round in rounds:
            anchor, salt = round.text.tokens[-len(round.tokens) - 1], round.text.sampling.cache_salt
            for token, likeliest in zip([anchor, *round.proposal.tokens], round.logits.argmax(1).tolist(), strict=True):
                self.following[salt, token] = likeliest

    def learnt(self):
        return dict(self.following)

    def forget(self, learnt):
        self.following = dict(learnt)
