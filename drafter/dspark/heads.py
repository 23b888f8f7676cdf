"""The Markov head and the selector, which tie each draft to the one before, and the confidence head."""

from collections.abc import Callable, Sequence

from torch import Tensor

from drafter.draws import Link
from drafter.dspark.config import DSparkConfig
from drafter.tree import Pick
from target.kernels.loader import Loader
from target.kernels.matrix import Matrix


class Selector:
    """DFlash2's head, which scores a shortlist of each slot's tokens again, given the token before."""

    def __init__(self, weights: Loader, count: int) -> None:
        self.kernels, self.count, self.gate = weights.kernels, count, weights.matrix("hidden_projection")
        self.predecessors, self.successors = weights.table("predecessor_codebook"), weights.table("successor_codebook")

    def __call__(self, h: Tensor, logits: Tensor, previous: Tensor) -> Tensor:
        ops = self.kernels
        scores, tokens = ops.children(logits, self.count)
        codes = ops.take(self.successors, tokens.flatten()).unflatten(0, tokens.shape)
        return ops.rescore(
            tokens, scores, codes, ops.linear(h, self.gate), ops.take(self.predecessors, previous), logits.shape[1]
        )


class Chain:
    """The output heads, which turn a block's hidden states into drafts, one position after another.

    A hidden state may be followed by further features of its slot, which only the selector reads.
    """

    selector: Callable[[Tensor, Tensor, Tensor], Tensor] | None  # (hidden states, logits, previous tokens) -> logits

    def __init__(self, config: DSparkConfig, weights: Loader, head: Matrix | None = None) -> None:
        """Loads the heads. `head` is the target's LM head, if the two share one."""
        self.config, self.kernels, markov = config, weights.kernels, weights / "markov_head"
        self.head = head or weights.matrix("lm_head")
        self.selector = Selector(weights / "candidate_selector", config.shortlist) if config.shortlist else None
        if config.markov:
            self.w1, self.w2 = markov.table("markov_w1"), markov.matrix("markov_w2")
        if config.markov in ("gated", "rnn"):
            name = "gate_proj" if config.markov == "gated" else "joint_proj"
            self.gate, self.gate_bias = markov.matrix(name), markov.bias(name)
        if config.confidence:
            self.confidence = weights.unrounded.matrix("confidence_head.proj")
            self.confidence_bias = weights.bias("confidence_head.proj")

    def __call__(self, hidden: Tensor, anchors: Tensor, k: int, choose: Callable[[int, Tensor], Tensor]) -> list[Link]:
        """Walks k positions of hidden [blocks, slots, hidden]. `choose(position, logits)` gives each one's tokens."""
        ops, state = self.kernels, self._first_state(hidden, anchors)
        slots = self._slots(hidden, k)
        bases = self.bases(ops.concat(slots).view(-1, hidden.shape[2])).unflatten(0, (-1, k)).unbind(1)
        links, previous = [], anchors
        for position, (h, base) in enumerate(zip(slots, bases, strict=True)):
            logits, e, state = self._follow(h, base, previous, state)
            confidence = self._confidence(h, e)
            previous = choose(position, logits)
            links.append(Link(logits, confidence, previous))
        return links

    def forced(self, hidden: Tensor, previous: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the logits and confidences [blocks, k, ...] after the true `previous` tokens [blocks, k].

        These logits come before any selector.
        """
        config, (blocks, k) = self.config, previous.shape
        h = hidden[:, config.first_slot :][:, :k].flatten(0, 1)
        logits, e = self.bases(h), None
        if config.markov == "rnn":
            state, rows = self._first_state(hidden, previous[:, 0]), []
            for slot, base, token in zip(
                self._slots(hidden, k), logits.view(blocks, k, -1).unbind(1), previous.T, strict=True
            ):
                row, _, state = self._follow(slot, base, token, state)
                rows.append(row)
            logits, e = self.kernels.concat(rows), self.kernels.take(self.w1, previous.flatten())
        elif config.markov:
            logits, e, _ = self._follow(h, logits, previous.flatten(), h)
        confidence = self._confidence(h, e)
        return logits.view(blocks, k, -1), None if confidence is None else confidence.view(blocks, k)

    def _confidence(self, h: Tensor, e: Tensor | None) -> Tensor | None:
        if not self.config.confidence:
            return None
        features = self.kernels.concat([h, e]) if e is not None and self.config.confidence_with_markov else h
        return self.kernels.linear(features, self.confidence, self.confidence_bias)

    def branching(self, hidden: Tensor, anchors: Tensor, k: int) -> Callable[[Pick], Tensor]:
        """Returns a function from each node of a tree, in turn, to the logits of its children."""
        ops, config = self.kernels, self.config
        rows = ops.concat(self._slots(hidden, k)).view(-1, hidden.shape[2])
        bases, first, states = self.bases(rows), self._first_state(hidden, anchors), list[Tensor]()

        def logits_after(pick: Pick) -> Tensor:
            state = first
            if config.markov == "rnn" and states:
                state = pick.parents_of(ops, states)
            h = ops.take(rows, pick.rows) if self.selector or config.markov in ("gated", "rnn") else rows
            logits, _, state = self._follow(h, ops.take(bases, pick.rows), pick.tokens, state)
            states.append(state)
            return logits

        return logits_after

    def bases(self, rows: Tensor) -> Tensor:
        """Returns the logits that do not depend on the drafts."""
        ops, scale, cap = self.kernels, self.config.logit_scale, self.config.logit_cap
        logits = ops.linear(rows[:, : self.config.hidden], self.head)
        if cap:
            return ops.scale(ops.tanh(ops.scale(logits, scale / cap)), cap)
        return logits if scale == 1 else ops.scale(logits, scale)

    def _slots(self, hidden: Tensor, k: int) -> Sequence[Tensor]:
        return hidden.unbind(1)[self.config.first_slot :][:k]

    def _first_state(self, hidden: Tensor, anchors: Tensor) -> Tensor:
        ops, config = self.kernels, self.config
        state = ops.zeros(len(anchors), config.rank if config.markov == "rnn" else 0)
        # As in speculators' training, slot 0 updates the state even when it predicts nothing.
        if config.markov == "rnn" and not config.anchor_first:
            state, _ = self._recur(state, ops.take(self.w1, anchors), hidden[:, 0])
        return state

    def _follow(self, h: Tensor, base: Tensor, previous: Tensor, state: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """Returns the logits after the `previous` tokens, those tokens' Markov embeddings, and the next state."""
        ops, markov = self.kernels, self.config.markov
        if not markov:
            return self.selector(h, base, previous) if self.selector else base, None, state
        bias = e = ops.take(self.w1, previous)
        if markov == "gated":
            bias = ops.blend(ops.linear(ops.concat([h, e]), self.gate, self.gate_bias), e)
        elif markov == "rnn":
            state, bias = self._recur(state, e, h)
        return ops.linear(bias, self.w2, base), e, state

    def _recur(self, state: Tensor, e: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        ops = self.kernels
        keep, fresh, out = ops.linear(ops.concat([state, e, h]), self.gate, self.gate_bias).chunk(3, 1)
        return ops.blend(keep, state, ops.tanh(fresh)), ops.tanh(out)
