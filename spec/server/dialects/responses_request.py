"""Reads a request to OpenAI's /v1/responses as a chat."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from spec.server.dialects.conversation import AgentOptions, Content, Contents, Conversation, Tagged, text_of
from spec.server.dialects.responses_tools import INPUT, Tool, Toolbox, flat_name
from spec.server.protocol import MOST_MESSAGES, Chat, Fields, ResponseFormat, unsupported

STATELESS = ", as this server stores no responses. Send the whole conversation in `input`, with `store` false"
STORED = "previous_response_id", "conversation", "background", "prompt"
STORED_ITEMS = "item_reference", "compaction"


class Item(Tagged):
    """A piece of the conversation. The calls of hosted tools are among the types that are not known here."""

    NEEDS: ClassVar = {"message": "role content", "agent_message": "content", "reasoning": ""}
    NEEDS |= {"function_call": "name", "custom_tool_call": "name input"}
    NEEDS |= dict.fromkeys(("function_call_output", "custom_tool_call_output"), "output")
    NEEDS |= dict.fromkeys(("additional_tools", "tool_search_output"), "tools")

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    status: str | None = None
    content: Contents = Field([])
    summary: Contents = Field([])
    call_id: str = ""
    namespace: str | None = None
    name: str = ""
    arguments: Any = None
    input: str = ""
    output: Contents = Field([])
    tools: list[Tool] = Field([], fail_fast=True)


class Reasoning(Fields):
    """How hard the model should think."""

    effort: str | None = None


class Text(Fields):
    """What the answer must be."""

    format: ResponseFormat | None = None


def as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesRequest(AgentOptions):
    """The body of a request to /v1/responses, or to its input_tokens."""

    input: Annotated[list[Item], Field(max_length=MOST_MESSAGES, fail_fast=True), BeforeValidator(as_items)] = Field([])
    instructions: str | None = None
    tools: list[Tool] = Field([], fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    include: list[str] = Field([])
    top_logprobs: int = 0
    previous_response_id: Any = None
    conversation: Any = None
    background: Any = None
    prompt: Any = None


def as_chat(asked: ResponsesRequest, tools: Toolbox) -> Chat:
    if stored := [name for name in STORED if getattr(asked, name)]:
        raise unsupported(stored[0], STATELESS)
    if asked.top_logprobs or "message.output_text.logprobs" in asked.include:
        raise unsupported("top_logprobs", ", and nor is any other way to ask for logprobs here. Use a chat completion")
    chat = conversation_of(asked).chat(
        asked,
        "input",
        continues=any(item.status in ("in_progress", "incomplete") for item in asked.input[-1:]),
        tools=[one.as_function for one in tools.offered],
        tool_choice=tools.choice(asked.tool_choice),
        parallel_tool_calls=asked.parallel_tool_calls,
        reasoning_effort=asked.reasoning.effort,
        response_format=asked.text.format,
    )
    chat._enforced = {} if chat.continue_final_message else tools.enforced()
    return chat


def conversation_of(asked: ResponsesRequest) -> Conversation:
    conversation = Conversation()
    if asked.instructions:
        conversation.say("system", [Content(type="text", text=asked.instructions)], "instructions")
    for n, item in enumerate(asked.input):
        match item.type:
            case "message" | "agent_message":
                conversation.say(item.role, item.content, f"input[{n}].content")
            case "reasoning":
                conversation.think(text_of(item.content or item.summary))
            case "function_call" | "custom_tool_call":
                arguments = item.arguments if item.type == "function_call" else {INPUT: item.input}
                conversation.call(item.call_id, flat_name(item.namespace, item.name), arguments)
            case "function_call_output" | "custom_tool_call_output":
                conversation.result(item.call_id, text_of(item.output))
            case kind if kind in STORED_ITEMS:
                raise unsupported(f"input[{n}]", f" with the type '{kind}'{STATELESS}")
    return conversation
