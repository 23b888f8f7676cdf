"""The CUDA path on a real GPU. Only `make test-gpu` and the GPU check collect this file.

The check's rehearsal runs the same tests on the CPU's kernels.
"""

import json
import os
import random

import pytest
import torch

from spec import Auto, Engine, Fixed, Run, Sampling, Tree
from target.checkpoint.synthetic import random_weight
from target.kernels.checks.cases import all_cases, disagreement
from target.kernels.checks.examples import SMALL
from target.kernels.checks.inputs import Inputs
from target.kernels.matrix import NATIVE
from target.kernels.select import select_kernels
from tests.files import tiny
from tests.support import PAIR, RELEASES, forward
from tests.target.test_gguf import FILES, check_golden, golden

DEVICE = "cpu" if os.environ.get("SPEC_GPU") == "rehearse" else "cuda:0"
TOKENS = random.Random(0).choices(range(256), k=80)


def gpu(exact=False):
    return select_kernels(exact=exact, device=torch.device(DEVICE)).unguarded()


def recorded(engine):
    return (
        engine.target.kernels.tuned
        and not getattr(engine.target.kernels, "without", None)
        and not engine.target.varying
        and any(replay.replay not in (None, replay.step) for _, replay in engine.verifier.forward.recordings.values())
    )


@pytest.mark.parametrize("case", list(all_cases(SMALL)), ids=lambda case: case.name)
def test_each_kernel_matches_its_reference(case):
    assert disagreement(case, gpu()) is None


@pytest.mark.parametrize("kind", sorted(NATIVE))
def test_a_product_has_the_same_bits_in_any_batch(kind):
    ops, weight = gpu(), random_weight(kind, (200, 2560))
    x, matrix = Inputs(ops).floats(150, 2560), ops.pack(weight, "none")
    whole = ops.linear(x, matrix)
    right, share = x.cpu() @ weight.read().float().T, 0.06 if DEVICE == "cpu" else 0.03  # a CPU's inputs have 8 bits
    torch.testing.assert_close(whole.cpu(), right, atol=share * float(right.std()), rtol=0)
    for rows in (1, 12):
        assert torch.equal(ops.linear(x[:rows], matrix), whole[:rows])


@pytest.mark.parametrize("weights", ["iq2mix", "q2k"])
def test_golden_tokens(weights):
    engine = Engine.load(tiny(FILES[weights]), None, dtype="float32", device=DEVICE, prefill_chunk=20)
    check_golden(engine, golden(weights, "sparse"))
    assert recorded(engine)


@pytest.mark.parametrize("name, drafter", [("qwen3_5_moe", "mtp"), ("glm5_next", "mtp"), ("gemma4", "ngram")])
def test_recurrent_and_sliding_models_golden_tokens(name, drafter):
    prompts = json.loads((RELEASES / name / "expected.json").read_text())["prompts"]
    engine = Engine.load(RELEASES / name / "hf", drafter, policy=Fixed(3), dtype="float32", device=DEVICE)
    for prompt in prompts.values():
        assert engine.generate(prompt["ids"], max_new_tokens=32).token_ids == prompt["transformers"]
    assert recorded(engine)


@pytest.mark.parametrize("weights", ["iq2mix", "q2k"])
def test_a_step_has_the_same_bits_in_any_batch(weights):
    target = Engine.load(tiny(FILES[weights]), None, device=DEVICE).target
    alone = forward(target, TOKENS, [3], chunk=1)
    for chunk in (5, 13, 80):
        assert all(map(torch.equal, alone, forward(target, TOKENS, [3], chunk)))


@pytest.mark.parametrize("drafter", ["mtp", "dspark"])
def test_the_drafter_never_changes_the_text(drafter):
    path, named = (PAIR / "target", PAIR) if drafter == "dspark" else (tiny(FILES["q2k"]), drafter)
    samplings = [Sampling(max_new_tokens=40, ignore_eos=True, temperature=t, top_p=0.9, seed=1) for t in (0, 1)]
    texts = []
    for source, policy in ((None, None), (named, Fixed(3)), (named, Auto()), (named, Tree(nodes=12))):
        engine = Engine.load(path, source, policy=policy, device=DEVICE)
        requests = [engine.add([1, 2, 3 + n], sampling) for n, sampling in enumerate(samplings)]
        while engine.step():
            pass
        texts.append([request.token_ids for request in requests])
        assert recorded(engine)
    assert texts[0] == texts[1] == texts[2] == texts[3]


def test_the_ratio_rule_samples_as_on_the_cpu():
    engines = [Engine.load(PAIR / "target", PAIR, policy=Fixed(3), device=d, dtype="float32") for d in (DEVICE, "cpu")]
    ours, theirs = (e.generate([1, 2, 3], max_new_tokens=20, temperature=1, seed=2, rule="ratio") for e in engines)
    assert ours.tokens == theirs.tokens and [r.draft for r in ours.rounds] == [r.draft for r in theirs.rounds]


@pytest.mark.parametrize("offload", ["experts", "layers"])
def test_offloading_keeps_the_golden_tokens(cli, tmp_path, offload):
    prompt, expected = golden("q2k", "sparse")[0]
    options = "target.dtype=float32", "drafter=mtp", "ignore_eos=true", f"device={DEVICE}", f"offload.{offload}=2"
    inputs = f"prompt_ids={prompt['ids']}", f"max_new_tokens={len(expected['transformers'])}"
    assert cli(f"target.path={tiny(FILES['q2k'])}", *options, *inputs, "out=run") is None
    assert Run(tmp_path / "run").generations["token_ids"][0] == expected["transformers"]
