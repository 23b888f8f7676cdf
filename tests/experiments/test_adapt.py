"""task=adapt, on tiny drafters that were trained upstream."""

import errno
import json
import random
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from drafter.adapt import regression, store
from drafter.adapt.tokens import Translation
from drafter.settings import DrafterSettings
from drafter.train.trainer import Trainer
from experiments.tasks import adapt
from spec import Engine, Fixed, Run, Tree
from target.kernels.ops import Kernels
from target.text.tokenizer import Tokenizer
from tests.serving import COMPLETIONS, in_process
from tests.spec.server.test_saved_prefixes import once
from tests.support import PAIR, altered, methods

LETTERS = [*"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789+-*/=<>()[]{}.,:;_#$%&@^~|"]
SOURCES = {"DSpark": PAIR, "DFlash": PAIR.with_name("e2e_zlab"), "DFlash2": methods("e2e_dflash2")}
SOURCES |= {"DSpine": methods("e2e_dspine"), "EAGLE-3": methods("e2e_eagle3_deepspec")}
SHORT = "train.conversations=40", "train.answer_tokens=32", "train.precision=f32", "train.batch=4"


def add_tokenizer(folder, pieces, merges=(), template=None):
    backend = Backend(models.BPE({piece: n for n, piece in enumerate(pieces)}, [*merges]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return folder


def twins(source, folder):
    """The source's target, and the same function at twice the width, with its channels and its ids shuffled.

    So the source's own accepted length is the truth for the second, which also has three tokens more.
    """
    config, tensors = json.loads((source / "config.json").read_text()), load_file(source / "model.safetensors")
    hidden, vocab, generator = config["hidden_size"], config["vocab_size"], torch.Generator().manual_seed(0)
    channels, ids = torch.randperm(2 * hidden, generator=generator) % hidden, torch.randperm(vocab, generator=generator)
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
    for name, tensor in tensors.items():
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            rows = torch.cat([tensor[ids], tensor.mean(0).expand(3, -1)])
            tensors[name] = rows[:, channels] / (2 if "lm_head" in name else 1)
        elif name.endswith(("o_proj.weight", "down_proj.weight", "layernorm.weight", "model.norm.weight")):
            tensors[name] = tensor[channels]
        elif tensor.ndim == 2:
            tensors[name] = tensor[:, channels] / 2
    sizes = {"hidden_size": 2 * hidden, "vocab_size": vocab + 3, "tie_word_embeddings": False}
    save_file(
        {name: t.contiguous() for name, t in tensors.items()},
        altered(source, folder / "new", sizes) / "model.safetensors",
    )
    old = add_tokenizer(shutil.copytree(source, folder / "old"), LETTERS[:vocab])
    return old, add_tokenizer(folder / "new", [*(LETTERS[n] for n in ids), "!", "?", "ab"])


def texts(count, seed):
    rng = random.Random(seed)
    return ["".join(rng.choices(LETTERS[:40], k=4)) for _ in range(count)]


def length_of(engine):
    """The accepted length on prompts that adapting has not seen, with the baseline's text."""
    figures = engine.bench(texts(12, seed=1), repeats=1, max_new_tokens=32, ignore_eos=True)
    assert figures["identical"]
    return figures["accepted_length"]


def without_context(drafter, folder):
    return altered(drafter, folder, {}, {"fc.weight": load_file(drafter / "model.safetensors")["fc.weight"] * 0})


@pytest.fixture
def pair(tmp_path):
    """Returns the old target, the new one, and the command that carries this source from one to the other."""
    (tmp_path / "p.txt").write_text("\n".join(texts(40, seed=0)))

    def pair(source=PAIR):
        old, new = twins(source / "target", tmp_path)
        line = "task=adapt", f"target.path={new}", f"adapt.source={source}", "prompts=p.txt", *SHORT, "out=o"
        return old, new, (*line, f"adapt.source_target={old}")

    return pair


@pytest.mark.slow
@pytest.mark.parametrize("kind", SOURCES)
def test_a_regression_carries_a_drafter_to_another_width_and_tokenizer(cli, pair, tmp_path, kind):
    old, new, line = pair(SOURCES[kind])
    assert cli(*line, "train.steps=1", "train.lr=0") is None and Run("o").summary["regressed"]
    engine = Engine.load(new, policy=Fixed(3))
    assert engine.drafter.name == kind and engine.drafter.config.hidden < engine.sizes.hidden
    own = length_of(Engine.load(old, SOURCES[kind], policy=Fixed(3)))
    control = length_of(Engine.load(new, without_context(tmp_path / "o" / "drafter", tmp_path / "c"), policy=Fixed(3)))
    assert length_of(engine) - control > 0.8 * (own - control) > 0.1


@pytest.mark.slow
def test_distillation_carries_one_to_a_glm(cli, pair, glm, tmp_path):
    *_, line = pair()
    assert cli(*line, f"target.path={glm}", "train.steps=60", "train.lr=0.02", "train.conversations=80") is None
    control = length_of(Engine.load(glm, without_context(tmp_path / "o" / "drafter", tmp_path / "c"), policy=Fixed(3)))
    assert length_of(Engine.load(glm, policy=Fixed(3))) > control


@pytest.mark.slow
def test_without_its_own_target_a_source_starts_from_a_guess(cli, pair, tmp_path, capsys):
    old, new, line = pair()
    source = shutil.copytree(PAIR, tmp_path / "source", ignore=shutil.ignore_patterns("target"))
    assert "no tokenizer. Name its own target" in cli(*line[:-1], "train.steps=1")
    shutil.copy(old / "tokenizer.json", source)
    assert cli(*line[:-1], f"adapt.source={source}", "train.steps=1", "train.lr=0") is None
    assert "from a guess" in capsys.readouterr().out
    control = length_of(Engine.load(new, without_context(tmp_path / "o" / "drafter", tmp_path / "c"), policy=Fixed(3)))
    assert length_of(Engine.load(new, policy=Fixed(3))) > 1.1 * control


@pytest.mark.slow
def test_the_result_is_an_ordinary_drafter_that_its_target_finds(cli, pair, tmp_path, caplog):
    old, new, line = pair()
    run = f"target.path={new}", "prompt=abc", "max_new_tokens=12"
    asked = "task=bench", "drafter=dspark"
    assert cli(*run, "out=lookup") is None and Run("lookup").summary["drafter"]["name"] == "n-gram"
    assert f"task=adapt target.path={new}" in caplog.text and "task=adapt" in cli(*asked, *run)
    assert cli(*line, "train.steps=2") is None and str(tmp_path) not in (tmp_path / "o/drafter/config.json").read_text()
    shutil.rmtree(tmp_path / "o")
    assert cli(*run, "policy=fixed", "out=found") is None and "that task=adapt made" in caplog.text
    assert Run("found").summary["accepted_length"] > 1
    assert "No drafter is known" in cli(*asked, f"target.path={old}")
    assert "not this target's" not in caplog.text

    sampling = {"max_new_tokens": 20, "temperature": 0.8, "seed": 1}
    plain, engine = Engine.load(new, None).generate("abc", **sampling), Engine.load(new, policy=Tree(nodes=6))
    assert engine.generate("abc", **sampling).tokens == plain.tokens and engine.drafter.cache_pools()
    with in_process(engine) as client:
        body = {"model": "new", "prompt": "abc", "max_tokens": 20, "temperature": 0.8, "seed": 1}
        assert client(COMPLETIONS, body)[1]["choices"][0]["text"] == plain.text
    assert cli("task=plan", run[0], "out=plan") is None
    assert Run("plan").summary["devices"][0]["bytes"]["drafter weights"] > 0
    assert cli("task=doctor", run[0], "prompts=p.txt", "max_new_tokens=8", "out=doctor") is None
    (kept,) = store.store_folder().iterdir()
    assert (
        cli("task=train", run[0], f"train.start={kept}", "prompts=p.txt", *SHORT, "train.steps=2", "out=refit") is None
    )
    assert length_of(Engine.load(new, tmp_path / "refit" / "drafter", policy=Fixed(3))) > 1.2
    assert "another width" in cli("task=convert", run[0], "convert.drafter=q8_0", "out=gguf")
    assert cli("task=convert", run[0], "convert.drafter=speculators", "out=export") is None


@pytest.mark.slow
def test_a_saved_prefix_holds_an_adapted_drafters_rows(cli, pair, tmp_path, monkeypatch):
    monkeypatch.setattr("target.state.disk.LEAST_TOKENS", 32)
    _, new, line = pair()
    assert cli(*line, "train.steps=1") is None
    first, again = (once(tmp_path / "prefixes", (new, DrafterSettings())) for _ in range(2))
    assert (first[0], again[0]) == (0, 96) and again[1] == first[1]


@pytest.mark.slow
def test_the_main_job_makes_a_drafter_once_and_never_from_its_own_prompts(cli, pair, monkeypatch):
    old, new, _ = pair()
    made, run = [], adapt.run
    monkeypatch.setattr(adapt, "USUAL", adapt.USUAL | {"answer_tokens": 16, "conversations": 12, "domains": ["math"]})
    monkeypatch.setattr(
        adapt, "run", lambda settings, *rest, **more: made.append(settings) or run(settings, *rest, **more)
    )
    monkeypatch.setattr("experiments.tasks.sweep.write_report", lambda *_: None)
    line = "+experiment=glm_dspark", f"target.path={new}", "prompt=abc", "max_new_tokens=8", "repeats=1", "policy.k=3"
    for out in "ab":
        assert (
            cli(*line, f"adapt.source={PAIR}", f"adapt.source_target={old}", "adapt.minutes=0.01", f"out={out}") is None
        )
        assert Run(out).summary["drafter"]["name"] == "DSpark" and Run(out).summary["identical"]
    assert [settings.prompt for settings in made] == [None] and len([*store.store_folder().rglob("*.safetensors")]) == 1


def test_more_steps_never_leave_a_worse_drafter(cli, pair):
    assert cli(*pair()[2], "train.steps=12", "train.lr=3") is None
    summary = Run("o").summary
    assert (summary["step"], summary["kept_step"]) == (12, 0)
    assert summary["accepted_length"] == summary["before"]["accepted_length"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "owner, name, call",
    [(adapt, "save_tensors", 1), (adapt, "save_tensors", 2), (Trainer, "save_state", 2), (shutil, "copytree", 1)],
)
def test_a_full_disk_loses_nothing(cli, pair, tmp_path, monkeypatch, owner, name, call):
    line, calls, work = (*pair()[2], "train.steps=4"), [], getattr(owner, name)
    assert cli(*line, "out=whole") is None
    (earlier,) = store.store_folder().iterdir()

    def failing(*arguments):
        calls.append(name)
        if len(calls) == call:
            raise OSError(errno.ENOSPC, "No space left on device")
        return work(*arguments)

    monkeypatch.setattr(owner, name, failing)
    assert "No space left" in cli(*line) and (earlier / "model.safetensors").exists()
    assert cli(*line) is None
    resumed, whole = (load_file(folder / "model.safetensors") for folder in (earlier, tmp_path / "whole" / "drafter"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@pytest.mark.slow
def test_what_cannot_be_carried_is_refused_before_any_work(cli, pair, llama, tmp_path):
    old, _, line = pair()
    assert "has no tokenizer" in cli(*line, f"target.path={PAIR / 'target'}")
    assert "cannot be carried" in cli(*line, f"adapt.source={llama}")
    assert "adapt.source" in cli(*line, "adapt.source=./absent")
    assert "trained for another target" in cli(*line, f"adapt.source_target={llama}")
    assert "borrows its" in cli(*line[:-1], f"adapt.source={SOURCES['DFlash']}")
    assert "adapt.minutes" in cli(*line, "train.minutes=1")
    add_tokenizer(old, [f"{letter}{letter}{letter}" for letter in LETTERS[:48]])
    assert "has only 0 of this target's tokens" in cli(*line)
    assert not (tmp_path / "o").exists() and not store.store_folder().exists()


def test_paired_positions_have_read_the_same_text(tmp_path):
    def tokenizer(name, merges, template):
        pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
        return Tokenizer(add_tokenizer(tmp_path / name, pieces, merges, template)), len(pieces)

    old, old_vocab = tokenizer("old", [("a", "b"), ("ab", "c"), ("Ġ", "c")], "<<{{ messages[0].content }}>")
    new, vocab = tokenizer(
        "new", [("b", "c"), ("c", "a"), ("Ã", "©"), *(("x", n) for n in "0123")], "[{{ messages[0].content }}]]]"
    )
    translation, rng = Translation(old, old_vocab, new, vocab), random.Random(0)
    for _ in range(50):
        words, answer = ("".join(rng.choices("abc é", k=20)).strip() for _ in range(2))
        prompt = new.chat(words)
        tokens, pairs = translation.paired(ours := prompt + new.encode(answer), len(prompt), None)
        assert old.decode(tokens) == f"<<{words}>{answer}" and len(pairs) > 10
        for theirs, at in pairs:
            read = b"".join(map(old.bytes_of, tokens[: theirs + 1])), b"".join(map(new.bytes_of, ours[: at + 1]))
            assert read[0].translate(None, b"<>") == read[1].translate(None, b"[]")


@pytest.mark.parametrize("rows, features", [(50, 20), (20, 50)])
def test_ridge_is_the_least_squares_solution_in_pieces(monkeypatch, rows, features):
    monkeypatch.setattr(regression, "PIECE", 7)
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(rows, features)) * rng.uniform(0.1, 100, features), rng.normal(size=(rows, 3))
    penalty = np.diag(np.sqrt(0.5 * features * (x**2).mean(0)))
    wanted = np.linalg.lstsq(np.vstack([x, penalty]), np.vstack([y, np.zeros((features, 3))]), rcond=None)[0].T
    found = regression.ridge(torch.tensor(x).float(), torch.tensor(y).float(), 0.5, Kernels())
    np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("keeps_size", [False, True])
def test_an_unshrunk_ridge_finds_the_map_that_a_ridge_shrinks(keeps_size):
    """The rows' sizes vary sevenfold, and one output hangs on a faint direction of the inputs."""
    generator = torch.Generator().manual_seed(0)
    causes, sizes = torch.randn(20000, 2, generator=generator), torch.rand(20000, 1, generator=generator).mul(2).exp()
    x = causes @ torch.tensor([[1.0, 1.0], [0.2, -0.2]]) * sizes
    y = causes * sizes if keeps_size else torch.nn.functional.normalize(causes)

    def cosine(weights):
        return float(torch.cosine_similarity(x @ weights.T, y).mean())

    unshrunk = regression.unshrunk_ridge(x.clone(), y.clone(), 5000, keeps_size, Kernels())
    assert cosine(unshrunk) > 0.95 and cosine(regression.ridge(x.clone(), y, 5000, Kernels())) < 0.9
    assert not keeps_size or float((x @ unshrunk.T - y).norm() / y.norm()) < 0.02
