"""A forecast's sizes, against the models that transformers builds and the files that people publish."""

import json
import math
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from experiments.forecast.configs import from_config
from experiments.forecast.headers import read_sizes
from spec import UserError
from spec.loading.options import TargetSettings, presets
from spec.loading.resolve import resolve
from target.checkpoint.config import Config
from target.models.load import open_checkpoint, read_architecture
from tests.files import tiny
from tests.rehearsal import real, real_config
from tests.support import shared, slow

FAMILIES = Path(__file__).parents[1] / "golden" / "families"
GROUP = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32, "type": "int"}}
DENSE = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"]
GLOBS = ["lm_head", "*.self_attn*", "*.mlp.shared_experts*", *(f"model.layers.{n}.*" for n in range(3))]


def sizes_of(values):
    return from_config(Config(values, None))


def kept(pools):
    """Returns the bytes of a row, by the kind of pool."""
    sizes = Counter()
    for pool, size in pools:
        sizes[pool.ratio, pool.window, pool.recurrent] += size
    return sizes


@pytest.mark.parametrize(
    "family, changes",
    [
        ("qwen3_next", {"num_hidden_layers": 8}),
        ("llama4_text", {"num_hidden_layers": 4, "interleave_moe_layer_step": 2}),
        slow("nemotron_h", {}),
        slow("qwen3_5_moe_text", {"num_hidden_layers": 8}),
        slow("jamba", {"num_hidden_layers": 8}),
        slow("lfm2", {"num_hidden_layers": 4, "full_attn_idxs": [2]}),
        slow("gpt_oss", {"num_hidden_layers": 2}),
        slow("deepseek_v3", {"num_hidden_layers": 5}),
        slow("gemma3_text", {}),
    ],
)
def test_a_config_counts_what_transformers_builds(family, changes):
    config = AutoConfig.for_model(family, **changes)
    with torch.device("meta"):
        counts = {name: p.numel() for name, p in AutoModelForCausalLM.from_config(config).named_parameters()}
    sizes, routed = (
        sizes_of(json.loads(config.to_json_string(False))),
        sum(n for name, n in counts.items() if ".experts." in name),
    )
    assert sizes.routed == pytest.approx(routed, rel=0.002)
    assert sizes.parameters - sizes.routed == pytest.approx(sum(counts.values()) - routed, rel=0.005)


def test_only_a_hybrids_attention_layers_cache_tokens():
    config = AutoConfig.for_model("qwen3_next")
    sizes, attending = sizes_of(config.to_dict()), config.layer_types.count("full_attention")
    each = attending * 2 * config.num_key_value_heads * config.head_dim * 2
    assert attending < sizes.depth and kept(sizes.pools)[1, 0, None] == each and sizes.recurrence.state


def assert_describes(sizes, architecture, shapes):
    """A forecast leaves out the few unpooled keys of GLM-5.3's indexer, and a config's count leaves out vectors."""
    pools = [pool for pool in architecture.all_pools if not (pool.exact and pool.window)]
    assert kept(sizes.pools) == kept((pool, pool.heads * pool.dim * (4 if pool.exact else 2)) for pool in pools)
    read = [pool for layer in range(architecture.depth) for pool in architecture.pools(architecture.cache_owner(layer))]
    rows = sum(pool.heads * pool.dim * (pool.window or 2048 / pool.ratio) for pool in read if not pool.exact)
    assert sizes.without_indexer().cache_read(2048, 1) == 2 * rows and sizes.last_cut == architecture.last_cut
    counts = {name: math.prod(shape) for name, shape in shapes.items()}
    small = re.compile("conv1d|position_bias|shared_expert_gate")
    least = sum(count for name, count in counts.items() if len(shapes[name]) > 1 and not small.search(name))
    assert least <= sizes.parameters <= sum(counts.values())
    assert sizes.layer_tables == counts.get("model.embed_tokens_per_layer.weight", 0)
    assert sizes.routed == pytest.approx(sum(n for name, n in counts.items() if ".experts." in name), rel=1e-3)


@pytest.mark.parametrize("file", ["hf", "model.gguf"])
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "gemma4", "gemma4_moe", "glm5_next"])
def test_a_file_is_sized_as_the_engine_holds_it(family, file):
    path = FAMILIES / family / file
    architecture = read_architecture(open_checkpoint(path))
    assert_describes(read_sizes(str(path), ""), architecture, architecture.shapes())


@pytest.mark.parametrize("name", ["qwen3_8_27b", "qwen3_6_35b_a3b", "gemma4_e4b", "gemma4_26b_a4b", "glm_5_3_flash"])
def test_a_preset_is_sized_as_the_engine_holds_it(name):
    architecture = resolve(TargetSettings(name, presets()[name]), planned=True).architecture
    assert_describes(sizes_of(presets()[name].config), architecture, architecture.shapes())


@pytest.mark.parametrize("family", ["gemma4", "gemma4_moe", "glm5_next"])
def test_a_config_that_was_saved_again_has_the_same_sizes(family):
    folder = FAMILIES / family / "hf"
    assert sizes_of(json.loads(AutoConfig.from_pretrained(folder).to_json_string())) == read_sizes(str(folder), "")


def test_glm_5_3s_recurrent_layers_are_not_in_fp8():
    sizes = sizes_of(presets()["glm_5_3_flash"].config)
    in_16_bits = sizes.fixed * (sizes.bits - 8) / 8
    assert sizes.expert_bits == 8 and in_16_bits == pytest.approx(34 * 4 * 4096 * 8192 + 154880 * 4096, rel=0.06)


@pytest.mark.slow
def test_glms_sizes_are_the_published_ones():
    sizes = read_sizes(str(real("config.json")), "")
    assert sizes == sizes_of(presets()["glm_5_2"].config)
    assert sizes.parameters / 1e9 == pytest.approx(743.4, abs=0.4)
    assert sizes.routed * 8 / 256 * 2.625 / 8 / 1e9 == pytest.approx(7.43, abs=0.01)
    fp8 = read_sizes(str(real("config-fp8.json")), "")
    assert fp8.expert_bits == 8 < fp8.bits < 8.6 and fp8.head_bits == 16


@pytest.mark.slow
def test_deepseek_v4s_sizes_are_the_published_ones():
    sizes = read_sizes(str(shared("golden/deepseek-v4/config-flash-0731.json")), "")
    read = sizes.fixed_bytes, sizes.routed_bytes * sizes.top_k / sizes.experts
    assert sizes.parameters == pytest.approx(284e9, rel=0.005) and read == pytest.approx((7.77e9, 3.45e9), rel=0.01)
    assert (
        sizes.drafter == "dspark"
        and sum(size / pool.ratio for pool, size in sizes.pools if pool.ratio) < 43 * 512 * 2 / 4
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "quantization, fixed, routed",
    [
        ({"quant_method": "compressed-tensors", "config_groups": {"a": GROUP}, "ignore": DENSE}, 16, 4.5),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": GLOBS}, 16, 4.5),
        ({"quant_method": "mxfp4", "modules_to_not_convert": GLOBS}, 16, 4.25),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4.9, 4 + 20 / 128),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, 8.5, 8),
        ({"bits": 4, "group_size": 64}, 4.6, 4.5),  # MLX
    ],
)
def test_quantization_methods(quantization, fixed, routed):
    sizes = sizes_of(real_config() | {"quantization_config": quantization})
    assert sizes.bits == pytest.approx(fixed, abs=0.1) and sizes.expert_bits == pytest.approx(routed)


@pytest.mark.slow
def test_a_quantization_beside_the_config_and_an_unknown_one(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(real_config()))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert read_sizes(str(tmp_path), "").expert_bits == 4.5
    with pytest.raises(UserError, match=r"'novel'\. Give predict\.bits"):
        sizes_of(real_config() | {"quantization_config": {"quant_method": "novel"}})


@pytest.mark.parametrize("model", ["llama", "glm"])
def test_a_config_counts_what_the_checkpoint_holds(request, model):
    folder = request.getfixturevalue(model)
    held = [weight.shape for weight in open_checkpoint(folder).weights.values() if len(weight.shape) > 1]
    assert read_sizes(str(folder), "").parameters == sum(map(math.prod, held))


@pytest.mark.slow
def test_a_gguf_header_needs_no_weights(tmp_path):
    whole = tiny("glm-tiny-bf16.gguf")
    first = min(weight.offset for weight in open_checkpoint(whole).weights.values())
    (tmp_path / "head.gguf").write_bytes(whole.read_bytes()[:first])
    sizes, config = read_sizes(str(tmp_path / "head.gguf"), ""), read_sizes(str(tiny()), "")
    for name in ("routed", "experts", "top_k", "mixtures", "drafter"):
        assert getattr(sizes, name) == getattr(config, name)
    assert sizes.cached[0] == config.cached[0]
    assert sizes.expert_bits == 16 and sizes.fixed == pytest.approx(config.fixed, rel=0.2)
