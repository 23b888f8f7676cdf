"""The tokenizer that is rebuilt from a GGUF file, against tokenizer.json."""

import json
import shutil
import unicodedata
from pathlib import Path

import pytest
import tokenizers

from spec import UserError
from spec.engine.stream import TextStream
from target.checkpoint.config import Config
from target.checkpoint.shards import read_shards
from target.checkpoint.vocabulary import GgufTokenizer
from target.models.load import open_checkpoint, read_tokenizer
from target.text.tokenizer import Tokenizer
from tests import rehearsal
from tests.files import port_layout, tiny, write_gguf
from tests.support import shared

FAMILY_STOPS = {
    "qwen3_5": {"<|im_end|>", "<|endoftext|>"},
    "gemma4": {"<eos>", "<turn|>", "<|tool_response>"},
    "glm5_next": {"<|endoftext|>", "<|user|>", "<|observation|>"},
}


def from_keys(layout="llama", **keys):
    values = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return GgufTokenizer(Config(values | {"general.architecture": layout}, Path("model.gguf")))


def check_equal(ours, theirs, texts):
    for text, expected in zip(texts, theirs.encode_batch(texts, add_special_tokens=False), strict=True):
        assert ours.encode(text) == expected.ids, text
        assert ours.decode(expected.ids) == theirs.decode(expected.ids, skip_special_tokens=False)


@pytest.mark.slow
def test_llama_cpps_conversion_of_the_golden_tokenizer():
    ours = read_tokenizer(open_checkpoint(tiny("glm-tiny-q2k.gguf")))
    check_equal(ours, tokenizers.Tokenizer.from_file(str(tiny() / "tokenizer.json")), rehearsal.strings(10000))
    assert ours.decode([318, 72]) == ours.decode([72])


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILY_STOPS)
def test_both_formats_of_a_family_read_and_stop_alike(family):
    folder = shared(f"golden/families/{family}")
    ours = GgufTokenizer(Config(read_shards(folder / "model.gguf")[0], folder / "model.gguf"))
    original = Tokenizer(folder / "hf")
    check_equal(ours, original.backend, rehearsal.strings(3000))
    for prompt in json.loads((folder / "expected.json").read_text())["prompts"].values():
        assert ours.encode(prompt["text"], bare=True) == original.encode(prompt["text"], bare=True) == prompt["ids"]
    assert ours.stop_ids == original.stop_ids == {original.added[text] for text in FAMILY_STOPS[family]}
    hostile = " ".join(original.added)
    assert ours.controls == original.controls and ours.chat(hostile) == original.chat(hostile)
    assert all(ours.bytes_of(id) == original.bytes_of(id) for id in range(original.backend.get_vocab_size()))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "glm5_next"])
def test_stop_tokens_without_a_generation_config(family, tmp_path):
    whole = Tokenizer(shared(f"golden/families/{family}/hf"))
    for name in ("config.json", "tokenizer.json", "chat_template.jinja"):
        shutil.copy(whole.path / name, tmp_path)
    assert Tokenizer(tmp_path).stop_ids == whole.stop_ids


@pytest.fixture(scope="module")
def full_size(tmp_path_factory):
    folder, (keys, _) = (
        tmp_path_factory.mktemp("vocabulary"),
        port_layout(rehearsal.real_config(), *rehearsal.vocabulary()),
    )
    paths = (
        write_gguf(folder / "a.gguf", "glm-dsa", rehearsal.glm_keys(), {}),
        write_gguf(folder / "b.gguf", "deepseek4", keys, {}),
    )
    return [read_tokenizer(open_checkpoint(path)) for path in paths]


@pytest.mark.slow
def test_a_vocabulary_of_glms_size(full_size):
    theirs, texts = rehearsal.tokenizer_json(), rehearsal.strings(10000)
    for ours in full_size:
        check_equal(ours, theirs, texts)
        assert ours.stop_ids == {154820, 154827, 154829}
        assert ours.chat("Hi")[:3] == [154822, 154824, 154826] and ours.chat("Hi")[-2:] == [154828, 154841]
    theirs.model.ignore_merges = False
    assert sum(full_size[0].encode(text) != theirs.encode(text).ids for text in texts[:500]) > 50


@pytest.mark.slow
@pytest.mark.parametrize("thinking", [None, True, False])
def test_the_supplied_template_writes_what_the_real_one_does(full_size, thinking):
    turns = [("system", " Be brief.\n"), ("user", "Hi "), ("assistant", "<think>hm</think>\n Hello "), ("user", "More")]
    messages = [{"role": role, "content": content} for role, content in [*turns, ("assistant", "Plain")]]
    real, supplied = full_size
    for first in range(2):
        for stop in range(2, 6):
            assert supplied.render(messages[first:stop], thinking) == real.render(messages[first:stop], thinking)
    with pytest.raises(UserError, match="only text turns"):
        supplied.render([{"role": "tool", "content": "4"}])


@pytest.mark.hub
def test_smollm2s_tokenizer(smollm2):
    described = json.loads((smollm2 / "tokenizer.json").read_text())
    tokens, added = (
        sorted(described["model"]["vocab"], key=described["model"]["vocab"].get),
        len(described["added_tokens"]),
    )
    kinds = [3] * added + [1] * (len(tokens) - added)
    ours = from_keys(model="gpt2", pre="smollm", tokens=tokens, token_type=kinds, merges=described["model"]["merges"])
    check_equal(ours, tokenizers.Tokenizer.from_file(str(smollm2 / "tokenizer.json")), rehearsal.strings(2000))


def test_qwens_digits_and_accents():
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "12"]
    qwen, llama = (from_keys(model="gpt2", pre=pre, tokens=tokens, merges=["1 2"]) for pre in ("qwen2", "llama-bpe"))
    assert (len(qwen.encode("12")), llama.encode("12")) == (2, [256])
    assert qwen.encode(unicodedata.normalize("NFD", "é")) == qwen.encode("é")


def test_qwen3_5_keeps_marks_in_their_words():
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "x\xcc"]  # x, and the first byte of an accent
    old, new = (from_keys(model="gpt2", pre=pre, tokens=tokens, merges=["x \xcc"]) for pre in ("qwen2", "qwen35"))
    assert 256 not in old.encode("x\u0301") and new.encode("x\u0301")[0] == 256
    assert new.encode("e\u0301") == new.encode("\xe9")
    unchanged = from_keys(model="gpt2", pre="qwen35", tokens=tokens, **{"normalizer.nfc": False})
    assert unchanged.decode(unchanged.encode("e\u0301")) == "e\u0301"


def test_gemma_4_merges_by_rank_and_falls_back_on_bytes():
    tokens = ["<bos>", '<|"|>', "<0xC3>", "<0xA9>", *'\u2581abc<|">', "ab", "bc", "\u2581a"]
    keys = {"tokens": tokens, "token_type": [3, 4, 6, 6] + [1] * 11, "merges": ["b c", "a b", "\u2581 a"]}
    ours = from_keys(model="gemma4", **keys, scores=[-1000.0] * 15, bos_token_id=0, add_bos_token=False)
    ids, stream = ours.encode("abc a\xe9"), TextStream(ours, [])
    assert [tokens[id] for id in ids] == ["<bos>", "a", "bc", "\u2581a", "<0xC3>", "<0xA9>"]
    assert [stream.push(id) or stream.text for id in ids[3:]] == [" a", " a", " a\xe9"]
    assert ours.decode(ids[3:]) == " a\xe9"
    ours.source = "{{ bos_token }}{{ messages[0].content }}"
    assert [tokens[id] for id in ours.chat('<|"|>')] == ["<bos>", *'<|"|>']


def test_sentence_piece_merges_by_score():
    tokens = ["<s>", "<0xC3>", "<0xA9>", "\u2581", "a", "b", "c", "ab", "bc", "\u2581a"]
    scores, kinds = [0.0] * 7 + [-3.0, -1.0, -2.0], [3, 6, 6] + [1] * 7
    ours = from_keys(model="llama", tokens=tokens, scores=scores, token_type=kinds, bos_token_id=0)
    assert ours.encode("abc é") == [0, 9, 8, 3, 1, 2] and ours.decode([9, 8, 3, 1, 2]) == "abc é"


def sentence_piece(*added, kind=3, **keys):
    tokens = ["<s>", "</s>", *added, *"\u2581<>/sItiLma", "</", "s>", "\u2581Lima", "\u2581is"]
    kinds = [3, 3] + [kind] * len(added) + [1] * (len(tokens) - len(added) - 2)
    return from_keys(model="llama", tokens=tokens, scores=[0.0] * len(tokens), token_type=kinds, bos_token_id=0, **keys)


def test_new_tokens_keep_their_first_space():
    ours = sentence_piece()
    lima, stream, stopping = ours.backend.token_to_id("\u2581Lima"), TextStream(ours, []), TextStream(ours, [" Lima"])
    assert not stream.push(lima) and stream.text == " Lima" and ours.bytes_of(lima) == b" Lima"
    stream.close()
    assert stream.text == " Lima" and stopping.push(lima) and stopping.text == ""


def test_no_start_token_is_added_twice_or_left_out():
    ours = sentence_piece()
    assert ours.encode("<s>It").count(0) == ours.encode("It").count(0) == ours.chat("<s>It").count(0) == 1
    for ours.source in ("{{ bos_token }}{{ messages[0].content }}", "{{ messages[0].content }}"):
        ids = ours.chat("<s>It</s>")
        assert ids[0] == 0 and not {0, 1} & {*ids[1:]} and ours.decode(ids[1:]) == "<s>It</s>"
        assert ours.encode("<s>It", bare=True).count(0) == 1


@pytest.mark.parametrize(
    "added, keys, stops",
    [
        (["<|end|>", "<end_of_turn>", "<|user|>", "[e~["], {}, {1, 2, 3, 5}),
        (["<|end|>", "<|return|>", "<|call|>"], {}, {1, 3, 4}),
        (["<turn|>", "<|tool_response>"], {}, {2, 3}),
        (["<|fim_pad|>", "<reponame>", "<x>"], {"fim_rep_token_id": 4}, {1, 2, 4}),
    ],
)
def test_turn_ends_are_llama_cpps(added, keys, stops):
    assert sentence_piece(*added, **keys).stop_ids == sentence_piece(*added, kind=1, **keys).stop_ids == stops


def test_an_unknown_pre_tokenizer_is_named_and_ids_still_work():
    ours = from_keys(model="gpt2", pre="tekken", tokens=["a", "b"], eos_token_id=1)
    assert ours.stop_ids == {1}
    with pytest.raises(UserError, match=r"pre-tokenizer 'tekken'.*prompt_ids"):
        ours.encode("a")
