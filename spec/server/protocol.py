"""The fields of a request, and the error that refuses one."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, model_validator

MOST_BODY_BYTES, MOST_DEPTH, MOST_KEYS, MOST_MESSAGES = 16 << 20, 64, 10_000, 10_000
MOST_CHOICES, MOST_LOGPROBS, MOST_STOPS, LONGEST_STOP, MOST_BIAS = 128, 20, 16, 256, 100
NO_LIMIT = -1  # other servers' word for no top_k, or no limit on the new tokens
MOST_PREDICTION = 1_000_000  # characters
OVERFLOW = "context_length_exceeded"

Sizes = tuple[int, int]  # the tokens of a prompt that is too long, and the most that fit
ToolName = Annotated[str, Field(pattern=r"^[\w.-]{1,128}$")]


class ApiError(Exception):
    """An error for the client, with an HTTP status. Each dialect gives it a body."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None, sizes: Sizes | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.param, self.code, self.sizes = status, message, param, code, sizes


def unsupported(param: str, reason: str) -> ApiError:
    return ApiError(400, f"`{param}` is not supported{reason}.", param, "unsupported_parameter")


class Fields(BaseModel):
    """A model that refuses type coercion, reads null as absent, and sets unknown keys aside for `body.parse`."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def null_is_absent(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {key: item for key, item in value.items() if item is not None}


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def as_prompts(value: Any) -> Any:
    return [value] if not isinstance(value, list) or not value or type(value[0]) is int else value


def as_thinking(value: Any) -> Any:
    return {"type": "enabled" if value else "disabled"} if isinstance(value, bool) else value


def as_biases(value: Any) -> Any:
    """llama.cpp also takes a list of pairs, and false for a token that must not come."""
    if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        value = {str(token): bias for token, bias in value}
    if not isinstance(value, dict):
        return value
    return {token: -MOST_BIAS if bias is False else bias for token, bias in value.items()}


def false_is_absent(value: Any) -> Any:
    return None if value is False else value


class Thinking(Fields):
    """The switch for thinking, as GLM's and Anthropic's APIs write it. `adaptive` leaves it to the model."""

    type: Literal["enabled", "disabled", "adaptive"] | None = None
    clear_thinking: bool | None = None


class Reasoning(Fields):
    """The switch and the effort, as OpenRouter's API writes them."""

    enabled: bool | None = None
    effort: str | None = None
    exclude: Literal[False] = False
    max_tokens: Literal[-1] = -1


class StreamOptions(Fields):
    """What a stream carries besides its choices."""

    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Fields):
    """A JSON Schema for the answer. It is enforced whether or not it is `strict`."""

    name: str | None = None
    description: str | None = None
    strict: bool = False
    body: Any = Field({"type": "object"}, alias="schema")


class ResponseFormat(Fields):
    """What the answer's content must be."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    body: Any = Field(None, alias="schema")  # llama.cpp's clients put it here


class Part(Fields):
    """A piece of a message's content, which can only be text."""

    type: Literal["text", "input_text", "output_text"]
    text: str


Parts = Annotated[list[Part], Field(fail_fast=True), BeforeValidator(as_parts)]


class Prediction(Fields):
    """Text that the answer is likely to copy. It is drafted from, and never changes the answer."""

    type: Literal["content"]
    content: Parts

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.content)

    @model_validator(mode="after")
    def can_be_read(self) -> Self:
        if len(self.text) > MOST_PREDICTION:
            raise ValueError(f"it has more than {MOST_PREDICTION:,} characters. Shorten it")
        if re.search("[\ud800-\udfff]", self.text):
            raise ValueError("it is not valid Unicode, as it holds half of a surrogate pair. Remove that")
        return self


class Options(Fields):
    """The options that completions and chats share. Those that are None come from the server's settings."""

    model: str | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: int | None = Field(None, ge=NO_LIMIT)
    min_p: float | None = Field(None, ge=0, le=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=NO_LIMIT)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    repeat_last_n: int = Field(NO_LIMIT, ge=NO_LIMIT)  # how far back llama.cpp's penalties look
    n_probs: int = Field(0, ge=0, le=MOST_LOGPROBS)  # its way to ask for that many top logprobs
    stop: Annotated[
        list[Annotated[str, Field(max_length=LONGEST_STOP)]] | None,
        Field(max_length=MOST_STOPS),
        BeforeValidator(as_list),
    ] = None
    stop_token_ids: list[int] | None = Field(None, max_length=MOST_KEYS)
    ignore_eos: bool | None = None
    logit_bias: Annotated[
        dict[str, Annotated[float, Field(ge=-MOST_BIAS, le=MOST_BIAS)]] | None, BeforeValidator(as_biases)
    ] = None
    response_format: ResponseFormat = ResponseFormat(type="text")  # type: ignore[call-arg]
    json_schema: Any = None
    regex: str | None = None
    cache_salt: str | None = Field(None, min_length=1)
    prediction: Prediction | None = None


class Completion(Options):
    """The body of a request to /v1/completions."""

    prompt: Annotated[list[Any], Field(max_length=MOST_CHOICES), BeforeValidator(as_prompts)]
    logprobs: Annotated[int | None, Field(ge=0, le=MOST_LOGPROBS), BeforeValidator(false_is_absent)] = None
    echo: bool = False


class Invocation(Fields):
    """The function that a tool call names, with its arguments in whatever state the client has them."""

    name: str = ""
    arguments: Any = None


class ToolCall(Fields):
    """A call in an earlier assistant message, as the client sends it back."""

    id: str = ""
    type: str = "function"
    function: Invocation


class Message(Fields):
    """One turn of a chat, as the client sends it."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Parts = []
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None


class Function(Fields):
    """A tool's name and description, and the JSON Schema of its arguments."""

    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Fields):
    """A function that the client offers to the model."""

    type: Literal["function"]
    function: Function


class Chat(Options):
    """The body of a request to /v1/chat/completions, and the form into which the other dialects read theirs."""

    messages: list[Message] = Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)
    tools: list[Tool] = Field([], fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    echo: Literal[False] = False
    thinking: Annotated[Thinking, BeforeValidator(as_thinking)] = Thinking()
    enable_thinking: bool | None = None
    think: bool | str | None = None  # Ollama's switch or effort
    reasoning: Reasoning = Reasoning()
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    # Only a dialect can set these. Agents ask every model for thought, or for none, whatever it can do.
    _thinking_is_a_wish: bool = PrivateAttr(False)
    _enforced: dict[str, Any] = PrivateAttr({})  # by tool, a schema that its calls must meet, and no prompt shows
    _unlisted: list[dict[str, Any]] = PrivateAttr([])  # further tools, which a message describes
