"""What training writes, in speculators' own loader."""

import json
import sys
from unittest.mock import MagicMock

import pytest
import torch
from safetensors.torch import load_file

from spec import Engine, Fixed
from tests.files import tiny
from tests.support import PAIR, ROOT

pytestmark = pytest.mark.slow

RECIPE = "conversations=40 answer_tokens=24 steps=12 layers=2 head_dim=8 mlp=32 window=12 taps=[1,2] draft_vocab=40"
LIBRARY = ROOT / ".venv" / "speculators"


@pytest.fixture
def load(monkeypatch):
    if not LIBRARY.exists():
        pytest.skip("needs speculators, which `make test-slow` installs")
    monkeypatch.syspath_prepend(LIBRARY)
    for name in ("datasets", "hs_connectors"):  # which only its training data needs
        monkeypatch.setitem(sys.modules, name, MagicMock())
    from speculators import SpeculatorModel, SpeculatorModelConfig

    def loaded(folder):
        config = SpeculatorModelConfig.from_pretrained(folder)
        config.transformer_layer_config._attn_implementation = "eager"
        return SpeculatorModel.from_pretrained(folder, config=config, dtype=torch.float32).eval()

    return loaded


@pytest.fixture
def train(cli, tmp_path):
    def trained(target, *settings):
        (tmp_path / "p.jsonl").write_text("".join(json.dumps({"prompt_ids": [n, 3, 7]}) + "\n" for n in range(40)))
        recipe = (f"train.{setting}" for setting in (*RECIPE.split(), *settings))
        assert cli("task=train", f"target.path={target}", "prompts=p.jsonl", *recipe, "out=o") is None
        export = "task=convert", f"target.path={target}", "drafter.path=o/drafter", "convert.drafter=speculators"
        assert cli(*export, "out=export") is None
        return tmp_path / "export"

    return trained


@torch.no_grad()
def their_drafts(model, target, tokens):
    """Returns the greedy block after the last token, on transformers' hidden states."""
    ids = torch.tensor([tokens + [0] * 2 * model.block_size])
    states = target(ids, output_hidden_states=True).hidden_states
    taps, anchors = torch.cat([states[tap] for tap in model.target_layer_ids], -1), torch.zeros_like(ids)
    anchors[0, len(tokens) - 1] = 1
    hidden, logits, *_ = model._backbone_forward(taps, ids, anchors, states[-1], torch.zeros_like(ids), max_anchors=1)
    drafts = [tokens[-1]]
    for h, row in zip(hidden[0], logits[0], strict=True):
        bias = model.markov_head.block_bias(prev_token_ids=torch.tensor([drafts[-1:]]), hidden_states=h[None, None])
        column = (row + bias[0, 0]).argmax()
        drafts.append(int(column + model.d2t[column]))
    return drafts[1:]


def test_a_dspark_drafts_the_same_there(load, train):
    from transformers import AutoModelForCausalLM

    folder = train(PAIR / "target")
    model, target = load(folder), AutoModelForCausalLM.from_pretrained(PAIR / "target", dtype=torch.float32)
    request = Engine.load(PAIR / "target", folder, policy=Fixed(7), dtype="float32").generate([1, 2], max_new_tokens=48)
    tokens, at = [1, 2, *request.token_ids], 3
    for round in request.rounds:
        assert round.draft == their_drafts(model, target, tokens[:at])[: len(round.draft)]
        at += round.length
    assert at > 40 and len({tuple(round.draft) for round in request.rounds}) > 5


@pytest.mark.parametrize("method", ["dflash2", "eagle3"])
def test_the_other_methods_load_whole(load, train, method):
    folder = train(PAIR / "target", f"method={method}", "steps=2")
    theirs, ours = load(folder).state_dict(), load_file(folder / "model.safetensors")
    torch.testing.assert_close({name: theirs[name] for name in ours}, ours, check_dtype=False)
    borrowed = "embed_tokens.weight", "lm_head.weight", "verifier_lm_head.weight", "verifier_norm.weight"
    assert theirs.keys() <= {*ours, *borrowed} and all(tensor.isfinite().all() for tensor in theirs.values())


def test_a_gguf_targets_drafter_loads(cli, load, train):
    assert cli("task=convert", f"target.path={tiny()}", "out=m.gguf") is None
    model, wanted = (
        load(train("m.gguf", "steps=2")),
        load_file(tiny() / "model.safetensors")["model.embed_tokens.weight"],
    )
    torch.testing.assert_close(model.embed_tokens.weight, wanted.float(), atol=0.02 * wanted.abs().max(), rtol=0)
