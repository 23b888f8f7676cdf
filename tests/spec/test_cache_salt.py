"""Requests of different salts share nothing that is kept between requests."""

import random

import pytest

from spec import Engine, Fixed, Sampling, UserError
from spec.reply.guide import Grammar
from tests.deepseek import tiny_v4
from tests.spec.test_tap_buffer import Switched
from tests.support import PAIR, slow

SALTS = None, "a", "b", "\ud800"


@pytest.mark.parametrize("cache", ["pages", "held taps", slow("recent pages")])
def test_a_prefix_is_shared_only_within_a_salt(cache):
    pair = (tiny_v4(), "dspark") if cache == "recent pages" else (PAIR / "target", PAIR)
    length, shared = (140, 128) if cache == "recent pages" else (70, 64)
    policy = Switched(2) if cache == "held taps" else Fixed(2)
    engine = Engine.load(*pair, policy=policy, share_prefixes=True, context=256)
    prompt = random.Random(0).choices(range(48), k=length)
    requests = [engine.generate(prompt, max_new_tokens=4, cache_salt=salt) for salt in SALTS * 2]
    assert [request.shared for request in requests] == [0] * len(SALTS) + [shared] * len(SALTS)
    assert len({tuple(request.token_ids) for request in requests}) == 1


def test_a_request_waits_only_for_a_like_prompt_of_its_own_salt():
    engine = Engine.load(PAIR / "target", None, share_prefixes=True)
    first, same, other = (engine.add([*range(40)], Sampling(cache_salt=salt)) for salt in "aab")
    assert engine.step() == [first, other] and [*engine.waiting] == [same]


def test_a_grammar_is_compiled_once_for_each_salt(llama, monkeypatch):
    def counted(self, *arguments, compile=Grammar.__init__):
        compiled.append(self)
        compile(self, *arguments)

    compiled, engine = [], Engine.load(llama, None)
    monkeypatch.setattr(Grammar, "__init__", counted)
    for salt in SALTS * 2:
        assert engine.generate("Hi", regex="salt", cache_salt=salt).text == "salt"
    assert len(compiled) == len(SALTS)


@pytest.mark.parametrize("salt", ["", 7, b"a"])
def test_a_salt_is_text(salt):
    with pytest.raises(UserError, match="cache_salt"):
        Sampling(cache_salt=salt)
