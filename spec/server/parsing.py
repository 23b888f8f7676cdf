"""Turns what a client sent into jobs for the loop. It runs beside the loop, and changes nothing there."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from spec.engine.loop import Loop
from spec.prompts import chat as chats
from spec.prompts.records import Job
from spec.prompts.thinking import NO_EFFORT, RefusedOption, template_variables
from spec.prompts.tools import chosen, read_tools
from spec.reply.format import ReplyFormat, Tool
from spec.server.protocol import (
    MOST_CHOICES,
    NO_LIMIT,
    OVERFLOW,
    ApiError,
    Chat,
    Completion,
    Message,
    Options,
    Sizes,
    unsupported,
)
from target.base.errors import TooLong, UserError
from target.step.sampling import Sampling
from target.text.traits import EFFORTS, Traits

UNSIGNED_NO_SEED = 2**32 - 1  # llama.cpp's -1, as its own replies show it
COMPLETION_TOKENS = 16  # OpenAI's default; a chat goes on to the end of the context
SHARED = """temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty logit_bias stop
    ignore_eos cache_salt""".split()
NO_PENALTIES = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}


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
def blaming(param: str | None, sizes: Sizes | None = None) -> Iterator[None]:
    try:
        yield
    except RefusedOption as error:
        raise ApiError(400, str(error), error.param, "unsupported_parameter") from error
    except TooLong as error:
        raise ApiError(400, str(error), param, OVERFLOW, sizes) from error
    except UserError as error:
        raise ApiError(400, str(error), param) from error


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
        with blaming("messages" if isinstance(asked, Chat) else "prompt", (len(ids), loop.context - 1)):
            loop.check(ids, sampling)
        with blaming(param or "tools"):
            loop.check(ids, own := replace(sampling, reply=format, **constraint))
        jobs += [Job(ids, own.derived(len(jobs) + n), "all") for n in range(asked.n)]
    return jobs


def sampling_of(asked: Options, defaults: Defaults, context: int, usual_tokens: int, **more: Any) -> Sampling:
    given = {name: value for name in SHARED if (value := getattr(asked, name)) is not None}
    given |= {"top_k": 0} if asked.top_k == NO_LIMIT else {}
    given |= NO_PENALTIES if asked.repeat_last_n == 0 else {}
    given |= {} if asked.stop_token_ids is None else {"stop_ids": asked.stop_token_ids}
    given |= {"prediction": asked.prediction.text} if asked.prediction else {}
    given["seed"] = {None: defaults.seed, UNSIGNED_NO_SEED: None}.get(asked.seed, asked.seed)  # None is a fresh one
    budget = defaults.max_tokens or usual_tokens if asked.max_tokens is None else asked.max_tokens
    budget = defaults.max_tokens or context if budget == NO_LIMIT else budget
    with blaming(None):
        sampling = replace(defaults.sampling, **given, **more, max_new_tokens=budget)
    if sampling.penalised and 0 < asked.repeat_last_n < context:
        raise unsupported("repeat_last_n", " except as -1 or 0, as penalties here count the whole text")
    return sampling


def completion(asked: Completion, loop: Loop, defaults: Defaults) -> ParsedRequest:
    if len(asked.prompt) * asked.n > MOST_CHOICES:
        raise ApiError(400, f"The prompts times `n` make more than {MOST_CHOICES} choices. Ask for fewer.", "n")
    with blaming("prompt"):
        prompts = [loop.tokenizer.encode(p, loop.context, bare=True) if isinstance(p, str) else p for p in asked.prompt]
    if not all(isinstance(ids, list) and set(map(type, ids)) <= {int} for ids in prompts):
        raise ApiError(400, "`prompt` should be text, a list of token ids, or a list of either.", "prompt")
    tops, constrained = asked.n_probs or asked.logprobs, constraint_of(asked)[0]
    scores = {"logprobs": tops, "prompt_logprobs": tops if asked.echo else None}
    sampling = sampling_of(asked, defaults, loop.context, COMPLETION_TOKENS, **scores)

    def format_after(ids: list[int]) -> ReplyFormat | None:
        """A completion is all text, so it may finish a thought that its prompt began, but not begin one."""
        known = [token for token in ids if 0 <= token < loop.target.architecture.vocab]
        return replace(ReplyFormat.after(known, loop.tokenizer), may_think=False) if constrained else None

    jobs = jobs_for([(ids, format_after(ids)) for ids in prompts], asked, loop, sampling)
    return ParsedRequest(jobs, sum(map(len, prompts)))


def chat(asked: Chat, loop: Loop, defaults: Defaults) -> ParsedRequest:
    if asked.top_logprobs and not asked.logprobs:
        raise ApiError(400, "`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
    if asked.max_tokens == 0:
        raise ApiError(400, "`max_tokens` is 0, which leaves no answer. Use -1 for no limit.", "max_tokens")
    ids, format = chat_prompt(asked, loop, defaults)
    if asked.continue_final_message and not format.thinking and (format.constrains_calls or constraint_of(asked)[0]):
        cause = "A constraint must see the whole answer, so it cannot go with a last message that is continued"
        raise ApiError(400, f"{cause}. Drop one of them.", "continue_final_message", "unsupported_parameter")
    tops = asked.n_probs or (asked.top_logprobs if asked.logprobs else None)
    sampling = sampling_of(asked, defaults, loop.context, loop.context, logprobs=tops)
    return ParsedRequest(jobs_for([(ids, format)], asked, loop, sampling), len(ids))


def chat_prompt(asked: Chat, loop: Loop, defaults: Defaults) -> tuple[list[int], ReplyFormat]:
    if asked.continue_final_message and asked.add_generation_prompt:
        raise ApiError(400, "A message cannot be both continued and answered.", "add_generation_prompt")
    tools = [tool.model_dump(exclude_unset=True) for tool in asked.tools]
    with blaming("tools"):
        offered, unlisted = read_tools(tools), read_tools(asked._unlisted)
    with blaming("tool_choice"):
        offered, _, _ = chosen(offered, asked.tool_choice)
    messages = [template_message(message, f"messages[{n}]") for n, message in enumerate(asked.messages)]
    with blaming("chat_template_kwargs"):
        traits = loop.tokenizer.traits(offered)
        variables = template_variables(
            traits,
            asked.chat_template_kwargs,
            **thinking_of(asked, traits),
            clear_thinking=asked.thinking.clear_thinking,
            earlier_thoughts=any(one.reasoning_content or one.reasoning or one.thinking for one in asked.messages),
            default=defaults.thinking,
        )
    variables |= {"add_generation_prompt": False} if asked.add_generation_prompt is False else {}
    options = asked.tool_choice, asked.parallel_tool_calls, asked.continue_final_message, variables
    with blaming("messages"):
        ids, format = chats.Chat(messages, tools, *options).encode(loop.tokenizer, loop.context)
    held = {name: Tool(name, json.dumps(schema), strict=True) for name, schema in asked._enforced.items()}
    return ids, replace(format, tools=tuple(held.get(tool.name, tool) for tool in (*format.tools, *unlisted)))


def thinking_of(asked: Chat, traits: Traits) -> dict[str, Any]:
    """Returns the switch and the effort, from whichever API's fields the client used."""
    typed = {"enabled": True, "disabled": False}.get(asked.thinking.type or "")
    given = {typed, asked.enable_thinking, asked.think, asked.reasoning.enabled}
    given |= {asked.reasoning_effort, asked.reasoning.effort}
    switches, efforts = ([value for value in given if isinstance(value, kind) and value != ""] for kind in (bool, str))
    if switches[1:] or efforts[1:]:
        raise ApiError(400, "The request's fields for thinking disagree. Give one switch and one effort.", "thinking")
    switch, effort = next(iter(switches), None), next(iter(efforts), None)
    if asked._thinking_is_a_wish and not traits.switch:  # a model that must think then thinks as little as it can
        switch, effort = None, EFFORTS[0] if switch is False or effort in NO_EFFORT else effort
    return {"thinking": switch, "effort": effort}


def template_message(message: Message, param: str) -> dict[str, Any]:
    if "content" not in message.model_fields_set and message.role not in ("assistant", "tool"):
        raise ApiError(400, f"`{param}.content` is missing.", f"{param}.content")
    calls = {"tool_calls": [call.model_dump() for call in message.tool_calls]} if message.tool_calls else {}
    return message.model_dump(exclude_unset=True, exclude={"tool_calls"}) | calls
