"""Anthropic's /v1/messages."""

import json
import math
from collections.abc import Iterator

from spec.engine.stream import ReplyStream
from spec.reply.parser import CALLS, CONTENT, REASONING
from spec.server.body import Ignored, load_json, parse_openly
from spec.server.dialects import base
from spec.server.dialects.base import Json
from spec.server.dialects.items import Item, ItemDialect, event
from spec.server.dialects.messages_request import MessagesRequest, as_chat
from spec.server.protocol import OVERFLOW, ApiError, Chat

ERROR_TYPES = base.ERROR_TYPES | {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}
# The type of an item's deltas, and the field that holds their text.
DELTAS = {
    REASONING: ("thinking_delta", "thinking"),
    CONTENT: ("text_delta", "text"),
    CALLS: ("input_json_delta", "partial_json"),
}


class Messages(ItemDialect):
    """Each item is a content block."""

    prefix, call_prefix = "msg_", "toolu_"

    def parse(self, body: bytes, ignored: Ignored) -> Chat:
        return as_chat(parse_openly(MessagesRequest, load_json(body), ignored), ignored)

    def opening(self) -> Iterator[str]:
        """How much of the prompt is in the cache is known only later, and the last events say it."""
        usage = usage_of(self.reply.parsed.prompt_tokens, cached=0, new=0)
        yield event("message_start", message=self._message([], {"stop_reason": None, "stop_sequence": None}, usage))

    def keep_alive(self) -> Iterator[str]:
        yield event("ping")

    def opened(self, item: Item) -> Iterator[str]:
        yield event("content_block_start", index=item.index, content_block=block_of(item))

    def grown(self, item: Item, text: str) -> Iterator[str]:
        kind, field = DELTAS[item.kind]
        yield event("content_block_delta", index=item.index, delta={"type": kind, field: text})

    def closed(self, item: Item) -> Iterator[str]:
        if item.kind == REASONING:
            yield event(
                "content_block_delta", index=item.index, delta={"type": "signature_delta", "signature": item.id}
            )
        yield event("content_block_stop", index=item.index)

    def closing(self) -> Iterator[str]:
        yield event("message_delta", delta=self._ending(), usage=self._usage())
        yield event("message_stop")

    def failure(self, error: ApiError) -> Iterator[str]:
        yield event("error", error=self.error(error)["error"])

    def finished(self) -> Json:
        return self._message([*map(block_of, self.items)], self._ending(), self._usage())

    @classmethod
    def error(cls, error: ApiError) -> Json:
        """Claude Code knows an overflow by its first words, and reads from them how much to drop."""
        kind = ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        sizes = ": {} tokens > {} maximum".format(*error.sizes) if error.sizes else ""
        message = f"prompt is too long{sizes}. {error.message}" if error.code == OVERFLOW else error.message
        return {"type": "error", "error": {"type": kind, "message": message}}

    def _message(self, content: list[Json], ending: Json, usage: Json) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return head | self.reply.labels | {"content": content, **ending, "usage": usage}

    def _ending(self) -> Json:
        request, stop = self.reply.finished[0], None
        assert isinstance(request.stream, ReplyStream)
        if request.finish_reason == "length":
            spent = len(request.token_ids) == request.sampling.max_new_tokens
            reason = "max_tokens" if spent else "model_context_window_exceeded"
        elif any(item.kind == CALLS for item in self.items):
            reason = "tool_use"
        else:
            reason = "stop_sequence" if (stop := request.stream.parser.stop) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        usage = self.reply.usage()
        details = {"output_tokens_details": {"thinking_tokens": usage.thought}}
        return usage_of(usage.prompt, usage.cached, usage.new) | details | usage.drafts


def usage_of(prompt: int, cached: int, new: int) -> Json:
    """Unlike OpenAI's count of the input, this one leaves out the cached tokens."""
    cache = {"cache_creation_input_tokens": 0, "cache_read_input_tokens": cached}
    return {"input_tokens": prompt - cached, **cache, "output_tokens": new}


def block_of(item: Item) -> Json:
    """Clients drop a thought that has no signature. Nothing here checks one."""
    if item.kind == REASONING:
        return {"type": "thinking", "thinking": item.text, "signature": item.id if item.text else ""}
    if item.kind == CONTENT:
        return {"type": "text", "text": item.text}
    arguments = json.loads(item.text or "{}", parse_float=finite)
    return {"type": "tool_use", "id": item.call_id, "name": item.name, "input": arguments}


def finite(number: str) -> float | str:
    """A number that no float holds stays text, as JSON has no word for infinity."""
    return float(number) if math.isfinite(float(number)) else number
