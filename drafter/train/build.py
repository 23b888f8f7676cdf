"""Makes a student, from nothing or from another drafter, and turns it back into a drafter."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from drafter.config import EMBEDDING, HEAD, TrainedConfig
from drafter.contents import Contents
from drafter.dspark.config import OWN, DSparkConfig
from drafter.dspark.user_head import Head, load_head
from drafter.dspine.config import CODEBOOK, DSpineConfig
from drafter.eagle3.config import Eagle3Config
from drafter.train.dspark import BlockStudent
from drafter.train.dspine import DSpineStudent
from drafter.train.eagle3 import Eagle3Student
from drafter.train.examples import Example, HiddenStates
from drafter.train.recipe import Recipe
from drafter.train.student import Frozen, Student, rms
from drafter.train.vocabulary import Vocabulary, by_count
from target.kernels.ops import Kernels
from target.models.architecture import stored_ends

SCALE_EXAMPLES = 64


def tap_scale(states: HiddenStates, examples: Sequence[Example]) -> torch.Tensor:
    """The first position is an attention sink, far larger than the rest, so it is left out."""
    squares, rows = torch.zeros(()), 0
    for example in examples[:SCALE_EXAMPLES]:
        taps = states(example)[0][1:].float()
        squares, rows = squares + taps.square().sum(0), rows + len(taps)
    return (squares / rows).sqrt().clamp(min=1e-6)


def new_student(
    config: TrainedConfig,
    recipe: Recipe,
    states: HiddenStates,
    examples: Sequence[Example],
    kernels: Kernels,
    start: Contents | None = None,
    head: Head | None = None,
) -> Student:
    """A drafter that it starts from keeps its own embedding and head, and its tokens unless the recipe counts them."""
    ranked, own = by_count(examples, config.vocab), start.tensors if start else {}
    ids = start.ids if start and not recipe.draft_vocab else ranked[: config.draft_vocab].sort().values
    vocabulary = Vocabulary(ids, ranked)
    embedding, target_head = stored_ends(states.target.checkpoint, states.target.architecture)
    rows = torch.zeros(len(ids), config.hidden)
    if config.hidden == config.target_hidden:
        rows = target_head.read_rows(ids.numpy()).float()
    columns = vocabulary.index_of[start.ids if start else ids]
    if HEAD in own:
        rows[columns[columns >= 0]] = own[HEAD][columns >= 0].float()
    table = own[EMBEDDING] if EMBEDDING in own else embedding.read()
    frozen = Frozen(vocabulary, table, rows, tap_scale(states, examples))

    student: Student
    if isinstance(config, Eagle3Config):
        student = Eagle3Student(config, frozen, kernels, recipe.seed)
    else:
        assert isinstance(config, DSparkConfig)
        if head and any(name.startswith(OWN) for name in own):
            load_head(head, own)
        config = config if start else replace(config, mask_token=int(ranked[-1]))
        if isinstance(config, DSpineConfig):
            student = DSpineStudent(config, frozen, kernels, recipe.seed, own.get(CODEBOOK))
        else:
            student = BlockStudent(config, frozen, kernels, recipe.seed, head)
    if start:
        student.adopt(own, columns)
    return student


def parameter_sizes(student: Student) -> dict[str, float]:
    """Returns each parameter's size against a new one's, for a drafter that was trained elsewhere, at other scales."""
    sizes = {}
    for name, parameter in student.parameters.items():
        usual = 1 if student.role(name) == "table" else parameter.shape[-1] ** -0.5
        sizes[name] = max(rms(parameter.detach()) / usual, 1e-3)
    return sizes


@torch.no_grad()
def contents_of(student: Student, start: Contents | None) -> Contents:
    frozen = {EMBEDDING: student.frozen.embedding, HEAD: student.frozen.head}
    own = {name: tensor for name, tensor in frozen.items() if start and name in start.tensors}
    tensors = {name: tensor.detach().cpu() for name, tensor in student.tensors().items()}
    return Contents(student.config, tensors | own, student.vocabulary.ids)
