"""task=chat, with its input piped in."""

import io
import os
import re
import signal

import pytest

from spec import Engine, Run
from spec.tasks.chat import GREEN, PLAIN, Conversation

LONG = "Tell me of rivers, and of the seas that they run to."


@pytest.fixture
def chat(cli, llama, monkeypatch, capsys):
    def call(typed, *settings):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        own = "drafter=model", f"drafter.path={llama}", "policy.k=3", "max_new_tokens=21", "ignore_eos=true", "out=a"
        assert cli("task=chat", f"target.path={llama}", *own, *settings) is None
        return Run("a").generations, *capsys.readouterr()

    return call


def test_a_conversation_reuses_its_cache(chat, llama):
    turns, out, err = chat(f"{LONG}\n\nGo\\\non\n/reset\nHi\n/exit\nUnread\n", "chat.system=Be brief.")
    system, plain = {"role": "system", "content": "Be brief."}, Engine.load(llama, None)
    first = [system, {"role": "user", "content": LONG}]
    second = [*first, {"role": "assistant", "content": turns["text"][0]}, {"role": "user", "content": "Go\non"}]
    chats = first, second, [system, {"role": "user", "content": "Hi"}]
    expected = [plain.generate(messages, max_new_tokens=21, ignore_eos=True) for messages in chats]
    assert turns["prompt_ids"].tolist() == [request.prompt_ids for request in expected]
    assert out == "".join(request.text + "\n" for request in expected)
    cached = [int(count) for count in re.findall(r"21 tokens, \d+ t/s, accepted length 4.00, (\d+) of", err)]
    assert len(cached) == 3 and cached[0] == 0 and cached[1] > len(LONG) - 16


def test_drafted_tokens_are_coloured(chat, llama):
    x = Engine.load(llama, None).tokenizer.backend.token_to_id("x")
    _, out, _ = chat("xxxxxxxx", "chat.colour=true", "drafter=ngram", "drafter.path=null", f'logit_bias={{"{x}": 99}}')
    assert out.count("x") == 21 and f"x{GREEN}xxx{PLAIN}x" in out


def test_ctrl_c_stops_the_answer_and_not_the_conversation(chat, monkeypatch):
    def show(self, request, piece, shown=Conversation.show):
        shown(self, request, piece)
        if self.turns == 1 and len(request.rounds) == 2:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(Conversation, "show", show)
    turns, _, err = chat(f"{LONG}\nGo on\n")
    assert turns["finish_reason"].tolist() == ["abort", "length"] and len(turns["token_ids"][0]) == 9
    assert "stopped]" in err and err.count(", 0 of ") == 1


def test_a_full_context_forgets_the_oldest_turns(chat):
    turns, _, err = chat(f"One\nTwo\nThree\n{LONG * 9}\nFour\n", "context=128")
    assert len(turns) == 4 and "turns are forgotten" in err and "Error: " in err and "leaves no room" in err


def test_a_full_chat_forgets_much_at_once_and_so_keeps_its_cache(chat):
    turns, _, err = chat("".join(f"{n}\n" for n in range(60)), "context=256", "max_new_tokens=2", "chat.system=Hm.")
    cached, lengths = [int(count) for count in re.findall(r"(\d+) of \d+ prompt", err)], turns["prompt_ids"].map(len)
    assert len(cached) == 60 and 0 < err.count("forgotten") <= 8 and sum(cached) > 0.7 * lengths.sum()
    assert lengths.max() > 220 and lengths[30:].min() > 100
