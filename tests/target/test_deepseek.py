"""DeepSeek V4 against its golden cases and real headers, and V4, V3.2 and V3 against transformers."""

import csv
import json

import numpy as np
import pytest
import torch

from spec import Engine, Run, UserError
from spec.loading.options import presets
from target.checkpoint.fp4 import Fp4Weight
from target.checkpoint.names import NAMES
from target.kernels.select import select_kernels
from target.models.load import open_checkpoint, read_tokenizer
from target.step.batch import Chunk
from tests.deepseek import copy_of, golden, tiny_v4
from tests.files import Hole, altered_gguf, packed, write_gguf, write_safetensors
from tests.rehearsal import strings
from tests.support import BEST_FIRST, V3, V4, V32, forward, open_target, save_model, shared, slow

FILES = {"hf": "hf", "gguf": "v4-tiny.gguf"}
TOKENS = np.random.default_rng(0).integers(256, size=150).tolist()


def logits_of(target, tokens, chunk):
    pages = range(len(tokens) // 16 + 1)
    cache, pieces = target.allocate(len(pages)), [(tokens[at : at + chunk], at) for at in range(0, len(tokens), chunk)]
    return torch.cat([target.logits(Chunk(piece, at, pages, len(piece)), cache) for piece, at in pieces])


@pytest.mark.slow
@pytest.mark.parametrize("weights, kernels", [("hf", "auto"), ("gguf", "auto"), slow("hf", "torch")])
def test_golden_logits(weights, kernels):
    (cases, tensors), target = (
        golden(),
        Engine.load(tiny_v4(FILES[weights]), None, dtype="float32", kernels=kernels).target,
    )
    for name, prompt in cases["prompts"].items():
        answer = cases["weights"][weights][name]["transformers"]
        logits = logits_of(target, prompt["ids"] + answer[:-1], 50)[-len(answer) :]
        assert logits.argmax(1).tolist() == answer
        torch.testing.assert_close(
            logits[slice(None) if weights == "hf" else [0, -1]], tensors[f"{weights}.{name}.logits"], atol=2e-4, rtol=0
        )


@pytest.mark.slow
def test_a_tap_is_the_mean_of_the_streams():
    (cases, tensors), engine = golden(), Engine.load(tiny_v4(), None, dtype="float32")
    tokens = (cases["prompts"]["crossing"]["ids"] + cases["weights"]["hf"]["crossing"]["transformers"])[:153]
    taps = engine.target.hidden_states(tokens, range(3, 10), 64)[152]
    torch.testing.assert_close(taps[:3].flatten(), tensors["trace.taps"], atol=2e-4, rtol=0)
    torch.testing.assert_close(taps[3:], tensors["trace.4.streams"], atol=2e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES.values())
def test_a_rows_bits_do_not_depend_on_its_chunk(name):
    target = Engine.load(tiny_v4(name), None).target
    whole = logits_of(target, TOKENS, 150)
    assert all(torch.equal(logits_of(target, TOKENS, chunk), whole) for chunk in (1, 7))


@pytest.mark.slow
def test_a_long_text_goes_round_the_recent_pages():
    engine, tokens = Engine.load(tiny_v4(), None, context=2048), (TOKENS * 10)[:1400]
    assert engine.generate(tokens, max_new_tokens=1).token_ids == [logits_of(engine.target, tokens, 500)[-1].argmax()]


@pytest.mark.slow
@pytest.mark.parametrize("kernels", BEST_FIRST)
@pytest.mark.parametrize("repack, exact", [(True, False), (False, False), (False, True)])
def test_fp4_is_read_in_place_as_llama_cpp_converts_it(kernels, repack, exact):
    ops = select_kernels(kernels, exact=exact)
    for name in ("model.layers.2.mlp.experts.5.up_proj.weight", "model.layers.0.mlp.experts.1.down_proj.weight"):
        ours, theirs = (open_checkpoint(tiny_v4(file)).weights[name] for file in FILES.values())
        assert isinstance(ours, Fp4Weight) and np.array_equal(ours.bytes, theirs.bytes)
        for x in torch.randn(6, ours.shape[1]).split([1, 5]):
            assert torch.equal(*(ops.linear(x, ops.pack(weight, "none", repack)) for weight in (ours, theirs)))


def test_a_model_that_transformers_saves(tmp_path):
    model = save_model(tmp_path, "DeepseekV4", **V4)
    with torch.no_grad():
        expected = model(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(logits_of(open_target(tmp_path), TOKENS, 64), expected, atol=1e-3, rtol=0)


def v3_as_gguf(folder, path, layout, joined):
    config, names, tensors = json.loads((folder / "config.json").read_text()), NAMES[layout], {}
    for name, tensor in sorted(open_checkpoint(folder).items(), key=lambda item: (len(item[0]), item[0])):
        if name.endswith("kv_b_proj.weight") and not joined:
            key, value = tensor.unflatten(0, (4, -1)).split([32, 16], 1)
            tensors |= {
                names.to_gguf(name.replace("kv_b", "k_b")): [key.mT],
                names.to_gguf(name.replace("kv_b", "v_b")): [value],
            }
        else:
            tensors.setdefault(names.to_gguf(name), []).append(tensor)
    lengths = {".attention.key_length": 40, ".attention.value_length": 16}
    keys = {
        **(lengths if joined else {f"{key}_mla": value for key, value in lengths.items()}),
        **{".block_count": 3, ".embedding_length": 64, ".context_length": 256, ".feed_forward_length": 96},
        **{".attention.head_count": 4, ".attention.q_lora_rank": 32, ".attention.kv_lora_rank": 64},
        **{".attention.layer_norm_rms_epsilon": 1e-6, ".rope.dimension_count": 8, ".leading_dense_block_count": 1},
        **{".attention.indexer.head_count": 16, ".attention.indexer.key_length": 24, ".attention.indexer.top_k": 8},
        **{".rope.scaling.type": "yarn", ".rope.scaling.factor": 4.0, ".rope.scaling.original_context_length": 64},
        **{".rope.scaling.yarn_log_multiplier": 0.1, ".expert_gating_func": 2, ".expert_weights_norm": True},
        **{".expert_count": 12, ".expert_used_count": 3, ".expert_group_count": 4, ".expert_group_used_count": 2},
        **{
            ".expert_feed_forward_length": 32,
            ".expert_shared_count": 1,
            ".expert_weights_scale": config["routed_scaling_factor"],
        },
    }
    return write_gguf(
        path, layout, keys, {n: packed(torch.stack(t) if "_exps" in n else t[0]) for n, t in tensors.items()}
    )


@pytest.mark.parametrize("family, sizes, layout", [("DeepseekV3", V3, "deepseek2"), ("DeepseekV32", V32, "deepseek32")])
def test_v3_against_transformers(tmp_path, family, sizes, layout):
    model, tokens = save_model(folder := tmp_path / "m", family, **sizes), TOKENS[:90]
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0]
    torch.testing.assert_close(forward(open_target(folder), tokens, chunk=40)[0], expected, atol=1e-3, rtol=0)
    for joined in (False, True)[: 1 + (layout == "deepseek2")]:
        target = Engine.load(
            v3_as_gguf(folder, tmp_path / f"{joined}.gguf", layout, joined), None, dtype="float32"
        ).target
        torch.testing.assert_close(forward(target, tokens)[0], expected, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_the_gguf_tokenizer_with_or_without_its_keys(tmp_path):
    dropped = dict.fromkeys(f"tokenizer.ggml.{key}" for key in ("model", "pre", "token_type"))
    bare = altered_gguf(tiny_v4("v4-tiny.gguf"), tmp_path / "ds4.gguf", dropped | {".rope.scaling.type": None})
    original, *rebuilt = (read_tokenizer(open_checkpoint(path)) for path in (*map(tiny_v4, FILES.values()), bare))
    for text in (*strings(200), "12345 日本語かな .the\u30a0 <think>a\uff5cDSML\uff5cb"):
        assert all(tokenizer.encode(text) == original.encode(text) for tokenizer in rebuilt)
    assert all(tokenizer.stop_ids == {1} for tokenizer in (original, *rebuilt))
    assert open_checkpoint(bare).config.values == open_checkpoint(tiny_v4("v4-tiny.gguf")).config.values


def hollow_release(folder, name):
    """The real config and tensor list, with holes for the weights. Returns the count of tensors."""
    config, tensors = shared(f"golden/deepseek-v4/config-{name}.json").read_text(), {}
    with shared("golden/deepseek-v4/hf-tensors.tsv").open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["checkpoint"] == name]
    for row in rows:
        spans = [[*map(int, part.split("-"))] for part in row["layers"].split(",")] if "{L}" in row["name"] else [[0]]
        experts = range(json.loads(config)["n_routed_experts"] if "{E}" in row["name"] else 1)
        hole = Hole(row["dtype"], tuple(map(int, row["shape"].split("x"))))
        tensors |= {
            row["name"].format(L=n, E=e): hole for span in spans for n in range(span[0], span[-1] + 1) for e in experts
        }
    folder.mkdir()
    (folder / "config.json").write_text(config)
    write_safetensors(folder / "model.safetensors", tensors)
    return len(tensors)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, drafter, tensors, size, cache",
    [
        ("flash-0731", "dspark", 72_317, 166.9e9, 6880),
        slow("flash-preview", "mtp", 69_187, 159.6e9, 6880),
        slow("pro-0813", "dspark", 149_782, 892.7e9, 9848),
    ],
)
def test_the_plan_of_a_real_release(cli, tmp_path, name, drafter, tensors, size, cache):
    folder = tmp_path / "m"
    assert hollow_release(folder, name) == tensors
    sources = [f"target.path={folder}", f"target.path={shared(f'golden/deepseek-v4/config-{name}.json')}"]
    for n, source in enumerate(sources + ["target=deepseek_v4_flash"] * (name == "flash-0731")):
        assert (
            cli(
                "task=plan",
                source,
                f"drafter={drafter}",
                "hardware=h200",
                "hardware.count=8",
                "context=1048576",
                f"out={n}",
            )
            is None
        )
        devices = [device["bytes"] for device in Run(str(n)).summary["devices"]]
        weights = sum(device["target weights"] + device["drafter weights"] for device in devices)
        assert weights == pytest.approx(size, rel=0.01)
        assert sum(device["target cache"] for device in devices) == pytest.approx(cache * 1048576, rel=0.001)


@pytest.mark.slow
def test_the_preset_has_the_real_config():
    real = json.loads(shared("golden/deepseek-v4/config-flash-0731.json").read_text())
    for key, value in presets()["deepseek_v4_flash"].config.items():
        assert value.items() <= real[key].items() if isinstance(value, dict) else value == real[key]


@pytest.mark.slow
def test_mistakes(tmp_path):
    def refusal(path):
        with pytest.raises(UserError) as raised:
            Engine.load(path, None)
        return str(raised.value)

    assert "V4.1" in refusal(
        copy_of(tmp_path / "a", architectures=["DeepseekV41ForCausalLM"], model_type="deepseek_v41")
    )
    assert "V4.1" in refusal(altered_gguf(tiny_v4("v4-tiny.gguf"), tmp_path / "b.gguf", layout="deepseek41"))
    assert all("drafter.path" in refusal(tiny_v4(f"v4-tiny-{kind}.gguf")) for kind in ("mtp", "dspark"))
    assert "compress_ratios" in refusal(copy_of(tmp_path / "c", compress_ratios=[0, 0, 2, 1, 2]))
    assert "layers.1.ffn.gate.tid2eid" in refusal(copy_of(tmp_path / "d", num_hash_layers=1))
    table = {"blk.0.ffn_gate_tid2eid.weight": packed(torch.full((320, 3), 8, dtype=torch.int32), "I32")}
    assert "tid2eid names experts" in refusal(altered_gguf(tiny_v4("v4-tiny.gguf"), tmp_path / "e.gguf", None, table))
    shard = copy_of(tmp_path / "f") / "model-00001-of-00002.safetensors"
    whole = shard.read_bytes()
    for scale in (b"layers.3.ffn.experts.2.w3.scale", b"layers.1.attn.wq_b.scale"):
        shard.write_bytes(whole.replace(scale, scale[:-1] + b"_", 1))
        assert scale.decode() in refusal(shard.parent)
    shard.unlink()
    assert f"{shard.name} is missing" in refusal(shard.parent)
