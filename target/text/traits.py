"""What a chat template does, as Jinja's list of its variables and a few trial renders show."""

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import jinja2

from target.text import template


class ThoughtTags(NamedTuple):
    """What a model writes around a thought."""

    opening: str
    closing: str
    padding: str = ""  # space inside each tag that is no part of the thought
    recurring: bool = False  # whether they are tags in the middle of an answer too


THINK = ThoughtTags("<think>", "</think>")
CHANNEL = ThoughtTags("<|channel>thought", "<channel|>", "\n", recurring=True)  # Gemma 4's
THOUGHT_TAG = re.compile(rf"</?(?:\w+:)?think(?:ing)?(?::\w+)?>|{'|'.join(map(re.escape, CHANNEL[:2]))}")
# The usual names of the switch. Any other variable is one if it opens or closes a thought at the prompt's end.
SWITCHES = "enable_thinking", "thinking", "enable_reasoning", "reasoning", "thinking_mode"
POSITIONS = (False, True), ("disabled", "enabled"), ("chat", "thinking"), ("off", "on")
POSITIONS_OF_AMOUNTS = ("none", "high"), ("no_think", "high"), (0, -1)  # for an effort or a budget that is the switch
EFFORTS = "minimal", "low", "medium", "high", "xhigh", "max"
MOST_VARIABLES = 64
REASONING_NAMES = "reasoning_content", "reasoning", "thinking"  # templates differ in which they read

# The trial chat is made of words that no template holds.
QUESTION, ANSWER, REASON, RESULT, NONSENSE = "Zquestion", "Zanswer", "Zreason", "Zresult", "Znonsense"
FIRST, SECOND, TEXT_KEY, TEXT, OTHER_KEY, NUMBER = "Zfirst", "Zsecond", "Zkey", "Ztext", "Zother", 90210
RULE, NOTE, LATER = "Zrule", "Znote", "Zlater"
ASKED, ANSWERED = {"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}
RULED, NOTED = ({"role": "system", "content": text} for text in (RULE, NOTE))
PROPERTIES = {TEXT_KEY: {"type": "string", "description": "a"}, OTHER_KEY: {"type": "integer", "description": "b"}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "c", "parameters": PARAMETERS}}
    for name in (FIRST, SECOND)
]
RETURNED = {"role": "tool", "tool_call_id": f"{0:09}", "name": FIRST, "content": RESULT}

Variables = dict[str, Any]


class Traits:
    """Most traits are tried when they are first asked for. A render that fails gives an empty string."""

    def __init__(self, source: str, special: tuple[tuple[str, str], ...] = ()) -> None:
        self.source = source
        self.given: Variables = {**template.DEFAULTS, **dict(special)}
        self.keeps_system = functools.cache(self._keeps_system)
        self.plain = self._render([ASKED], {})  # the prompt for the question alone
        if not self.plain:  # a template that is only for tools cannot do without them
            self.given["tools"] = TOOLS
            self.plain = self._render([ASKED], {})

    def _render(self, messages: list[Variables], variables: Mapping[str, Any]) -> str:
        try:
            return self.source and template.render(self.source, self.given | dict(variables) | {"messages": messages})
        except jinja2.TemplateError:
            return ""

    def prompt(self, variables: Mapping[str, Any], *later: Variables) -> str:
        """Renders the question and any later messages. A template that fails on the question alone is not run again."""
        return self.plain and self._render([ASKED, *later], variables)

    def turn(self, thinking: bool, *later: Variables, **message: Any) -> str:
        """Returns what follows the question, where the assistant answers with this message."""
        variables = self.switched(thinking) | {"add_generation_prompt": False}
        variables |= {"tools": TOOLS} if "tool_calls" in message else {}
        said = {"role": "assistant", "content": "", **dict.fromkeys(REASONING_NAMES * thinking, REASON), **message}
        return self.prompt(variables, said, *later).rpartition(QUESTION)[2]

    def calls(self, thinking: bool, *arguments: Variables, answered: bool = False, content: str = "") -> str:
        """Returns the turn of a call to the first tool, and perhaps one to the second, with these arguments."""
        return self.turn(thinking, *[RETURNED] * answered, tool_calls=calls_with(*arguments), content=content)

    @functools.cached_property
    def variables(self) -> frozenset[str]:
        """The names that it may read from its caller."""
        try:
            return frozenset(template.render.variables(self.source) if self.source else ())
        except jinja2.TemplateError:
            return frozenset()

    @functools.cached_property
    def offer(self) -> str:
        """A prompt with tools, if the template shows them to the model."""
        return text if SECOND in (text := self.prompt({"tools": TOOLS})) else ""

    @functools.cached_property
    def history(self) -> str:
        """A call and its result, if the template writes both."""
        text = self.calls(False, {TEXT_KEY: TEXT}, answered=True)
        return text if TEXT in text and RESULT in text else ""

    @functools.cached_property
    def defers_content(self) -> bool:
        """Whether it writes the text that comes with a call only after the call's result."""
        return ANSWER in self.calls(False, {}, answered=True, content=ANSWER).partition(RESULT)[2]

    @functools.cached_property
    def turn_end(self) -> str:
        """What comes between an answer and the next question."""
        text = self.prompt({}, ANSWERED, ASKED)
        return text.partition(ANSWER)[2].partition(QUESTION)[0]

    @functools.cached_property
    def _with_system(self) -> str:
        return self._render([RULED, ASKED, ANSWERED, ASKED], {})

    def opens_with_system(self, unmoved: bool) -> bool:
        """Whether it shows a chat's opening system message and, if `unmoved`, leaves that at the start."""
        return RULE in (self._with_system.partition(ANSWER)[0] if unmoved else self._with_system)

    def _keeps_system(self, after: str) -> bool:
        """Whether a system message stays in its place after a message of this role, and an answer can follow it."""
        later, called = ASKED | {"content": LATER}, ANSWERED | {"content": "", "tool_calls": calls_with({})}
        trials: dict[str, list[Variables]] = {
            "system": [RULED, NOTED, ASKED],
            "user": [ASKED, NOTED],
            "assistant": [ASKED, ANSWERED, NOTED, later],
            "tool": [ASKED, called, RETURNED, NOTED],
        }
        if after not in trials or (after == "tool" and self.defers_content):  # where a result leaves the turn open
            return False
        words = [message["content"] for message in trials[after] if message["content"]]
        text = self._render(trials[after], {})
        in_order = re.findall("|".join(words), text) == words
        stays = NOTE in self._render([*trials[after], ANSWERED, ASKED], {})  # which may break a rule of taking turns
        return in_order and stays and text.rpartition(words[-1])[2] == self.plain.rpartition(QUESTION)[2]

    @functools.cached_property
    def switch(self) -> tuple[str, Any, Any] | None:
        """The variable that turns thought off and on, with those two values."""
        others = sorted(self.variables - {*SWITCHES, *self.given, "messages"})[:MOST_VARIABLES]
        for name in (*(name for name in SWITCHES if name in self.variables), *others):
            tried = {pair: [self.prompt({name: value}) for value in pair] for pair in POSITIONS + POSITIONS_OF_AMOUNTS}
            for pair, (off, on) in sorted(tried.items(), key=lambda item: self.plain not in item[1]):
                if not (off and on) or off == on:
                    continue
                if openness(off) > openness(on):
                    return name, pair[1], pair[0]
                if openness(off) < openness(on) or name in SWITCHES:
                    return name, pair[0], pair[1]
        return None

    def switched(self, thinking: bool) -> Variables:
        return {"enable_thinking": thinking} | ({self.switch[0]: self.switch[1 + thinking]} if self.switch else {})

    @functools.cached_property
    def tags(self) -> ThoughtTags | None:
        """The tags between which the model thinks, which the template writes, or looks for in an answer."""
        return next(filter(self._knows, (THINK, CHANNEL)), None)

    def _knows(self, tags: ThoughtTags) -> bool:
        inline = f"{tags.opening}{REASON}{tags.closing}{ANSWER}"
        earlier = self.prompt({}, {"role": "assistant", "content": inline}, ASKED)
        if ANSWER in earlier and inline not in earlier:
            return True
        texts = self.prompt(self.switched(False)), self.prompt(self.switched(True)), self.turn(True, content=ANSWER)
        return any(tags.opening in text or tags.closing in text for text in texts)

    @functools.cached_property
    def thinks(self) -> bool:
        """Whether the model of a template with no switch thinks."""
        shown = self.tags or self.efforts or openness(self.plain) or REASON in self.turn(True, content=ANSWER)
        return bool(shown) and openness(self.plain) >= 0

    @functools.cached_property
    def gap(self) -> str:
        """The space between a thought and the answer."""
        texts = self.turn(True, content=ANSWER), self.prompt(self.switched(False)) + ANSWER
        pattern = rf"{re.escape((self.tags or THINK).closing)}(\s*){ANSWER}"
        return next((found[1] for text in texts if (found := re.search(pattern, text))), "")

    @functools.cached_property
    def effort_name(self) -> str | None:
        names = (name for name in sorted(self.variables) if re.fullmatch("(reason|think)ing_(effort|strength)", name))
        return next(names, None)

    def at_effort(self, effort: object) -> str:
        return self.prompt(self.switched(True) | {self.effort_name: effort}) if self.effort_name else ""

    @functools.cached_property
    def efforts(self) -> tuple[str, ...]:
        """The efforts that the template tells apart, from the least.

        What it does with a word that it does not know is an effort too: the one that its text then names, or else the
        usual ones that lie beside those that it knows.
        """
        fallback, texts = self.at_effort(NONSENSE), {effort: self.at_effort(effort) for effort in EFFORTS}
        if NONSENSE.lower() in fallback.lower():  # it copies any word, and models are trained on these
            return "low", "medium", "high"
        known = [effort for effort, text in texts.items() if text not in ("", fallback)]
        if known and fallback and not (self.switch and fallback == self.prompt(self.switched(False))):
            words = {*re.findall(r"\w+", fallback.lower())} - {*re.findall(r"\w+", texts[known[0]].lower())}
            below = {"low", "high"} & {*EFFORTS[: EFFORTS.index(known[0])]}
            known += (words & {*EFFORTS}) or below or {"high"}
        return tuple(effort for effort in EFFORTS if effort in known)


def calls_with(*arguments: Variables) -> list[Variables]:
    return [
        {"id": f"{n:09}", "type": "function", "function": {"name": (FIRST, SECOND)[n], "arguments": given}}
        for n, given in enumerate(arguments)
    ]


def openness(prompt: str) -> int:
    """Returns 1 if a prompt ends inside a thought, -1 if it ends after one, and otherwise 0."""
    tags = THOUGHT_TAG.findall(prompt.rpartition(QUESTION)[2])
    return 0 if not tags else -1 if tags[-1].startswith(("</", CHANNEL.closing)) else 1


traits_of = functools.lru_cache(16)(Traits)
