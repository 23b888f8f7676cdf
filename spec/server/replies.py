"""Answers in OpenAI's shapes. A whole reply is its stream's chunks, joined."""

import time
import uuid
from collections import Counter
from collections.abc import Iterator
from typing import Any

from spec.engine.request import Logprob, Request
from spec.engine.stream import TextStream
from spec.reply.calls import Call
from spec.reply.parser import CALLS, CONTENT
from spec.server.parsing import ParsedRequest
from spec.server.worker import Update
from spec.verify import rule_labels
from target.text.tokenizer import Tokenizer

Json = dict[str, Any]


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


class CompletionReply:
    """Builds the chunks or the whole body of a /v1/completions response from the worker's updates."""

    prefix, kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, parsed: ParsedRequest, tokenizer: Tokenizer, echoed: list[Any] | None) -> None:
        """`echoed` are the prompts as the client sent them, if it wants them back."""
        self.parsed, self.tokenizer, self.echoed = parsed, tokenizer, echoed
        self.head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self.head["seed"] = parsed.jobs[0].sampling.seed
        if (labels := rule_labels(parsed.jobs[0].sampling))["lossy"]:
            self.head |= labels
        self.finished: dict[int, Request] = {}
        self.tokens: dict[int, int] = {}  # the new tokens of each choice that has begun
        self.offsets: Counter[int] = Counter()  # the characters of its echoed prompt
        self.calls: Counter[int] = Counter()

    def pieces(self, update: Update) -> Iterator[Json]:
        """Yields what an update adds to its choice, in the form that a stream has."""
        index = update.choice
        opening = [] if index in self.tokens else self._opening(index, update.request)
        self.tokens[index] = update.tokens
        if update.finished:
            self.finished[index] = update.request
        starts = [self.offsets[index] + start for start in update.starts]
        logprobs = None if update.request.sampling.logprobs is None else self._logprobs(update.logprobs, starts)
        yield from ({"index": index, **piece} for piece in (*opening, *self._pieces(update, logprobs)))

    def _opening(self, index: int, request: Request) -> list[Json]:
        if not self.echoed:
            return []
        given, ids = self.echoed[index * len(self.echoed) // len(self.parsed.jobs)], request.prompt_ids
        text = given if isinstance(given, str) else self.tokenizer.decode(ids)
        self.offsets[index], logprobs = len(text), None
        if request.sampling.logprobs is not None:
            stream = TextStream(self.tokenizer, ())
            for token in ids:
                stream.push(token)
            stream.close()
            added = max(stream.text.find(text), 0)  # a start token, or SentencePiece's space
            starts = [min(max(start - added, 0), len(text)) for start in stream.starts]
            logprobs = {"tokens": [self._spelt(ids[0])], "token_logprobs": [None], "top_logprobs": [None]}
            extend(logprobs, self._logprobs(request.prompt_logprobs, starts))
        return [{"text": text, "logprobs": logprobs, "finish_reason": None}]

    def _pieces(self, update: Update, logprobs: Json | None) -> Iterator[Json]:
        reason = update.request.finish_reason if update.finished else None
        yield {"text": update.text, "logprobs": logprobs, "finish_reason": reason}

    def _spelt(self, token: int) -> str:
        return (
            self.tokenizer.bytes_of(token).decode(errors="backslashreplace") if self.tokenizer.backend else str(token)
        )

    def _logprobs(self, logprobs: list[Logprob], starts: list[int]) -> Json:
        def top(logprob: Logprob) -> dict[str, float]:
            # Of two that read alike, the likelier is kept.
            pairs = sorted([*logprob.top, logprob[:2]], key=lambda pair: pair[1])
            return dict(reversed({self._spelt(token): value for token, value in pairs}.items()))

        return {
            "tokens": [self._spelt(logprob.token) for logprob in logprobs],
            "token_logprobs": [logprob.value for logprob in logprobs],
            "top_logprobs": [top(logprob) for logprob in logprobs],
            "text_offset": starts,
        }

    def counts(self) -> Json:
        prompt, new = self.parsed.prompt_tokens, sum(self.tokens.values())
        return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}

    def usage(self) -> Json:
        requests = [self.finished[index] for index in sorted(self.finished)]
        rounds = [round for request in requests for round in request.rounds]
        drafted, accepted = sum(len(round.draft) for round in rounds), sum(round.accepted for round in rounds)
        repeats = sum(len(request.prompt_ids) for request in requests) // self.parsed.prompt_tokens
        return self.counts() | {
            "drafted_tokens": drafted,
            "accepted_tokens": accepted,
            "prompt_tokens_details": {"cached_tokens": sum(request.shared for request in requests[::repeats])},
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": drafted - accepted,
            },
        }

    def chunk(self, choices: list[Json], **more: Any) -> Json:
        return self.head | {"object": self.chunk_kind, "choices": choices, **more}

    def whole(self, updates: list[Update]) -> Json:
        choices: list[Json] = [{} for _ in self.parsed.jobs]
        for piece in (piece for update in updates for piece in self.pieces(update)):
            extend(choices[piece["index"]], piece)
        return self.head | {"object": self.kind, "choices": [*map(self._joined, choices)], "usage": self.usage()}

    def _joined(self, choice: Json) -> Json:
        return choice | {"token_ids": self.finished[choice["index"]].token_ids}


class ChatReply(CompletionReply):
    """Builds a /v1/chat/completions response, with reasoning and tool calls apart from the content."""

    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _opening(self, index: int, request: Request) -> list[Json]:
        return [{"delta": {"role": "assistant", CONTENT: ""}, "logprobs": None, "finish_reason": None}]

    def _pieces(self, update: Update, logprobs: Json | None) -> Iterator[Json]:
        delta: Json = {}
        for field, value in update.parts:
            extend(delta, {field: [self._call(update.choice, value)] if isinstance(value, Call) else value})
        if delta or logprobs:
            yield {"delta": delta, "logprobs": logprobs, "finish_reason": None}
        if update.finished:
            reason = update.request.finish_reason
            called = reason == "stop" and self.calls[update.choice]
            yield {"delta": {}, "logprobs": None, "finish_reason": CALLS if called else reason}

    def _call(self, index: int, call: Call) -> Json:
        self.calls[index] += 1
        name = f"call_{uuid.uuid4().hex[:24]}"
        return {"index": self.calls[index] - 1, "id": name, "type": "function", "function": call._asdict()}

    def _logprobs(self, logprobs: list[Logprob], starts: list[int]) -> Json:
        def entry(token: int, value: float) -> Json:
            return {"token": self._spelt(token), "logprob": value, "bytes": list(self.tokenizer.bytes_of(token))}

        entries = [
            entry(token, value) | {"top_logprobs": [entry(*pair) for pair in top]} for token, value, top in logprobs
        ]
        return {CONTENT: entries}

    def _joined(self, choice: Json) -> Json:
        message = choice.pop("delta")
        for call in message.get(CALLS, ()):
            del call["index"]
            message[CONTENT] = message[CONTENT] or None
        return super()._joined(choice) | {"message": message}
