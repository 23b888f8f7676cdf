"""Finds why a trained drafter's drafts fail, by trying the usual corrections on the target's own text.

A correction must accept 5% more drafts, by three standard errors, so more prompts find smaller faults. Those that
change the text are tried only under an accepted length of 1.25, where no pair is called sound.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from drafter.base import Drafter, Text
from drafter.config import TrainedConfig
from drafter.dspark.config import DSparkConfig
from drafter.dspine.config import DSpineConfig
from drafter.eagle3.config import Eagle3Config
from drafter.settings import DrafterSettings
from drafter.train.examples import Example
from drafter.train.trainer import rounds_along
from experiments.training.writer import Recorder
from spec.engine.loop import Loop
from spec.policy.base import Policy
from spec.prompts.records import Job
from target.models.target import Target
from target.state.pages import pages_for
from target.step.batch import Chunk
from target.step.sampling import Sampling
from target.text.tokenizer import Tokenizer

SHIFTS = (-1, 1, -2, 2)
MAPS = "ids", "offsets", "t2d"
THETAS = (1e4, 1e5, 5e5, 1e6, 8e6)
RUN = 8  # neighbouring anchors are alike, so this many count as one sample
LEAST_GAIN, SIGMAS = 0.05, 3.0  # a correction must gain this share of accepted drafts, and this many sigmas
POOR = 1.25  # an accepted length that no working drafter stays under
OWN_KEYS = {"DeepSpec": "target_layer_ids", "z-lab": "target_layer_ids", "SpecForge": "target_layer_ids"}
OWN_KEYS |= {"Tencent": "target_layer_ids", "GGUF": "target_layers"}


class Candidate(NamedTuple):
    """A candidate correction: a possible fault, and the setting that would cure it."""

    fault: str
    setting: str
    value: Any

    @property
    def override(self) -> str:
        if isinstance(self.value, list):
            return f"'{self.setting}=[{','.join(map(str, self.value))}]'"
        return f"{self.setting}={str(self.value).lower() if isinstance(self.value, bool) else self.value}"

    def applied(self, settings: Any) -> Any:
        return replace(settings, **{self.setting.rpartition(".")[2]: self.value})


class Score(NamedTuple):
    """How well a drafter predicts the recorded answers."""

    length: float  # the accepted length of whole blocks
    runs: np.ndarray  # drafts accepted at each anchor

    def beats(self, other: "Score") -> bool:
        """Returns whether this score is higher by more than chance. Both are of one text, so their anchors pair up."""
        gains = self.runs - other.runs
        samples = gains[: len(gains) // RUN * RUN].reshape(-1, RUN).mean(1)
        noise = samples.std() / np.sqrt(len(samples)) if len(samples) > 1 else np.inf
        return bool(gains.mean() > max(LEAST_GAIN * other.runs.mean(), SIGMAS * noise))


def nearby_taps(taps: Sequence[int], depth: int) -> list[int]:
    """Returns every tap that a candidate correction can ask for."""
    return sorted({min(max(tap + shift, 0), depth) for tap in taps for shift in (0, *SHIFTS)})


def drafter_candidates(
    config: TrainedConfig, settings: DrafterSettings, target: Target, quant: str
) -> Iterator[Candidate]:
    own = f" (`{OWN_KEYS[config.format]}` in this format)" if config.format in OWN_KEYS else ""
    if isinstance(config, DSparkConfig) and not isinstance(config, DSpineConfig):
        yield Candidate("slot layout", "drafter.sample_from_anchor", not config.anchor_first)
        if sliding := [mask for mask in config.masks if mask.window]:
            yield Candidate("attention mask", "drafter.sliding_window_non_causal", sliding[0].causal)
        for scale in sorted({1.0, float(target.architecture.embedding_scale)} - {config.embedding_scale}):
            yield Candidate("embedding scale", "drafter.input_embedding_scale", scale)
    if isinstance(config, Eagle3Config):
        own = own if config.format in ("DeepSpec", "GGUF") else ""
        yield Candidate("residual", "drafter.norm_before_residual", not config.norm_before_residual)
        yield Candidate("state between drafts", "drafter.norm_output", not config.norm_output)
    for taps in ([tap + shift for tap in config.taps] for shift in SHIFTS):
        if min(taps) >= 0 and max(taps) <= target.architecture.depth:
            yield Candidate(f"tap offset{own}", "drafter.aux_hidden_state_layer_ids", taps)
    if len(config.taps) > 1:
        yield Candidate(f"tap order{own}", "drafter.aux_hidden_state_layer_ids", list(config.taps[::-1]))
    yield Candidate("rotary layout", "drafter.rope_interleave", not config.heads.interleaved)
    yield from (Candidate("rotary base", "drafter.rope_theta", theta) for theta in THETAS if theta != config.theta)
    if config.draft_vocab < config.vocab:
        yield from (Candidate("vocabulary map", "drafter.d2t", form) for form in MAPS if form != config.mapping)
    yield Candidate("embedding and head", "drafter.borrow", not settings.borrow)
    if quant != "none":
        yield Candidate("quantization", "drafter.quant", "none")


class RecordedAnswers:
    """The target's greedy answers with their hidden states, so that a candidate correction runs only the drafter."""

    def __init__(self, target: Target, tokenizer: Tokenizer, jobs: Sequence[Job], taps: list[int]) -> None:
        self.target, self.taps, recorder = target, taps, Recorder(taps, target.architecture.hidden)
        context = max(len(job.prompt_ids) + job.sampling.max_new_tokens for job in jobs)
        loop = Loop(target, tokenizer, recorder, context=context, batch_size=len(jobs))
        for job in jobs:
            loop.add(
                job.prompt_ids, Sampling(max_new_tokens=job.sampling.max_new_tokens, ignore_eos=job.sampling.ignore_eos)
            )
        self.examples: list[Example] = []
        while stepped := loop.step():
            self.examples += [recorder.example(request) for request in stepped if request.finish_reason]

    def _runs(self, drafter: Drafter, example: Example, k: int, nodes: int) -> list[int]:
        tokens, columns = example.tokens.tolist(), [self.taps.index(tap) for tap in drafter.taps]
        states = example.states.unflatten(1, (len(self.taps), -1))[:, columns].flatten(1).float()
        pages, seen, runs = list(range(pages_for(len(tokens) + drafter.tree_scratch))), 0, []
        for anchor in range(example.prompt, min(len(tokens) - 1, drafter.context - drafter.scratch + 1)):
            taps = self.target.kernels.put(states[seen:anchor])
            drafter.observe([Chunk(tokens[seen:anchor], seen, pages)], taps, tokens[seen + 1 : anchor + 1])
            texts = [Text(tokens[: (seen := anchor) + 1], pages, Sampling(seed=0))]
            (proposal,) = drafter.propose_tree(texts, k, nodes) if nodes else drafter.propose(texts, k)
            runs.append(len(proposal.path(tokens[anchor + 1 :])))
        return runs

    def score(self, drafter: Drafter, policy: Policy) -> Score:
        """Scores whole blocks, or the policy's trees if it needs them."""
        k, nodes = (
            (policy.most(drafter.block), policy.most_nodes(drafter)) if policy.needs_trees else (drafter.block, 0)
        )
        drafter.allocate(pages_for(max(len(example.tokens) for example in self.examples) + drafter.tree_scratch))
        texts = [self._runs(drafter, example, k, nodes) for example in self.examples]
        runs = np.array([*chain(*texts)])
        return Score(len(runs) / sum(map(rounds_along, texts)) if len(runs) else 1.0, runs)
