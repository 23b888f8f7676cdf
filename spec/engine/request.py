"""One generation, from prompt to finish."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from drafter.base import Text
from spec.engine.round import Round
from spec.engine.stream import ReplyStream, TextStream
from spec.reply.format import ReplyFormat
from spec.reply.parser import ReplyParser
from spec.verify import rule_for
from target.base.errors import UserError
from target.step.sampling import Sampling
from target.text.tokenizer import Tokenizer


class Logprob(NamedTuple):
    """A token's log-probability under the target, before penalties, temperature and filters."""

    token: int
    value: float
    top: list[tuple[int, float]]  # the likeliest tokens at that position, with theirs


class Request(Text):
    """A prompt and what has been generated for it. The loop fills it as it steps."""

    def __init__(self, prompt_ids: list[int], sampling: Sampling, tokenizer: Tokenizer, context: int) -> None:
        self.rule = rule = rule_for(sampling)
        super().__init__(list(prompt_ids), [], sampling, rule.shares_noise, rule.needs_probabilities, rule.fresh_noise)
        self.prompt_ids, self.prompt_tokens = prompt_ids, len(prompt_ids)
        self.penalises_drafts = rule.penalises_drafts
        self.rounds: list[Round] = []
        self.logprobs: list[Logprob] = []  # one for each new token, if the sampling asks for them
        self.prompt_logprobs: list[Logprob] = []  # the same for the prompt, from its second token on
        self.finish_reason: str | None = None  # stop, length, abort or error
        self.error: UserError | None = None
        self.given = len(prompt_ids)  # how many tokens run as a prompt, which after preemption is all but the anchor
        self.consumed = 0  # tokens whose rows are in the caches
        self.shared = 0  # how many of those an earlier request left there
        self.limit = min(len(prompt_ids) + sampling.max_new_tokens, context)
        self.stop_ids = {*sampling.stop_ids, *(() if sampling.ignore_eos else tokenizer.stop_ids)}
        self.tokenizer = tokenizer
        self._clear_text()

    def _clear_text(self) -> None:
        sampling, tokenizer = self.sampling, self.tokenizer
        parsed = sampling.reply or sampling.constrained
        self.stream = ReplyStream(tokenizer, self._parser()) if parsed else TextStream(tokenizer, sampling.stop)
        self._tally = None

    def _parser(self) -> ReplyParser:
        sampling, format = self.sampling, format_of(self.prompt_ids, self.sampling, self.tokenizer)
        exact = format.required or sampling.json_schema is not None or sampling.regex is not None
        return ReplyParser(format, sampling.stop, exact)

    @property
    def token_ids(self) -> list[int]:
        """The new tokens, a final stop token included."""
        return self.tokens[len(self.prompt_ids) :]

    @property
    def text(self) -> str:
        """The new text so far, without a final stop token or stop string."""
        return self.stream.text

    @property
    def message(self) -> dict[str, Any]:
        """The text so far as an assistant's message, with its `reasoning_content` and `tool_calls` set apart."""
        if isinstance(self.stream, ReplyStream):
            return self.stream.parser.message()
        (parser := self._parser()).feed(self.text)
        parser.close(complete=False)
        return parser.message()

    @property
    def salt(self) -> str | None:
        return self.sampling.cache_salt

    @property
    def lossy(self) -> bool:
        """Whether its rule keeps neither the target's text nor its distribution."""
        return self.rule.lossy

    @property
    def decoding(self) -> bool:
        return len(self.tokens) > self.given and self.consumed >= self.given

    @property
    def unscored(self) -> range:
        """The positions whose logits have yet to score the prompt's next token."""
        wanted = self.sampling.prompt_logprobs is not None
        return range(len(self.prompt_logprobs), len(self.prompt_ids) - 1) if wanted else range(0)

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
        self.stream.close(complete=reason == "stop")

    def evict(self) -> None:
        """Forgets its cache rows, so that they are computed again."""
        self.pages, self.consumed, self.given = [], 0, max(len(self.tokens) - 1, len(self.prompt_ids))

    def rewind(self, tokens: int, rounds: int) -> None:
        """Goes back to when it was running with that many tokens and rounds. Doing so twice does no harm."""
        del self.tokens[tokens:], self.logprobs[tokens - len(self.prompt_ids) :], self.rounds[rounds:]
        self.finish_reason = self.error = None
        self._clear_text()
        for token in self.token_ids:
            self.stream.push(token)


def format_of(prompt_ids: Sequence[int], sampling: Sampling, tokenizer: Tokenizer) -> ReplyFormat:
    return sampling.reply or ReplyFormat.after(prompt_ids, tokenizer)
