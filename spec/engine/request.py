"""One generation, from prompt to finish."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from drafter.base import Text
from spec.engine.round import Round
from spec.engine.stream import TextStream
from spec.verify import rule_for
from target.sampling import Sampling
from target.tokenizer import Tokenizer


class Logprob(NamedTuple):
    """A new token's log-probability under the target, before penalties, temperature and filters."""

    token: int
    value: float
    top: list[tuple[int, float]]  # the likeliest tokens at that position, with theirs


class Request(Text):
    """A prompt and what has been generated for it. The loop fills it as it steps."""

    def __init__(self, prompt_ids: list[int], sampling: Sampling, tokenizer: Tokenizer, context: int) -> None:
        self.rule = rule = rule_for(sampling)
        super().__init__(list(prompt_ids), [], sampling, rule.shares_noise, rule.needs_probabilities)
        self.prompt_ids = prompt_ids
        self.rounds: list[Round] = []
        self.logprobs: list[Logprob] = []  # one for each new token, if the sampling asks for them
        self.finish_reason: str | None = None  # stop, length or abort
        self.given = len(prompt_ids)  # how many tokens run as a prompt, which after preemption is all so far
        self.consumed = 0  # tokens whose rows are in the caches
        self.shared = 0  # how many of those an earlier request left there
        self.limit = min(len(prompt_ids) + sampling.max_new_tokens, context)
        self.stop_ids = {*sampling.stop_ids, *(() if sampling.ignore_eos else tokenizer.stop_ids)}
        self.stream = TextStream(tokenizer, sampling.stop)
        self._tally: Counter[int] = Counter()
        self._tallied = len(prompt_ids)

    @property
    def token_ids(self) -> list[int]:
        """The new tokens, a final stop token included."""
        return self.tokens[len(self.prompt_ids) :]

    @property
    def text(self) -> str:
        """The new text so far, without a final stop token or stop string."""
        return self.stream.text

    @property
    def lossy(self) -> bool:
        """Whether its rule keeps neither the target's text nor its distribution."""
        return self.rule.lossy

    @property
    def decoding(self) -> bool:
        return len(self.tokens) > self.given

    def tally(self) -> Counter[int]:
        """Returns how often each token of the text was generated, which is 0 for one seen only in the prompt."""
        self._tally = self._tally or Counter(dict.fromkeys(self.prompt_ids, 0))
        self._tally.update(self.tokens[self._tallied :])
        self._tallied = len(self.tokens)
        return self._tally

    def commit(self, tokens: Sequence[int], logprobs: Sequence[Logprob] = ()) -> int:
        """Appends tokens until one ends the request, and returns how many it took."""
        for count, token in enumerate(tokens, 1):
            self.tokens.append(token)
            self.logprobs += logprobs[count - 1 : count]
            if token in self.stop_ids or self.stream.push(token):
                self.finish("stop")
            elif len(self.tokens) == self.limit:
                self.finish("length")
            if self.finish_reason:
                return count
        return len(tokens)

    def finish(self, reason: str) -> None:
        self.finish_reason = reason
        self.stream.close()
