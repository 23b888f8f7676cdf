"""task=traffic with traffic.conversations: on a tiny model, and beside mocks of other servers."""

import json
import re
import shlex
import time
from pathlib import Path

import pandas as pd
import pytest

from experiments.report.conversations import their_sentences
from experiments.traffic import conversations
from experiments.traffic.conversations import Trial, Turn
from experiments.traffic.figures import figures_of
from experiments.traffic.first_token import Prefill, prefills_of
from experiments.traffic.recordings import read_recordings
from spec import Engine, Run, UserError
from spec.engine.loop import Loop
from spec.results.format import JOURNAL
from target.state.store import Store
from tests.experiments.test_tune_servers import KEY, LINES, log  # noqa: F401

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": '{"at": "a.py"}'}}]}
TALKS = [
    ["Please copy the rivers of this list: Rhine, Po.", "Rhine, Po.", "And now the lakes?", "None", "Why?", "Because."],
    ["What is in the second drawer of the old desk?", "Pencils", "How many?", "Twelve or so"],
]


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def written(folder, *records):
    (file := folder / "c.jsonl").write_text("\n".join(map(json.dumps, records)))
    return str(file)


@pytest.fixture
def line(llama, tmp_path):
    file = written(tmp_path, *({"messages": chat(*talk)} for talk in TALKS))
    return (
        "task=traffic",
        f"target.path={llama}",
        "drafter=ngram",
        f"traffic.conversations={file}",
        "threads=1",
        "out=o",
    )


def test_the_shipped_conversations_share_an_opening_and_mix_copying_with_new_text():
    def runs(text):
        words = re.findall(r"\w+", text.replace("\\n", " ").replace("\\t", " "))
        return [*zip(words, words[1:], words[2:], words[3:], strict=False)]

    recordings, copied, total = read_recordings("agents"), 0, 0
    (opening,) = {one.turns[0][0][0]["content"] for one in recordings}
    assert len(recordings) == 6 and len(opening) > 2500 and '"name": "edit_file"' in opening
    for recording in recordings:
        history = ""
        for added, reply in recording.turns:
            history += "".join(message["content"] for message in added)
            seen, own = set(runs(history)), runs(reply)
            copied, total, history = copied + sum(run in seen for run in own), total + len(own), history + reply
        assert len(recording.turns) >= 5 and "<tool_response>" in history
    assert 0.15 < copied / total < 0.5


@pytest.mark.parametrize(
    "record, expected",
    [
        ({"messages": chat("a", "b", "c", "d")}, [(["a"], "b"), (["c"], "d")]),
        ({"messages": chat("a", "b", "c"), "system": "s"}, [(["s", "a"], "b"), (["c"], "")]),
        ({"turns": ["a", "c"], "system": "s"}, [(["s", "a"], ""), (["c"], "")]),
        ("a", [(["a"], "")]),
        ({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}, [(["a"], "b")]),
        ({"messages": chat("", "hello", "a", "b")[1:]}, [(["hello", "a"], "b")]),
        ({"messages": [*chat("a", "b"), {"role": "assistant", "content": "c", "reasoning": "t"}]}, [(["a"], "btc")]),
    ],
)
def test_a_recording_is_cut_at_its_replies(tmp_path, record, expected):
    (found,) = read_recordings(written(tmp_path, record))
    assert [([message["content"] for message in added], reply) for added, reply in found.turns] == expected


def test_tools_and_their_results_become_text(tmp_path):
    messages = [*chat("Look."), CALL, {"role": "tool", "content": "x = 1"}, *chat("Go on.", "Done.")]
    (found,) = read_recordings(written(tmp_path, {"messages": messages, "tools": TOOLS}))
    (([first], call), ([second], reply)) = found.turns
    assert '"name": "look"' in first["content"] and first["content"].endswith("Look.") and '"at": "a.py"' in call
    assert (
        second == {"role": "user", "content": "<tool_response>\nx = 1\n</tool_response>\nGo on."} and reply == "Done."
    )


@pytest.mark.parametrize(
    "record, message",
    [
        ({"prompt_ids": [1]}, "line 1 has token ids"),
        ({"prompt": "a", "regex": "b"}, "a constraint"),
        ({"prompt": "a", "tools": TOOLS, "tool_choice": "required"}, "a required call"),
        ({"prompt": "a", "tools": TOOLS * 2}, "line 1: Two tools"),
        ({"messages": [{"role": "system", "content": "s"}]}, "nothing to answer"),
        ({"messages": chat("", "b")[1:]}, "nothing to answer"),
        ({"messages": []}, "holds no conversation"),
    ],
)
def test_what_cannot_be_replayed_is_refused(tmp_path, record, message):
    with pytest.raises(UserError, match=message):
        read_recordings(written(tmp_path, record))


@pytest.mark.slow
@pytest.mark.parametrize(
    "words, message",
    [
        (["traffic.conversations=absent.jsonl"], "absent.jsonl"),
        (["traffic.conversations=null", "traffic.command=llama-server"], "Add traffic.conversations=agents"),
        (["traffic.command=python serve.py --a b,c"], "traffic.command starts no server"),
        (["traffic.command=llama-server", "task=bench"], "it is for task=traffic"),
        (["traffic.command=llama-server", "--multirun"], "may hold a key"),
        (["traffic.clients=[2]"], "has one client"),
        (["prompt=a"], "gives the prompts"),
        (["traffic.conversations=agents"], "No conversation fits"),
    ],
)
def test_a_mistaken_command_leaves_nothing_behind(cli, line, words, message):
    assert message in cli(*line, *words) and not Path("o").exists()


@pytest.mark.slow
def test_every_replay_starts_cold_and_continues_the_models_own_text(cli, line, llama, capsys):
    assert cli(*line, "ignore_eos=true") is None
    summary, table, oracle = Run("o").summary, pd.read_csv("o/table.csv"), Engine.load(llama, None)
    assert summary["identical"] and summary["repeats"] == 3 and summary["sample_unit"] == "replays"
    for talk, one in zip(TALKS, summary["conversations"], strict=True):
        texts = []
        for turn, (said, recorded) in enumerate(zip(talk[::2], talk[1::2], strict=True), 1):
            request = oracle.generate(chat(*texts, said), max_new_tokens=len(recorded), ignore_eos=True)
            texts += said, request.text
            rows = [row for row in summary["turns"] if (row["conversation"], row["turn"]) == (one["name"], turn)]
            found = {(row["prompt_tokens"], row["reply_tokens"], row["reply"]["content"]) for row in rows}
            assert len(rows) == 6 and found == {(len(request.prompt_ids), len(recorded), request.text)}
            (cached,) = {row["cached_tokens"] for row in rows}
            assert cached >= 32 if turn > 1 else cached == 0
            assert {row["new_tokens"] for row in rows if row["arm"] == "spec"} == {len(said) + 2 if turn > 1 else None}
    seconds = table.groupby("arm")["seconds"].sum()
    assert summary["speedup_low"] < summary["speedup"] < summary["speedup_high"]
    assert summary["speedup"] == pytest.approx(seconds["plain"] / seconds["spec"])
    assert (table["first_seconds"] <= table["seconds"]).all() and summary["first_token"]["turns"] == 9
    assert "The text is equal." in capsys.readouterr().out and "first_token.png" in Path("o/report.html").read_text()


@pytest.mark.slow
def test_a_server_that_reads_its_history_again_misses_the_aim(cli, line, monkeypatch):
    """A step is slowed by 3 ms for each token, so that the machine's noise does not decide."""
    verify = Loop._verify

    def slowly(loop, plan):
        time.sleep(0.003 * sum(len(entry.chunk.tokens) for entry in plan.entries))
        return verify(loop, plan)

    monkeypatch.setattr(Loop, "_verify", slowly)
    monkeypatch.setattr(Store, "match_prefix", lambda *_: None)
    assert cli(*line, "repeats=1", "max_new_tokens=2") is None
    summary = Run("o").summary
    found, new = summary["first_token"], sum(len(said) + 2 for talk in TALKS for said in talk[2::2])
    assert found["within_aim"] < found["turns"] == 3 and found["new_tokens"] == new < found["read_tokens"] / 4
    assert found["prefill_seconds"] > 0.003 * new and summary["speedup_low"] is None


@pytest.mark.slow
@pytest.mark.parametrize("own", [[], ["drafter=dspark", "drafter._target_=tests.spec.test_learning.Remembering"]])
def test_a_drafter_that_remembers_gains_nothing_from_a_repeat(cli, line, own):
    assert cli(*line, *own, "policy.k=7", "repeats=2", "ignore_eos=true") is None
    table, summary = pd.read_csv("o/table.csv").query("arm == 'spec'"), Run("o").summary
    first, second = ([*rows["accepted"]] for _, rows in table.groupby("repeat"))
    assert first == second and sum(first) < summary["arms"]["spec"]["reply_tokens"] / 8
    assert summary["drafter_learns"] == bool(own)


@pytest.mark.parametrize("chunk", [5, 16, 128])
def test_only_the_new_tokens_are_timed_and_at_their_position(llama, monkeypatch, chunk):
    engine, ran, verify = Engine.load(llama, None, share_prefixes=True, prefill_chunk=chunk), [], Loop._verify

    def noting(loop, plan):
        ran.extend(entry.chunk.start + n for entry in plan.entries for n in range(len(entry.chunk.tokens)))
        return verify(loop, plan)

    monkeypatch.setattr(Loop, "_verify", noting)
    monkeypatch.setattr("experiments.traffic.first_token.perf_counter", lambda: len(ran))  # a second for each token
    messages = chat(*TALKS[0])
    turns = [([said], reply) for said, reply in zip(messages[::2], messages[1::2], strict=True)]
    assert prefills_of(turns, engine, None) == [(len(said) + 2,) * 2 for said in TALKS[0][2::2]]
    whole = sum(len(text) + 1 for text in TALKS[0][:-1]) + 1
    assert ran[-6:] == [*range(whole - 6, whole)] and engine.scheduler.prefill_chunk == chunk and not engine.running


def test_the_figures_of_known_times():
    def turn(tokens, first, seconds, text="a"):
        return Turn(100, 80, tokens, None, None, first, seconds, {"content": text})

    arms = {"plain": [turn(11, 2, 6), turn(11, 1, 4)], "spec": [turn(11, 2, 3), turn(11, 1, 2)]}
    arms["theirs"] = [turn(11, 4, 9), turn(21, 1, 11, "b")]  # 30 tokens after the first ones, in 15 seconds
    figures = figures_of(["one"], [Trial(arms, [Prefill(10, seconds)]) for seconds in (0.8, 0.75)])
    assert (figures["speedup"], figures["theirs"]["speedup"], figures["arms"]["theirs"]["decode_tps"]) == (2, 4, 2)
    assert figures["identical"] and figures["theirs"]["equal_replies"] == 2
    first = figures["first_token"]
    assert first["within_aim"] == 1 and first["most_over_aim_seconds"] == pytest.approx(0.05)
    said = " ".join(their_sentences(figures | {"server": {"name": "It", "lossy": False}}))
    assert "It wrote 64 tokens, and this engine 44" in said and "would be 3.00x (modelled)" in said


@pytest.mark.slow
def test_turns_that_do_not_fit_are_left_out_and_counted(cli, line, tmp_path, capsys):
    written(tmp_path, {"messages": chat("a" * 300, "b")}, {"messages": chat("a", "b", "c", "d" * 300, "e", "f")})
    assert cli(*line, "repeats=1") is None
    summary = Run("o").summary
    assert summary["skipped_turns"] == 3 and len(summary["turns"]) == 2 and summary["first_token"] is None
    assert "no room for 3 of the turns" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("engine, flags", [("llama-server", "--spec-type ngram-simple,ngram-mod"), ("vllm", "")])
def test_their_server_starts_anew_for_each_replay(cli, line, log, capsys, engine, flags):  # noqa: F811
    command = f"{LINES[engine]} {flags} --api-key {KEY}"
    assert cli(*line, "repeats=2", f"traffic.command={command} --host 0.0.0.0") is None
    summary, launches = Run("o").summary, log("launch")
    assert len(launches) == 4
    for launch, talk in zip(launches, TALKS * 2, strict=True):
        assert launch["launch"][:-1] == [*shlex.split(command)[1:], "--host", "127.0.0.1", "--port"]
        bodies = [entry["body"] for entry in log("post") if entry["pid"] == launch["pid"]][2:]  # after the warm-up
        assert [body["max_tokens"] for body in bodies] == [*map(len, talk[1::2])]
        history = [message["content"] for message in bodies[-1]["messages"]]
        assert history[::2] == talk[::2] and all(re.fullmatch(r"( \d+-\d+)+", own) for own in history[1::2])
        assert not any("cache_prompt" in body for body in bodies)
    theirs = summary["arms"]["theirs"]
    assert summary["theirs"]["speedup"] == pytest.approx(theirs["seconds"] / summary["arms"]["spec"]["seconds"])
    assert theirs["reply_tokens"] == 2 * sum(len(reply) for talk in TALKS for reply in talk[1::2])
    drafted = [one["arms"]["theirs"]["drafted"] for one in summary["conversations"]]
    assert drafted == ([16, 0] if flags else [None, None])  # it copies in one turn, and remembers no earlier replay
    assert "Its text differs from ours in 10 of the replies" in (printed := capsys.readouterr().out)
    assert KEY not in printed and not any(KEY.encode() in file.read_bytes() for file in Path("o").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    "drafter, message",
    [("unloadable", "vocabularies differ"), ("dies", "out of memory"), ("cached", "a cache that outlives it")],
)
def test_a_failure_of_their_server_is_explained(cli, line, log, drafter, message):  # noqa: F811
    command = f"{LINES['llama-server']} --spec-type draft-simple -md {drafter}.gguf --api-key {KEY}"
    error = cli(*line, f"traffic.command={command}")
    assert message in error and "traffic.command" in error and KEY not in error and not Path("o").exists()


@pytest.mark.slow
def test_it_resumes_with_the_replays_that_are_left(cli, line, tmp_path, monkeypatch):
    checks = []

    def interrupting(_):
        checks.append(None)
        if len(checks) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(conversations, "check_kernels", interrupting)
    assert cli(*line, "repeats=1") == 130
    (_, (arms, _)), text = json.loads(Path("o", JOURNAL).read_text().splitlines()[-1]), Path("c.jsonl").read_text()
    Path("c.jsonl").write_text(text.replace("Pencils", "Pens"))
    assert "the conversations have changed" in cli(*line, "repeats=1")
    Path("c.jsonl").write_text(text)
    assert cli(*line, "repeats=1") is None and len(checks) == 3
    first, _ = Run("o").summary["conversations"]
    assert first["arms"]["spec"]["seconds"] == sum(Turn(*turn).seconds for turn in arms["spec"])
