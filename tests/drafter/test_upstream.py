"""Our drafter against the outputs of DeepSpec, speculators and z-lab. Every size comes from the case."""

import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from drafter.base import Text
from drafter.dspark.drafter import DSpark
from drafter.dspark.load import inspect, load_dspark
from drafter.train.dspark import run_blocks
from drafter.train.examples import Blocks, labels_of
from drafter.train.loss import Drafts, Paper, weighted_mean
from spec import Engine, Fixed, Sampling, Threshold
from target.checkpoint.hf import Checkpoint
from target.kernels.loader import Loader
from target.kernels.select import select_kernels
from target.state.pages import pages_for
from target.step.batch import Chunk
from tests.support import BEST_FIRST, GOLDEN, forward, open_target

pytestmark = pytest.mark.upstream

FOLDER = Path(os.environ.get("SPEC_UPSTREAM_CASES") or GOLDEN)
CASES = {file.parent: load_file(file) for file in sorted(FOLDER.glob("*/case.safetensors"))}
assert CASES, f"{FOLDER} holds no cases"


def drafters(having):
    """Each case with that tensor, once for every format that its drafter is saved in."""
    return [
        pytest.param(case, folder, id=str(folder.relative_to(FOLDER)))
        for case in CASES
        for folder in (case, case / "as_speculators")
        if having in CASES[case] and folder.exists()
    ]


def load(case, folder, kernels):
    checkpoint = Checkpoint(folder)
    if (case / "target").exists():
        return load_dspark(checkpoint, open_target(case / "target", kernels))
    return DSpark(inspect(checkpoint), Loader(checkpoint, select_kernels(kernels)))


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def teacher_force(drafter, sequences, tokens):
    config = drafter.config
    slots = torch.nn.functional.pad(tokens[:, :1], (0, config.slots - 1), value=config.mask_token)
    x = drafter.kernels.take(drafter.embedding, slots.flatten())
    return drafter.chain.forced(run_blocks(drafter.backbone, sequences, x, config.slots), tokens[:, :-1])


def check_links(links, data, row, prefix=""):
    if f"{prefix}logits" in data:
        close(torch.cat([link.logits for link in links]), data[f"{prefix}logits"][row])
    assert (links[0].confidence is not None) == (f"{prefix}confidence_logits" in data)
    if links[0].confidence is not None:
        close(torch.cat([link.confidence[0] for link in links]), data[f"{prefix}confidence_logits"][row])


@pytest.mark.parametrize("kernels", [*BEST_FIRST, "torch"])
@pytest.mark.parametrize("case, folder", drafters("hidden"))
def test_blocks(case, folder, kernels):
    data, drafter, outputs, seen = CASES[case], load(case, folder, kernels), [], 0
    pages = list(range(pages_for(len(data["features"]) + drafter.scratch)))[::-1]
    drafter.allocate(len(pages))
    draft = drafter.draft
    drafter.draft = lambda *inputs: outputs.append(draft(*inputs)) or outputs[-1]
    assert drafter.block == data["draft_tokens"].shape[1]
    for row, (n, anchor) in enumerate(
        zip(data["context_lengths"].tolist(), data["anchor_tokens"].tolist(), strict=True)
    ):
        if n > seen:
            drafter.observe([Chunk([0] * (n - seen), seen, pages)], data["features"][seen:n], [])
        text, seen = Text([0] * n + [anchor], pages, Sampling()), n
        assert drafter.propose([text], 1)[0].tokens == data["draft_tokens"][row, :1].tolist()
        assert drafter.propose([text], drafter.block)[0].tokens == data["draft_tokens"][row].tolist()
        hidden, links = outputs[-1]
        close(hidden[0], data["hidden"][row])
        close(drafter.kernels.linear(hidden[0, -drafter.block :], drafter.chain.head), data["base_logits"][row])
        check_links(links, data, row)
        if "forced_tokens" in data:
            forced = data["forced_tokens"][row, :, None]
            links = drafter.chain(hidden, torch.tensor([anchor]), drafter.block, lambda k, _, forced=forced: forced[k])
            check_links(links, data, row, "forced_")


@pytest.mark.parametrize("case, folder", drafters("hidden"))
def test_the_training_pass_gives_the_same_blocks(case, folder):
    data, drafter = CASES[case], load(case, folder, "torch")
    prefix = "forced_" if "forced_tokens" in data else ""
    tokens = torch.cat([data["anchor_tokens"][:, None], data["forced_tokens" if prefix else "draft_tokens"]], 1)
    sequences = [Blocks(data["features"], part, None) for part in data["context_lengths"].chunk(2)]
    close(teacher_force(drafter, sequences, tokens)[0], data["forced_logits" if prefix else "base_logits"])


@pytest.mark.parametrize("case, folder", drafters("input_ids"))
def test_taps(case, folder):
    taps = inspect(Checkpoint(folder)).taps
    close(forward(open_target(case / "target"), CASES[case]["input_ids"].tolist(), taps)[1], CASES[case]["features"])


@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize("case, folder", drafters("run0.prompt"))
def test_generations(case, folder, kernels):
    for prefix in {name.split(".")[0] for name in CASES[case] if name.startswith("run")}:
        run = {
            name.split(".")[1]: value.tolist() for name, value in CASES[case].items() if name.startswith(prefix + ".")
        }
        policy = Threshold(threshold=run["confidence_threshold"]) if run["confidence_threshold"] else Fixed()
        engine = Engine.load(case / "target", folder, policy=policy, kernels=kernels, prefill_chunk=4)
        request = engine.generate(run["prompt"], max_new_tokens=run["max_new_tokens"], stop_ids=run["stop_tokens"])
        assert request.token_ids == run["output"]
        rounds = [
            ([token for token in draft if token >= 0], accepted, length)
            for draft, accepted, length in zip(run["proposals"], run["accepted"], run["accept_lengths"], strict=True)
        ]
        # Upstream runs one more round when the budget is already met by the pending anchor.
        wasted = 1 + sum(run["accept_lengths"][:-1]) == run["max_new_tokens"]
        assert [round[:3] for round in request.rounds] == rounds[: len(rounds) - wasted]


@pytest.mark.parametrize("case, folder", drafters("train.loss"))
def test_loss(case, folder):
    data = {name.removeprefix("train."): value for name, value in CASES[case].items() if name.startswith("train.")}
    drafter, target = load(case, folder, "torch"), open_target(case / "target", "torch")
    sequences, tokens, p, supervised = [], [], [], []
    for ids, mask, anchors in zip(data["input_ids"], data["loss_mask"].bool(), data["anchors"], strict=True):
        anchors = anchors[anchors >= 0]
        logits, taps = forward(target, ids.tolist(), drafter.taps)
        positions, carries = labels_of(ids, mask, anchors, drafter.block)
        sequences.append(Blocks(taps, anchors, ids))
        tokens.append(ids[torch.cat([anchors[:, None], positions], 1)])
        p.append(logits.softmax(-1)[positions - 1])
        supervised.append(carries)
    tokens, supervised = torch.cat(tokens), torch.cat(supervised)
    assert torch.equal(supervised, data["supervised"][data["anchors"] >= 0].bool())
    logits, confidence = teacher_force(drafter, sequences, tokens)
    drafts = Drafts(logits, torch.cat(p), tokens[:, 1:], confidence)
    for name, value in (Paper().terms(drafts) | {"loss": Paper()(drafts)}).items():
        close(weighted_mean(value, supervised), data[name])
