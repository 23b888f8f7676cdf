"""What clients may send. Anything else is refused by name, so that no option is ever ignored."""

import json
from typing import Annotated, Any, Literal, NoReturn, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

MOST_BODY_BYTES, MOST_DEPTH, MOST_KEYS, MOST_MESSAGES = 16 << 20, 64, 10_000, 10_000
MOST_CHOICES, MOST_LOGPROBS, MOST_STOPS, LONGEST_STOP = 128, 20, 16, 256
CONSTRAINED = "as decoding is never constrained here"
# Options that are taken only with a value that asks for nothing: those values, and why no other.
NO_OP_VALUES: dict[str, tuple[list[Any], str]] = {
    "response_format": ([{"type": "text"}], CONSTRAINED),
    "parallel_tool_calls": ([True], CONSTRAINED),
    "logit_bias": ([{}], "as logits take no bias here"),
    "min_p": ([0], "as the filters here are top_k and top_p"),
    "best_of": ([1], "as every choice is returned"),
    "echo": ([False], "as the prompt is never returned"),
    "suffix": ([""], "as text is only continued"),
    "store": ([False], "as nothing is stored"),
    "modalities": ([["text"]], "as the model writes only text"),
    "service_tier": (["auto", "default"], "as there is one queue"),
}

Form = TypeVar("Form", bound="Options")


class ApiError(Exception):
    """An error for the client, with an HTTP status and a body in OpenAI's shape."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code = status, message, param, code

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = {401: "authentication_error", 429: "rate_limit_error"}.get(self.status, kind)
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


def unsupported(param: str, reason: str) -> ApiError:
    return ApiError(400, f"`{param}` is not supported{reason}.", param, "unsupported_parameter")


class Strict(BaseModel):
    """A model that refuses unknown keys and type coercion, and reads null as absent."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def null_is_absent(cls, value: Any) -> Any:
        return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def as_prompts(value: Any) -> Any:
    return [value] if not isinstance(value, list) or not value or type(value[0]) is int else value


def as_switch(value: Any) -> Any:
    """Reads `thinking` as a boolean, though GLM's own API writes it as an object."""
    return True if value == {"type": "enabled"} else False if value == {"type": "disabled"} else value


class StreamOptions(Strict):
    """What a stream carries besides its choices."""

    include_usage: bool = False


class Options(Strict):
    """The options that completions and chats share. Those that are None come from the server's settings."""

    model: str | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]] | None,
        Field(max_length=MOST_STOPS),
        BeforeValidator(as_list),
    ] = None
    stop_token_ids: list[int] | None = Field(None, max_length=MOST_KEYS)
    ignore_eos: bool | None = None
    user: str | None = None  # a label, which changes no answer


class Completion(Options):
    """The body of a request to /v1/completions."""

    prompt: Annotated[list[Any], Field(max_length=MOST_CHOICES), BeforeValidator(as_prompts)]
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)


class Part(Strict):
    """A piece of a message's content, which can only be text."""

    type: Literal["text"]
    text: str


class Invocation(Strict):
    """The function that a tool call names, with its arguments as JSON text."""

    name: str
    arguments: str


class ToolCall(Strict):
    """A call in an earlier assistant message, as the client sends it back."""

    id: str = ""
    index: int = 0  # which clients copy from a stream
    type: Literal["function"] = "function"
    function: Invocation


class Message(Strict):
    """One turn of a chat, as the client sends it."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Part], Field(fail_fast=True), BeforeValidator(as_parts)] = []
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    annotations: list[Any] = Field([], max_length=0)


class Function(Strict):
    """A tool's name and description, and the JSON Schema of its arguments."""

    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Strict):
    """A function that the client offers to the model."""

    type: Literal["function"]
    function: Function


class Chat(Options):
    """The body of a request to /v1/chat/completions."""

    messages: list[Message] = Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)
    tools: list[Tool] = Field([], fail_fast=True)
    tool_choice: Any = "auto"
    thinking: Annotated[bool | None, BeforeValidator(as_switch)] = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}


def no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def load_json(text: bytes | str, param: str | None = None) -> dict[str, Any]:
    name = f"`{param}`" if param else "The body"
    too_deep = ApiError(400, f"{name} is nested more than {MOST_DEPTH} deep.", param)
    try:
        value = json.loads(text, parse_constant=no_constant)
    except ValueError as error:
        raise ApiError(400, f"{name} is not valid JSON: {error}.", param) from error
    except RecursionError as error:
        raise too_deep from error
    if not isinstance(value, dict):
        raise ApiError(400, f"{name} should be a JSON object.", param)
    level: list[Any] = [value]
    for _ in range(MOST_DEPTH):
        if any(isinstance(item, dict) and len(item) > MOST_KEYS for item in level):
            raise ApiError(400, f"{name} has an object with more than {MOST_KEYS:,} keys.", param)
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for items in children for child in items if type(child) in (dict, list)]
    if level:
        raise too_deep
    return value


def parse(form: type[Form], body: bytes) -> Form:
    given = load_json(body)
    for name, (values, reason) in NO_OP_VALUES.items():
        if given.pop(name, None) not in (None, *values):
            raise unsupported(name, f" except as {json.dumps(values[0])}, {reason}")
    try:
        return form.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in first["loc"])[1:]
        if first["type"] == "extra_forbidden":
            raise unsupported(param, "") from error
        raise ApiError(400, f"`{param}`: {first['msg']}.", param) from error
