"""Answers in OpenAI's shapes. A whole reply is its stream's chunks, joined."""

import time
import uuid
from collections.abc import Iterator
from typing import Any

from spec.engine.request import Logprob, Request
from spec.server.output_parser import CALLS, CONTENT, Call, OutputParser
from spec.server.parsing import ParsedRequest
from spec.server.worker import Update
from spec.verify import rule_labels
from target.tokenizer import Tokenizer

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

    def __init__(self, model: str, parsed: ParsedRequest, tokenizer: Tokenizer) -> None:
        self.parsed, self.tokenizer = parsed, tokenizer
        self.head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self.head["seed"] = parsed.jobs[0].sampling.seed
        if (labels := rule_labels(parsed.jobs[0].sampling))["lossy"]:
            self.head |= labels
        self.finished: dict[int, Request] = {}

    def opening(self) -> list[Json]:
        return []

    def pieces(self, update: Update) -> Iterator[Json]:
        """Yields what an update adds to its choice, in the form that a stream has."""
        if update.finished:
            self.finished[update.choice] = update.finished
        scored = self.parsed.jobs[update.choice].sampling.logprobs is not None
        logprobs = self._logprobs(update) if scored else None
        yield from ({"index": update.choice, **piece} for piece in self._pieces(update, logprobs))

    def _pieces(self, update: Update, logprobs: Json | None) -> Iterator[Json]:
        reason = update.finished and update.finished.finish_reason
        yield {"text": update.text, "logprobs": logprobs, "finish_reason": reason}

    def _spelt(self, token: int) -> str:
        return (
            self.tokenizer.bytes_of(token).decode(errors="backslashreplace") if self.tokenizer.backend else str(token)
        )

    def _logprobs(self, update: Update) -> Json:
        def top(logprob: Logprob) -> dict[str, float]:
            return {self._spelt(token): value for token, value in (*logprob.top, logprob[:2])}

        return {
            "tokens": [self._spelt(logprob.token) for logprob in update.logprobs],
            "token_logprobs": [logprob.value for logprob in update.logprobs],
            "top_logprobs": [top(logprob) for logprob in update.logprobs],
            "text_offset": update.starts,
        }

    def usage(self) -> Json:
        requests = [self.finished[index] for index in sorted(self.finished)]
        rounds = [round for request in requests for round in request.rounds]
        drafted, accepted = sum(len(round.draft) for round in rounds), sum(round.accepted for round in rounds)
        prompt, new = self.parsed.prompt_tokens, sum(len(request.token_ids) for request in requests)
        repeats = sum(len(request.prompt_ids) for request in requests) // prompt
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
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
        for piece in (*self.opening(), *(piece for update in updates for piece in self.pieces(update))):
            extend(choices[piece["index"]], piece)
        return self.head | {"object": self.kind, "choices": [*map(self._joined, choices)], "usage": self.usage()}

    def _joined(self, choice: Json) -> Json:
        return choice | {"token_ids": self.finished[choice["index"]].token_ids}


class ChatReply(CompletionReply):
    """Builds a /v1/chat/completions response, with reasoning and tool calls parsed out of the text."""

    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, parsed: ParsedRequest, tokenizer: Tokenizer) -> None:
        super().__init__(model, parsed, tokenizer)
        self.parsers = [OutputParser(parsed.thinks, parsed.thinking, parsed.read_call) for _ in parsed.jobs]
        self.calls = [0] * len(parsed.jobs)

    def opening(self) -> list[Json]:
        start = {"delta": {"role": "assistant", CONTENT: ""}, "logprobs": None, "finish_reason": None}
        return [{"index": index, **start} for index in range(len(self.parsed.jobs))]

    def _pieces(self, update: Update, logprobs: Json | None) -> Iterator[Json]:
        delta: Json = {}
        for field, value in self.parsers[update.choice].feed(update.text, last=bool(update.finished)):
            extend(delta, {field: [self._call(update.choice, value)] if isinstance(value, Call) else value})
        if delta or logprobs:
            yield {"delta": delta, "logprobs": logprobs, "finish_reason": None}
        if update.finished:
            reason = update.finished.finish_reason
            called = reason == "stop" and self.calls[update.choice]
            yield {"delta": {}, "logprobs": None, "finish_reason": CALLS if called else reason}

    def _call(self, index: int, call: Call) -> Json:
        self.calls[index] += 1
        name = f"call_{uuid.uuid4().hex[:24]}"
        return {"index": self.calls[index] - 1, "id": name, "type": "function", "function": call._asdict()}

    def _logprobs(self, update: Update) -> Json:
        def entry(token: int, value: float) -> Json:
            return {"token": self._spelt(token), "logprob": value, "bytes": list(self.tokenizer.bytes_of(token))}

        entries = [
            entry(token, value) | {"top_logprobs": [entry(*pair) for pair in top]}
            for token, value, top in update.logprobs
        ]
        return {CONTENT: entries}

    def _joined(self, choice: Json) -> Json:
        message = choice.pop("delta")
        for call in message.get(CALLS, ()):
            del call["index"]
            message[CONTENT] = message[CONTENT] or None
        return super()._joined(choice) | {"message": message}
