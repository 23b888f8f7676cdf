"""GGUF and FP8 checkpoints against the golden GLM, transformers and the safetensors that they were made from."""

import json
import random
import shutil

import pytest
import torch
from gguf import GGUFValueType as Value

from spec import Engine, Run, UserError
from target.models.load import open_checkpoint, read_architecture
from tests.files import Hole, altered_gguf, as_fp8, as_gguf, tiny, tiny_as_port
from tests.support import BEST_FIRST, DENSE, altered, fixed_engine, forward, open_target, save_model

FILES = {
    "hf": "hf",
    "bf16": "glm-tiny-bf16.gguf",
    "iq2mix": "glm-tiny-iq2mix-00001-of-00003.gguf",
    "q2k": "glm-tiny-q2k.gguf",
}
TOKENS = random.Random(0).choices(range(256), k=40)


def golden(weights, mode):
    cases = json.loads(tiny("expected.json").read_text())
    expected = cases["weights"]["bf16" if weights == "hf" else weights]
    return [(prompt, expected[name][mode]) for name, prompt in cases["prompts"].items()]


def check_golden(engine, cases):
    for prompt, expected in cases:
        assert engine.tokenizer.encode(prompt["text"]) == prompt["ids"]
        request = engine.generate(prompt["ids"], max_new_tokens=len(expected["transformers"]), ignore_eos=True)
        assert request.token_ids == expected["transformers"]
        logits, _ = forward(engine.target, prompt["ids"])
        torch.testing.assert_close(logits[-1], torch.tensor(expected["last_prompt_logits"]), atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", [*BEST_FIRST, "torch"])
@pytest.mark.parametrize("weights", FILES)
def test_golden_sparse_cases(weights, kernels):
    engine = Engine.load(tiny(FILES[weights]), None, dtype="float32", kernels=kernels, prefill_chunk=20)
    assert engine.tokenizer.stop_ids == {307, 311, 313}
    check_golden(engine, golden(weights, "sparse"))


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["bf16", "iq2mix"])
def test_golden_dense_cases(cli, tmp_path, weights):
    for n, (prompt, expected) in enumerate(golden(weights, "dense")):
        options = (
            "target.dtype=float32",
            "target.indexer=false",
            "target.repack=false",
            "drafter=none",
            "ignore_eos=true",
        )
        inputs = f"prompt_ids={prompt['ids']}", f"max_new_tokens={len(expected['transformers'])}"
        assert cli(f"target.path={tiny(FILES[weights])}", *options, *inputs, f"out={n}") is None
        assert Run(tmp_path / str(n)).generations["token_ids"][0] == expected["transformers"]


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_the_ports_layout_is_the_dense_model(tmp_path, caplog, kernels):
    path = tiny_as_port(tmp_path / "port.gguf")
    engine = Engine.load(path, None, kernels=kernels, cache_dtype="f32", indexer=False)
    check_golden(engine, golden("bf16", "dense"))
    assert "no indexer. Up to 32 tokens" in caplog.text
    assert engine.tokenizer.stop_ids == {307, 311, 313}
    assert (
        engine.tokenizer.decode(engine.tokenizer.chat("Hi", False))
        == "[gMASK]<sop><|user|>Hi<|assistant|><think></think>"
    )
    assert engine.tokenizer.chat("Hi", False)[-3:] == [312, 314, 315]
    with pytest.raises(UserError, match="has none"):
        fixed_engine(path, "mtp")
    with pytest.raises(UserError, match=r"'deepseek4\..*is missing"):  # as four streams make it DeepSeek V4
        Engine.load(altered_gguf(path, tmp_path / "v4.gguf", {".hyper_connection.count": 4}), None)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", BEST_FIRST)
@pytest.mark.parametrize("weights", ["iq2mix", "q2k"])
def test_packed_rows_have_the_same_bits_in_any_batch(weights, kernels):
    alone = forward(Engine.load(tiny(FILES[weights]), None, kernels=kernels, threads=1).target, TOKENS, [3], chunk=1)
    for threads, chunk in ((2, 3), (3, 40)):
        target = Engine.load(tiny(FILES[weights]), None, kernels=kernels, threads=threads).target
        assert all(map(torch.equal, alone, forward(target, TOKENS, [3], chunk)))


@pytest.mark.parametrize("family, overrides", DENSE)
def test_llama_and_qwen3_are_transformers(tmp_path, family, overrides):
    model = save_model(tmp_path / "hf", family, **overrides)
    engine = Engine.load(as_gguf(model, tmp_path / "model.gguf"), None, cache_dtype="f32")
    with torch.no_grad():
        torch.testing.assert_close(
            forward(engine.target, TOKENS)[0], model(torch.tensor([TOKENS])).logits[0], atol=3e-4, rtol=0
        )
    with pytest.raises(UserError, match=r"has no tokenizer.*prompt_ids"):
        engine.generate("Hi")


@pytest.mark.slow
@pytest.mark.parametrize("tile, scale_type", [((128, 128), torch.float32), ((48, 40), torch.bfloat16)])
def test_fp8_is_its_widened_copy(tmp_path, tile, scale_type):
    as_fp8(tiny(), tmp_path / "fp8", tmp_path / "wide", tile, scale_type)
    ours, wide = (fixed_engine(tmp_path / name, "mtp", dtype="float32") for name in ("fp8", "wide"))
    torch.testing.assert_close(
        forward(ours.target, TOKENS[:30])[0], forward(wide.target, TOKENS[:30])[0], atol=1e-3, rtol=0
    )
    assert len({str(engine.generate([1, 2, 3], max_new_tokens=2).rounds[0].draft) for engine in (ours, wide)}) == 1
    name = "model.layers.0.self_attn.kv_a_proj_with_mqa.weight_scale_inv"
    for n, (scales, message) in enumerate([(None, "no block scales"), (torch.ones(1, 1), "should be floats of shape")]):
        with pytest.raises(UserError, match=message):
            open_target(altered(tmp_path / "fp8", tmp_path / str(n), tensors={name: scales}))


@pytest.fixture
def shards(tmp_path):
    return [shutil.copyfile(file, tmp_path / file.name) for file in sorted(tiny(".").glob("*iq2mix*"))]


@pytest.mark.slow
def test_any_shard_or_their_folder_names_the_model(shards, tmp_path):
    engines = [Engine.load(path, None) for path in (*shards, tmp_path)]
    assert len({(engine.target.label, *engine.generate([1], max_new_tokens=4).tokens) for engine in engines}) == 1
    assert engines[0].target.label == "glm-tiny-iq2mix"
    shutil.copyfile(tiny(FILES["q2k"]), tmp_path / "other.gguf")
    with pytest.raises(UserError, match="holds several models"):
        Engine.load(tmp_path, None)


@pytest.mark.slow
def test_shards_that_do_not_add_up_are_named(shards, tmp_path):
    with pytest.raises(UserError, match=r"renamed\.gguf has split\.no 1 and split\.count 3"):
        Engine.load(shutil.copyfile(shards[1], tmp_path / "renamed.gguf"), None)
    shutil.copyfile(shards[1], shards[2])
    with pytest.raises(UserError, match=r"00003-of-00003\.gguf has split\.no 1"):
        Engine.load(shards[0], None)
    shards[1].unlink()
    with pytest.raises(UserError, match=r"00002-of-00003\.gguf is missing"):
        Engine.load(shards[0], None)


@pytest.mark.slow
@pytest.mark.parametrize("shard, kept", [(0, 0), (0, 6), (0, 3000), (2, 100), (2, -40)])
def test_a_truncated_shard_is_named(shards, shard, kept):
    shards[shard].write_bytes(shards[shard].read_bytes()[:kept])
    with pytest.raises(UserError, match=f"{shards[shard].name} is truncated"):
        Engine.load(shards[1], None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys, tensors, layout, message",
    [
        ({}, {}, "mamba", "'general.architecture' is 'mamba', which is not supported"),
        ({".attention.kv_lora_rank": None}, {}, None, "'glm-dsa.attention.kv_lora_rank' is missing"),
        ({".expert_gating_func": 1}, {}, None, "'glm-dsa.expert_gating_func' is 1"),
        ({".rope.scaling.type": "yarn"}, {}, None, "'yarn', which is not supported"),
        ({}, {"blk.2.ffn_up_exps.weight": None}, None, "missing: blk.2.ffn_up_exps.weight\n"),
        ({}, {"blk.1.indexer.proj.weight": None}, None, "missing: blk.1.indexer.proj.weight"),
        ({}, {"blk.0.attn_sinks.weight": Hole("F32", (4,))}, None, "unused: blk.0.attn_sinks.weight"),
        ({}, {"output.weight": Hole("Q8_K", (320, 256))}, None, r"output.weight has type 15 \(Q8_K\)"),
        ({}, {"output.weight": Hole("I8", (320, 256))}, None, "not floats: output.weight"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, keys, tensors, layout, message):
    with pytest.raises(UserError, match=message):
        Engine.load(altered_gguf(tiny(FILES["q2k"]), tmp_path / "model.gguf", keys, tensors, layout), None)


@pytest.mark.slow
def test_an_unknown_type_is_named(tmp_path):
    data = bytearray(tiny(FILES["q2k"]).read_bytes())
    data[data.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 16] = 141
    (tmp_path / "model.gguf").write_bytes(data)
    with pytest.raises(UserError, match=r"token_embd\.weight has type 141, which is unknown"):
        Engine.load(tmp_path / "model.gguf", None)


@pytest.mark.slow
def test_what_other_writers_vary(tmp_path):
    """Wide integers, no MTP block, and an older model's context, in which every layer runs its indexer."""
    source = tiny(FILES["bf16"])
    keys = {".context_length": (202752, Value.UINT64), ".expert_count": (4, Value.INT16)}
    tensors = {
        name: None for name in map(open_checkpoint(source).stored_name, open_checkpoint(source)) if "blk.4" in name
    }
    older = open_checkpoint(altered_gguf(source, tmp_path / "model.gguf", keys, tensors))
    assert read_architecture(older).indexed == [True] * 4 and not read_architecture(older).has_mtp(older)
    assert read_architecture(open_checkpoint(source)).indexed == [True, True, True, False]


@pytest.mark.slow
def test_damaged_headers_load_or_fail_clearly(tmp_path):
    rng, original, refused = random.Random(0), tiny(FILES["q2k"]).read_bytes(), 0
    for trial in range(200):
        data = bytearray(original)
        data[rng.randrange(rng.choice([1600, 14000]))] = rng.choice([0, 1, 2, 9, 127, 255])
        (path := tmp_path / f"{trial % 2}.gguf").unlink(missing_ok=True)
        path.write_bytes(data)
        try:
            fixed_engine(path, "mtp", context=64, batch_size=1).generate("Hi there", max_new_tokens=3)
        except UserError:
            refused += 1
    assert refused > 100
