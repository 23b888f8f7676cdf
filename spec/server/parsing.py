"""Turns what a client sent into jobs for the loop. It runs beside the loop, and changes nothing there."""

import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from spec.engine.loop import Loop
from spec.prompts.messages import prepare_messages
from spec.prompts.records import Job
from spec.server.output_parser import THINK, CallReader, reader_for
from spec.server.protocol import (
    CONSTRAINED,
    MOST_CHOICES,
    ApiError,
    Chat,
    Completion,
    Message,
    Options,
    load_json,
    unsupported,
)
from target.errors import TooLong, UserError
from target.sampling import Sampling, fresh_seed

COMPLETION_TOKENS = 16  # OpenAI's default; a chat goes on to the end of the context
SHARED = "temperature top_p top_k frequency_penalty presence_penalty repetition_penalty stop ignore_eos".split()
RESERVED = "messages", "tools", "add_generation_prompt"


@dataclass(frozen=True)
class Defaults:
    """The server's settings, for what a request leaves out."""

    sampling: Sampling
    max_tokens: int | None = None
    seed: int | None = None
    thinking: bool | None = None


class ParsedRequest(NamedTuple):
    """A client's request as jobs for the loop, with what the output parser needs."""

    jobs: list[Job]  # one for each choice
    prompt_tokens: int
    thinks: bool = False  # whether the model may open its answer with a thought
    thinking: bool = False  # whether the prompt has opened one
    read_call: CallReader | None = None


def parse_request(asked: Options, loop: Loop, defaults: Defaults) -> ParsedRequest:
    param = "messages" if isinstance(asked, Chat) else "prompt"
    try:
        if isinstance(asked, Chat):
            return chat(asked, loop, defaults)
        assert isinstance(asked, Completion)
        return completion(asked, loop, defaults)
    except UserError as error:
        raise ApiError(
            400, str(error), param, "context_length_exceeded" if isinstance(error, TooLong) else None
        ) from error


def jobs_for(
    prompts: list[list[int]], asked: Options, loop: Loop, defaults: Defaults, usual: int, logprobs: int | None
) -> list[Job]:
    """Returns a job for each choice. The choices derive their seeds as the prompts of a run do."""
    given = {name: value for name in SHARED if (value := getattr(asked, name)) is not None}
    given |= {"top_k": 0} if asked.top_k == -1 else {}
    given |= {} if asked.stop_token_ids is None else {"stop_ids": asked.stop_token_ids}
    seed = next(seed for seed in (asked.seed, defaults.seed, fresh_seed()) if seed is not None)
    budget = asked.max_tokens or defaults.max_tokens or usual
    sampling = replace(defaults.sampling, **given, seed=seed, max_new_tokens=budget, logprobs=logprobs)
    for ids in prompts:
        loop.check(ids, sampling)
        if asked.max_tokens and len(ids) + budget > loop.context:
            raise TooLong(
                f"The prompt has {len(ids)} tokens, and {budget} more would pass the context of {loop.context}. "
                "Shorten it, or lower max_tokens."
            )
    return [
        Job(ids, sampling.derived(n), "all") for n, ids in enumerate(ids for ids in prompts for _ in range(asked.n))
    ]


def completion(asked: Completion, loop: Loop, defaults: Defaults) -> ParsedRequest:
    if len(asked.prompt) * asked.n > MOST_CHOICES:
        raise ApiError(400, f"The prompts times `n` make more than {MOST_CHOICES} choices. Ask for fewer.", "n")
    prompts = [loop.tokenizer.encode(p, loop.context, bare=True) if isinstance(p, str) else p for p in asked.prompt]
    if not all(isinstance(ids, list) and set(map(type, ids)) <= {int} for ids in prompts):
        raise ApiError(400, "`prompt` should be text, a list of token ids, or a list of either.", "prompt")
    return ParsedRequest(
        jobs_for(prompts, asked, loop, defaults, COMPLETION_TOKENS, asked.logprobs), sum(map(len, prompts))
    )


def chat(asked: Chat, loop: Loop, defaults: Defaults) -> ParsedRequest:
    source = loop.tokenizer.source
    if asked.top_logprobs and not asked.logprobs:
        raise ApiError(400, "`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    if len({asked.max_tokens, asked.max_completion_tokens} - {None}) > 1:
        raise ApiError(400, "`max_tokens` and `max_completion_tokens` differ. Give one of them.", "max_tokens")
    asked.max_tokens = asked.max_tokens or asked.max_completion_tokens
    tools, read_call = tools_of(asked, source)
    messages = [template_message(message, f"messages[{n}]") for n, message in enumerate(asked.messages)]
    text = loop.tokenizer.render(prepare_messages(messages), variables=variables_of(asked, source, defaults) | tools)
    ids = loop.tokenizer.encode_chat(text, loop.context)
    jobs = jobs_for([ids], asked, loop, defaults, loop.context, asked.top_logprobs if asked.logprobs else None)
    thinks = THINK in source
    return ParsedRequest(jobs, len(ids), thinks, thinks and text.rstrip().endswith(THINK), read_call)


def tools_of(asked: Chat, source: str) -> tuple[dict[str, Any], CallReader | None]:
    """Returns the template's `tools` variable, and the reader of the model's calls."""
    if asked.tool_choice not in ("auto", "none"):
        raise unsupported("tool_choice", f' except as "auto" or "none", {CONSTRAINED}')
    if any(tool.function.strict for tool in asked.tools):
        raise unsupported("tools.function.strict", f", {CONSTRAINED}")
    offered = [tool.model_dump(exclude_unset=True) for tool in asked.tools if asked.tool_choice == "auto"]
    reader = reader_for(source, offered)
    if not reader and (offered or any(message.tool_calls or message.role == "tool" for message in asked.messages)):
        raise unsupported("tools", " by this model's chat template")
    return ({"tools": offered}, reader) if offered else ({}, None)


def variables_of(asked: Chat, source: str, defaults: Defaults) -> dict[str, Any]:
    """Returns the chat template's variables. One that the template does not name would do nothing, and is refused."""
    variables, effort = dict(asked.chat_template_kwargs), asked.reasoning_effort
    switches = [variables.pop("enable_thinking", None), asked.thinking, False if effort == "none" else None]
    switches = [switch for switch in switches if switch is not None]
    if not all(type(switch) is bool and switch == switches[0] for switch in switches):
        raise ApiError(400, "Thinking should be switched either on or off, with true or false.", "thinking")
    if switches and switches[0] != (THINK in source) and "enable_thinking" not in source:
        raise unsupported("thinking", " by this model's chat template")
    words = set(re.findall(r"\w+", source))
    for name in variables:
        if name not in words or name in RESERVED:
            raise unsupported(f"chat_template_kwargs.{name[:80]}", " by this model's chat template")
    if effort and effort != "none":
        if "reasoning_effort" not in words or effort not in re.findall(r"""["'](\w+)["']""", source.lower()):
            raise unsupported("reasoning_effort", f' as "{effort[:20]}" by this model\'s chat template')
        variables["reasoning_effort"] = effort
    thinking = switches[0] if switches else defaults.thinking
    return variables | ({} if thinking is None else {"enable_thinking": thinking})


def template_message(message: Message, param: str) -> dict[str, Any]:
    """Returns the message with each call's arguments as an object, and `developer` as `system`."""
    if "content" not in message.model_fields_set and message.role != "assistant":
        raise ApiError(400, f"`{param}.content` is missing.", f"{param}.content")
    fields = message.model_dump(exclude_unset=True)
    for n, call in enumerate(fields.get("tool_calls", ())):
        arguments = call["function"]["arguments"] or "{}"
        call["function"]["arguments"] = load_json(arguments, f"{param}.tool_calls[{n}].function.arguments")
    return fields | {"role": "system" if message.role == "developer" else message.role}
