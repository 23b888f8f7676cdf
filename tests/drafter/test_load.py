import logging

import pytest
import torch
from safetensors.torch import load_file

from drafter.dspark.config import AttentionMask
from drafter.dspark.load import SHIPPED, inspect
from spec import Engine, Fixed, Threshold, UserError
from target.checkpoint.hf import Checkpoint
from tests.support import GOLDEN, PAIR, altered, fixed_engine


def test_loading_says_what_it_found(caplog):
    with caplog.at_level(logging.INFO, "drafter"):
        fixed_engine(GOLDEN / "e2e_zlab/target", GOLDEN / "e2e_zlab")
    for fact in (
        "DFlash in the z-lab format",
        "taps [2, 4]",
        "fill-in layout with 5 drafts",
        "lm_head from the target",
    ):
        assert fact in caplog.text


@pytest.mark.parametrize(
    "config, tensors, message",
    [
        ({}, {"fc.weight": None}, "missing: fc.weight"),
        ({}, {"layers.0.self_attn.sinks": torch.ones(4)}, "unused: layers.0.self_attn.sinks"),
        ({"markov_rank": 8}, {}, "misshapen: markov_head.markov_w1"),
        ({"markov_head_type": "lstm"}, {}, "'lstm', which is not supported"),
        ({"model_type": "gemma4"}, {}, "'gemma4', which is not supported"),
        ({"is_neox_style": False}, {}, "is_neox_style"),
        ({"mask_token_id": 48}, {}, "mask_token_id"),
        ({"target_layer_ids": [0, 2, 6]}, {}, "another target: it taps layer 7"),
        ({"num_target_layers": 36}, {}, "another target: its target's layer count is 36"),
    ],
)
def test_a_wrong_drafter_is_named(tmp_path, config, tensors, message):
    with pytest.raises(UserError, match=message):
        fixed_engine(PAIR / "target", altered(PAIR, tmp_path / "drafter", config, tensors))


def test_a_drafter_for_another_target(llama, tmp_path, caplog):
    with pytest.raises(
        UserError, match="another target: its hidden size is 32, and the target's is 64; its vocabulary"
    ):
        fixed_engine(llama, PAIR)
    with pytest.raises(UserError, match="not a DSpark, DFlash or EAGLE-3 drafter"):
        fixed_engine(llama, llama)
    with pytest.raises(UserError, match="No drafter is known"):
        fixed_engine(llama, "dspark")
    fixed_engine(
        PAIR / "target", altered(PAIR, tmp_path / "drafter", tensors={"embed_tokens.weight": torch.randn(48, 32)})
    )
    assert "embedding is not this target's" in caplog.text


def test_a_vocabulary_map_of_ids_is_refused(tmp_path):
    source = GOLDEN / "speculators_legacy"
    ids = load_file(source / "model.safetensors")["t2d"].nonzero()[:, 0].contiguous()
    with pytest.raises(UserError, match="offsets"):
        inspect(Checkpoint(altered(source, tmp_path / "drafter", tensors={"d2t": ids})))


def test_z_lab_defaults_and_sliding_layers(tmp_path):
    config = {"dflash_config": {"mask_token_id": 47, "block_size": 4}, "num_target_layers": 36}
    config |= {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 5}
    found = inspect(Checkpoint(altered(GOLDEN / "e2e_zlab", tmp_path / "drafter", config)))
    assert (found.taps, found.block, found.masks[1]) == ((2, 34), 3, AttentionMask())
    assert [found.masks[0].attention_range(20, slot, 4) for slot in (0, 2)] == [(16, 21), (18, 23)]


def test_pitfall_22_k_past_the_trained_block():
    with pytest.raises(UserError, match=r"policy.k=8 is past the drafter's trained block. Use at most policy.k=7"):
        Engine.load(PAIR / "target", PAIR, policy=Fixed(8))
    whole, short = (Engine.load(PAIR / "target", PAIR, policy=Fixed(k)).generate([1, 2, 3]) for k in (7, 3))
    assert short.rounds[0].draft == whole.rounds[0].draft[:3] and short.tokens == whole.tokens


def test_a_threshold_needs_confidences():
    with pytest.raises(UserError, match="confidence head"):
        Engine.load(GOLDEN / "e2e_zlab/target", GOLDEN / "e2e_zlab", policy=Threshold(threshold=0.5))


def test_the_shipped_drafter_is_a_small_dspark():
    config = inspect(Checkpoint(SHIPPED))
    assert (config.format, len(config.masks), config.block, config.confidence) == ("speculators", 5, 7, True)
    assert sum(file.stat().st_size for file in SHIPPED.iterdir()) <= 25_000_000


@pytest.mark.slow
@pytest.mark.hub
def test_an_exported_drafter_drafts_the_same(cli, smollm2):
    assert cli("task=convert", "target=smollm2", "convert.drafter=f32", "out=d.gguf") is None
    engines = (Engine.load("smollm2", path, drafter_quant="q8_0", policy=Fixed(7)) for path in ("dspark", "d.gguf"))
    shipped, exported = ([r.draft for r in e.generate("Name a river.", max_new_tokens=12).rounds] for e in engines)
    assert shipped == exported
    assert "never overwritten" in cli("task=convert", "target=smollm2", "convert.drafter=f32", "out=d.gguf")


def test_pitfall_19_other_padding_is_refused_by_name(tmp_path):
    """drafter=model takes it. A DSpark drafter is trained on one target's own head."""
    embedding = load_file(PAIR / "target" / "model.safetensors")["model.embed_tokens.weight"]
    padded = {name: torch.cat([embedding, embedding[:16]]) for name in ("model.embed_tokens.weight", "lm_head.weight")}
    with pytest.raises(UserError, match="its vocabulary is 48, and the target's is 64"):
        fixed_engine(altered(PAIR / "target", tmp_path / "target", {"vocab_size": 64}, padded), PAIR)
