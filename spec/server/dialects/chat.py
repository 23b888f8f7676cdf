"""OpenAI's /v1/chat/completions."""

from collections import Counter
from collections.abc import Iterator

from spec.engine.request import Logprob, Request
from spec.reply.calls import Call
from spec.reply.parser import CALLS, CONTENT
from spec.server.dialects.base import Json, call_id
from spec.server.dialects.completions import Completions, extend, spelt
from spec.server.protocol import Chat
from spec.server.worker import Update
from target.text.tokenizer import Tokenizer


class ChatCompletions(Completions):
    """A completion whose reasoning and tool calls stand apart from the content."""

    form = Chat
    prefix, kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str) -> None:
        super().__init__(model)
        self.calls: Counter[int] = Counter()

    def _first_pieces(self, index: int, request: Request) -> list[Json]:
        return [{"delta": {"role": "assistant", CONTENT: ""}, "logprobs": None, "finish_reason": None}]

    def _next_pieces(self, update: Update, logprobs: Json | None) -> Iterator[Json]:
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
        id = call_id("call_", call.arguments)
        return {"index": self.calls[index] - 1, "id": id, "type": "function", "function": call._asdict()}

    def _logprobs(self, tokenizer: Tokenizer, logprobs: list[Logprob], starts: list[int]) -> Json:
        def entry(token: int, value: float) -> Json:
            return {"token": spelt(tokenizer, token), "logprob": value, "bytes": list(tokenizer.bytes_of(token))}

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
