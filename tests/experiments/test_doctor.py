"""Faults are planted in sound drafters' files. The doctor must name each, and its override must restore the pair."""

import json
import shlex

import pytest
import torch
from safetensors.torch import load_file

from drafter.dspark.load import SHIPPED
from spec import Engine, Run
from spec.prompts.files import BUNDLED
from target.text.tokenizer import Tokenizer
from tests.support import GOLDEN, PAIR, RELEASES, altered

pytestmark = pytest.mark.slow

ZLAB = GOLDEN / "e2e_zlab"
SPECULATORS = ZLAB / "as_speculators"


def doctor(cli, target, drafter, *arguments, out="o"):
    problem = cli("task=doctor", f"target.path={target}", f"drafter.path={drafter}", *arguments, f"out={out}")
    return problem, Run(out).summary


def neighbours(folder):
    """Each head's rotary pairs made neighbours, as an interleaved model's trainer would leave them."""
    tensors = load_file(folder / "model.safetensors")
    order = torch.arange(12).view(2, 6).T.flatten()
    rotary = (name for name in tensors if name.split(".")[-2] in ("q_proj", "k_proj", "q_norm", "k_norm"))
    return {name: tensors[name].unflatten(0, (-1, 12))[:, order].flatten(0, 1).contiguous() for name in rotary}


def reduced(folder, d2t):
    """Without token 0, so that no offset equals its id."""
    tensors = load_file(folder / "model.safetensors")
    head = {name: tensors[name][1:].contiguous() for name in ("lm_head.weight", "markov_head.markov_w2.weight")}
    return head | {"d2t": d2t, "t2d": torch.arange(48) > 0}


def with_an_outlier(folder):
    """The same function in floats, with one column of the head so large that Q4_0 keeps no other."""
    tensors, scale = load_file(folder / "model.safetensors"), torch.tensor([1e3] + [1] * 31)
    return {"norm.weight": tensors["norm.weight"] / scale, "lm_head.weight": tensors["lm_head.weight"] * scale}


FAULTS = {
    "slot layout": (SPECULATORS, {"sample_from_anchor": True}, None, "sample_from_anchor"),
    "embedding scale": (ZLAB, {"input_embedding_scale": 1000.0}, None, "input_embedding_scale"),
    "rotary layout": (ZLAB, {}, neighbours(ZLAB), "rope_interleave"),
    "rotary base": (ZLAB, {"rope_parameters": {"rope_type": "default", "rope_theta": 8e6}}, None, "rope_theta"),
    "ids for offsets": (PAIR, {"draft_vocab_size": 47}, reduced(PAIR, torch.arange(1, 48)), "d2t"),
    "an empty map": (PAIR, {"draft_vocab_size": 47}, reduced(PAIR, torch.zeros(47).long()), "d2t"),
    "quantization": (PAIR, {}, with_an_outlier(PAIR), "quant"),
    "another head": (PAIR, {}, {"lm_head.weight": torch.eye(48, 32)}, "borrow"),
}


@pytest.mark.parametrize("target, drafter", [(PAIR, PAIR), (ZLAB, ZLAB), (ZLAB, SPECULATORS)])
def test_sound_pairs_pass(cli, target, drafter):
    problem, summary = doctor(cli, target / "target", drafter)
    assert problem is None and summary["sound"] and len(summary["tried"]) > 8


@pytest.mark.parametrize("fault", FAULTS)
def test_pitfalls_15_to_20_are_named(cli, tmp_path, capsys, fault):
    source, config, tensors, key = FAULTS[fault]
    target = (PAIR if source == PAIR else ZLAB) / "target"
    drafter = altered(source, tmp_path / "drafter", config, tensors)
    problem, summary = doctor(cli, target, drafter, *["drafter.quant=q4_0"] * (key == "quant"))
    assert problem and [found["key"] for found in summary["faults"]] == [key]
    override = summary["faults"][0]["override"]
    assert override in capsys.readouterr().out
    common = f"target.path={target}", "prompt_ids=[3,1,4]", "policy=fixed", "max_new_tokens=100"
    assert cli(*common, f"drafter.path={drafter}", *shlex.split(override), "out=fixed") is None
    assert cli(*common, f"drafter.path={source}", "out=sound") is None
    assert Run("fixed").summary["accepted_length"] == pytest.approx(Run("sound").summary["accepted_length"], rel=0.1)


def test_a_useless_drafter_is_not_passed(cli, tmp_path, capsys):
    blind = altered(ZLAB, tmp_path / "blind", tensors={"norm.weight": torch.zeros(32)})
    problem, summary = doctor(cli, ZLAB / "target", blind)
    assert problem and not summary["sound"] and "no known correction" in capsys.readouterr().out


def examined(cli, target, *arguments):
    problem = cli("task=doctor", f"target.path={target}", "ignore_eos=true", *arguments, "out=o")
    return problem, Run("o").summary


def test_lookup_is_explained_with_the_figures_of_a_real_run(cli, capsys):
    """No drafter is named, as in the command that a benchmark's verdict gives."""
    line = "prompt_ids=[3,1,4]", "max_new_tokens=100"
    problem, summary = examined(cli, PAIR / "target", *line)
    said = capsys.readouterr().out
    assert problem is None and summary["sound"] and summary["drafter"]["name"] == "n-gram"
    assert cli(f"target.path={PAIR / 'target'}", *line, "ignore_eos=true", "policy=fixed", "out=run") is None
    rounds = Run("run").rounds
    assert summary["accepted_length"] == pytest.approx(rounds["length"].mean())
    assert f"drafts in {(rounds['drafted'] > 0).mean():.0%} of {len(rounds)} rounds" in said
    assert f"task=adapt target.path={PAIR / 'target'}" in said


@pytest.mark.parametrize("kind", ["model", "mix"])
def test_a_sound_small_model_passes(cli, kind):
    problem, summary = examined(cli, PAIR / "target", f"drafter={kind}", f"drafter.path={PAIR / 'target'}")
    assert problem is None and summary["drafter"]["name"] == "small model" and summary["accepted_length"] > 4


def test_a_small_model_that_packing_ruins_is_named(cli, tmp_path):
    tensors, scale = load_file(PAIR / "target" / "model.safetensors"), torch.tensor([1e3] + [1] * 31)
    outlier = {"model.norm.weight": tensors["model.norm.weight"] / scale}
    small = altered(
        PAIR / "target", tmp_path / "s", tensors=outlier | {"lm_head.weight": tensors["lm_head.weight"] * scale}
    )
    problem, summary = examined(cli, PAIR / "target", "drafter=model", f"drafter.path={small}", "drafter.quant=q4_0")
    assert problem and [fault["override"] for fault in summary["faults"]] == ["drafter.quant=none"]
    assert summary["accepted_length"] < 1.25 and summary["corrected_length"] > 4


def test_an_untrained_mtp_layer_is_called_poor(cli, capsys):
    problem, summary = examined(cli, RELEASES / "qwen3_5" / "hf", "prompt_ids=[3,1,4]", "max_new_tokens=70")
    assert "not sound" in problem and summary["drafter"]["name"] == "MTP" and "fine-tuned" in capsys.readouterr().out


KNOWING = """
from spec import Drafter, Proposal

class Knowing(Drafter):
    def __init__(self, text, shift):
        self.block, self.text, self.shift = 3, text, shift

    def propose(self, texts, k):
        return [Proposal(self.text[len(text.tokens) + self.shift :][:k]) for text in texts]
"""


@pytest.mark.parametrize("shift, words", [(0, "is sound"), (-1, "one position early"), (1, "one position late")])
def test_a_plugin_whose_drafts_are_a_position_off_is_told_so(cli, tmp_path, monkeypatch, capsys, shift, words):
    (tmp_path / "knowing.py").write_text(KNOWING)
    monkeypatch.syspath_prepend(tmp_path)
    text = Engine.load(PAIR / "target", None).generate([3], max_new_tokens=80, ignore_eos=True).tokens
    own = "drafter._target_=knowing.Knowing", f"drafter.options.text={text}", f"drafter.options.shift={shift}"
    problem, summary = examined(cli, PAIR / "target", *own, "prompt_ids=[3]", "max_new_tokens=80")
    assert bool(problem) == bool(shift) and summary["shift"] == shift and words in capsys.readouterr().out


@pytest.mark.parametrize(
    "line, message",
    [
        ("drafter=none", "Drop drafter=none"),
        ("drafter=dspark", "No drafter is known"),
        ("drafter=ngram prompt_ids=[1] max_new_tokens=9", "too short"),
    ],
)
def test_what_cannot_be_examined_is_refused(cli, tmp_path, line, message):
    assert message in cli("task=doctor", f"target.path={PAIR / 'target'}", *line.split(), "out=o")
    assert not (tmp_path / "o").exists()


@pytest.mark.hub
@pytest.mark.parametrize("fault", [None, "tap offset", "template"])
def test_pitfall_16_and_the_template_on_the_shipped_drafter(cli, tmp_path, smollm2, fault):
    """The golden drafters hardly read their taps, and have no template."""
    taps = json.loads((SHIPPED / "config.json").read_text())["aux_hidden_state_layer_ids"]
    shifted = {"aux_hidden_state_layer_ids": [tap + (fault == "tap offset") for tap in taps]}
    (tmp_path / "p.jsonl").write_text(
        "".join(BUNDLED.read_text().splitlines(True)[:: 1 if fault == "tap offset" else 4])
    )
    thought = "{% if enable_thinking is not false %}" + "\u0e02\u0e2d\u0e07" * 8 + "{% endif %}"
    (tmp_path / "t.jinja").write_text(Tokenizer(smollm2).source + thought * (fault == "template"))
    options = "prompts=p.jsonl", "target.quant=q8_0", "target.template=t.jinja", "ignore_eos=true"
    problem, summary = doctor(cli, smollm2, altered(SHIPPED, tmp_path / "d", shifted), "drafter.quant=q8_0", *options)
    listed = ",".join(map(str, taps))
    expected = {
        None: [],
        "tap offset": [f"'drafter.aux_hidden_state_layer_ids=[{listed}]'"],
        "template": ["thinking=false"],
    }
    assert [found["override"] for found in summary["faults"]] == expected[fault] and bool(problem) == bool(fault)
