"""OpenAI's /v1/responses, with no stored state."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from spec.reply.parser import CALLS, CONTENT, REASONING
from spec.server.body import Ignored, load_json, parse_openly
from spec.server.dialects.base import Json
from spec.server.dialects.items import Item, ItemDialect, event
from spec.server.dialects.responses_request import ResponsesRequest, as_chat
from spec.server.dialects.responses_tools import Toolbox, input_of
from spec.server.protocol import OVERFLOW, ApiError, Chat

# The fields of a request that its response repeats, with their defaults.
ECHOED: Json = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
ECHOED |= dict.fromkeys("instructions max_output_tokens metadata reasoning temperature text top_p".split())
PARAMS = {"messages": "input", "response_format": "text.format", "reasoning_effort": "reasoning.effort"}
PARTS = {REASONING: "reasoning_text", CONTENT: "output_text"}
# For each type of item: the prefix of its id, the name of the events that carry its text, and that text's field.
TYPES = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class Responses(ItemDialect):
    """Each item is an output item, and a thought or a message has one content part."""

    prefix, call_prefix = "resp_", "call_"

    def __init__(self, model: str) -> None:
        super().__init__(model)
        self.numbers = count()

    def parse(self, body: bytes, ignored: Ignored) -> Chat:
        given = load_json(body)
        self.echoed = {name: usual if given.get(name) is None else given[name] for name, usual in ECHOED.items()}
        asked = parse_openly(ResponsesRequest, given, ignored)
        self.tools = Toolbox([asked.tools, *(item.tools for item in asked.input if item.tools)], ignored)
        return as_chat(asked, self.tools)

    def opening(self) -> Iterator[str]:
        yield self._event("response.created", response=self._response("in_progress"))
        yield from self.keep_alive()

    def keep_alive(self) -> Iterator[str]:
        """Codex does not count a comment as a sign of life."""
        yield self._event("response.in_progress", response=self._response("in_progress"))

    def opened(self, item: Item) -> Iterator[str]:
        yield self._event("response.output_item.added", output_index=item.index, item=self._output(item, done=False))
        if item.kind != CALLS:
            yield self._inside(item, "content_part.added", part=part_of(item))

    def grown(self, item: Item, text: str) -> Iterator[str]:
        yield self._inside(item, f"{TYPES[self._type(item)][1]}.delta", delta=self._as_sent(item, text))

    def closed(self, item: Item) -> Iterator[str]:
        _, name, field = TYPES[self._type(item)]
        yield self._inside(item, f"{name}.done", **{field: self._as_sent(item, item.text)})
        if item.kind != CALLS:
            yield self._inside(item, "content_part.done", part=part_of(item))
        yield self._event("response.output_item.done", output_index=item.index, item=self._output(item))

    def closing(self) -> Iterator[str]:
        response = self.finished()
        yield self._event(f"response.{response['status']}", response=response)

    def failure(self, error: ApiError) -> Iterator[str]:
        """The SDK raises on an event that has an `error`, and Codex reads the failed response."""
        cause = self.error(error)["error"]
        cause["code"] = cause["code"] or ("server_error" if error.status >= 500 else "invalid_prompt")
        yield self._event("error", **{name: cause[name] for name in ("code", "message", "param")}, error=cause)
        yield self._event("response.failed", response=self._response("failed", error=cause))

    def refuses_in_stream(self, error: ApiError) -> bool:
        """Only so does Codex learn that it must compact its history."""
        return error.code == OVERFLOW

    def finished(self) -> Json:
        usage, cut = self.reply.usage(), self.reply.finished[0].finish_reason == "length"
        counts = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.new,
            "output_tokens_details": {"reasoning_tokens": usage.thought},
            "total_tokens": usage.prompt + usage.new,
        }
        return self._response(
            "incomplete" if cut else "completed",
            incomplete_details={"reason": "max_output_tokens"} if cut else None,
            output=[*map(self._output, self.items)],
            usage=counts | usage.drafts,
            **self.reply.labels,
        )

    @classmethod
    def error(cls, error: ApiError) -> Json:
        return {"error": super().error(error)["error"] | {"param": PARAMS.get(error.param or "", error.param)}}

    def _event(self, kind: str, **fields: Any) -> str:
        return event(kind, sequence_number=next(self.numbers), **fields)

    def _inside(self, item: Item, kind: str, **fields: Any) -> str:
        fields |= {} if item.kind == CALLS else {"content_index": 0}
        fields |= {"logprobs": []} if kind.startswith("output_text") else {}
        return self._event(f"response.{kind}", item_id=self._id(item), output_index=item.index, **fields)

    def _response(self, status: str, **fields: Any) -> Json:
        head = {"id": self.id, "object": "response", "created_at": self.created, "model": self.model, "status": status}
        empty: Json = {"output": [], "error": None, "incomplete_details": None, "usage": None, "store": False}
        return head | self.echoed | empty | fields

    def _type(self, item: Item) -> str:
        if item.kind == CALLS:
            return "custom_tool_call" if self.tools.find(item.name).custom else "function_call"
        return "reasoning" if item.kind == REASONING else "message"

    def _id(self, item: Item) -> str:
        return f"{TYPES[self._type(item)][0]}_{item.id}"

    def _as_sent(self, item: Item, text: str) -> str:
        return input_of(text) if text and self._type(item) == "custom_tool_call" else text

    def _output(self, item: Item, done: bool = True) -> Json:
        status = "incomplete" if item.cut else "completed" if done else "in_progress"
        head = {"id": self._id(item), "type": (kind := self._type(item)), "status": status}
        if item.kind != CALLS:
            own: Json = {"summary": []} if item.kind == REASONING else {"role": "assistant"}
            return head | own | {"content": [part_of(item)] if done else []}
        tool, namespace, _ = self.tools.find(item.name)
        call = {"call_id": item.call_id, "name": tool.name, TYPES[kind][2]: self._as_sent(item, item.text)}
        return head | call | ({"namespace": namespace} if namespace else {})


def part_of(item: Item) -> Json:
    return {"type": PARTS[item.kind], "text": item.text} | ({"annotations": []} if item.kind == CONTENT else {})
