"""The order of keys, and the place of system messages, in a chat's prompt."""

import json
import random
import re

import pytest

from spec import UserError
from spec.prompts.chat import Chat
from spec.prompts.messages import prepare_messages, with_short_ids
from spec.prompts.order import order_mark
from target.text.tokenizer import Tokenizer
from tests.spec.test_turns import ALL, TOOLS, shuffled


def said(role, content):
    return {"role": role, "content": content}


def called(arguments, id="a", name="edit"):
    call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return [said("assistant", "") | {"tool_calls": [call]}, said("tool", "Done") | {"tool_call_id": id}]


@pytest.fixture
def prompt(llama):
    def text(template, messages, tools=()):
        tokenizer.source = ALL[template]
        return tokenizer.decode(Chat(messages, tools).encode(tokenizer)[0])

    tokenizer = Tokenizer(llama)
    return text


def forecast(place: str, days: list[int], unit: str = "c", wind: bool | None = None):
    """Gets the weather.

    Args:
        place: A city
        days: Which days
        unit: Of temperature (choices: ["c", "f"])
        wind: Whether to give that too
    """


@pytest.mark.parametrize("template", ["keeping", "v4"])
def test_a_request_in_the_usual_order_is_rendered_as_by_transformers(prompt, llama, template):
    import transformers

    tools = [transformers.utils.get_json_schema(forecast), *TOOLS[:1]]
    messages = [said("system", "A"), said("system", "B"), said("user", "C")]
    messages += [*called({"place": "Lima", "days": [1], "unit": "c"}, name="forecast"), said("system", "D")]
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_file=str(llama / "tokenizer.json"))
    options = {"chat_template": ALL[template], "tokenize": False, "add_generation_prompt": True}
    expected, rng = theirs.apply_chat_template(messages, tools, **options), random.Random(0)
    assert prompt(template, messages, tools) == expected
    assert {prompt(template, *shuffled([messages, tools], rng)) for _ in range(9)} == {expected}


def random_value(rng, depth):
    if depth < 2 and (not depth or rng.random() < 0.4):
        keys = rng.sample(["type", "a", "B", "", "é", "10", "9"], rng.randint(0, 5))
        return {key: random_value(rng, depth + 1) for key in keys}
    return rng.choice([1, "x", None, [{"z": 1, "y": 2}]])


def test_an_id_brings_back_the_order_that_the_model_wrote():
    rng = random.Random(0)
    for _ in range(300):
        id = f"call_{'0' * 24}{order_mark(written := json.dumps(value := random_value(rng, 0)))}"
        (call,) = prepare_messages(called(json.dumps(shuffled(value, rng), indent=2), id))[0]["tool_calls"]
        assert json.dumps(call["function"]["arguments"]) == written and re.fullmatch(r"[\w-]{1,64}", id)
    assert order_mark(json.dumps(dict.fromkeys(map(str, range(999, 0, -1))))) == order_mark("{") == ""


def test_an_id_that_fits_a_template_stays_beside_one_that_does_not():
    first, _, second, _ = with_short_ids(prepare_messages([*called({}, "abcDEF123"), *called({}, "call_1")]))
    assert first["tool_calls"][0]["id"] == "abcDEF123" and len(second["tool_calls"][0]["id"]) == 9


def test_what_is_nested_too_deep_is_refused(prompt):
    endless = {}
    endless["a"] = endless
    with pytest.raises(UserError, match="nested too deep"):
        prompt("keeping", [said("user", "Hi"), *called(endless)], TOOLS)


def test_a_system_message_that_the_template_refuses_joins_its_neighbour(prompt):
    messages = [said("system", "A"), said("developer", "B"), said("user", "C"), said("system", "D")]
    messages += [said("assistant", "E"), said("system", "F"), said("system", "G"), said("user", "H")]
    messages += [*called({}), said("system", "I")]
    turns = re.findall(r"<\|user\|>(\w+) \w* ([^<]*)", text := prompt("refusing", messages, TOOLS))
    assert turns == [("system", "A\n\nB"), ("user", "C\n\nD"), ("user", "F\n\nG\n\nH"), ("tool", "Done\n\nI")]
    assert "<think></think><tool_call>" in text  # so the last one has not ended the model's turn


def test_a_template_may_move_the_first_system_message_unless_that_holds_the_tools(prompt):
    messages = [said("system", "Rule"), said("user", "A"), said("assistant", "B"), said("user", "C")]
    assert prompt("moving", messages).endswith("Rule<|user|>C<|end|><|bot|>")
    assert prompt("moving", messages, TOOLS).startswith("<|user|>Rule\n\nYou can call")
