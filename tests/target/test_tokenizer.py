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
