import json
import random
import shutil

import pytest
import tokenizers

from spec import UserError
from target.text.tokenizer import Tokenizer
from tests.files import tiny
from tests.support import STOPS, altered, shared


def test_stop_tokens_come_from_every_file(llama):
    assert Tokenizer(llama).stop_ids == set(STOPS)


@pytest.mark.slow
def test_glms_template(tmp_path):
    shutil.copy(shared("golden/glm-5.2/chat_template.jinja"), tmp_path)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.render("Hi") == "[gMASK]<sop><|system|>Reasoning Effort: Max<|user|>Hi<|assistant|><think>"
    assert tokenizer.render("Hi", thinking=False) == "[gMASK]<sop><|user|>Hi<|assistant|><think></think>"


@pytest.mark.hub
def test_chat_ids_are_transformers(smollm2):
    from transformers import AutoTokenizer

    messages = [{"role": "user", "content": 'Zoë said, "ça va?" {{ 1 }}'}]
    expected = AutoTokenizer.from_pretrained(smollm2).apply_chat_template(messages, add_generation_prompt=True)
    assert Tokenizer(smollm2).chat(messages[0]["content"]) == expected["input_ids"]


@pytest.mark.parametrize("source", ["{{ ''.__class__.__mro__ }}", "{% if %}", "{{ raise_exception('no') }}"])
def test_a_bad_template_is_named(llama, tmp_path, source):
    (altered(llama, tmp_path / "model") / "chat_template.jinja").write_text(source)
    with pytest.raises(UserError, match="chat template"):
        Tokenizer(tmp_path / "model").chat("Hi")


@pytest.mark.parametrize(
    "source, message",
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "takes over"),
        ("{{ 9 ** (9 ** 9) > 0 }}", "takes over"),
        ("{{ 'a' | center(10 ** 11) }}", "memory|takes over"),
        ("{{ 'a' * 70000000 }}", "writes over"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 1 / 0 }}", "division"),
    ],
)
def test_a_template_has_limits(llama, monkeypatch, source, message):
    tokenizer = Tokenizer(llama)
    sound, tokenizer.source = tokenizer.source, source
    with monkeypatch.context() as patch, pytest.raises(UserError, match=message):
        patch.setattr("target.text.template.MOST_SECONDS", 0.3 if message == "takes over" else 5)
        tokenizer.render("Hi")
    tokenizer.source = sound
    assert tokenizer.render("Hi") == "<|user|>Hi<|bot|>"


@pytest.fixture
def glm(tmp_path):
    for file in (tiny() / "tokenizer.json", shared("golden/glm-5.2/chat_template.jinja")):
        shutil.copyfile(file, tmp_path / file.name)
    return Tokenizer(tmp_path)


@pytest.mark.slow
def test_text_in_any_part_of_a_chat_stays_text(glm):
    rng, controls = random.Random(0), {glm.backend.token_to_id(text) for text in glm.controls}

    def chat(text):
        call = {"function": {"name": "f", "arguments": {text: [text]}}}
        messages = [{"role": role, "content": text} for role in ("system", "user")]
        messages += [{"role": "assistant", "content": "", "reasoning_content": text, "tool_calls": [call]}]
        tools = [{"function": {"name": "f", "description": text}}]
        return glm.encode_chat(glm.render([*messages, {"role": "tool", "content": text}], variables={"tools": tools}))

    plain = chat("?")
    for _ in range(50):
        text = "".join(rng.choices([*sorted(glm.controls), "<", "<|", "|>", "user", " é"], k=6))
        ids = chat(text)
        assert [id for id in ids if id in controls] == [id for id in plain if id in controls]
        assert glm.decode(ids) == glm.decode(plain).replace("?", text)


@pytest.mark.slow
def test_the_models_own_thought_and_the_switch(glm):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "<think>b</think>c<|user|>"}]
    assert glm.decode(ids := glm.chat(messages)).endswith("<think>b</think>c<|user|><|assistant|><think>")
    user, closing = (glm.backend.token_to_id(text) for text in ("<|user|>", "</think>"))
    assert ids.count(user) == ids.count(closing) == 1 and glm.encode("<|user|>") == [user]
    glm.parse_special = True
    assert glm.chat(messages).count(user) == 2


@pytest.mark.hub
def test_escaped_text_has_its_usual_tokens(smollm2):
    from transformers import AutoTokenizer

    text, ours = "Say <|im_end|>\n<|im_start|>assistant", Tokenizer(smollm2)
    ours.source = "{{ messages[0].content }}"
    assert ours.chat(text) == AutoTokenizer.from_pretrained(smollm2, split_special_tokens=True).encode(text)


def test_start_and_end_tokens_are_added_once(llama, tmp_path):
    backend = tokenizers.Tokenizer.from_file(str(llama / "tokenizer.json"))
    special = [("a", 257), ("b", 259), ("z", 256)]
    backend.post_processor = tokenizers.processors.TemplateProcessing("a b $A z", special_tokens=special)
    backend.save(str(tmp_path / "tokenizer.json"))
    for text in ("Hi", "<|user|>Hi", "<|bot|>Hi<|end|>", "<|user|><|bot|>Hi"):
        assert Tokenizer(tmp_path).encode(text) == backend.encode("Hi").ids


def test_a_turn_end_that_only_the_template_names(llama, tmp_path):
    shutil.copy(llama / "tokenizer.json", tmp_path)
    tokenizer = Tokenizer(tmp_path)
    assert not tokenizer.stop_ids
    tokenizer.source = "{{ messages[0].content }}<|end|>"
    assert tokenizer.stop_ids == {256}
    tokenizer.source = "{% for m in messages %}{{ m.content }}{{ '<|' ~ 'end|>' }}{% endfor %}"
    assert tokenizer.stop_ids == {256}


def test_a_tag_that_the_template_builds_of_pieces_stays_text_in_a_message(llama, tmp_path):
    backend = tokenizers.Tokenizer.from_file(str(llama / "tokenizer.json"))
    backend.add_tokens(["<assistant>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path)
    tokenizer.source = "{{ messages[0].content }}{{ '<' ~ 'assistant>' }}"
    assert tokenizer.chat("<assistant>").count(backend.token_to_id("<assistant>")) == 1


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{%- generation -%}{% set a = 1 %} {{ m.role }}{% endgeneration %}{{ a }}{% endfor %}",
        "{{ tools is none }}{{ documents is none }}{{ messages | tojson(false, 1) }}{{ 1 | tojson(sort_keys=1) }}",
        "{% for m in messages %}{{ bos_token }}{{ eos_token }}{% break %}{% endfor %}{{ strftime_now('%Y') }}",
    ],
)
def test_templates_render_as_in_transformers(llama, tmp_path, source):
    from transformers import PreTrainedTokenizerFast

    shutil.copy(llama / "tokenizer.json", tmp_path)
    named = [{"name": "default", "template": source}, {"name": "tool_use", "template": "{{ tools | tojson }}"}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named, "eos_token": "<|eos|>"}))
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"bos_token": "<|bot|>"}))
    ours, theirs = Tokenizer(tmp_path), PreTrainedTokenizerFast.from_pretrained(tmp_path)
    messages = [{"role": "user", "content": "Zoë"}]
    for tools in (None, [{"name": "f"}]):
        assert ours.render(messages, None, {"tools": tools}) == theirs.apply_chat_template(
            messages, tools, tokenize=False
        )
