"""OpenAI's /v1/completions. A whole reply is its stream's chunks, joined."""

import json
from collections.abc import Iterator
from typing import Any

from spec.engine.request import Logprob, Request
from spec.engine.stream import TextStream
from spec.server.body import Ignored, parse
from spec.server.dialects.base import Dialect, Json
from spec.server.protocol import ApiError, Completion, Options
from spec.server.worker import Update
from target.text.tokenizer import Tokenizer

DONE = "data: [DONE]\n\n"


def extend(whole: Json, more: Json) -> None:
    """Merges a chunk into the whole reply. Strings and lists grow, and anything else is replaced."""
    for key, value in more.items():
        if isinstance(value, dict):
            whole[key] = whole.get(key) or {}
            extend(whole[key], value)
        elif isinstance(value, str | list) and whole.get(key):
            whole[key] += value
        elif value is not None or key not in whole:
            whole[key] = value


def spelt(tokenizer: Tokenizer, token: int) -> str:
    return tokenizer.bytes_of(token).decode(errors="backslashreplace") if tokenizer.backend else str(token)


def data(value: Json) -> str:
    return f"data: {json.dumps(value)}\n\n"


class Completions(Dialect):
    """No chunk comes before the first token, which benchmarks time by it. Comments keep clients from giving up."""

    form: type[Options] = Completion
    prefix, kind, chunk_kind = "cmpl-", "text_completion", "text_completion"

    def __init__(self, model: str) -> None:
        super().__init__(model)
        self.offsets: dict[int, int] = {}  # for each choice that has begun, the characters of its echoed prompt

    def parse(self, body: bytes, ignored: Ignored) -> Options:
        self.asked = parse(self.form, body, ignored)
        return self.asked

    def events(self, update: Update) -> Iterator[str]:
        options = self.asked.stream_options
        usage: Json = {"usage": None} if options.include_usage else {}
        usage |= {"usage": self._counts()} if options.continuous_usage_stats else {}
        return (self._chunk([piece], **usage) for piece in self._pieces(update))

    def keep_alive(self) -> Iterator[str]:
        yield ": waiting\n\n"

    def closing(self) -> Iterator[str]:
        if self.asked.stream_options.include_usage:
            yield self._chunk([], usage=self._usage())
        yield DONE

    def failure(self, error: ApiError) -> Iterator[str]:
        yield data(self.error(error))
        yield DONE

    def whole(self, updates: list[Update]) -> Json:
        choices: list[Json] = [{} for _ in self.reply.parsed.jobs]
        for piece in (piece for update in updates for piece in self._pieces(update)):
            extend(choices[piece["index"]], piece)
        return self._head(self.kind) | {"choices": [*map(self._joined, choices)], "usage": self._usage()}

    def _head(self, kind: str) -> Json:
        return {"id": self.id, "created": self.created, "model": self.model, **self.reply.labels, "object": kind}

    def _chunk(self, choices: list[Json], **more: Any) -> str:
        return data(self._head(self.chunk_kind) | {"choices": choices, **more})

    def _pieces(self, update: Update) -> Iterator[Json]:
        """Yields what an update adds to its choice, in the form that a stream has."""
        index, request = update.choice, update.request
        first = [] if index in self.offsets else self._first_pieces(index, request)
        offset, logprobs = self.offsets.setdefault(index, 0), None
        if request.sampling.logprobs is not None:
            logprobs = self._logprobs(request.tokenizer, update.logprobs, [offset + start for start in update.starts])
        yield from ({"index": index, **piece} for piece in (*first, *self._next_pieces(update, logprobs)))

    def _first_pieces(self, index: int, request: Request) -> list[Json]:
        if not (isinstance(asked := self.asked, Completion) and asked.echo):
            return []
        given, ids, tokenizer = asked.prompt[index // asked.n], request.prompt_ids, request.tokenizer
        text = given if isinstance(given, str) else tokenizer.decode(ids)
        self.offsets[index], logprobs = len(text), None
        if request.sampling.logprobs is not None:
            stream = TextStream(tokenizer, ())
            for token in ids:
                stream.push(token)
            stream.close()
            added = max(stream.text.find(text), 0)  # a start token, or SentencePiece's space
            starts = [min(max(start - added, 0), len(text)) for start in stream.starts]
            logprobs = {"tokens": [spelt(tokenizer, ids[0])], "token_logprobs": [None], "top_logprobs": [None]}
            extend(logprobs, self._logprobs(tokenizer, request.prompt_logprobs, starts))
        return [{"text": text, "logprobs": logprobs, "finish_reason": None}]

    def _next_pieces(self, update: Update, logprobs: Json | None) -> Iterator[Json]:
        reason = update.request.finish_reason if update.finished else None
        yield {"text": update.text, "logprobs": logprobs, "finish_reason": reason}

    def _logprobs(self, tokenizer: Tokenizer, logprobs: list[Logprob], starts: list[int]) -> Json:
        def top(logprob: Logprob) -> dict[str, float]:
            # Of two that read alike, the likelier is kept.
            pairs = sorted([*logprob.top, logprob[:2]], key=lambda pair: pair[1])
            return dict(reversed({spelt(tokenizer, token): value for token, value in pairs}.items()))

        return {
            "tokens": [spelt(tokenizer, logprob.token) for logprob in logprobs],
            "token_logprobs": [logprob.value for logprob in logprobs],
            "top_logprobs": [top(logprob) for logprob in logprobs],
            "text_offset": starts,
        }

    def _counts(self) -> Json:
        prompt, new = self.reply.parsed.prompt_tokens, sum(self.reply.tokens.values())
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}

    def _usage(self) -> Json:
        usage = self.reply.usage()
        return {
            **self._counts(),
            **usage.drafts,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {
                "reasoning_tokens": usage.thought,
                "accepted_prediction_tokens": usage.accepted,
                "rejected_prediction_tokens": usage.drafted - usage.accepted,
            },
        }

    def _joined(self, choice: Json) -> Json:
        return choice | {"token_ids": self.reply.finished[choice["index"]].token_ids}
