"""What clients may send. Anything else is refused by name, so that no option is ever ignored."""

import json
from typing import Annotated, Any, Literal, NoReturn, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

MOST_BODY_BYTES, MOST_DEPTH, MOST_KEYS, MOST_MESSAGES = 16 << 20, 64, 10_000, 10_000
MOST_CHOICES, MOST_LOGPROBS, MOST_STOPS, LONGEST_STOP = 128, 20, 16, 256
# Options that are taken only with a value that asks for nothing: those values, and why no other.
NO_OP_VALUES: dict[str, tuple[list[Any], str]] = {
    "best_of": ([1], "as every choice is returned"),
    "suffix": ([""], "as text is only continued"),
    "store": ([False], "as nothing is stored"),
    "modalities": ([["text"]], "as the model writes only text"),
    "service_tier": (["auto", "default"], "as there is one queue"),
    "do_sample": ([True], "as temperature 0 is greedy here"),
}
# Labels and hints, which change no answer.
LABELS = """user user_id request_id metadata safety_identifier prompt_cache_key prompt_cache_retention cache_control
    cache_prompt prediction tool_stream include_obfuscation""".split()
# What clients copy back from a reply, beside the text that it was made from.
COPIES = "parsed parsed_arguments provider_specific_fields".split()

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
    """A model that refuses unknown keys and type coercion, reads null as absent, and passes over labels."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def null_is_absent(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {key: item for key, item in value.items() if item is not None and key not in (*LABELS, *COPIES)}


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def as_prompts(value: Any) -> Any:
    return [value] if not isinstance(value, list) or not value or type(value[0]) is int else value


def as_thinking(value: Any) -> Any:
    return {"type": "enabled" if value else "disabled"} if isinstance(value, bool) else value


class Thinking(Strict):
    """The switch for thinking, as GLM's own API writes it."""

    type: Literal["enabled", "disabled"] | None = None
    clear_thinking: bool | None = None


class StreamOptions(Strict):
    """What a stream carries besides its choices."""

    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Strict):
    """A JSON Schema for the answer. It is enforced whether or not it is `strict`."""

    name: str | None = None
    description: str | None = None
    strict: bool = False
    body: Any = Field({"type": "object"}, alias="schema")


class ResponseFormat(Strict):
    """What the answer's content must be."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    body: Any = Field(None, alias="schema")  # llama.cpp's clients put it here


class Options(Strict):
    """The options that completions and chats share. Those that are None come from the server's settings."""

    model: str | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(None, ge=1)
    min_p: float | None = Field(None, ge=0, le=1)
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
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")  # type: ignore[call-arg]
    json_schema: Any = None
    regex: str | None = None


class Completion(Options):
    """The body of a request to /v1/completions."""

    prompt: Annotated[list[Any], Field(max_length=MOST_CHOICES), BeforeValidator(as_prompts)]
    max_tokens: int | None = Field(None, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MOST_LOGPROBS)
    echo: bool = False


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
    reasoning: str | None = None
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
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    echo: Literal[False] = False
    thinking: Annotated[Thinking, BeforeValidator(as_thinking)] = Thinking()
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
