"""The students on a second device, and in mixed precision."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_leaves

from drafter.adapt.carry import carried_config
from drafter.adapt.regression import most_rows, unshrunk_ridge
from drafter.dspark.load import SHIPPED, inspect
from drafter.train.build import new_student
from drafter.train.dspark import BlockStudent
from drafter.train.examples import Blocks, Example, HiddenStates
from drafter.train.kernels import TrainingKernels
from drafter.train.loss import Distill, Drafts, Overlap, Pace, draft_weights
from drafter.train.recipe import Recipe
from drafter.train.shapes import new_config
from drafter.train.student import Frozen
from drafter.train.trainer import Trainer
from drafter.train.vocabulary import Vocabulary
from target.checkpoint.hf import Checkpoint
from target.kernels.ops import Kernels
from target.parallel.group import SingleProcess
from tests.support import PAIR, LikeCuda, open_target

KINDS = {"dspark": {}, "rnn": {"markov": "rnn"}, "dflash2": {"method": "dflash2"}, "eagle3": {"method": "eagle3"}}
KINDS["dspine"] = {"method": "dspine"}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def trainer_for(kind, dtype, device="cpu"):
    sizes = dict(layers=2, head_dim=8, mlp=16, rank=8, draft_vocab=40, scored=24, batch=2, taps=[1, 2])
    target, recipe = open_target(PAIR / "target"), Recipe(**sizes | kind)
    tokens = torch.randint(5, (2, 40), generator=torch.Generator().manual_seed(0))
    examples, states = [Example(own, 9, torch.empty(39, 0)) for own in tokens], HiddenStates(target, [1, 2], [], 64)
    config, kernels = new_config(recipe, target.architecture), TrainingKernels(dtype, torch.device(device))
    student = new_student(config, recipe, states, examples, kernels)
    return Trainer(student, states, examples, recipe, Distill(), SingleProcess(), {})


@every_kind
def test_a_step_keeps_each_tensor_on_its_device(kind):
    """The meta device stands in for a GPU."""
    with LikeCuda():
        (trainer := trainer_for(kind, torch.bfloat16, "meta")).backward()
        assert all(parameter.grad.is_meta for parameter in trainer.student.parameters.values())
        assert all(tensor.is_meta for tensor in trainer.student.tensors().values())


@every_kind
def test_mixed_precision_has_nearly_the_same_gradients(kind):
    exact, mixed = trainer_for(kind, torch.float32), trainer_for(kind, torch.bfloat16)
    for _ in range(2):  # until no layer's output is zero
        exact.backward()
        exact.update(0.1, 0.1)
    mixed.position.done = exact.done
    for name, parameter in mixed.student.parameters.items():
        parameter.data = exact.student.parameters[name].data
    exact.backward(), mixed.backward()
    ours, theirs = (torch.cat([p.grad.flatten() for p in own.student.parameters.values()]) for own in (mixed, exact))
    assert ours.dtype == torch.float32 and 0 < (ours - theirs).norm() < 0.1 * theirs.norm()


@pytest.mark.parametrize("taps, slots", [(1, 3), (2, 4), (4, 2)])
def test_trainings_convolution_is_the_reference(taps, slots):
    torch.manual_seed(taps)
    x, base, delta = torch.randn(3 * slots, 8), torch.randn(taps, 8), torch.randn(3 * slots, taps, 2)
    for add in (None, torch.randn_like(x)):
        ours, reference = (ops.convolve(x, base, delta, slots, add) for ops in (TrainingKernels(), Kernels()))
        torch.testing.assert_close(ours, reference)


@pytest.mark.parametrize("k", [1, 3, 7])
def test_pace_weighs_a_draft_by_the_derivative_of_the_accepted_length(k):
    generator = torch.Generator().manual_seed(k)
    logits, labels = 3 * torch.randn(9, k, 5, generator=generator), torch.randint(-1, 5, (9, k), generator=generator)
    drafts = Drafts(logits, torch.randn(9, k, 5, generator=generator).softmax(-1), labels, None)
    right = torch.nn.functional.pad(logits.softmax(-1), (1, 0)).gather(2, labels[..., None] + 1)[..., 0]
    log_chances = ((1 + right) / 2).log().requires_grad_()
    (wanted,) = torch.autograd.grad(log_chances.cumsum(1).exp().sum(), log_chances)
    usual = draft_weights(torch.ones(9, k))
    torch.testing.assert_close(Pace()(drafts) / Distill()(drafts) * usual, wanted / wanted.sum() * usual.sum())


def test_overlap_gives_up_on_a_token_that_it_has_no_way_to_guess():
    def pull(loss, logit):
        logits = torch.tensor([[[logit, 0.0]]], requires_grad=True)
        drafts = Drafts(logits, torch.tensor([[[1.0, 0.0]]]), torch.tensor([[0]]), None)
        return -float(torch.autograd.grad(loss(drafts).sum(), logits)[0][0, 0, 0])

    assert pull(Overlap(), -12.0) == pytest.approx(0.3 * pull(Pace(), -12.0), abs=1e-3)
    assert pull(Overlap(), 0.0) > pull(Pace(), 0.0) > 0


class Largest(LikeCuda):
    """Also notes the bytes of the largest tensor that any operation makes."""

    size = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        made = super().__torch_dispatch__(operation, types, arguments, options)
        self.size = max([self.size, *(t.nbytes for t in tree_leaves(made) if isinstance(t, torch.Tensor))])
        return made


def test_a_drafter_is_carried_to_glms_width_in_bounded_memory():
    """The meta device stands in for a GPU. A Gram matrix of all 30,720 features would take 3.5 GiB."""
    glm = SimpleNamespace(hidden=6144, depth=78, vocab=154880, context=202752)
    source, tokens = inspect(Checkpoint(SHIPPED)), SimpleNamespace(spare=lambda token: token)
    config, ops = (
        carried_config(source, 30, glm, tokens, [], None),
        TrainingKernels(torch.bfloat16, torch.device("meta")),
    )
    assert config.taps == (3, 21, 39, 57, 75) and config.shapes()["fc.weight"] == (576, 30720)
    rows, ids = most_rows(features := 30720), torch.arange(glm.vocab)
    with Largest() as largest:
        x, y = ops.zeros(rows, features), ops.zeros(rows, config.hidden).float()
        assert unshrunk_ridge(x, y, 1.0, False, ops).shape == (576, features)
        ends = (
            torch.linspace(0, 1, count)[:, None].expand(-1, config.hidden) for count in (glm.vocab, config.draft_vocab)
        )
        frozen = Frozen(Vocabulary(ids[: config.draft_vocab], ids), *ends, torch.ones(features))
        student, text = BlockStudent(config, frozen, ops, 0, None), ids[:400]
        batch = [Blocks(ops.zeros(len(text), features), torch.arange(100, 196), text)] * 8
        blocks = ids[: 8 * 96 * 8].view(-1, 8)
        student.run(batch, blocks, slice(2048), ops.put(blocks[:, 1:])).logits.sum().backward()
    assert student.parameters["fc.weight"].grad.is_meta and rows >= 16384 and largest.size <= 1 << 30
