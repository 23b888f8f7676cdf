"""GGUF and SpecForge drafters against the formats that upstream outputs confirm, and drafters that must be refused."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from drafter.dspark.load import inspect
from spec import Engine, Run, UserError
from target.checkpoint.hf import Checkpoint
from target.checkpoint.weight import Weight
from target.models.load import open_checkpoint
from tests.files import altered_gguf, as_dflash, as_gguf, packed
from tests.support import GOLDEN, PAIR, altered, fixed_engine

PROMPT = [1, 2, 3, 4]


def drafts(target, drafter, **options):
    return [
        round.draft for round in fixed_engine(target, drafter, **options).generate(PROMPT, max_new_tokens=30).rounds
    ]


@pytest.mark.parametrize(
    "case", ["deepspec_vanilla", "speculators_legacy", "speculators_sliding", "speculators_dflash"]
)
def test_a_gguf_drafter_reads_as_its_source(tmp_path, case):
    source, converted = Checkpoint(GOLDEN / case), open_checkpoint(as_dflash(GOLDEN / case, tmp_path / "d.gguf"))
    ours, theirs = inspect(converted), inspect(source)
    assert ours.eps == pytest.approx(theirs.eps)
    assert (
        replace(ours, format=theirs.format, eps=theirs.eps, mapping="offsets", target_depth=theirs.target_depth)
        == theirs
    )
    assert all(torch.equal(converted[name].float(), source[name].float()) for name in source if "." in name)


def test_a_gguf_drafter_drafts_as_its_source(tmp_path):
    path = as_dflash(PAIR, tmp_path / "d.gguf")
    bare = altered_gguf(path, tmp_path / "bare.gguf", tensors=dict.fromkeys(["token_embd.weight", "output.weight"]))
    assert drafts(PAIR / "target", path) == drafts(PAIR / "target", bare) == drafts(PAIR / "target", PAIR)


def test_a_ggufs_vocabulary_map_holds_ids(tmp_path):
    tensors, ids = load_file(PAIR / "model.safetensors"), torch.arange(3, 48, 2)
    config = json.loads((PAIR / "config.json").read_text())
    reduced = {name: tensors[name][ids] for name in ("lm_head.weight", "markov_head.markov_w2.weight")}
    reduced |= {"d2t": ids - torch.arange(len(ids)), "t2d": torch.isin(torch.arange(config["vocab_size"]), ids)}
    folder = altered(PAIR, tmp_path / "reduced", {"draft_vocab_size": len(ids)}, reduced)
    found = drafts(PAIR / "target", path := as_dflash(folder, tmp_path / "d.gguf"))
    assert found == drafts(PAIR / "target", folder) and {token for draft in found for token in draft} <= set(
        ids.tolist()
    )
    with pytest.raises(UserError, match="distinct target ids"):
        drafts(PAIR / "target", altered_gguf(path, tmp_path / "bad.gguf", tensors={"d2t": packed(ids * 2, "I64")}))


def test_specforge_drafts_as_deepspec(tmp_path):
    config = json.loads((PAIR / "config.json").read_text())
    moved = (
        "mask_token_id target_layer_ids markov_rank markov_head_type enable_confidence_head confidence_head_with_markov"
    )
    nested = {key: config[key] for key in moved.split()} | {"projector_type": "dspark"}
    ends = dict.fromkeys(["embed_tokens.weight", "lm_head.weight"])
    folder = altered(PAIR, tmp_path / "d", dict.fromkeys(moved.split()) | {"dflash_config": nested}, ends)
    assert drafts(PAIR / "target", folder) == drafts(PAIR / "target", PAIR)


@pytest.mark.parametrize("quant", ["none", "q8_0", "q4_0"])
def test_pitfall_20_a_packed_drafter_borrows_from_a_quantized_target(cli, tmp_path, quant):
    from transformers import AutoModelForCausalLM

    floats = as_gguf(AutoModelForCausalLM.from_pretrained(PAIR / "target"), tmp_path / "floats.gguf")
    stored = open_checkpoint(floats)
    ends = {stored.stored_name(n): packed(stored[n], "Q5_1") for n in ("model.embed_tokens.weight", "lm_head.weight")}
    target = altered_gguf(floats, tmp_path / "target.gguf", tensors=ends)
    wrong = {name: torch.zeros(48, 32) for name in ("embed_tokens.weight", "lm_head.weight")}
    options = (
        f"drafter.path={altered(PAIR, tmp_path / 'd', tensors=wrong)}",
        f"drafter.quant={quant}",
        "drafter.borrow=true",
    )
    assert (
        cli(
            "task=bench",
            "policy=fixed",
            f"target.path={target}",
            *options,
            f"prompt_ids={PROMPT}",
            "repeats=1",
            "out=o",
        )
        is None
    )
    summary, whole = Run(tmp_path / "o").summary, fixed_engine(PAIR / "target", PAIR).bench([PROMPT], repeats=1)
    assert summary["identical"] and summary["accepted_length"] > 0.7 * whole["accepted_length"] > 1.5


def test_a_reduced_head_keeps_the_targets_blocks():
    blocks = packed(torch.randn(9, 64), "Q4_0")
    head = Weight(blocks.data.reshape(-1), 0, "q4_0", (9, 64))
    rows = head.gather(torch.tensor([7, 2]).numpy())
    assert rows.kind == "q4_0" and torch.equal(rows.read(), head.read()[[7, 2]])


@pytest.mark.parametrize(
    "config, message",
    [
        ({"architectures": ["Gemma4DSparkModel"]}, "Gemma4DSparkModel has another backbone"),
        ({"architectures": ["Glm5DSparkForCausalLM"]}, "Glm5DSparkForCausalLM has another backbone"),
        ({"architectures": ["Glm5_2DSparkModel"]}, "Glm5_2DSparkModel has another backbone"),
        ({"architectures": ["DFlashLagunaForCausalLM"]}, "DFlashLagunaForCausalLM has another backbone"),
        ({"dspark_block_size": 5, "target_layer_ids": None}, "DeepSeek-V4's built-in drafter"),
        ({"kv_lora_rank": 512}, "latent attention"),
        ({"speculators_model_type": "xpress"}, "'xpress', which is not supported"),
        ({"dflash_config": {"projector_type": "domino"}}, "'domino', which is not supported"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4}}, "'dynamic', which is not supported"),
        ({"dflash_config": {"output_multiplier": 0.5}}, "'output_multiplier' is 0.5"),
        ({"final_logit_softcapping": 30}, "'final_logit_softcapping' is 30"),
    ],
)
def test_other_backbones_are_refused(tmp_path, config, message):
    with pytest.raises(UserError, match=message):
        fixed_engine(PAIR / "target", altered(PAIR, tmp_path / "drafter", config))


def test_other_ggufs_are_refused(tmp_path):
    path = as_dflash(PAIR, tmp_path / "d.gguf")
    for key, value in (
        (".logit_scale", 2.0),
        (".hidden_activation", "gelu"),
        (".attention.rope_pattern", [True, False]),
        (".rope.dimension_sections", [2, 2, 2, 0]),
    ):
        with pytest.raises(UserError, match=f"'dflash{key}' is"):
            fixed_engine(PAIR / "target", altered_gguf(path, tmp_path / f"{key}.gguf", {key: value}))
    with pytest.raises(UserError, match="a drafter for DeepSeek V4"):
        fixed_engine(PAIR / "target", altered_gguf(path, tmp_path / "v4.gguf", {".hyper_connection.count": 4}))
    with pytest.raises(UserError, match="a drafter, not a target"):
        Engine.load(path, None)
