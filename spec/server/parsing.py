"""Turns what a client sent into jobs for the loop. It runs beside the loop, and changes nothing there."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from spec.engine.loop import Loop
from spec.prompts import chat as chats
from spec.prompts.records import Job
from spec.prompts.tools import chosen, read_tools
from spec.reply.format import THINK, ReplyFormat
from spec.server.protocol import MOST_CHOICES, ApiError, Chat, Completion, Message, Options, load_json, unsupported
from target.errors import TooLong, UserError
from target.sampling import Sampling, fresh_seed

COMPLETION_TOKENS = 16  # OpenAI's default; a chat goes on to the end of the context
SHARED = """temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty logit_bias stop
    ignore_eos""".split()
RESERVED = "messages", "tools", "add_generation_prompt"


@dataclass(frozen=True)
class Defaults:
    """The server's settings, for what a request leaves out."""

    sampling: Sampling
    max_tokens: int | None = None
    seed: int | None = None
    thinking: bool | None = None


class ParsedRequest(NamedTuple):
    """A client's request as jobs for the loop."""

    jobs: list[Job]  # one for each choice
    prompt_tokens: int


def parse_request(asked: Options, loop: Loop, defaults: Defaults) -> ParsedRequest:
    if isinstance(asked, Chat):
        return chat(asked, loop, defaults)
    assert isinstance(asked, Completion)
    return completion(asked, loop, defaults)


@contextmanager
def blaming(param: str | None) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        code = "context_length_exceeded" if isinstance(error, TooLong) else None
        raise ApiError(400, str(error), param, code) from error


def constraint_of(asked: Options) -> tuple[str | None, dict[str, Any]]:
    """Returns the option that constrains the content, if any, and the fields of `Sampling` for it."""
    format = asked.response_format
    schema = format.json_schema.body if format.json_schema else format.body
    if (format.type == "json_schema" and schema is None) or (format.type == "text" and schema is not None):
        raise ApiError(400, "`response_format` takes a `json_schema` with that type, and only then.", "response_format")
    formatted = None if format.type == "text" else {"type": "object"} if schema is None else schema
    options = {"response_format": formatted, "json_schema": asked.json_schema, "regex": asked.regex}
    given = [name for name, value in options.items() if value is not None]
    if given[1:]:
        raise ApiError(400, f"Give only one of `{given[0]}` and `{given[1]}`.", given[1])
    return (given[0], {"regex" if given[0] == "regex" else "json_schema": options[given[0]]}) if given else (None, {})


def jobs_for(
    prompts: list[tuple[list[int], ReplyFormat | None]], asked: Options, loop: Loop, sampling: Sampling
) -> list[Job]:
    """Returns a job for each choice. The choices derive their seeds as the prompts of a run do."""
    (param, constraint), jobs = constraint_of(asked), list[Job]()
    for ids, format in prompts:
        with blaming("messages" if isinstance(asked, Chat) else "prompt"):
            loop.check(ids, sampling)
        with blaming(param or "tools"):
            loop.check(ids, own := replace(sampling, reply=format, **constraint))
        jobs += [Job(ids, own.derived(len(jobs) + n), "all") for n in range(asked.n)]
    return jobs


def sampling_of(asked: Options, defaults: Defaults, usual_tokens: int, **more: Any) -> Sampling:
    given = {name: value for name in SHARED if (value := getattr(asked, name)) is not None}
    given |= {"top_k": 0} if asked.top_k == -1 else {}
    given |= {} if asked.stop_token_ids is None else {"stop_ids": asked.stop_token_ids}
    seed = next(seed for seed in (asked.seed, defaults.seed, fresh_seed()) if seed is not None)
    budget = defaults.max_tokens or usual_tokens if asked.max_tokens is None else asked.max_tokens
    with blaming(None):
        return replace(defaults.sampling, **given, **more, seed=seed, max_new_tokens=budget)


def completion(asked: Completion, loop: Loop, defaults: Defaults) -> ParsedRequest:
    if len(asked.prompt) * asked.n > MOST_CHOICES:
        raise ApiError(400, f"The prompts times `n` make more than {MOST_CHOICES} choices. Ask for fewer.", "n")
    with blaming("prompt"):
        prompts = [loop.tokenizer.encode(p, loop.context, bare=True) if isinstance(p, str) else p for p in asked.prompt]
    if not all(isinstance(ids, list) and set(map(type, ids)) <= {int} for ids in prompts):
        raise ApiError(400, "`prompt` should be text, a list of token ids, or a list of either.", "prompt")
    scores = {"logprobs": asked.logprobs, "prompt_logprobs": asked.logprobs if asked.echo else None}
    sampling, constrained = sampling_of(asked, defaults, COMPLETION_TOKENS, **scores), constraint_of(asked)[0]

    def format_after(ids: list[int]) -> ReplyFormat | None:
        """A completion is all text, so it may finish a thought that its prompt began, but not begin one."""
        known = [token for token in ids if 0 <= token < loop.target.architecture.vocab]
        return replace(ReplyFormat.after(known, loop.tokenizer), may_think=False) if constrained else None

    jobs = jobs_for([(ids, format_after(ids)) for ids in prompts], asked, loop, sampling)
    return ParsedRequest(jobs, sum(map(len, prompts)))


def chat(asked: Chat, loop: Loop, defaults: Defaults) -> ParsedRequest:
    if asked.top_logprobs and not asked.logprobs:
        raise ApiError(400, "`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    if len({asked.max_tokens, asked.max_completion_tokens} - {None}) > 1:
        raise ApiError(400, "`max_tokens` and `max_completion_tokens` differ. Give one of them.", "max_tokens")
    if asked.continue_final_message and asked.add_generation_prompt:
        raise ApiError(400, "A message cannot be both continued and answered.", "add_generation_prompt")
    asked.max_tokens = asked.max_tokens or asked.max_completion_tokens
    tools = [tool.model_dump(exclude_unset=True) for tool in asked.tools]
    with blaming("tools"):
        offered = read_tools(tools)
    with blaming("tool_choice"):
        offered, _, _ = chosen(offered, asked.tool_choice)
    messages = [template_message(message, f"messages[{n}]") for n, message in enumerate(asked.messages)]
    variables = variables_of(asked, loop.tokenizer.source_for(offered), defaults)
    variables |= {"add_generation_prompt": False} if asked.add_generation_prompt is False else {}
    options = asked.tool_choice, asked.parallel_tool_calls, asked.continue_final_message, variables
    with blaming("messages"):
        ids, format = chats.Chat(messages, tools, *options).encode(loop.tokenizer, loop.context)
    if asked.continue_final_message and not format.thinking and (format.constrains_calls or constraint_of(asked)[0]):
        raise unsupported("continue_final_message", " with a constraint, which must see the whole answer")
    sampling = sampling_of(asked, defaults, loop.context, logprobs=asked.top_logprobs if asked.logprobs else None)
    return ParsedRequest(jobs_for([(ids, format)], asked, loop, sampling), len(ids))


def variables_of(asked: Chat, source: str, defaults: Defaults) -> dict[str, Any]:
    """Returns the chat template's variables. One that the template does not name would do nothing, and is refused."""
    variables, effort = dict(asked.chat_template_kwargs), asked.reasoning_effort
    switched = asked.thinking.type and asked.thinking.type == "enabled"
    switches = [variables.pop("enable_thinking", None), switched, False if effort == "none" else None]
    switches = [switch for switch in switches if switch is not None]
    if not all(type(switch) is bool and switch == switches[0] for switch in switches):
        raise ApiError(400, "Thinking should be switched either on or off, with true or false.", "thinking")
    if switches and switches[0] != (THINK in source) and "enable_thinking" not in source:
        raise unsupported("thinking", " by this model's chat template")
    words = set(re.findall(r"\w+", source))
    # A template that lacks `clear_thinking` can ignore it only while no earlier turn has a thought.
    thoughts = any(message.reasoning_content or message.reasoning for message in asked.messages)
    clears = variables.pop("clear_thinking", asked.thinking.clear_thinking)
    if clears is not None and ("clear_thinking" in words or (thoughts and not clears)):
        variables["clear_thinking"] = clears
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
    """Returns the message with each call's arguments as an object, within the limits on a body."""
    if "content" not in message.model_fields_set and message.role != "assistant":
        raise ApiError(400, f"`{param}.content` is missing.", f"{param}.content")
    fields = message.model_dump(exclude_unset=True)
    for n, call in enumerate(fields.get("tool_calls", ())):
        arguments = call["function"]["arguments"] or "{}"
        call["function"]["arguments"] = load_json(arguments, f"{param}.tool_calls[{n}].function.arguments")
    return fields
