import shutil

import pytest

from spec import UserError
from target.tokenizer import Tokenizer
from tests.support import STOPS, altered, shared


def test_stop_tokens_come_from_every_file(llama):
    assert Tokenizer(llama).stop_ids == set(STOPS)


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
        patch.setattr("target.template.MOST_SECONDS", 0.3 if message == "takes over" else 5)
        tokenizer.render("Hi")
    tokenizer.source = sound
    assert tokenizer.render("Hi") == "<|user|>Hi<|bot|>"
