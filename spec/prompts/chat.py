"""Turns a chat and its tools into a prompt, and into the format of the reply."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from spec.prompts.messages import prepare_messages
from spec.prompts.tools import Json, as_plain_turns, chosen, described, read_tools
from spec.reply.calls import JsonCalls, form_of
from spec.reply.format import THINK, THOUGHT, ReplyFormat
from target.errors import UserError
from target.tokenizer import Messages, Tokenizer

log = logging.getLogger(__name__)

HERE = "\ufdd1continue\ufdd1"  # marks where the last message's text ends


@dataclass(frozen=True)
class Chat:
    """Messages, with what the template and the reply need besides. The names are those of OpenAI's API."""

    messages: Messages
    tools: Sequence[Any] = ()
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template

    def encode(self, tokenizer: Tokenizer, context: int | None = None) -> tuple[list[int], ReplyFormat]:
        """A model whose form of call is unknown here is told of the tools in words, and calls them in JSON."""
        tools, required, named = chosen(read_tools(self.tools), self.tool_choice)
        messages, variables = prepare_messages(self.messages), dict(self.variables)
        source = tokenizer.source_for(tools)
        form, takes_tools = form_of(source), re.search(r"\b(tools|tool_calls)\b", source)
        if tools and not (required or takes_tools):
            log.warning("This model's chat template has no tools, so it answers without the %d offered.", len(tools))
            tools = []
        if not form and (tools or not re.search(r"""["']tool["']""", source)):
            messages = as_plain_turns(messages)
        single = named or not self.parallel_tool_calls
        if tools and form and re.search(r"\btools\b", source):
            variables["tools"] = self.tools
        elif tools:
            messages, form = described(messages, self.tools), JsonCalls()
            single = single or required  # it never learnt to end a list of calls, and would fill the context
        text = self._continued(tokenizer, messages, variables) if self.continue_final_message else None
        ids = tokenizer.encode_chat(text or tokenizer.render(messages, variables=variables), context)
        format = ReplyFormat.after(ids, tokenizer)
        if text is not None:
            begun = messages[-1]["content"]
            format = replace(format, may_think=False, thinking=THINK in begun.rpartition(THOUGHT)[2])
        if not tools:
            return ids, format
        return ids, replace(format, form=form, tools=tuple(tools), required=required, single=single)

    def _continued(self, tokenizer: Tokenizer, messages: list[Json], variables: Json) -> str:
        """Renders the chat up to the end of the last message's text."""
        last = messages[-1]
        if last["role"] != "assistant" or not isinstance(last["content"], str):
            raise UserError("continue_final_message needs the assistant's text as the last message.")
        marked = [*messages[:-1], last | {"content": last["content"] + HERE}]
        text, found, _ = tokenizer.render(marked, None, variables | {"add_generation_prompt": False}).rpartition(HERE)
        if not found:
            raise UserError("This chat template drops the last message, so continue_final_message cannot apply.")
        return text
