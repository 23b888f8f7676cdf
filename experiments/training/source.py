"""The drafter that task=adapt carries, and the regression that its own target teaches."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from drafter.adapt.carry import carried_config, carry, context_of, keeps_size
from drafter.adapt.regression import most_rows, unshrunk_ridge
from drafter.adapt.tokens import Translation
from drafter.config import EMBEDDING, HEAD
from drafter.contents import Contents, contents_in, plain_config
from drafter.dspark.config import DSparkConfig
from drafter.dspark.load import path_of
from drafter.formats import read_config
from drafter.train.examples import Example, HiddenStates
from drafter.train.vocabulary import counts_in
from drafter.trained import check_files, check_pair
from spec.cli.settings import Settings
from spec.engine.options import EngineOptions
from spec.loading.load import load_target
from spec.loading.options import TargetSettings, presets
from spec.loading.resolve import ResolvedOptions, resolve
from spec.tasks.inputs import quiet
from target.base.errors import UserError
from target.base.progress import progress
from target.checkpoint.gguf import GgufCheckpoint
from target.checkpoint.hf import Checkpoint
from target.checkpoint.hub import locate
from target.kernels.ops import Kernels
from target.models.architecture import stored_ends
from target.models.load import open_checkpoint, read_tokenizer
from target.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

RIDGE = 1.5  # for each feature; from 0.5 to 2 it makes little difference
LEAST_SHARED = 64  # tokens that two vocabularies must have in common


def own_target(settings: Settings, files: Checkpoint) -> TargetSettings | None:
    """Returns the source's own target: the one given, or its preset's, or the one that its config names."""
    named = settings.adapt.source_target
    stated = files.config.section("speculators_config").section("verifier").get("name_or_path", str, "")
    for name, preset in presets().items():
        usual = preset.source != "standin" and (preset.drafter == settings.adapt.source or preset.source == stated)
        if name == named or (usual and not named):
            return TargetSettings(name, preset)
    return TargetSettings(path=path) if (path := named or stated) else None


@dataclass
class Source:
    """A trained drafter, and the target that it is carried to."""

    settings: Settings
    target: ResolvedOptions

    def __post_init__(self) -> None:
        """Makes every check that needs only headers and tokenizers."""
        settings, target, name = self.settings, self.target, f"adapt.source={self.settings.adapt.source}"
        if not target.tokenizer.backend:
            raise UserError(
                f"{target.label} has no tokenizer, so its tokens cannot be matched with the drafter's. "
                "Add its tokenizer.json, or use task=train with prompts of token ids."
            )
        self.checkpoint = open_checkpoint(locate(path_of(settings.adapt.source), "adapt.source", settings.download))
        self.teacher = self._teacher()
        depth = (self.teacher or target).architecture.depth
        try:
            check_files(self.checkpoint, old := settings.drafter.apply(read_config(self.checkpoint, depth)))
        except UserError as error:
            raise UserError(f"{name} cannot be carried. {error}") from error
        if isinstance(old, DSparkConfig) and old.own_head:
            raise UserError(f"{name} has a head of its own, which knows only its target's tokens. Use another source.")
        if self.teacher:
            check_pair(old, self.teacher.architecture, str(self.checkpoint.path))
        self.old, sizes = old, target.architecture
        lacking = [name.removesuffix(".weight") for name in (EMBEDDING, HEAD) if name not in self.checkpoint]
        tokenizer, remedy = self._tokenizer(), "Name its own target in adapt.source_target."
        if lacking and not self.teacher and (old.hidden, old.vocab) != (sizes.hidden, sizes.vocab):
            raise UserError(f"{name} borrows its {lacking[0]} from its own target, which is not at hand. {remedy}")
        if not tokenizer and old.vocab != sizes.vocab:
            raise UserError(f"{name} has another vocabulary than this target, and no tokenizer. {remedy}")
        self.tokens = Translation(tokenizer, old.vocab, target.tokenizer, sizes.vocab)
        if (shared := int((self.tokens.ids >= 0).sum())) < min(LEAST_SHARED, old.vocab // 2, sizes.vocab // 2):
            raise UserError(f"{name} has only {shared} of this target's tokens. Use another source, or task=train.")
        depth, train = old.target_depth or max(depth, *old.taps), settings.train
        self.config = carried_config(plain_config(old), depth, sizes, self.tokens, train.taps, train.draft_vocab)

    def _teacher(self) -> ResolvedOptions | None:
        """A target that the user has not named may be out of reach."""
        if not (chosen := own_target(self.settings, self.checkpoint)):
            log.warning("The source does not name its own target. adapt.source_target would give a better start.")
            return None
        try:
            with quiet(logging.WARNING):
                return resolve(chosen, None, self.settings.download)
        except UserError as error:
            if self.settings.adapt.source_target:
                raise UserError(str(error).replace("target.path", "adapt.source_target")) from error
            log.warning("The source's own target is not at hand, which makes for a worse start. %s", error)
            return None

    def _tokenizer(self) -> Tokenizer | None:
        holds = isinstance(self.checkpoint, GgufCheckpoint) or self.checkpoint.path.is_dir()
        found = self.teacher.tokenizer if self.teacher else read_tokenizer(self.checkpoint) if holds else None
        return found if found and found.backend else None

    @cached_property
    def contents(self) -> Contents:
        """The source, with the embedding and the head that it borrows."""
        config, tensors, ids = contents_in(self.checkpoint, self.old)
        lender = self.teacher or self.target
        embedding, head = stored_ends(lender.checkpoint, lender.architecture)
        tensors[EMBEDDING] = tensors[EMBEDDING] if EMBEDDING in tensors else embedding.read()
        tensors[HEAD] = tensors[HEAD] if HEAD in tensors else head.read_rows(ids.numpy())
        return Contents(config, tensors, ids)

    def carried(self, examples: Sequence[Example], fc: Tensor | None, ops: Kernels) -> Contents:
        ends = stored_ends(self.target.checkpoint, self.target.architecture)
        return carry(self.contents, self.config, self.tokens, ends, counts_in(examples, self.config.vocab), fc, ops)

    def regress(self, examples: Sequence[Example], states: HiddenStates, ops: Kernels, seconds: float) -> Tensor | None:
        """Returns the `fc` that gives the source the context that its own target would, or None if that cannot run.

        That target reads the examples for at most those seconds.
        """
        if not self.teacher:
            return None
        context = min(max(2 * len(example.tokens) for example in examples), self.teacher.architecture.context)
        try:
            with quiet():
                teacher, *_ = load_target(self.teacher, self.settings.machine(), EngineOptions(context, 1), False)
        except UserError as error:
            log.warning("The source's own target cannot run here, which makes for a worse start. %s", error)
            return None
        features, deadline = len(self.config.taps) * self.config.target_hidden, time.monotonic() + seconds
        room, rows = min(most_rows(features), sum(len(example.tokens) for example in examples)), 0
        x, y = torch.empty(room, features, dtype=torch.bfloat16), torch.empty(room, self.config.hidden)
        with progress(f"Reading with {self.teacher.label}", room) as advance:
            for example in examples:
                tokens, pairs = self.tokens.paired(example.tokens[:-1].tolist(), example.prompt, self.settings.thinking)
                pairs = [pair for pair in pairs if pair[0] < context][: room - rows]
                (old, new), count = torch.tensor(pairs, dtype=torch.long).view(-1, 2).T, len(pairs)
                taps = teacher.hidden_states(tokens[:context], self.old.taps, teacher.kernels.prefill_chunk)
                x[rows : rows + count] = states(example)[0][new]
                y[rows : rows + count] = context_of(self.contents, taps[old].flatten(1))
                rows += count
                advance(count)
                if rows == room or (rows and time.monotonic() > deadline):
                    break
        log.info("Fitting the projection of taps %s on %d positions.", list(self.config.taps), rows)
        return unshrunk_ridge(x[:rows], y[:rows], RIDGE, keeps_size(self.old), ops).cpu() if rows else None
