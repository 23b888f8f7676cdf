"""Each key that another program acts on is followed, refused or named in a warning."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer, Qwen3RotaryEmbedding, apply_rotary_pos_emb

from drafter.base import Text
from drafter.dspark.config import AttentionMask
from drafter.dspark.drafter import DSpark
from drafter.dspark.export import export_gguf
from drafter.dspark.formats import read_json_config
from drafter.dspark.load import DSparkSpec, inspect
from spec import Sampling, UserError
from target.checkpoint.config import Config
from target.checkpoint.hf import Checkpoint
from target.kernels.loader import Loader
from target.kernels.select import select_kernels
from target.models.load import open_checkpoint, read_architecture
from target.step.batch import Chunk
from target.text.tokenizer import Tokenizer
from tests.files import altered_gguf, as_dflash, packed, read_gguf
from tests.support import GOLDEN, LLAMA3, PAIR, altered, fixed_engine

Z_LAB, SPECULATORS = GOLDEN / "e2e_zlab", GOLDEN / "speculators_sliding"
MIXED = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 4}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
ANCHOR, FEATURES = 7, torch.randn(13, 64, generator=torch.Generator().manual_seed(0))


def merged(source, changes):
    values = json.loads((source / "config.json").read_text())
    nested = {key: values[key] | new for key, new in changes.items() if key.endswith("_config") and key in values}
    return values | changes | nested


def read(source, changes):
    return read_json_config(Config(merged(source, changes), source))


def our_hidden(checkpoint):
    ends = dict.fromkeys(["embed_tokens.weight", "lm_head.weight"], embedding())
    drafter = DSpark(inspect(checkpoint), Loader(ends | checkpoint.weights, select_kernels("auto", exact=True)))
    drafter.allocate(2)
    draft, outputs = drafter.draft, []
    drafter.draft = lambda *inputs: outputs.append(draft(*inputs)) or outputs[-1]
    drafter.observe([Chunk([0] * len(FEATURES), 0, [1, 0])], FEATURES, [])
    drafter.propose([Text([0] * len(FEATURES) + [ANCHOR], [1, 0], Sampling())], drafter.block)
    return outputs[-1][0][0]


def embedding():
    return load_file(Z_LAB / "target" / "model.safetensors")["model.embed_tokens.weight"]


@torch.no_grad()
def their_hidden(changes, causal):
    """z-lab's block, from transformers' own layers and RoPE, with an explicit mask."""
    config, weights = Qwen3Config(**merged(Z_LAB, changes)), load_file(Z_LAB / "model.safetensors")

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], config.rms_norm_eps)

    context, x = norm(FEATURES @ weights["fc.weight"].T, "hidden_norm"), embedding()[[ANCHOR] + [47] * 5]
    positions = torch.arange(len(context) + len(x))
    angles, distance = Qwen3RotaryEmbedding(config)(x, positions[None]), positions[:, None] - positions
    for n, kind in enumerate(config.layer_types):
        layer = Qwen3DecoderLayer(config, n)
        layer.load_state_dict({name: weights[f"layers.{n}.{name}"] for name in layer.state_dict()})
        rows, at = torch.cat([context, layer.input_layernorm(x)]), layer.self_attn
        q, k, v = (p(rows).view(1, len(rows), -1, 12).transpose(1, 2) for p in (at.q_proj, at.k_proj, at.v_proj))
        q, k = apply_rotary_pos_emb(at.q_norm(q), at.k_norm(k), *angles)
        seen = distance >= 0 if causal[n] else torch.ones_like(distance).bool()
        if kind == "sliding_attention":
            seen &= distance.abs() < config.sliding_window
        attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
        x = x + at.o_proj(attended[0].transpose(0, 1).flatten(1)[len(context) :])
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    return norm(x, "norm")


@pytest.mark.parametrize(
    "changes, causal",
    [
        (MIXED, [True, False]),
        (MIXED | {"is_causal": False}, [False, False]),
        (MIXED | {"is_causal": True}, [True, True]),
        ({"dflash_config": {"causal": True}}, [True, True]),
        (MIXED | {"is_causal": False, "dflash_config": {"causal": True}}, [False, False]),
        (MIXED | {"layer_types": None, "max_window_layers": 1}, [False, True]),
        ({"rope_parameters": YARN}, [False, False]),
        ({"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}}, [False, False]),
    ],
)
def test_masks_and_rope_are_z_labs(tmp_path, changes, causal):
    ours = our_hidden(Checkpoint(altered(Z_LAB, tmp_path / "d", merged(Z_LAB, changes))))
    torch.testing.assert_close(ours, their_hidden(changes, causal), atol=1e-4, rtol=0)


@pytest.mark.parametrize("source", [Z_LAB, PAIR, SPECULATORS])
@pytest.mark.parametrize("section", ["", "dflash_config", "dspark_config", "transformer_layer_config"])
def test_a_key_counts_in_any_format_and_section(source, section):
    def with_key(key, value):
        return read(source, {section: {key: value}} if section else {key: value})

    for causal in (False, True):
        assert {mask.causal for mask in with_key("is_causal", causal).masks} == {causal}
    if source != SPECULATORS or not section:  # whose own key is at the top level, and overrules the others
        assert all(with_key("sample_from_anchor", first).anchor_first == first for first in (False, True))
    refused = {"use_gemma_norm": True, "clip_mlp_output": 9, "use_aux_hidden_state": False, "attention_modes": ["mla"]}
    for key, value in (refused | {"add_swa_attention_sink_bias": True, "conv_kernel_size": 2}).items():
        with pytest.raises(UserError, match=f"'{key}' is"):
            with_key(key, value)


@pytest.mark.parametrize(
    "source, changes, field, value",
    [
        (PAIR, {"dspark_bonus_anchor": True}, "anchor_first", False),
        (PAIR, {"mask_token_id": None, "dspark_noise_token_id": 3}, "mask_token", 3),
        (PAIR, {"dflash_config": {}}, "anchor_first", True),
        (Z_LAB, {"dflash_config": {"target_layer_ids": None}, "eagle_aux_hidden_state_layer_ids": [1]}, "taps", (1,)),
        (GOLDEN / "deepspec_dflash", {"architectures": ["DFlashDraftModel"]}, "anchor_first", False),
    ],
)
def test_other_spellings_are_read(caplog, source, changes, field, value):
    assert getattr(read(source, changes), field) == value and not caplog.text


@pytest.mark.parametrize(
    "source, changes, named, window",
    [
        (Z_LAB, MIXED | {"use_sliding_window": None}, "'use_sliding_window'", None),
        (Z_LAB, MIXED | {"dflash_config": {"swa_window_size": 9}}, "'dflash_config.swa_window_size' and", 9),
        (Z_LAB, {"eagle_aux_hidden_state_layer_ids": [1, 3]}, "'eagle_aux_hidden_state_layer_ids' disagree", None),
        (Z_LAB, {"block_size": 4, "dflash_config": {"block_size": 5}}, "'block_size' disagree", None),
        (Z_LAB, {"rope_theta": 5.0}, "'rope_theta'", None),
        (PAIR, {"dspark_draft_topk": 4}, "'dspark_draft_topk'", None),
        (PAIR, {"is_causal": True}, "'is_causal'", None),
        (SPECULATORS, {"sliding_window_non_causal": None}, "'sliding_window_non_causal' is missing", 12),
        (SPECULATORS, {"sample_from_anchor": None}, "'speculative_tokens' is 8", 12),
        (SPECULATORS, {"transformer_layer_config": {"model_type": "llama", "use_sliding_window": None}}, "'use_", 12),
    ],
)
def test_a_key_on_which_readers_differ_is_named(caplog, source, changes, named, window):
    assert read(source, changes).masks[0].window == window and named in caplog.text


def test_upstreams_own_files_get_no_warning(caplog):
    assert all(inspect(Checkpoint(file.parent)).block for file in GOLDEN.glob("*/case.safetensors"))
    assert not caplog.text


def test_what_a_folder_should_hold_is_checked(tmp_path, caplog):
    with pytest.raises(UserError, match=r"'has_own_lm_head' is true, but lm_head\.weight is missing"):
        inspect(Checkpoint(altered(Z_LAB, tmp_path / "headless", {"has_own_lm_head": True})))
    (altered(PAIR, tmp_path / "d", {"has_embed_tokens": False}) / "mask_embedding.pt").touch()
    inspect(Checkpoint(tmp_path / "d"))
    assert "'has_embed_tokens' is false" in caplog.text and "mask_embedding.pt is a pickle" in caplog.text


@pytest.mark.parametrize(
    "keys, mask",
    [
        ({}, AttentionMask(12, causal=True)),
        ({"general.type": "model"}, AttentionMask(12, causal=False, trailing=True)),
        ({".attention.causal": True}, AttentionMask(12, causal=True, trailing=True)),
        ({".attention.causal": False}, AttentionMask(12, causal=False, trailing=True)),
    ],
)
def test_a_ggufs_masks_are_llama_cpps_unless_it_is_an_old_one_of_ours(tmp_path, keys, mask):
    keys = keys | {".attention.sliding_window_pattern": [True, True, False]}
    path = altered_gguf(as_dflash(SPECULATORS, tmp_path / "d.gguf"), tmp_path / "changed.gguf", keys)
    full = AttentionMask(causal=keys.get(".attention.causal", False))
    assert inspect(open_checkpoint(path)).masks == (mask, mask, full)


@pytest.fixture
def export(tmp_path, monkeypatch):
    """Exports z-lab's drafter with some changes. Its target has no tokenizer, so the tokens are made up."""
    target, tokenizer = Checkpoint(Z_LAB / "target"), Tokenizer(Z_LAB / "target")
    monkeypatch.setattr("drafter.dspark.export.as_metadata", lambda _, size: {"tokenizer.ggml.tokens": ["a"] * size})

    def write(changes):
        drafter = Checkpoint(altered(Z_LAB, tmp_path / "d", merged(Z_LAB, changes)))
        spec = DSparkSpec.read(drafter, target, read_architecture(target))
        export_gguf(spec, tokenizer, "f32", tmp_path / "d.gguf", 1)
        return tmp_path / "d.gguf"

    return write


@pytest.mark.parametrize("causal", [False, True])
def test_an_export_states_its_masks_and_keeps_its_rope(export, causal):
    changes = MIXED | {"sliding_window": 7, "is_causal": causal, "rope_parameters": YARN}
    path = export(changes)
    assert read_gguf(path)[1][".attention.causal"] is causal
    torch.testing.assert_close(
        our_hidden(open_checkpoint(path)), their_hidden(changes, [causal] * 2), atol=1e-4, rtol=0
    )


def test_masks_that_llama_cpp_would_read_otherwise_are_not_exported(export):
    with pytest.raises(UserError, match="causal layers beside others that are not"):
        export(MIXED)


def test_a_drafter_that_is_not_finite_is_named(llama, tmp_path):
    name = "layers.1.mlp.up_proj.weight"
    broken = load_file(PAIR / "model.safetensors")[name].index_fill(0, torch.tensor([5]), torch.nan)
    with pytest.raises(UserError, match=f"{name} holds a NaN"):
        fixed_engine(PAIR / "target", altered(PAIR, tmp_path / "d", tensors={name: broken}), drafter_quant="q8_0")
    blocks = packed(torch.ones_like(broken), "Q8_0")
    blocks.data[3, :2] = 0, 0x7C
    path = altered_gguf(as_dflash(PAIR, tmp_path / "d.gguf"), tmp_path / "e.gguf", {}, {"blk.1.ffn_up.weight": blocks})
    with pytest.raises(UserError, match=r"blk\.1\.ffn_up\.weight holds a NaN"):
        fixed_engine(PAIR / "target", path)
    small = altered(llama, tmp_path / "small", tensors={"model.norm.weight": torch.full([64], torch.inf)})
    with pytest.raises(UserError, match=r"model\.norm\.weight holds a NaN or an infinity"):
        fixed_engine(llama, "model", drafter_path=small)
