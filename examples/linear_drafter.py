"""A drafter with weights. As in EAGLE, it predicts the target's next hidden state from the last one and a token."""

import torch
from safetensors.torch import load_file
from torch.nn.functional import rms_norm

from spec import Drafter, Proposal


def features(states, embeddings):
    return torch.cat([rms_norm(part, part.shape[-1:]) for part in (states, embeddings)], -1)


class Linear(Drafter):
    def __init__(self, path, block=2):
        self.weight, self.block = load_file(path)["weight"], block  # the memory plan finds this tensor

    def cache_bytes(self, target):
        return 4 * target.hidden

    def bind(self, target):
        self.target, self.taps, self.predict = target, [target.depth], target.linear(self.weight)

    def allocate(self, pages):
        self.states = torch.empty(16 * pages, self.target.hidden)

    def observe(self, chunks, taps, next_tokens):
        """States are kept by cache slot, so prefix sharing and preemption need no further code."""
        self.states[[slot for chunk in chunks for slot in chunk.slots]] = taps

    def propose(self, texts, k):
        target = self.target
        states = self.states[[text.slot(len(text.tokens) - 2) for text in texts]].to(target.device)
        tokens = [torch.tensor([text.tokens[-1] for text in texts], device=target.device)]
        for _ in range(k):
            states = self.predict(features(states, target.embedding(tokens[-1])))
            tokens.append(target.head(target.norm(states)).argmax(-1))
        return [Proposal(draft) for draft in torch.stack(tokens[1:], 1).tolist()]
