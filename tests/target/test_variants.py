"""YaRN, fused and scaled matrices, and other quantizations, against transformers and llama.cpp."""

import random

import gguf
import pytest
import torch
from safetensors.torch import load_file

from spec import Engine, UserError
from spec.loading.options import TargetSettings
from spec.loading.resolve import resolve
from target.checkpoint.synthetic import random_weight
from target.models.adapter import Adapted
from target.models.load import open_checkpoint
from target.parallel.slices import slice_weight
from tests.files import Packed, altered_gguf, as_gguf, packed, read_gguf, tiny
from tests.support import QWEN3_MOE, altered, fixed_engine, forward, open_target, save_model

TOKENS = random.Random(0).choices(range(256), k=40)
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
YARN_KEYS = {".rope.scaling.type": "yarn", ".rope.scaling.factor": 4.0, ".rope.scaling.original_context_length": 64}
TEXT = "The river runs to the sea."


def expected(model, tokens=TOKENS):
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


def logits_of(path, tokens=TOKENS, **options):
    return forward(Engine.load(path, None, dtype="float32", **options).target, tokens)[0]


def close(ours, theirs, atol=3e-4):
    torch.testing.assert_close(ours, theirs, atol=atol, rtol=0)


def for_llama_cpp(folder, family, **overrides):
    """A model, and its GGUF file with a tokenizer."""
    model = save_model(folder / "hf", family, vocab_size=320, head_dim=16, **overrides)
    borrowed = {key: value for key, value in read_gguf(tiny("glm-tiny-q2k.gguf"))[1].items() if "tokenizer" in key}
    return model, altered_gguf(as_gguf(model, folder / "bare.gguf"), folder / "model.gguf", borrowed)


@pytest.mark.parametrize(
    "family, rope",
    [
        ("Qwen3", {}),
        ("Qwen3", {"beta_fast": 4, "beta_slow": 0.5, "truncate": False, "attention_factor": 0.8}),
        ("Llama", {"factor": None, "mscale": 0.5, "mscale_all_dim": 2.0}),
        ("GlmMoeDsa", {"mscale": 1.0, "mscale_all_dim": 0.7}),
    ],
)
def test_yarn_is_transformers(tmp_path, family, rope):
    theirs = expected(save_model(tmp_path, family, rope_parameters=YARN | rope))
    close(forward(open_target(tmp_path, latent_eps=1e-6), TOKENS, chunk=6)[0], theirs)


def test_yarn_turned_on_as_qwen_says_lengthens_the_context(tmp_path, caplog):
    """Its model card adds `rope_scaling`, and leaves `max_position_embeddings` as it was."""
    model = save_model(tmp_path / "yarn", "Qwen3", rope_parameters=YARN)
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "attn_factor": 0.9}
    config = {"rope_parameters": {"rope_theta": 1e4}, "rope_scaling": scaling, "max_position_embeddings": 80}
    target = open_target(altered(tmp_path / "yarn", tmp_path / "edited", config))
    close(forward(target, TOKENS)[0], expected(model))
    assert target.architecture.context == 256 and "'attn_factor'" in caplog.text


@pytest.mark.parametrize(
    "rope", [{"factor": 0}, {"rope_theta": 1}, {"beta_slow": -1}, {"factor": "4"}, {"mscale": -9, "mscale_all_dim": 1}]
)
def test_impossible_yarn_is_named(llama, tmp_path, rope):
    with pytest.raises(UserError, match=next(iter(rope)).replace("_slow", "")):
        open_target(altered(llama, tmp_path / "model", {"rope_parameters": YARN | rope}))


@pytest.mark.slow
def test_a_ggufs_scaled_rope_is_llama_cpps(tmp_path, llama_cpp):
    model, path = for_llama_cpp(tmp_path, "Llama", rope_parameters=YARN)
    close(logits_of(altered_gguf(path, tmp_path / "yarn.gguf", YARN_KEYS)), expected(model))
    gain, factors = {".rope.scaling.attn_factor": 0.8}, {"rope_freqs.weight": packed(torch.arange(1.0, 9))}
    for n, (keys, tensors) in enumerate([(YARN_KEYS | gain, {}), ({".rope.scaling.factor": 2.0} | gain, factors)]):
        tokens, theirs = llama_cpp(changed := altered_gguf(path, tmp_path / f"{n}.gguf", keys, tensors), TEXT, False)
        close(logits_of(changed, tokens), theirs, 1e-3)


def fusing(tensors, parts, whole, axis, join):
    """The changes that put the matrices named by `parts` into one."""
    changes = {}
    for name in [name for name in tensors if parts[0] in name]:
        names = [name.replace(parts[0], part) for part in parts]
        changes |= dict.fromkeys(names) | {name.replace(parts[0], whole): join([tensors[n] for n in names], axis)}
    return changes


def joined(parts, axis):
    return packed(torch.cat([torch.tensor(part.data).view(part.shape) for part in parts], axis))


@pytest.mark.slow
@pytest.mark.parametrize("family, overrides", [("Qwen2", {}), ("Qwen3Moe", QWEN3_MOE)])
def test_a_fused_gguf_is_the_same_model(tmp_path, family, overrides):
    model, path = for_llama_cpp(tmp_path, family, **overrides)
    tensors = read_gguf(path)[2]
    changes = fusing(tensors, ["attn_q.", "attn_k.", "attn_v."], "attn_qkv.", 0, joined)
    changes |= fusing(tensors, ["gate_exps", "up_exps"], "gate_up_exps", 1, joined)
    changes |= fusing(tensors, ["ffn_gate.", "ffn_up."], "ffn_up.", 0, joined)
    close(logits_of(altered_gguf(path, tmp_path / "fused.gguf", tensors=changes)), expected(model))
    changes["blk.1.attn_qkv.weight"] = packed(torch.zeros(127, 64))
    with pytest.raises(UserError, match=r"unused: blk\.1\.attn_qkv\.weight"):
        logits_of(altered_gguf(path, tmp_path / "short.gguf", tensors=changes))


def test_fused_safetensors_are_the_same_model(llama, tmp_path):
    tensors = load_file(llama / "model.safetensors")
    changes = fusing(tensors, ["q_proj", "k_proj", "v_proj"], "qkv_proj", 0, torch.cat)
    changes |= fusing(tensors, ["gate_proj", "up_proj"], "gate_up_proj", 0, torch.cat)
    assert torch.equal(logits_of(altered(llama, tmp_path / "fused", tensors=changes)), logits_of(llama))


def with_scales(path, kind):
    """Two sets of changes: random matrices of this type with scales, and floats that hold their products."""
    rng, scaled, widened = random.Random(0), {}, {}
    for name, (_, shape, _) in read_gguf(path)[2].items():
        if len(shape) > 1 and shape[-1] % 64 == 0 and "_inp" not in name and "embd" not in name:
            data = random_weight(kind.lower(), shape, rng.randrange(99)).bytes
            values = torch.tensor(gguf.dequantize(data, gguf.GGMLQuantizationType[kind])).view(shape)
            scale = torch.tensor([rng.uniform(0.1, 0.2) for _ in range(shape[0] if "_exps" in name else 1)])
            scale, stem = scale / values.std(), name.removesuffix("weight")
            scaled |= {name: Packed(kind, shape, data), f"{stem}scale": packed(scale)}
            scaled[f"{stem}input_scale"] = packed(scale * 3)
            widened[name] = packed(values * scale.view(-1, *[1] * (len(shape) - 1)))
    return scaled, widened


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["NVFP4", "Q8_0"])
def test_scales_multiply_their_matrices(tmp_path, kind):
    _, path = for_llama_cpp(tmp_path, "Qwen3Moe", **QWEN3_MOE | {"moe_intermediate_size": 64})
    scaled, widened = with_scales(path, kind)
    ours, wide = (altered_gguf(path, tmp_path / f"{n}.gguf", tensors=t) for n, t in enumerate((scaled, widened)))
    for kernels in ("auto", "torch"):
        close(logits_of(ours, kernels=kernels), logits_of(wide))
    close(logits_of(ours, TOKENS[:1], kernels="triton"), logits_of(wide, TOKENS[:1]))
    assert {weight.kind for name, weight in open_checkpoint(ours).weights.items() if "_proj" in name} == {kind.lower()}
    rounded = forward(Engine.load(ours, None).target, TOKENS)[0]
    assert 0 < (rounded - logits_of(wide)).norm() < 0.1 * rounded.norm()
    for name in (f"model.layers.0.self_attn.{part}_proj.weight" for part in "qo"):
        close(*(slice_weight(name, open_checkpoint(file).weights[name], 1, 2).read() for file in (ours, wide)))
    for scale in (torch.ones(2), torch.tensor([torch.nan])):
        with pytest.raises(UserError, match=r"blk\.0\.attn_q\.scale should be one finite number"):
            open_checkpoint(altered_gguf(ours, tmp_path / "bad.gguf", tensors={"blk.0.attn_q.scale": packed(scale)}))


@pytest.mark.slow
def test_scales_mean_what_they_do_in_llama_cpp(tmp_path, llama_cpp):
    _, path = for_llama_cpp(tmp_path, "Qwen3Moe", **QWEN3_MOE)
    scales = {name: scale for name, scale in with_scales(path, "F32")[0].items() if name.startswith("blk.")}
    tokens, theirs = llama_cpp(scaled := altered_gguf(path, tmp_path / "scaled.gguf", tensors=scales), TEXT, False)
    close(logits_of(scaled, tokens), theirs, 1e-3)


def gpt_oss(folder, **quantization):
    """A gpt-oss model with random MXFP4 experts, laid out as the published one is. Returns it, and its folder."""
    model = save_model(folder / "floats", "GptOss", intermediate_size=64, num_local_experts=4, sliding_window=8)
    levels, changes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]), {}
    for name, stack in model.state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            codes = torch.randint(16, (len(stack), stack.shape[2], stack.shape[1] // 32, 32))
            stack.copy_(levels[codes].flatten(2).transpose(1, 2) / 16)
            blocks, scales = codes[..., 0::2] | codes[..., 1::2] << 4, torch.full(codes.shape[:3], 123)
            changes |= {name: None, f"{name}_blocks": blocks.byte(), f"{name}_scales": scales.byte()}
    config = {"quantization_config": {"quant_method": "mxfp4"} | quantization}
    return model, altered(folder / "floats", folder / "mxfp4", config, changes)


def test_gpt_oss_runs_in_transformers(tmp_path):
    model, folder = gpt_oss(tmp_path, dequantize=True)
    engine = fixed_engine(folder, "ngram")
    assert isinstance(engine.target, Adapted)
    close(forward(engine.target, TOKENS, chunk=6)[0], expected(model))


def test_a_quantization_that_nothing_here_reads_is_named(llama, tmp_path):
    """transformers would skip an unknown method, and run the packed values."""
    weights = {"model.layers.0.mlp.up_proj.weight": torch.ones(96, 64, dtype=torch.uint8)}
    folder = altered(llama, tmp_path / "model", {"quantization_config": {"quant_method": "modelopt"}}, weights)
    with pytest.raises(UserError, match="'quant_method' is 'modelopt', which only transformers could read"):
        Engine.load(folder, None)
    with pytest.raises(UserError, match="'quant_method' is 'modelopt', which is not supported"):
        resolve(TargetSettings(path=str(folder), adapter=False))
