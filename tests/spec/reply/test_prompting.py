"""What reaches a chat template: the switch for thought, an effort, tools, and earlier calls."""

import json

import pytest

from spec import UserError
from spec.prompts.chat import Chat
from spec.prompts.records import Prompt
from spec.prompts.thinking import RefusedOption, template_variables
from target.text.tokenizer import Tokenizer
from tests.spec.reply.templates import NO_TOOLS, TEMPLATES, template
from tests.support import shared

HELLO = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": {"city": {}}}}}]
V4, THINKS = TEMPLATES["v4"], NO_TOOLS + "<think>"


@pytest.fixture
def tokenizer(llama):
    return Tokenizer(llama)


@pytest.fixture
def prompt(tokenizer):
    """Returns the text of a chat under a template. Options of thinking go by way of `template_variables`."""

    def text(source, kwargs=None, chat=(HELLO,), **options):
        tokenizer.source = source
        variables = template_variables(tokenizer.traits(), kwargs or {}, **options)
        return tokenizer.decode(Chat(*chat, variables=variables).encode(tokenizer)[0])

    return text


@pytest.mark.parametrize(
    "thinks",
    [
        "enable_thinking is not false",
        "thinking",
        "thinking_mode == 'thinking'",
        "thinking_mode != 'disabled'",
        "ponder",
        "not hurry",
        "thinking_budget != 0",
        "reasoning_effort != 'none'",
    ],
)
def test_every_way_to_ask_reaches_the_templates_own_switch(prompt, tokenizer, thinks):
    source = THINKS + f"{{{{ '' if {thinks} else '</think>' }}}}{{# enable_thinking thinking #}}"
    for on, end in ((True, "<think>"), (False, "</think>")):
        ways = [{"thinking": on}, {"default": on}, {"effort": "high" if on else "none", "default": not on}]
        given = {"thinking": on, "enable_thinking": on, "thinking_mode": "thinking" if on else "chat"}
        ways += [{"kwargs": {name: value}, "default": not on} for name, value in given.items()]
        assert all(prompt(source, **way).endswith(end) for way in ways)
        assert tokenizer.decode(Prompt("Hi").ids(tokenizer, on)).endswith(end)
        assert tokenizer.render("Hi", on).endswith(end)


@pytest.mark.parametrize(
    "source, options, param",
    [
        (THINKS + "{# enable_thinking #}", {"thinking": False}, "thinking"),
        (THINKS, {"effort": "none"}, "thinking"),
        (NO_TOOLS + "{# <think> #}", {"kwargs": {"thinking": True}}, "thinking"),
        (V4, {"kwargs": {"thinking": False}, "thinking": True}, "thinking"),
        (V4, {"kwargs": {"thinking": "no"}}, "thinking"),
        (V4, {"kwargs": {"thinks": False}}, "chat_template_kwargs.thinks"),
        (V4, {"kwargs": {"messages": []}}, "chat_template_kwargs.messages"),
        (THINKS + "{{ '</think>' if budget == 0 }}", {"kwargs": {"budget": 9}, "thinking": False}, "thinking"),
        (V4, {"effort": "hihg"}, "reasoning_effort"),
        (V4, {"kwargs": {"reasoning_effort": ["max"]}}, "reasoning_effort"),
        (V4, {"effort": "low", "kwargs": {"reasoning_effort": "max"}}, "reasoning_effort"),
        (V4, {"clear_thinking": False, "earlier_thoughts": True}, "chat_template_kwargs.clear_thinking"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else None,
)
def test_what_cannot_reach_the_template_is_refused(prompt, source, options, param):
    with pytest.raises(RefusedOption) as refusal:
        prompt(source, **options)
    assert refusal.value.param == param


def test_python_cannot_turn_off_a_thought_that_has_no_switch(tokenizer):
    tokenizer.source = THINKS
    assert Prompt("Hi").ids(tokenizer, True) == Prompt("Hi").ids(tokenizer, None)
    with pytest.raises(UserError, match="no switch"):
        Prompt("Hi").ids(tokenizer, False)


def test_a_model_that_always_thinks_says_how_to_think_less(prompt):
    source = "{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}" + THINKS
    for way in ({"thinking": False}, {"effort": "none"}, {"kwargs": {"enable_thinking": False}}):
        with pytest.raises(RefusedOption, match=r"always thinks.*`reasoning_effort` low"):
            prompt(source, **way)


ONLY = "{{ raise_exception('no') if reasoning_effort | default('low') not in ['low', 'medium', 'xhigh'] }}"


@pytest.mark.slow
@pytest.mark.parametrize(
    "source, expected",
    [
        (V4, "low low high high max max"),
        ("{% set preview = true %}" + V4, "low low low low max max"),
        ("golden/glm-5.2/chat_template.jinja", "high high high high max max"),
        ("golden/families/glm5_next/hf/chat_template.jinja", "low low high high max max"),
        ("{{ reasoning_effort }}" + THINKS, "low low medium high high high"),
        (ONLY + "{{ reasoning_effort }}" + THINKS, "low low medium xhigh xhigh xhigh"),
    ],
    ids=["v4", "preview", "glm-5.2", "glm-5.3", "any word", "three words"],
)
def test_an_effort_goes_to_the_nearest(prompt, tokenizer, source, expected):
    tokenizer.source = source = shared(source).read_text() if source.startswith("golden") else source
    for effort, own in zip(["minimal", "low", "medium", "high", "xhigh", "max"], expected.split(), strict=True):
        text = tokenizer.render("Hi", variables={"reasoning_effort": own})
        assert prompt(source, effort=effort) == prompt(source, {"reasoning_effort": effort}) == text


def test_an_effort_does_nothing_where_there_is_no_thought(prompt):
    assert {prompt(NO_TOOLS, effort=effort) for effort in (None, "none", "minimal", "xhigh")} == {"<|user|>Hi<|bot|>"}
    assert prompt(V4, effort="max", thinking=False) == prompt(V4, thinking=False)


@pytest.mark.parametrize(
    "source",
    [NO_TOOLS, "", NO_TOOLS + "{# tools <tool_call> arguments #}", TEMPLATES["json"].replace("tools or []", "[]")],
    ids=["no tools", "no template", "only words", "only calls"],
)
def test_offered_tools_are_described_where_the_template_shows_none(prompt, tokenizer, source):
    assert json.dumps(TOOLS[0]["function"]) in (text := prompt(source, chat=(HELLO, TOOLS)))
    assert text == prompt(source, chat=(HELLO, TOOLS, "required"))
    assert Chat(HELLO, TOOLS).encode(tokenizer)[1].tools[0].name == "weather"


def test_tools_go_to_a_template_that_builds_its_tags_of_pieces(prompt):
    assert prompt(TEMPLATES["dsml"], chat=(HELLO, TOOLS)) == "weather <|user|>Hi<|bot|><think>"


def test_text_parts_are_on_lines_of_their_own(prompt):
    parts = [{"type": "text", "text": text} for text in "ab"]
    assert prompt(NO_TOOLS, chat=([{"role": "user", "content": parts}],)) == "<|user|>a\nb<|bot|>"


def history(arguments, id="call_0123456789abcdef01234567", count=1):
    call = {"id": id, "type": "function", "function": {"name": "weather", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": id, "content": "Rain"}
    return [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call] * count}, result, *HELLO]


@pytest.mark.parametrize(
    "arguments, read",
    [
        ('{"days": 2, "city": "Li', {"days": 2, "city": "Li"}),
        ('{"days": 2, "ci', {"days": 2}),
        ('{"city": "\\ud83d"}', {"city": "?"}),
        (json.dumps('{"days": 2}'), {"days": 2}),
        *((nothing, {}) for nothing in (None, "null", "", " ")),
        ("[1]", {"arguments": [1]}),
        ("city=Lima", {"arguments": "city=Lima"}),
        pytest.param("[" * 900 + "]" * 900, {"arguments": "[" * 900 + "]" * 900}, id="deep"),
    ],
)
def test_earlier_arguments_are_taken_as_they_come(prompt, arguments, read):
    assert f'"arguments": {json.dumps(read)}}}' in prompt(TEMPLATES["json"], chat=(history(arguments), TOOLS))


NINE = "{{ raise_exception('nine') if call.id | length != 9 }}[CALL {{ call.id }}]{{ f | tojson }}"


@pytest.mark.parametrize("id", ["call_0123456789abcdef01234567", "", None])
def test_call_ids_fit_the_template(prompt, id):
    source = template(NINE).replace("<|user|>", "<|user|>{{ m.tool_call_id }}")
    before, _, after = prompt(source, chat=(history("{}", id), TOOLS, "none")).partition("[CALL ")
    assert before == "<|user|>Hi<|bot|>" and f"<|user|>{after[:9]}Rain" in after


def test_history_that_a_template_refuses_is_written_as_plain_turns(prompt):
    alternating = "{% for m in messages %}{{ raise_exception('no') if (m.role == 'user') != (loop.index is odd) }}"
    for source in (
        template("{{ raise_exception('one') if not loop.first }}{{ f }}"),
        alternating + "{% endfor %}" + NO_TOOLS,
    ):
        text = prompt(source, chat=(history('{"city": "Lima"}', count=2),))
        assert text.count('"city": "Lima"') == 2 and "<tool_response>\nRain\n</tool_response>\nHi" in text
