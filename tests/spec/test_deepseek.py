"""DeepSeek V4 in the loop: its drafters, rollback, shared prefixes, offloading and chat."""

import contextlib
import json
import random
import re

import pytest
import torch

from drafter.base import Text
from drafter.settings import DrafterSettings
from spec import Drafter, Engine, Fixed, Proposal, Run, Sampling, Tree, UserError
from spec.prompts.chat import Chat
from target.models.load import open_checkpoint, read_tokenizer
from target.step.batch import Chunk
from tests.deepseek import copy_of, golden, tiny_v4
from tests.files import altered_gguf, read_gguf, write_gguf
from tests.serving import in_process
from tests.spec.server.test_chat import Puppet, both_ways
from tests.spec.server.test_saved_prefixes import once
from tests.support import fixed_engine, shared, slow

pytestmark = pytest.mark.slow

EOS, DSML = "<\uff5cend\u2581of\u2581sentence\uff5c>", "\uff5cDSML\uff5c"
SCHEMA = {
    "properties": {"city": {"type": "string", "maxLength": 6}, "days": {"enum": [1, 2, None, "2"]}},
    "required": ["city", "days"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": True}}]


@pytest.fixture(scope="module")
def preview(tmp_path_factory):
    return copy_of(tmp_path_factory.mktemp("v4") / "preview", "mtp")


@pytest.fixture(scope="module")
def plain():
    return Engine.load(tiny_v4(), None, context=1024)


def pair(weights, kind, preview, path=None, **options):
    target = tiny_v4("v4-tiny.gguf") if weights == "gguf" else preview if kind == "mtp" else tiny_v4()
    path = path or (tiny_v4(f"v4-tiny-{kind}.gguf") if weights == "gguf" else None)
    return Engine.load(
        target, kind, drafter_path=path, policy=Fixed(4 if kind == "mtp" else 5), context=1024, **options
    )


def distributions(engine, tokens):
    """The drafter's greedy block after these tokens, and the logits that it came from."""
    drafter, pages, seen = engine.drafter, list(range(32)), []
    drafter.allocate(len(pages))
    taps = engine.target.hidden_states(tokens[:-1], drafter.taps, 100).flatten(1)
    drafter.observe([Chunk(tokens[:-1], 0, pages)], taps, tokens[1:])
    draft = drafter.draft
    drafter.draft = lambda *inputs: seen.append(draft(*inputs)) or seen[0]
    (proposal,) = drafter.propose([Text(tokens, pages, Sampling())], drafter.block)
    return proposal, torch.cat([getattr(link, "logits", link) for link in seen[0][1]])


@pytest.mark.parametrize("weights", ["hf", "gguf"])
def test_golden_dspark(weights, preview):
    (cases, tensors), engine = golden(), pair(weights, "dspark", preview, dtype="float32")
    texts = {name: engine.generate(prompt["ids"], max_new_tokens=48) for name, prompt in cases["prompts"].items()}
    for name, text in texts.items():
        rounds = cases["dspark"][weights][name]["rounds"]
        assert text.token_ids == cases["weights"][weights][name]["transformers"]
        assert [(r.draft, r.accepted) for r in text.rounds[: len(rounds)]] == [
            (r["drafts"], r["accepted"]) for r in rounds
        ]
        for round, expected in zip((rounds[0], rounds[-1]), tensors[f"{weights}.{name}.dspark_logits"], strict=True):
            proposal, logits = distributions(engine, text.tokens[: round["n"] + 1])
            torch.testing.assert_close(logits, expected, atol=5e-4, rtol=0)
            assert proposal.confidences == pytest.approx(torch.tensor(round["confidence_logits"]).sigmoid(), abs=1e-4)


@pytest.mark.parametrize("weights", ["hf", "gguf"])
def test_golden_mtp(weights, preview):
    (cases, tensors), engine = golden(), pair(weights, "mtp", preview, dtype="float32")
    texts = {name: engine.generate(prompt["ids"], max_new_tokens=12) for name, prompt in cases["prompts"].items()}
    for name, text in texts.items():
        assert text.token_ids == cases["weights"][weights][name]["transformers"][:12]
        assert text.rounds[0].draft == cases["mtp"][weights][name]["deepseek"]
        _, logits = distributions(engine, text.tokens[: len(text.prompt_ids) + 1])
        torch.testing.assert_close(logits, tensors[f"{weights}.{name}.mtp_logits"], atol=5e-4, rtol=0)


def as_ds4(kind, path):
    """llama.cpp's file, under ds4's names and keys."""
    tensors, last = {}, "mtp.2" if kind == "dspark" else "mtp.0"
    names = {
        **{r"blk\.5\.(nextn\.)?(shared_head_)?": "mtp.0.", r"blk\.": "mtp.", "fc": "mtp.0.main_proj"},
        **{"enc.output_norm": "mtp.0.main_norm", "output_norm": f"{last}.norm", "output_hc": f"{last}.hc_head"},
        **{"conf_proj": f"{last}.confidence_head.proj", "markov": f"{last}.markov_head.markov"},
    }
    for name, tensor in read_gguf(tiny_v4(f"v4-tiny-{kind}.gguf"))[2].items():
        if "eh_proj" in name:
            halves = tensor.data.reshape(256, 2, -1).swapaxes(0, 1)
            tensors |= {
                f"mtp.0.{p}_proj.weight": tensor._replace(shape=(256, 256), data=h)
                for p, h in zip("eh", halves, strict=True)
            }
        elif pattern := next((pattern for pattern in names if re.match(pattern, name)), None):
            tensors[re.sub(pattern, names[pattern], name, count=1)] = tensor
    keys = {"dspark.block_size": 5, "dspark.noise_token_id": 314, "dspark.target_layer_ids": [2, 3, 4]}
    return write_gguf(path, f"deepseek4-{kind}", keys if kind == "dspark" else {}, tensors)


@pytest.mark.parametrize("kind", ["dspark", "mtp"])
def test_ds4s_drafter_files(kind, tmp_path, preview):
    cases, _ = golden()
    engine = pair("gguf", kind, preview, as_ds4(kind, tmp_path / "d.gguf"), dtype="float32")
    expected = cases[kind]["gguf"]["crossing"]
    draft = engine.generate(cases["prompts"]["crossing"]["ids"], max_new_tokens=9).rounds[0].draft
    assert draft == (expected["rounds"][0]["drafts"] if kind == "dspark" else expected["deepseek"])


class Erring(Drafter):
    """Knows each text, and goes wrong at a random draft."""

    def __init__(self, texts, block, rng):
        self.texts, self.block, self.rng = texts, block, rng

    def propose(self, texts, k):
        return [self._draft(text.tokens, k, self.rng.randint(0, k)) for text in texts]

    def _draft(self, tokens, k, right):
        whole = next(text for text in self.texts if text[: len(tokens)] == tokens)
        return Proposal([token ^ (n >= right) for n, token in enumerate((whole[len(tokens) :] + [0] * k)[:k])])


def run_all(engine, prompts, count):
    """Returns the finished requests, and whether any was preempted."""
    requests = [engine.add(prompt, Sampling(max_new_tokens=count, ignore_eos=True, logprobs=0)) for prompt in prompts]
    preempted = False
    while not all(request.finish_reason for request in requests):
        engine.step()
        preempted |= any(request.token_ids for request in engine.waiting)
    return requests, preempted


@pytest.fixture(scope="module")
def texts(plain):
    """Prompts that end near the window, a block of 128 and the next, some with the same start."""
    rng = random.Random(0)
    start = [rng.randrange(320) for _ in range(140)]
    prompts = [[rng.randrange(320) for _ in range(size)] for size in (2, 13, 42, 45, 121)]
    prompts += [start + [rng.randrange(320) for _ in range(size)] for size in (1, 40, 110)]
    return run_all(plain, prompts, 90)[0]


@pytest.mark.parametrize("k", [1, slow(2), slow(3), slow(4), 5, slow(6), slow(7), slow(8), slow(32)])
def test_wrong_drafts_never_change_the_text(plain, texts, k):
    rng = random.Random(k)
    drafter, order = Erring([text.tokens for text in texts], k, rng), rng.sample(texts[:2] + texts[4:], 6)
    chunk = [37, 5, 128, 128, 37, 128, 37, 128][k % 8]  # with small chunks and long rounds, no two run side by side
    options = {"prefill_chunk": chunk, "batch_size": 4, "share_prefixes": k % 2 == 1}
    engine = Engine(plain.target, plain.tokenizer, drafter, Fixed(k), context=400, cache_tokens=1, **options)
    order = [*texts[2:4] * 2, *order]  # four that are admitted with a block each, and all outgrow it
    found, preempted = run_all(engine, [text.prompt_ids for text in order], 90)
    assert preempted or k > 8  # a longer block leaves too little room to admit that many
    assert [(one.token_ids, one.logprobs) for one in found] == [(text.token_ids, text.logprobs) for text in order]
    assert {round.accepted for one in found for round in one.rounds} >= {0, min(k, 8)}


@pytest.mark.parametrize("kind", ["dspark", "mtp"])
def test_preemption_and_neighbours_change_no_draft(kind, preview, texts):
    alone, crowded = pair("hf", kind, preview), pair("hf", kind, preview, prefill_chunk=50, share_prefixes=True)
    crowded = Engine(
        crowded.target,
        crowded.tokenizer,
        crowded.drafter,
        crowded.policy,
        context=250,
        cache_tokens=384,
        share_prefixes=True,
    )
    chosen = [texts[2], texts[3], texts[1]]
    found, preempted = run_all(crowded, [text.prompt_ids for text in chosen], 90)
    assert preempted and [one.token_ids for one in found] == [text.token_ids for text in chosen]
    assert [r.draft for r in found[0].rounds] == [
        r.draft for r in run_all(alone, [chosen[0].prompt_ids], 90)[0][0].rounds
    ]


@pytest.mark.parametrize("kind", ["dspark", "mtp"])
def test_a_prefix_is_shared_at_the_end_of_a_block(kind, preview):
    rng, fresh = random.Random(1), pair("hf", kind, preview)
    engine = pair("hf", kind, preview, share_prefixes=True, batch_size=1, prefill_chunk=48)
    system, first, second, third = ([rng.randrange(320) for _ in range(size)] for size in (270, 140, 10, 200))

    def shared_by(prompt, count=8):
        ours, theirs = (run_all(one, [prompt], count)[0][0] for one in (engine, fresh))
        assert ours.logprobs == theirs.logprobs and [r.draft for r in ours.rounds] == [r.draft for r in theirs.rounds]
        return ours

    assert shared_by(system + first).shared == 0
    answered = shared_by(system + first, 120)
    assert answered.shared == 384 and shared_by(answered.tokens + second).shared == 512
    assert shared_by(system + third).shared in (0, 256)  # the rows where they part are kept from now on
    assert shared_by(system + second).shared == 256


def test_a_paused_drafter_catches_up_past_the_window(preview, texts, monkeypatch):
    engine, text = pair("hf", "dspark", preview, batch_size=1, prefill_chunk=16), texts[4]
    request, take = engine.add(text.prompt_ids, Sampling(max_new_tokens=9)), engine.tap_buffer.take
    monkeypatch.setattr(engine.tap_buffer, "take", lambda *given: take(*given[:3], paused=True))
    while not request.finish_reason:
        engine.step()
    monkeypatch.undo()
    assert [r.draft for r in request.rounds] == [
        r.draft for r in engine.generate(text.prompt_ids, max_new_tokens=9).rounds
    ]


def test_the_cache_has_no_full_row_for_each_token(plain):
    short, long = (
        Engine(plain.target, plain.tokenizer, context=size, batch_size=1).cache.layers for size in (1024, 2048)
    )
    grown = sum(
        b.nbytes - a.nbytes for one, other in zip(short, long, strict=True) for a, b in zip(one, other, strict=True)
    )
    assert grown == 2 * (2 * 256 * (96 + 64) + 8 * 96)


@pytest.mark.parametrize("options", [[], ["target.repack=false"]])
def test_experts_from_disk(cli, options):
    line = f"target.path={tiny_v4()}", "prompt=Hi", "max_new_tokens=12", "policy=fixed", *options
    assert cli(*line, "out=whole") is None and cli(*line, "offload.cache_gib=0.0004", "out=cached") is None
    whole, cached = Run("whole"), Run("cached")
    assert whole.generations.token_ids[0] == cached.generations.token_ids[0]
    assert cached.summary["target"]["expert_cache"]["foreseen"] > 0


def test_a_forecast_finds_the_drafter_in_any_of_its_files(cli):
    file = f"target.path={tiny_v4('v4-tiny.gguf')}"
    lines = [f"target.path={tiny_v4()}"], [file], [file, f"drafter.path={tiny_v4('v4-tiny-dspark.gguf')}"]
    for n, line in enumerate(lines):
        assert cli("task=predict", "hardware=h200", *line, f"out={n}") is None
        assert len(Run(str(n)).summary["by_k"]) == 5 and "own DSpark, 3 layers" in Run(str(n)).summary["assumptions"][2]
    assert cli("task=predict", "hardware=h200", file, f"drafter.path={tiny_v4('v4-tiny-mtp.gguf')}", "out=mtp") is None
    assert "MTP: one layer" in Run("mtp").summary["assumptions"][2]


def test_a_damaged_config_runs_or_is_refused(tmp_path):
    rng, folder = random.Random(0), copy_of(tmp_path / "m")
    config = json.loads((folder / "config.json").read_text())
    for key in config:
        value = rng.choice([None, 0, -1, 3, 10**12, 0.5, "x", [], [1], {}, True])
        (folder / "config.json").write_text(json.dumps(config | {key: value}))
        with contextlib.suppress(UserError):
            assert fixed_engine(folder, context=64, batch_size=1).generate([0, 35], max_new_tokens=2).token_ids


@pytest.mark.parametrize("kind", ["dspark", "mtp"])
def test_its_own_drafters_grow_trees(kind, preview, texts):
    engine = pair("hf", kind, preview)
    engine.policy = Tree(nodes=20)
    found, _ = run_all(engine, [text.prompt_ids for text in texts], 90)
    assert [one.logprobs for one in found] == [text.logprobs for text in texts]
    assert any(round.accepted and round.depth < len(round.draft) for one in found for round in one.rounds)


@pytest.mark.parametrize("kind", ["dspark", "mtp"])
def test_a_saved_prefix_keeps_the_text_and_the_drafts(kind, preview, tmp_path):
    models = preview if kind == "mtp" else tiny_v4(), DrafterSettings(kind)
    prompt = random.Random(2).choices(range(320), k=400)
    shared, expected = once(tmp_path, models, prompt=prompt, context=512)
    assert shared == 0 and once(tmp_path, models, prompt=prompt, context=512) == (384, expected)


def test_the_doctor_finds_the_taps_of_its_own_dspark(cli, tmp_path):
    line = "task=doctor", "prompt=Hi", "max_new_tokens=150", "ignore_eos=true"
    cli(*line, f"target.path={tiny_v4()}", "out=sound")
    cli(*line, f"target.path={copy_of(tmp_path / 'm', dspark_target_layer_ids=[1, 2, 3])}", "out=shifted")
    sound, shifted = Run("sound").summary, Run("shifted").summary
    lengths = {one["override"]: one["accepted_length"] for one in shifted["tried"]}
    assert lengths["'drafter.aux_hidden_state_layer_ids=[3,4,5]'"] == sound["accepted_length"] > 1


def test_a_drafter_of_another_release_or_kind(tmp_path, preview):
    def refusal(target, kind, path=None):
        with pytest.raises(UserError) as raised:
            fixed_engine(target, kind, drafter_path=path)
        return str(raised.value)

    file, dspark, mtp = (tiny_v4(f"v4-tiny{part}.gguf") for part in ("", "-dspark", "-mtp"))
    assert re.search("preview.*drafter=mtp", refusal(preview, "dspark")) and "drafter=dspark" in refusal(
        tiny_v4(), "mtp"
    )
    assert "Set drafter.path" in refusal(file, "dspark")
    assert "MTP" in fixed_engine(file, drafter_path=mtp).drafter.name
    later = altered_gguf(dspark, tmp_path / "later.gguf", {"general.version": "0813"})
    assert all(
        "another release" in refusal(target, "dspark", path) for target, path in ((file, later), (preview, dspark))
    )
    assert "taps" in refusal(
        file, "dspark", altered_gguf(dspark, tmp_path / "deep.gguf", {".target_layers": [41, 42, 43]})
    )
    assert fixed_engine(file, "dspark", drafter_path=tiny_v4()).generate([0, 35], max_new_tokens=3).rounds


@pytest.mark.parametrize("name", ["hf", "v4-tiny.gguf", "preview"])
def test_the_chat_cases(name, preview):
    tokenizer = read_tokenizer(open_checkpoint(preview if name == "preview" else tiny_v4(name)))
    cases = json.loads(shared("golden/deepseek-v4/chat-cases.json").read_text())
    for case in cases:
        expected = case.get("prompt_preview", case["prompt"]) if name == "preview" else case["prompt"]
        variables = {
            "enable_thinking": case["thinking_mode"] == "thinking",
            "reasoning_effort": case["reasoning_effort"],
        }
        messages = [{key: value for key, value in one.items() if key != "tools"} for one in case["messages"]]
        for chat in (
            Chat(messages, case["messages"][0].get("tools", ()), variables=variables),
            Chat(case["messages"], variables=variables),
        ):
            assert chat.encode(tokenizer)[0] == tokenizer.encode(expected)
    assert len(cases) == 12
    assert tokenizer.chat(f"{EOS}</think>{DSML}", thinking=False).count(tokenizer.encode("</think>")[0]) == 1
    assert not {1, *tokenizer.encode(DSML)} & set(tokenizer.chat(f"{EOS}<{DSML}tool_calls>"))


def invoke(name, **arguments):
    lines = [
        f'<{DSML}parameter name="{key}" string="{json.dumps(isinstance(value, str))}">'
        f"{value if isinstance(value, str) else json.dumps(value)}</{DSML}parameter>"
        for key, value in arguments.items()
    ]
    return "\n".join([f'<{DSML}invoke name="{name}">', "\n".join(lines), f"</{DSML}invoke>"])


def test_thinking_and_calls_in_the_server():
    calls = [("weather", {"city": " 12 <b>", "days": [2, {"a": None}]}), ("time", {})]
    block = "\n".join(
        [f"<{DSML}tool_calls>", *(invoke(name, **given) for name, given in calls), f"</{DSML}tool_calls>"]
    )
    asked = {
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [{"type": "function", "function": {"name": "weather"}}],
    }
    engine = Puppet.load(tiny_v4(), "dspark")
    engine.target.label = "glm"  # which `both_ways` asks for
    with in_process(engine) as client:
        engine.script = f"Hm.</think>Wait.\n\n{block}{EOS}"
        found, message = both_ways(client, reasoning_effort="max", **asked)
        assert found == ("Hm.", "Wait.", calls, "tool_calls") and "Beyond maximum" in engine.prompt
        assert both_ways(client, parallel_tool_calls=False, **asked)[0][2] == calls[:1]
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": call.function.name} for call in message.tool_calls
        ]
        asked["messages"] += [message.model_dump(exclude_none=True), *results[::-1]]
        written, engine.script = engine.script, f"So.</think>Rain.{EOS}"
        assert both_ways(client, **asked)[0] == ("So.", "Rain.", [], "stop")
        assert f"<think>{written}" in engine.prompt and "weather</tool_result>\n\n<tool_result>time" in engine.prompt


@pytest.mark.parametrize("seed", range(4))
def test_a_required_call_follows_its_schema(plain, seed):
    options = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 1, "seed": seed}
    request = Engine(plain.target, plain.tokenizer).generate(
        "Hi", thinking=False, tools=TOOLS, max_new_tokens=400, **options
    )
    (call,) = request.message["tool_calls"]
    arguments = json.loads(call["function"]["arguments"])
    assert len(arguments["city"]) <= 6 and arguments["days"] in [1, 2, None, "2"]
    assert request.text.startswith(
        f'\n\n<{DSML}tool_calls>\n<{DSML}invoke name="weather">\n<{DSML}parameter name="city" string="true">'
    )


def test_the_main_job(cli, tmp_path):
    line = "+experiment=glm_dspark", f"target.path={tiny_v4()}", "prompt=Hi", "repeats=1", "max_new_tokens=12"
    assert cli(*line, "out=o") is None
    assert Run("o").summary["identical"] and (tmp_path / "o" / "speedup.png").exists()
