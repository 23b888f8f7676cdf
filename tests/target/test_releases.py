"""Qwen3.5, Gemma 4 and GLM-5.3-Flash, against transformers and llama.cpp, in each form that their files take."""

import json
import random

import pytest
import torch

from drafter.settings import DrafterSettings
from spec import Engine, Fixed, Run, Tree, UserError
from spec.engine.options import EngineOptions
from spec.loading.memory import MemoryEstimate
from spec.loading.options import TargetSettings
from spec.loading.resolve import resolve
from target.kernels.loader import Loader
from target.kernels.select import select_kernels
from target.machine.placement import Hardware
from target.models.target import Places, Target
from tests.files import as_fp8
from tests.ranks import start, succeed
from tests.spec.test_expert_cache import opened
from tests.support import BEST_FIRST, GEMMA4, GLM5, QWEN35_MOE, RELEASES, altered, forward, save_model, slow
from tests.test_conformance import Knowing

WITH_MTP = ["qwen3_5", "qwen3_5_moe", "glm5_next"]
FORMATS = ["hf", "model.gguf"]
KERNELS = [*BEST_FIRST, slow("torch")]
TOKENS = random.Random(0).choices(range(20, 256), k=70)
YARN = dict(
    rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=64, partial_rotary_factor=0.5
)


def expected(name):
    return json.loads((RELEASES / name / "expected.json").read_text())


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("file", FORMATS)
@pytest.mark.parametrize("name", [*WITH_MTP, "gemma4", "gemma4_moe"])
def test_golden_prompts(name, file, kernels):
    engine = Engine.load(RELEASES / name / file, None, dtype="float32", kernels=kernels, prefill_chunk=37)
    assert engine.target.architecture.native
    for prompt in expected(name)["prompts"].values():
        logits, _ = forward(engine.target, prompt["ids"])
        torch.testing.assert_close(logits[-1], torch.tensor(prompt["last_prompt_logits"]), atol=1e-3, rtol=0)
        assert (
            engine.generate(prompt["ids"], max_new_tokens=32).token_ids == prompt["transformers"] == prompt["llama_cpp"]
        )


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("file", FORMATS)
@pytest.mark.parametrize("name", WITH_MTP)
def test_golden_mtp_drafts(name, file, kernels):
    def spy(*inputs):
        outputs = draft(*inputs)
        logits.append(torch.cat(outputs[1]))
        return outputs

    engine = Engine.load(
        RELEASES / name / file, "mtp", policy=Fixed(4), dtype="float32", kernels=kernels, prefill_chunk=37
    )
    draft, engine.drafter.draft, golden = engine.drafter.draft, spy, expected(name)
    for length, right in golden["mtp"].items():
        logits, prompt = [], golden["prompts"][length]
        request = engine.generate(prompt["ids"], max_new_tokens=32)
        assert request.token_ids == prompt["transformers"] and request.rounds[0].draft == right["drafts"]
        torch.testing.assert_close(logits[0], torch.tensor(right["logits"]), atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5_moe", "glm5_next", "gemma4"])  # which have every kind of layer
def test_tritons_kernels_rewind_to_the_golden_tokens(name):
    """In the interpreter, with padded steps. The text passes the window, and the indexer's top-k."""
    prompt = expected(name)["prompts"]["short"]
    drafter = Knowing([prompt["ids"] + prompt["transformers"]])
    engine = Engine.load(
        RELEASES / name / "hf",
        drafter,
        policy=Tree(nodes=9),
        dtype="float32",
        kernels="triton",
        batch_size=1,
        context=64,
        prefill_chunk=9,
    )
    request = engine.generate(prompt["ids"], max_new_tokens=12)
    assert request.token_ids == prompt["transformers"][:12] and any(round.accepted for round in request.rounds)
    assert engine.target.kernels.tuned and not engine.target.kernels.without


def random_sizes(family, rng):
    def kinds(usual, last):
        return [rng.choice([usual, usual, last]) for _ in range(depth - 2)] + [usual, last]

    depth, taps = rng.randint(2, 5), rng.randint(2, 5)
    sizes = dict(num_hidden_layers=depth, hidden_size=rng.choice([40, 64, 72]), tie_word_embeddings=rng.random() < 0.5)
    if family.startswith("Gemma4"):
        sizes |= dict(
            layer_types=kinds("sliding_attention", "full_attention"), sliding_window=rng.choice([1, 5, 16, 33])
        )
        sizes |= dict(
            attention_k_eq_v=rng.random() < 0.5, num_global_key_value_heads=rng.choice([1, 4]), global_head_dim=40
        )
        sizes |= dict(
            num_kv_shared_layers=0, hidden_size_per_layer_input=rng.choice([0, 6]), enable_moe_block=rng.random() < 0.5
        )
        if rng.random() < 0.5:
            sizes |= dict(layer_types=[*sizes["layer_types"], *kinds("sliding_attention", "full_attention")])
            sizes |= dict(num_hidden_layers=2 * depth, num_kv_shared_layers=depth)
        plain = dict(hidden_size_per_layer_input=0, enable_moe_block=False)
        return GEMMA4 | sizes | (plain if family == "Gemma4Unified" else {})
    sizes |= dict(layer_types=kinds("linear_attention", "full_attention"), linear_conv_kernel_dim=taps)
    if family == "Glm5Next":
        sizes |= dict(
            linear_num_heads=rng.choice([1, 3]), linear_head_dim=rng.choice([8, 72]), tie_word_embeddings=False
        )
        sizes |= dict(
            index_kpool=rng.choice([2, 4, 16]), index_topk=32, linear_lower_bound=rng.choice([-5.0, -2.0, None])
        )
        return GLM5 | sizes | dict(mlp_layer_types=["dense", *["sparse"] * (depth - 1)])
    sizes |= dict(linear_num_key_heads=(keys := rng.randint(1, 3)), linear_num_value_heads=keys * rng.randint(1, 3))
    sizes |= dict(linear_key_head_dim=rng.choice([7, 16, 128]), linear_value_head_dim=rng.choice([5, 64, 130]))
    return QWEN35_MOE | sizes | ({"rope_parameters": YARN} if rng.random() < 0.3 else {})


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 8))])
@pytest.mark.parametrize("family", ["Qwen3_5", "Qwen3_5Moe", "Glm5Next", "Gemma4", "Gemma4Unified"])
def test_other_sizes_give_transformers_logits(tmp_path, family, seed):
    model = save_model(tmp_path, family, **random_sizes(family, random.Random(seed)))
    with torch.no_grad():
        theirs = model(torch.tensor([TOKENS])).logits[0]
    engine = Engine.load(tmp_path, None, dtype="float32", kernels="torch" if seed % 4 == 3 else "auto")
    assert engine.target.architecture.native
    torch.testing.assert_close(forward(engine.target, TOKENS, chunk=[1, 9, 70][seed % 3])[0], theirs, atol=2e-3, rtol=0)


@pytest.mark.parametrize("name, tile", [("qwen3_5", 32), slow("qwen3_5_moe", 48), slow("glm5_next", 32)])
def test_fp8_is_what_its_values_give_as_floats(tmp_path, name, tile):
    """A tile of 48 straddles the cut between the keys and the values."""
    as_fp8(RELEASES / name / "hf", tmp_path / "fp8", tmp_path / "wide", (tile, tile), torch.bfloat16)
    ours, theirs = (
        Engine.load(tmp_path / folder, "mtp", policy=Fixed(), dtype="float32") for folder in ("fp8", "wide")
    )
    assert ours.target.checkpoint.weights["model.layers.3.self_attn.o_proj.weight"].kind == "fp8"
    torch.testing.assert_close(forward(ours.target, TOKENS)[0], forward(theirs.target, TOKENS)[0], atol=1e-3, rtol=0)
    assert (
        ours.generate(TOKENS, max_new_tokens=2).rounds[0].draft
        == theirs.generate(TOKENS, max_new_tokens=2).rounds[0].draft
    )


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4", *map(slow, ["qwen3_5_moe", "gemma4_moe", "glm5_next"])])
def test_the_plan_has_the_caches_bytes(name):
    resolved, options = (
        resolve(TargetSettings(path=str(path := RELEASES / name / "hf")), DrafterSettings("ngram")),
        dict(context=500, batch_size=3, share_prefixes=True),
    )
    (device,) = MemoryEstimate(resolved).plan(EngineOptions(**options), Hardware()).devices
    pools = {id(pool): pool.nbytes for layer in Engine.load(path, "ngram", **options).cache.layers for pool in layer}
    lines = "target cache", "recent rows", "recurrent states", "round log"
    assert sum(device.needs.get(line, 0) for line in lines) == sum(pools.values())


@pytest.mark.parametrize("name, cut", [("qwen3_5_moe", 2), ("gemma4", 1), slow("gemma4_moe", 2), slow("glm5_next", 4)])
def test_layers_on_several_devices_give_the_same_bits(name, cut):
    whole, sampling = Engine.load(RELEASES / name / "hf", None), dict(max_new_tokens=30, ignore_eos=True, logprobs=0)
    source, text, (first, second) = (
        whole.target,
        whole.generate(TOKENS, **sampling),
        (select_kernels(cache="auto") for _ in "12"),
    )

    def parted(cut):
        places = Places(dict.fromkeys(range(cut), first), {3: first})
        return Target(source.architecture, source.checkpoint, Loader(source.checkpoint.weights, second), places=places)

    engine = Engine(parted(cut), whole.tokenizer, Knowing([text.tokens]), Tree(nodes=20))
    assert engine.generate(TOKENS, **sampling).logprobs == text.logprobs
    if name == "gemma4":
        with pytest.raises(UserError, match="layers from 1 on share caches"):
            parted(3)


@pytest.mark.slow
@pytest.mark.parametrize("file", FORMATS)
@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4_moe", "glm5_next"])
def test_experts_from_a_disk_give_the_same_bits(name, file):
    engines = (opened(RELEASES / name / file, size) for size in (None, 100_000))
    held, read = (engine.generate(TOKENS, max_new_tokens=9, logprobs=0).logprobs for engine in engines)
    assert held == read


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe", "glm5_next"])
def test_a_gguf_files_heads_split_between_ranks(name, tmp_path):
    prompt = expected(name)["prompts"]["long"]
    line = (
        "split=heads",
        f"target.path={RELEASES / name / 'model.gguf'}",
        "target.dtype=float32",
        "drafter=mtp",
        "policy=tree",
    )
    succeed(start(2, *line, f"prompt_ids={prompt['ids']}", "max_new_tokens=32", "out=o", cwd=tmp_path))
    assert Run(tmp_path / "o").generations["token_ids"][0] == prompt["transformers"]


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("qwen3_5", {"linear_num_value_heads": 5}, "5 recurrent heads cannot share 2 key heads"),
        ("qwen3_5", {"linear_conv_kernel_dim": 1}, "may have 2 to 64 taps"),
        ("qwen3_5", {"intermediate_size": 8}, r"model\.language_model\.layers\.0\.mlp\.gate_proj\.weight is"),
        ("qwen3_5", {"layer_types": ["linear_attention"]}, "'layer_types' has 1 entries, and should have 4"),
        ("gemma4", {"num_kv_shared_layers": 5}, "a kind of layer with no cache to read"),
        ("glm5_next", {"index_topk": 18}, "a multiple of 'index_kpool'"),
    ],
)
def test_a_wrong_config_is_named(tmp_path, name, change, message):
    text = json.loads((RELEASES / name / "hf" / "config.json").read_text())["text_config"]
    with pytest.raises(UserError, match=message):
        Engine.load(altered(RELEASES / name / "hf", tmp_path / "model", {"text_config": text | change}), None)
