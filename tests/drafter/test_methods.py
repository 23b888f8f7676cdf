"""EAGLE-3, DFlash2, DSpine and the tree builders against their upstream outputs. Every size comes from the case."""

import math
from itertools import takewhile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

from drafter.base import Text
from drafter.tree import best_first, grown, search_inputs
from spec import Engine, Fixed, Run, Sampling, Tree, UserError
from target.kernels.select import select_kernels
from target.state.pages import pages_for
from target.step.batch import Chunk
from tests.files import as_eagle3
from tests.support import GOLDEN, TUNED, altered, fixed_engine, methods

pytestmark = pytest.mark.upstream

FOLDER, OURS = methods(""), GOLDEN.with_name("methods")
CASES = {file.parent: load_file(file) for file in sorted(FOLDER.glob("*/case.safetensors"))}
assert CASES, f"{FOLDER} holds no cases"
KERNELS = TUNED[0], "torch", "triton"


def having(tensor):
    return [
        pytest.param(case, folder, id=str(folder.relative_to(FOLDER)))
        for case in CASES
        for folder in (case, case / "as_speculators")
        if tensor in CASES[case] and folder.exists()
    ]


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def rounds_of(case, folder, kernels="auto", k=None, data=None):
    """Yields the drafter with each round's text, once it has observed that round's context."""
    data, seen = data or CASES[case], 0
    policy = Fixed(k or data["draft_tokens"].shape[1])
    drafter = Engine.load(case / "target", folder, dtype="float32", kernels=kernels, policy=policy).drafter
    tokens, pages = (
        data["input_ids"].tolist(),
        [*range(pages_for(len(data["features"]) + drafter.tree_scratch + 64))][::-1],
    )
    for row, n in enumerate(data["context_lengths"].tolist()):
        if n > seen:
            drafter.observe([Chunk(tokens[seen:n], seen, pages)], data["features"][seen:n], tokens[seen + 1 : n + 1])
        seen = n
        yield row, drafter, Text(tokens[: n + 1], pages, Sampling(seed=0))


def unrecorded(drafter, text, k, forced=None):
    """Returns the outputs of the drafter's own step, in which `forced` tokens take the place of its choices."""
    outputs, ops, captured = [], drafter.kernels, drafter.draft
    drafter.draft = lambda *inputs: (
        outputs.append(drafter._draft(*(torch.tensor(np.array(a)) for a in inputs))) or outputs[0]
    )
    sample, choices = ops.sample, iter(() if forced is None else forced[:, None])
    ops.sample = sample if forced is None else lambda *_: next(choices)
    drafter.propose([text], k)
    drafter.draft, ops.sample = captured, sample
    return outputs[0]


@pytest.mark.parametrize("kernels", KERNELS[:2])
@pytest.mark.parametrize("case, folder", having("forced_logits"))
def test_eagle3(case, folder, kernels):
    data = CASES[case]
    k = data["draft_tokens"].shape[1]
    for row, drafter, text in rounds_of(case, folder, kernels):
        hidden, norm = [], drafter.model.norm
        drafter.model.norm = lambda x, hidden=hidden, norm=norm: hidden.append(norm(x)) or hidden[-1]
        close(torch.cat(unrecorded(drafter, text, k)[1]), data["logits"][row])
        close(torch.cat(hidden), data["hidden"][row])
        drafter.model.norm = norm
        close(torch.cat(unrecorded(drafter, text, k, data["forced_tokens"][row])[1]), data["forced_logits"][row])


@pytest.mark.parametrize("kernels", KERNELS[:2])
@pytest.mark.parametrize("case, folder", having("forced_probs"))
def test_selectors(case, folder, kernels):
    data = CASES[case]
    k = data["draft_tokens"].shape[1]
    for row, drafter, text in rounds_of(case, folder, kernels):
        hidden, links = unrecorded(drafter, text, k)
        close(hidden[0, :, : drafter.config.hidden], data["hidden"][row])
        close(drafter.chain.bases(hidden[0, 1:]), data["base_logits"][row])
        close(torch.cat([link.logits for link in links]).softmax(-1), data["probs"][row])
        forced = torch.cat([link.logits for link in unrecorded(drafter, text, k, data["forced_tokens"][row])[1]])
        close((forced / data["forced_temperature"]).softmax(-1), data["forced_probs"][row])


@pytest.mark.slow
@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("case, folder", having("draft_tokens"))
def test_drafts(case, folder, kernels):
    data = CASES[case]
    for row, drafter, text in rounds_of(case, folder, kernels):
        expected = data["draft_tokens"][row].tolist()
        assert drafter.propose([text], len(expected))[0].tokens == expected
        if kernels == "triton":  # whose interpreter is slow
            assert drafter.propose_tree([text], 2, 3)[0].tokens[0] == expected[0]
            break


@pytest.mark.parametrize("case, folder", having("features"))
def test_taps(case, folder):
    data, engine = CASES[case], fixed_engine(case / "target", folder, dtype="float32")
    close(engine.hidden_states(data["input_ids"][:-1].tolist(), engine.drafter.taps).flatten(1), data["features"])


@pytest.mark.parametrize("case, folder", having("run0.output"))
def test_whole_generations(case, folder):
    data = CASES[case]
    engine = Engine.load(case / "target", folder, dtype="float32", policy=Fixed(data["run0.proposals"].shape[1]))
    for run in sorted({name.partition(".")[0] for name in data if name.startswith("run")}):
        prompt, count, proposals, accepted, output = (
            data[f"{run}.{name}"].tolist() for name in "prompt max_new_tokens proposals accepted output".split()
        )
        options = dict(max_new_tokens=count + 1, ignore_eos=True)  # DeepSpec may run a round on its last token
        request = engine.generate(prompt, **options)
        assert request.token_ids[:count] == output
        assert [round[:2] for round in request.rounds[: len(accepted)]] == [*zip(proposals, accepted, strict=True)]
        chain, engine.policy = engine.policy, Tree(engine.k, nodes=20)
        branched = engine.generate(prompt, **options)
        assert branched.token_ids == request.token_ids and len(branched.rounds) <= len(request.rounds)
        engine.policy = chain


def paths_of(tokens, parents):
    paths = []
    for token, parent in zip(tokens, parents, strict=True):
        paths.append((*(paths[parent] if parent >= 0 else ()), token))
    return set(paths)


@pytest.mark.parametrize("case, folder", having("tree.tokens"))
def test_trees_by_levels(case, folder):
    data = CASES[case]
    for row, drafter, text in rounds_of(case, folder, k=(levels := int(data["tree.levels"]))):
        drafter.width, tokens = int(data["tree.width"]), data["tree.tokens"][row, 1:].tolist()
        (tree,) = drafter.propose_tree([text], levels, len(tokens))
        assert paths_of(tree.tokens, tree.parents) == paths_of(tokens, (data["tree.parents"][row, 1:] - 1).tolist())


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("case, folder", having("tree0.tokens"))
def test_trees_best_first(case, folder, kernels):
    """All the case's lines grow in one batch."""
    data, ops = CASES[case], select_kernels(kernels)
    bases, (lines, k, vocab) = data["base_logits"].flatten(0, 1), data["base_logits"].shape
    settings = sorted({name.partition(".")[0] for name in data if name.startswith("tree")})
    for name in settings[:2] if kernels == "triton" else settings:
        tokens, parents = (data[f"{name}.{part}"][:, 1:] for part in ("tokens", "parents"))
        usual = {"width": min(tokens.shape[1], vocab), "floor": 0, "slope": 1, "bias": 0}
        width, floor, slope, bias = (float(data.get(f"{name}.{key}", value)) for key, value in usual.items())

        def expand(pick, width=width):
            markov = data["markov_w1"][pick.tokens] @ data["markov_w2"].T if "markov_w1" in data else 0
            return ops.children(bases[pick.rows] + markov, int(width))

        texts = [Text([anchor], [], Sampling(), calibration=(slope, bias)) for anchor in data["anchor_tokens"].tolist()]
        inputs = [torch.tensor(array).contiguous() for array in search_inputs(texts, np.zeros((k, lines), np.int64))]
        for line, values in enumerate(best_first(ops, expand, tokens.shape[1], inputs).tolist()):
            tree = grown(values).prefix(len([*takewhile(lambda s, floor=floor: math.exp(s) >= floor, values[::5])]))
            count = int((tokens[line] >= 0).sum())
            assert (tree.tokens, tree.parents) == (tokens[line, :count].tolist(), (parents[line, :count] - 1).tolist())


def drafts_of(case, folder):
    data = load_file(case / "case.safetensors")
    found = [
        drafter.propose([text], drafter.block)[0].tokens for _, drafter, text in rounds_of(case, folder, data=data)
    ]
    return found, data["draft_tokens"].tolist()


def test_eagle3_as_llama_cpps_converter_writes_it(tmp_path):
    case = OURS / "eagle3_speculators"
    found, expected = drafts_of(case, as_eagle3(case, tmp_path / "e.gguf", [2, 4, 5]))
    assert found == expected


def test_dflash2_as_gguf(cli, tmp_path):
    case = altered(OURS / "dflash2_zlab_scaled", tmp_path / "case", {"is_causal": True})
    model = altered(OURS / "dflash2_zlab_scaled" / "target", tmp_path / "target")
    letters = Tokenizer(models.BPE({chr(33 + n): n for n in range(83)}, []))
    letters.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    letters.save(str(model / "tokenizer.json"))
    target = f"target.path={model}"
    assert cli("task=convert", target, f"drafter.path={case}", "convert.drafter=f32", "out=d.gguf") is None
    first, second = (drafts_of(OURS / "dflash2_zlab_scaled", path)[0] for path in (case, tmp_path / "d.gguf"))
    assert first == second


@pytest.mark.parametrize("name", ["eagle3_specforge", "eagle3_speculators"])
def test_an_eagle3_needs_nothing_that_only_training_reads(tmp_path, name):
    tensors = {"t2d": None, "verifier_norm.weight": torch.ones(32)}
    found, expected = drafts_of(OURS / name, altered(OURS / name, tmp_path / "d", tensors=tensors))
    assert found == expected


def test_a_sliding_eagle3_forgets_what_is_outside_its_window(tmp_path):
    case = OURS / "eagle3_deepspec"
    sliding = {"layer_types": ["sliding_attention"], "use_sliding_window": True}
    wide, narrow = (altered(case, tmp_path / str(size), sliding | {"sliding_window": size}) for size in (500, 3))
    (found, expected), data = drafts_of(case, wide), load_file(case / "case.safetensors")
    assert found == expected != drafts_of(case, narrow)[0]

    def last_tree(spoilt):
        features, n = data["features"].clone(), int(data["context_lengths"][-1])
        features[n - spoilt] += 3
        *_, (_, drafter, text) = rounds_of(case, narrow, data=data | {"features": features})
        return drafter.propose_tree([text], 4, 30)[0], unrecorded(drafter, text, 4)[1][-1].tolist()

    assert last_tree(4) == last_tree(5) and all(a != b for a, b in zip(last_tree(3), last_tree(4), strict=True))


def test_an_eagle3_of_another_width_than_its_target(llama, tmp_path):
    case, sizes = OURS / "eagle3_deepspec", Engine.load(llama, None).sizes
    config = {
        "target_hidden_size": sizes.hidden,
        "vocab_size": sizes.vocab,
        "target_layer_ids": [0, 1],
        "num_target_layers": None,
    }
    tensors = {f"{name}.weight": torch.randn(sizes.vocab, 32) for name in ("embed_tokens", "lm_head")}
    tensors["fc.weight"] = torch.randn(32, 2 * sizes.hidden)
    engine = fixed_engine(llama, altered(case, tmp_path / "own", config, tensors))
    assert (
        engine.generate([1], max_new_tokens=9).tokens == Engine.load(llama, None).generate([1], max_new_tokens=9).tokens
    )
    with pytest.raises(UserError, match=r"missing: embed_tokens\.weight"):
        fixed_engine(llama, altered(case, tmp_path / "none", config, tensors | {"embed_tokens.weight": None}))


@pytest.mark.parametrize(
    "name, config, message",
    [
        (
            "eagle3_specforge",
            {"architectures": ["Eagle3DeepseekV2ForCausalLM"]},
            "Eagle3DeepseekV2ForCausalLM has latent",
        ),
        ("eagle3_specforge", {"eagle_config": {"use_aux_hidden_state": False}}, "'use_aux_hidden_state' is False"),
        ("eagle3_original", {"logit_scale": 0.5}, "'logit_scale' is 0.5"),
        ("eagle3_original", {"architectures": ["EagleLlamaForCausalLM"]}, "EagleLlamaForCausalLM is not EAGLE-3"),
        ("eagle3_original", {"hidden_size": 64}, "do not match its config"),
        ("eagle3_speculators", {"speculators_model_type": "peagle"}, "'peagle', which is not supported"),
        ("eagle3_speculators", {"fc_norm": True, "norm_before_fc": True}, "exclude each other"),
        ("eagle3_speculators", {"eagle_aux_hidden_state_layer_ids": [1, 2, 99]}, "it taps layer 99"),
        ("dflash2_speculators", {"conv_group_size": 5}, "must divide"),
        ("dflash2_speculators", {"draft_vocab_size": 40}, "reduced vocabulary is not supported"),
    ],
)
def test_variants_are_refused_by_name(tmp_path, name, config, message):
    with pytest.raises(UserError, match=message):
        fixed_engine(OURS / name / "target", altered(OURS / name, tmp_path / "d", config))


def test_a_pickle_is_not_read_and_the_message_says_how_to_convert_it(tmp_path):
    case = OURS / "eagle3_original"
    folder = altered(case, tmp_path / "my drafter")
    for file in folder.glob("*.safetensors"):
        file.unlink()
    torch.save(load_file(case / "model.safetensors"), folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="pickle") as error:
        fixed_engine(case / "target", folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec(str(error.value).partition('python -c "')[2].rstrip('"'), {})
    found, expected = drafts_of(case, folder)
    assert found == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, method", {"e2e_dflash2": "DFlash2", "e2e_dspine": "DSpine", "e2e_eagle3_deepspec": "EAGLE-3"}.items()
)
def test_the_tasks_take_them(cli, name, method):
    pair = f"target.path={OURS / name / 'target'}", f"drafter.path={OURS / name}"
    assert (
        cli("task=bench", *pair, "drafter=mix", "policy=tree", "drafter.quant=q8_0", "prompt_ids=[1,2]", "out=a")
        is None
    )
    assert Run("a").summary["identical"] and Run("a").summary["accepted_length"] > 1
    assert cli("task=plan", *pair, "out=b") is None and Run("b").summary["devices"][0]["bytes"]["drafter weights"] > 2e4
    assert cli("task=predict", *pair, "hardware=h200", "out=c") is None
    assert method in str(Run("c").summary["assumptions"])
    lengths = []
    for policy in ("policy.nodes=null", "policy.nodes=20"):
        cli("task=doctor", *pair, policy, "ignore_eos=true", f"out={policy}")
        lengths.append(Run(policy).summary["accepted_length"])
    assert lengths[1] > lengths[0] > 1.2
    assert "a drafter, not a target" in cli(f"target.path={OURS / name}")
