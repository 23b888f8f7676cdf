"""Turns a chat and its tools into a prompt, and into the format of the reply."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from spec.prompts.messages import prepare_messages, with_short_ids
from spec.prompts.open_turn import rendered_open
from spec.prompts.order import ordered_schema, schemas_of
from spec.prompts.system import in_place
from spec.prompts.thinking import switched
from spec.prompts.tools import Json, as_plain_turns, chosen, described, read_tools
from spec.reply.calls import CallForm, JsonCalls
from spec.reply.format import ReplyFormat, tail_of
from spec.reply.recognition import form_of
from target.base.errors import UserError
from target.text.tokenizer import Messages, Tokenizer

HERE = "\ufdd1continue\ufdd1"  # marks where the last message's text ends


class Layout(NamedTuple):
    """One way to hand a chat to the template."""

    messages: list[Json]
    tools: Sequence[Any] | None  # None if the template is given none
    form: CallForm | None  # None if the model is told of the tools in words, or is offered none


@dataclass(frozen=True)
class ChatFormat(ReplyFormat):
    """The format of a chat's reply, with its place in the chat."""

    # Whether it is the first reply since the user spoke. Thoughts are dropped from here on at the user's next message.
    opens_turn: bool = field(default=False, compare=False)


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
        """Where a template has no tools, or an unknown form of call, they are described, and called in JSON."""
        tools, required, named = chosen(read_tools(self.tools), self.tool_choice)
        layout, text = self._rendered(tokenizer, bool(tools))
        ids = tokenizer.encode_chat(text, context)
        roles = (
            message["role"] for message in reversed(self.messages) if message["role"] not in ("system", "developer")
        )
        usual = ReplyFormat.after(ids, tokenizer, layout.tools)
        format = ChatFormat(**vars(usual), opens_turn=next(roles, None) == "user")
        if self.continue_final_message:
            begun = layout.messages[-1]["content"]
            thinking = format.tags.opening in begun.rpartition(format.tags.closing)[2]
            format = replace(format, may_think=False, thinking=thinking)
        if not tools:
            return ids, format
        # A model that is only told of tools never learnt to end a list of calls, and would fill the context.
        single = named or not self.parallel_tool_calls or (required and not layout.form)
        form, tail = layout.form or JsonCalls(), tail_of(ids, tokenizer)
        form = replace(form, lead=form.lead[len(tail) - len(tail.rstrip()) :])  # the prompt may end with that space
        return ids, replace(format, form=form, tools=tuple(tools), required=required, single=single)

    def _layouts(self, tokenizer: Tokenizer, offers: bool) -> Iterator[Layout]:
        """Yields the layouts to try: the template's own, that with other call ids, and then one of plain turns."""
        try:
            offered = ordered_schema(self.tools)
            messages, traits = prepare_messages(self.messages, schemas_of(offered)), tokenizer.traits(offers)
        except RecursionError as error:
            raise UserError("A tool, or an earlier call's arguments, is nested too deep. Flatten it.") from error
        called = any(message["role"] == "tool" or "tool_calls" in message for message in messages)
        form, plain = form_of(traits) if offers and traits.offer else None, as_plain_turns(messages)
        if form or not offers:
            tools = offered if form else None
            if called and traits.history:
                yield Layout(placed := in_place(messages, traits), tools, form)
                yield Layout(with_short_ids(placed), tools, form)
            yield Layout(in_place(plain, traits), tools, form)
        if offers:
            yield Layout(in_place(described(plain, offered), tokenizer.traits(), unmoved=True), None, None)

    def _rendered(self, tokenizer: Tokenizer, offers: bool) -> tuple[Layout, str]:
        """Returns the first layout that the template takes, with its text."""
        errors = []
        for layout in self._layouts(tokenizer, offers):
            variables = {**self.variables, **({"tools": layout.tools} if layout.tools else {})}
            if isinstance(thinking := variables.get("enable_thinking"), bool):
                variables = switched(tokenizer.traits(layout.tools), thinking) | variables
            try:
                if self.continue_final_message:
                    return layout, self._continued(tokenizer, layout.messages, variables)
                return layout, rendered_open(tokenizer, layout.messages, variables)
            except UserError as error:
                errors.append(error)
        raise errors[0]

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
