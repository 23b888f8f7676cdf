"""What a format's own loader reads is read here too, or is refused for its true cause."""

import json
import struct

import pytest
import torch

from spec import Engine, UserError
from target.models.load import open_checkpoint, read_architecture
from tests.files import Hole, altered_gguf, packed, read_gguf, tiny, write_gguf
from tests.support import altered, fixed_engine, shared

GLM, MLX = "glm-tiny-bf16.gguf", {"group_size": 64, "bits": 4}


def generated(target, drafter=None):
    return fixed_engine(target, drafter).generate([5, 6, 7], max_new_tokens=6, ignore_eos=True)


@pytest.mark.slow
def test_a_router_with_no_name_is_a_sigmoid_only_at_glm_4_7_flashs_sizes(tmp_path):
    _, keys, stored = read_gguf(tiny(GLM))
    keys = {key: value for key, value in keys.items() if not ("indexer" in key or "gating" in key)}
    layer = {name[6:]: Hole(t.kind, t.shape) for name, t in stored.items() if name.startswith("blk.3.")}
    layer = {name: hole for name, hole in layer.items() if "indexer" not in name}

    def file(depth, vocab):
        hidden = keys[".embedding_length"]
        tensors = {f"blk.{n}.{name}": hole for n in range(depth) for name, hole in layer.items()}
        tensors |= {"token_embd.weight": Hole("F16", (vocab, hidden)), "output_norm.weight": Hole("F32", (hidden,))}
        sizes = {".block_count": depth, ".nextn_predict_layers": 0, ".leading_dense_block_count": 0}
        return write_gguf(tmp_path / f"{depth}-{vocab}.gguf", "deepseek2", keys | sizes, tensors)

    assert read_architecture(open_checkpoint(file(47, 154880))).experts.score == "sigmoid"
    with pytest.raises(UserError, match="router is a softmax"):
        open_checkpoint(file(47, 102400))


@pytest.mark.slow
def test_the_tensors_that_llama_cpp_can_do_without_get_its_defaults(tmp_path):
    stored = read_gguf(tiny(GLM))[2]
    stated = {name: packed(torch.zeros(t.shape)) for name, t in stored.items() if "exp_probs_b" in name}
    stated["blk.4.nextn.shared_head_norm.weight"] = stored["output_norm.weight"]
    whole = generated(altered_gguf(tiny(GLM), tmp_path / "whole.gguf", tensors=stated), "mtp")
    bare = generated(altered_gguf(tiny(GLM), tmp_path / "bare.gguf", tensors=dict.fromkeys(stated)), "mtp")
    assert (bare.token_ids, bare.rounds[0].draft) == (whole.token_ids, whole.rounds[0].draft)


def test_a_model_relabelled_to_lose_its_indexer_ends_at_the_top_k(glm, tmp_path):
    relabelled = altered(glm, tmp_path / "m", {"model_type": "deepseek_v3"})
    assert (Engine.load(relabelled, None).context, Engine.load(relabelled, None, indexer=False).context) == (8, 256)


@pytest.mark.parametrize("number, cause", [(42, r"\(Q2_0\), which is not"), (43, r"\(F8_E4M3\)"), (142, "a fork's")])
def test_a_gguf_type_that_is_not_read_is_named(tmp_path, number, cause):
    data = write_gguf(path := tmp_path / "m.gguf", "llama", {}, {"w": Hole("F16", (64,))}).read_bytes()
    path.write_bytes(data.replace(struct.pack("<QI", 64, 1), struct.pack("<QI", 64, number)))
    with pytest.raises(UserError, match=f"{cause}.*Use another quantization"):
        Engine.load(path, None)


@pytest.mark.parametrize(
    "config, cause",
    [
        ({"quantization": MLX, "quantization_config": MLX}, "MLX's 4-bit"),
        ({"quantization": MLX}, "MLX's 4-bit"),
        ({"quantization": MLX, "model_type": "mistral"}, "MLX's 4-bit"),
        ({"quantization_config": {"quant_algo": "W4A16"}}, "'quantization_config' packs them"),
    ],
)
def test_another_programs_quantization_is_named(llama, tmp_path, config, cause):
    tensors = {"lm_head.weight": torch.zeros(264, 8, dtype=torch.uint32), "lm_head.scales": torch.ones(264, 1)}
    folder = altered(llama, tmp_path / "m", config, tensors)
    for target, drafter in ((folder, None), (llama, "model"))[: 1 if "model_type" in config else 2]:
        with pytest.raises(UserError, match=f"{cause}.*BF16, FP8 or GGUF"):
            fixed_engine(target, drafter, drafter_path=folder)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4", "gemma4_moe"])
def test_gemma_4_gives_transformers_tokens(family):
    case = json.loads(shared(f"golden/families/{family}/expected.json").read_text())["prompts"]["long"]
    engine = fixed_engine(shared(f"golden/families/{family}/hf"), "ngram", dtype="float32", prefill_chunk=100)
    assert engine.generate(case["ids"], max_new_tokens=12).token_ids == case["transformers"][:12]
