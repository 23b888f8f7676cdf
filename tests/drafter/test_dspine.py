"""DSpine's files, text, memory and training. test_methods.py holds its drafts to upstream's."""

import json
import math
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from drafter.contents import read_contents
from drafter.corrections import Corrections
from drafter.dspine.config import CODEBOOK
from drafter.formats import read_json_config, read_spec
from drafter.train.build import new_student
from drafter.train.dspine import token_codes
from drafter.train.examples import Blocks, Example, HiddenStates
from drafter.train.kernels import TrainingKernels
from drafter.train.loss import Drafts, Paper
from drafter.train.recipe import Recipe
from spec import Engine, Fixed, Run, Sampling, Tree, UserError
from target.checkpoint.config import Config
from target.checkpoint.hf import Checkpoint
from target.kernels.matrix import Packing
from target.kernels.ops import Kernels
from tests.support import GOLDEN, altered, fixed_engine, open_target

RANDOM, FITTED = (GOLDEN.with_name("methods") / name for name in ("dspine_tencent", "e2e_dspine"))
SPECULATORS, BRIDGE = RANDOM / "as_speculators", "selected_prefix_bridge."


def config_of(folder):
    return json.loads((Path(folder) / "config.json").read_text())


def with_keys(**keys):
    return {"dflash_config": config_of(RANDOM)["dflash_config"] | keys}


def spec_of(folder, target=RANDOM / "target"):
    target = open_target(target)
    return read_spec(Checkpoint(folder), target.checkpoint, target.architecture, Corrections())


@pytest.mark.parametrize("seed", range(3))
def test_a_batch_has_the_baselines_text_and_each_requests_own_drafts(seed):
    rng, baseline = random.Random(seed), Engine.load(FITTED / "target", None)
    policy = [Fixed(5), Fixed(1), Tree(4, nodes=12)][seed]
    engine = Engine.load(FITTED / "target", FITTED, policy=policy, prefill_chunk=rng.choice([5, 64]))
    prompts = [rng.choices(range(80), k=rng.randint(1, 30)) for _ in range(4)]
    options = [dict(max_new_tokens=24, ignore_eos=True, temperature=t, seed=seed) for t in (0, 0, 0.5, 1)]
    requests = [engine.add(prompt, Sampling(**own)) for prompt, own in zip(prompts, options, strict=True)]
    while engine.step():
        pass
    for request, prompt, own in zip(requests, prompts, options, strict=True):
        assert request.token_ids == baseline.generate(prompt, **own).token_ids
        assert [round[:2] for round in request.rounds] == [round[:2] for round in engine.generate(prompt, **own).rounds]
    assert any(round.accepted for request in requests for round in request.rounds)


def test_a_short_block_is_the_start_of_a_long_one():
    drafts = [
        Engine.load(RANDOM / "target", RANDOM, policy=Fixed(k)).generate([4, 9, 2], max_new_tokens=9).rounds[0].draft
        for k in range(1, 6)
    ]
    assert drafts == [drafts[-1][:k] for k in range(1, 6)]


def test_the_release_for_qwen3_8b_has_the_papers_33_million_weights_of_injection():
    sizes = dict(hidden_size=4096, num_hidden_layers=5, layer_types=None, vocab_size=151936, draft_vocab_size=151936)
    own = with_keys(
        selected_prefix_code_bridge={"code_size": 1024, "rank": 512}, selected_prefix_feature_layers=[1, 2, 3, 4, 5]
    )
    values = config_of(RANDOM) | sizes | own | {"code_bridge_second_pass": None}
    shapes = read_json_config(Config(values, RANDOM), 36).shapes()
    assert sum(math.prod(shape) for name, shape in shapes.items() if name.startswith("injection.")) // 10**5 == 330


@pytest.mark.parametrize(
    "source, config, tensors, message",
    [
        (RANDOM, with_keys(selected_prefix_terminal=True), {}, "selected_prefix_terminal' is True"),
        (RANDOM, with_keys(selected_prefix_terminal=None), {}, "selected_prefix_terminal' is missing"),
        (RANDOM, with_keys(selected_prefix_terminal_residual_rank=8), {}, "residual_rank' is 8"),
        (RANDOM, with_keys(selected_prefix_feature_layers=[3, 2, 1]), {}, "after every layer"),
        (RANDOM, with_keys(selected_prefix_last_write_refine={"head_topk": 8}), {}, "different values"),
        (RANDOM, with_keys(selected_prefix_code_bridge={"rank": 10}), {}, "code_size' is missing"),
        (RANDOM, with_keys(conv_kernel_size=2), {}, "'conv_kernel_size' is 2"),
        (RANDOM, {"code_bridge_second_pass": {"first_exact": 0, "head_topk": 4}}, {}, "first_exact' is 0"),
        (RANDOM, {"is_causal": False}, {}, "'is_causal' is False"),
        (RANDOM, {"draft_vocab_size": 40}, {}, "'draft_vocab_size' is 40"),
        (RANDOM, {"architectures": ["Gemma4DSpineModel"]}, {}, "another backbone"),
        (RANDOM, {}, {f"{BRIDGE}out.weight": torch.ones(24, 10)}, "out.weight is not zero"),
        (RANDOM, {}, {"last_write_refine_version": torch.tensor(2)}, "last_write_refine_version is not 1"),
        (RANDOM, {}, {f"{BRIDGE}prev.weight": None}, f"missing: {BRIDGE}prev.weight"),
        (RANDOM, {}, {f"{BRIDGE}early_read_weights": torch.ones(3, 24, 32)}, r"early_read_weights is \[3, 24, 32\]"),
        (RANDOM, {}, {f"{BRIDGE}codebook": torch.full((83, 24), torch.nan)}, "codebook holds a NaN"),
        (SPECULATORS, {"known_anchor_injection": False}, {}, "'known_anchor_injection' is False"),
        (SPECULATORS, {"sample_from_anchor": True}, {}, "'sample_from_anchor' is True"),
        (SPECULATORS, {"transition_top_k": 84}, {}, "within the vocabulary"),
    ],
)
def test_variants_and_damage_are_refused_by_name(tmp_path, source, config, tensors, message):
    with pytest.raises(UserError, match=message):
        fixed_engine(RANDOM / "target", altered(source, tmp_path / "d", config, tensors))


@pytest.mark.parametrize("source", [RANDOM, SPECULATORS, FITTED], ids=lambda source: source.name)
def test_a_written_drafter_has_upstreams_tensors_and_keys(cli, source):
    target = FITTED if source == FITTED else RANDOM
    line = "task=convert", f"target.path={target / 'target'}", f"drafter.path={source}"
    assert cli(*line, "convert.drafter=speculators", "out=d") is None
    torch.testing.assert_close(*(load_file(Path(d) / "model.safetensors") for d in ("d", source)), rtol=0, atol=0)

    def lost(theirs, ours):
        nested = [key for key in theirs if isinstance(theirs[key], dict)]
        differing = {key for key in theirs.keys() - nested if ours.get(key) != theirs[key]}
        return differing.union(*(lost(theirs[key], ours[key]) for key in nested))

    # The defaults, what only Tencent's trainer reads, and the name by which vLLM knows a DSpine.
    unread = {"tie_word_embeddings", "transfer_space_eps", "kappa", "selected_prefix_feature_gt_training"}
    assert lost(config_of(source), config_of("d")) <= unread | {"architectures"}
    assert config_of("d")["architectures"] == ["DSpineDraftModel"]


def test_what_dspine_has_no_form_for_is_refused(cli):
    pair = f"target.path={RANDOM / 'target'}", f"drafter.path={RANDOM}"
    assert "cannot hold DSpine's injections" in cli("task=convert", *pair, "convert.drafter=f32", "out=d.gguf")
    assert "means nothing to DSpine" in cli(*pair, "prompt_ids=[1]", "drafter.sample_from_anchor=true")
    assert "for train.method=dflash2" in cli("task=train", pair[0], "train.method=dspine", "train.conv=3")


def test_the_codebook_is_counted_as_stored_and_a_packed_head_twice_on_a_gpu():
    spec, weights = spec_of(RANDOM), load_file(RANDOM / "model.safetensors")
    plain, packed = (spec.own_footprint(spec.weights, Packing(quant, False, False)) for quant in ("none", "q8_0"))
    floats = [t for name, t in weights.items() if t.is_floating_point() and name != f"{BRIDGE}out.weight"]
    assert plain.weights == sum(tensor.numel() * (4 if tensor.ndim == 1 else 2) for tensor in floats)
    assert spec.weights[CODEBOOK] in packed.mapped and packed.repeated == 83 * 32 * 4


def test_token_codes_are_the_heads_whitened_principal_components(monkeypatch):
    monkeypatch.setattr("drafter.train.dspine.PIECE", 64)
    head = torch.randn(300, 12, generator=torch.Generator().manual_seed(0)) * torch.linspace(1, 4, 12) + 1
    codes, axes = token_codes(head, 5, Kernels())
    unit = F.normalize(head, dim=1)
    left, _, right = torch.linalg.svd(unit - unit.mean(0), full_matrices=False)
    expected = F.normalize(left[:, :5], dim=1)  # up to the order and the signs of the axes
    torch.testing.assert_close(codes.float() @ codes.float().T, expected @ expected.T, atol=0.02, rtol=0)
    torch.testing.assert_close(axes.T @ axes, right[:5].T @ right[:5], atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def taught():
    """The golden drafter as a student, its case, and a function that runs the case's blocks on these labels."""
    case, contents = load_file(RANDOM / "case.safetensors"), read_contents(spec_of(RANDOM))
    states = HiddenStates(open_target(RANDOM / "target"), contents.config.taps, [], 64)
    examples = [Example(case["input_ids"], 1, torch.empty(20, 0))]
    student = new_student(contents.config, Recipe(draft_vocab=None), states, examples, TrainingKernels(), contents)

    def run(labels, progress):
        student.progress, batch = progress, [Blocks(case["features"], case["context_lengths"], case["input_ids"])]
        return student.run(batch, torch.cat([case["anchor_tokens"][:, None], labels], 1), slice(None), labels)

    return student, case, run


def test_training_runs_upstreams_arithmetic(taught):
    _, case, run = taught
    outputs = run(case["forced_tokens"], 1)
    candidates, scores = outputs.shortlist
    torch.testing.assert_close(outputs.logits.log_softmax(2), case["base_logits"].log_softmax(2), atol=1e-4, rtol=0)
    found = (scores / case["forced_temperature"]).softmax(2)
    torch.testing.assert_close(found, case["forced_probs"].gather(2, candidates), atol=1e-4, rtol=0)


def test_early_in_a_run_some_blocks_are_told_the_tokens_before_each_slot(taught):
    _, case, run = taught
    labels = case["forced_tokens"]
    changed = labels.index_add(1, torch.tensor([2]), torch.ones(6, 1, dtype=torch.long)) % 83

    def affected(progress):
        return ((run(labels, progress).logits - run(changed, progress).logits).abs().amax(2) > 1e-5).tolist()

    told, untold = [False] * 3 + [True] * 2, [False] * 5
    assert affected(0) == affected(1 / 6) == [told] * 3 + [untold] * 3
    assert affected(0.28) == [told] + [untold] * 5 and affected(1 / 3) == [untold] * 6
    with torch.no_grad():  # as for the held-out answers
        assert affected(0) == [untold] * 6


@pytest.mark.parametrize("progress, beta", [(0.01, 0.125), (0.5, 0.5)])
def test_the_papers_loss_draft_by_draft(taught, progress, beta):
    student, case, run = taught
    labels = torch.where(torch.arange(5) % 2 == 0, case["forced_tokens"], 7)
    outputs = run(labels, progress)
    p = (9 * torch.randn(6, 5, 83, generator=torch.Generator().manual_seed(0))).softmax(2)
    found = student.losses(Paper(), Drafts(outputs.logits, p, labels, None), outputs, torch.ones(6, 5))
    entropies, weights = F.cross_entropy(outputs.logits.mT, labels, reduction="none"), (-torch.arange(5) / 4).exp()
    weight, cases = beta * (entropies @ weights).mean() / weights.sum(), set()
    for at in ((block, slot) for block in range(6) for slot in range(5)):
        expected = 0.1 * entropies[at] + 0.9 * (outputs.logits[at].softmax(0) - p[at]).abs().sum()
        candidates, q = outputs.shortlist[0][at].tolist(), outputs.shortlist[1][at].softmax(0)
        listed, likely = labels[at] in candidates, bool(p[at][candidates].sum() > 1e-4)
        if likely:
            expected += 0.9 * (q - p[at][candidates] / p[at][candidates].sum()).abs().sum()
            expected -= 0.1 * q[candidates.index(labels[at])].log() if listed else 0
        torch.testing.assert_close(found[at], expected + weight * outputs.losses[at], atol=1e-4, rtol=0)
        cases.add((listed, likely))
    assert len(cases) == 4


def test_a_layers_loss_is_the_angle_of_its_guess_from_the_labels_code(taught):
    """Negating a token's code turns each of the three layers' 1 - cos into 1 + cos, where no slot is sent that code."""
    student, case, run = taught
    labels = case["forced_tokens"].clone()
    labels[:, 3] = 81
    before = run(labels, 1).losses
    student.codebook[81] *= -1
    after = run(labels, 1).losses
    student.codebook[81] *= -1
    torch.testing.assert_close(before[:, 3] + after[:, 3], torch.full((6,), 6.0))
    assert torch.equal(before[:, :3], after[:, :3]) and (before[:, 3] != after[:, 3]).all()


@pytest.mark.slow
@pytest.mark.parametrize("shape", [("train.layers=1", "train.window=0"), ("train.layers=2", "train.block=1")])
def test_the_smallest_drafters_train_and_load(cli, tmp_path, shape):
    (tmp_path / "p.jsonl").write_text("".join(json.dumps({"prompt_ids": [n, 3]}) + "\n" for n in range(20)))
    line = "task=train", f"target.path={FITTED / 'target'}", "prompts=p.jsonl", "train.method=dspine", "train.steps=3"
    assert cli(*line, *shape, "train.conversations=20", "train.answer_tokens=12", "train.rank=8", "out=o") is None
    stored, layers = load_file("o/drafter/model.safetensors"), Run("o").summary["settings"]["train"]["layers"]
    assert stored[f"{BRIDGE}early_read_weights"].shape == (layers - 1, 16, 32)
    assert stored[f"{BRIDGE}feature_write_weights"].any()
    engine, options = fixed_engine(FITTED / "target", "o/drafter"), dict(max_new_tokens=9, ignore_eos=True)
    request = engine.generate([1], **options)
    assert request.rounds[0].draft and engine.drafter.name == "DSpine"
    assert request.tokens == Engine.load(FITTED / "target", None).generate([1], **options).tokens
