"""This engine beside llama.cpp and ik_llama.cpp: one file, the same tokens and threads, taking turns."""

import math
import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from experiments.llama_cpp import LlamaCpp, PeerDrafter
from experiments.peer_servers import speculating
from experiments.rivals import Measures, Passes, Rivals, Speeds, Text, Timed, Turn, against_best, contenders, speed
from experiments.tune.engines import Draft, Method
from spec.bench.learning import unseen
from spec.bench.paired import baseline_of, compare
from spec.bench.timing import Arm, Trial, check_kernels, no_collection, time_jobs, warm_up
from spec.engine.loop import Loop
from spec.policy.base import Policy
from spec.prompts.records import Job
from spec.results.journal import NO_JOURNAL, Journal
from target.base.progress import progress
from target.kernels.cpu.ops import CpuKernels
from target.kernels.matrix import Packing
from target.models.footprint import weigh, weigh_target
from target.models.target import Target
from target.state.log import NOWHERE, Run
from target.state.recurrent import Part
from target.step.batch import Chunk, lay_out
from target.step.sampling import Sampling

WIDTHS = range(1, 9)
TRIAL_STEPS, TRIAL_REPLY = 12, 40  # the tokens that a library decodes, and that a server writes, in their trials


def step_bytes(target: Target) -> int:
    """Returns the bytes of weights that a one-row step reads."""
    architecture, packing = target.architecture, Packing(target.quant, target.weights.repack, target.kernels.exact)
    pieces = weigh_target(architecture, target.checkpoint.weights, packing)[1:-1]
    pieces.append(weigh([("head", target.checkpoint.weights[f"{architecture.head}.weight"])], packing))
    idle = 1 - architecture.experts.top_k / architecture.experts.routed if architecture.experts else 0
    return round(sum(piece.weights - idle * piece.experts for piece in pieces))


def dense_up_to(target: Target) -> float:
    """Returns the most positions that a row attends to."""
    architecture = target.architecture
    latent = getattr(architecture, "latent", None)
    return latent.index_top_k if latent and architecture.scores_positions else math.inf


def width_seconds(loop: Loop, prompt: list[int], blocks: Sequence[Sequence[int]]) -> list[float]:
    """Times a pass of each block after the prompt. As in llama.cpp, a recurrent state takes in all of its rows."""
    request, store, seconds = loop.add(prompt, Sampling(max_new_tokens=2, ignore_eos=True)), loop.store, []
    while not request.decoding:
        loop.step()
    for block in blocks:
        store.reserve(request, len(prompt) + (width := len(block)))
        chunk = Chunk(block, len(prompt), request.pages, width)
        inputs = lay_out([chunk]), (np.zeros((width, 3), np.float32), np.zeros(width, np.int64))
        if recurrent := store.recurrent:
            recurrent.begin([Part(request, width, drafts=True)])
        began = time.perf_counter()
        loop.verifier(*inputs)
        if recurrent and recurrent.log.runs[0].target == NOWHERE:
            recurrent.log.fold([Run(0, width, slot := recurrent.slots[request], slot)])
        seconds.append(time.perf_counter() - began)
    loop.abort(request)
    return seconds


class Comparison(ExitStack):
    """The timings of this engine and of its peers, which take turns on each job. Ours goes first, and gives the tokens.

    A peer's library decodes at most `steps` of them. Unless a peer is `needed`, all of them may fail.
    """

    def __init__(
        self,
        loop: Loop,
        libraries: Sequence[LlamaCpp],
        widths: Sequence[int] = WIDTHS,
        steps: int | None = None,
        needed: bool = True,
    ) -> None:
        super().__init__()
        self.libraries, self.widths, self.steps = libraries, widths, steps
        passes = (
            Passes(library, setting)
            for library in libraries
            for setting in library.build.settings(sparse=library.context > dense_up_to(loop.target))
        )
        self.passes, self.servers = self.enter_context(Rivals(passes, needed)), Rivals([])
        self.begin(loop)

    def begin(self, loop: Loop, policy: Policy | None = None) -> None:
        """Starts with no timings. The peers stay as they are, so the loop's model must be theirs."""
        self.plain, self.spec = Arm(baseline_of(loop)), Arm(loop, policy=policy)
        self.ours: list[Measures] = []
        self.theirs: list[Turn] = []
        self.bandwidths: list[float] = []

    def _within(self, job: Job, *limits: int) -> Job:
        """Returns the job with a reply that fits our context and these limits."""
        room = min(job.sampling.max_new_tokens, self.plain.loop.context - len(job.prompt_ids), *limits)
        return job._replace(sampling=replace(job.sampling, max_new_tokens=room))

    def our_turn(self, job: Job) -> tuple[Text, dict[str, Any]]:
        """Returns the text for the peers, and our timings, which are not kept."""
        arms = [self.plain, self.spec] if self.spec.loop.drafter else [self.plain]
        time_jobs(arms, [job], lambda: None)
        trials = [arm.trials.pop() for arm in arms]
        request, prompt = trials[0].request, job.prompt_ids
        blocks = [(request.token_ids + prompt * width)[:width] for width in self.widths]
        measures = {"decode": Timed(trials[0].tokens, trials[0].seconds)}
        measures["prefill"] = Timed(len(prompt) - request.shared, trials[0].prefill_seconds)
        with no_collection():
            seconds = width_seconds(self.plain.loop, prompt, blocks) if blocks else []
        measures |= {f"verify {width}": Timed(width, s) for width, s in zip(self.widths, seconds, strict=True)}
        if trials[1:]:
            measures["speculation"] = Timed(trials[1].tokens, trials[1].seconds)
        kernels = self.plain.loop.target.kernels
        bandwidths = [kernels.bandwidth()] if isinstance(kernels, CpuKernels) else []
        taken = {"ours": measures, "bandwidths": bandwidths, "trials": [trial.stored() for trial in trials]}
        return Text(self._within(job), request.token_ids[:-1][: self.steps], blocks), taken

    def try_passes(self, job: Job, kinds: Collection[str] = (), journal: Journal = NO_JOURNAL) -> Speeds:
        """Records our own steps too. Only the settings that may be the fastest in these kinds of measure stay."""
        text, _ = self.our_turn(job)
        trial = partial(self.passes.try_out, [text._replace(decoded=text.decoded[:TRIAL_STEPS])], kinds)
        speeds: Speeds = journal.once("trial of passes", trial)
        self.passes.keep(contenders(speeds, kinds))
        return speeds

    def try_servers(
        self, jobs: Sequence[Job], modes: Sequence[Sequence[Draft]], passes: Speeds, journal: Journal = NO_JOURNAL
    ) -> Speeds:
        """Adds the peers' speculation in those of these modes that may be the fastest."""
        self.servers = self.enter_context(Rivals(speculating(self.libraries, modes, passes), self.passes.needed))
        texts = [Text(self._within(job, TRIAL_REPLY)) for job in jobs]
        trial = partial(self.servers.try_out, texts, ["speculation"])
        speeds: Speeds = journal.once("trial of servers", trial)
        self.servers.keep(contenders(speeds, ["speculation"]))
        return speeds

    def time_all(self, job: Job, number: int = 0) -> dict[str, Any]:
        """Times one job on every engine, and returns the timings without keeping them."""
        text, taken = self.our_turn(job)
        return taken | {"theirs": self.passes.time(text, number) | self.servers.time(text, number)}

    def add(self, taken: dict[str, Any], job: Job) -> None:
        """Keeps one job's timings."""
        self.ours.append({measure: Timed(*timed) for measure, timed in taken["ours"].items()})
        self.theirs.append(taken["theirs"])
        self.bandwidths += taken["bandwidths"]
        for arm, trial in zip((self.plain, self.spec), taken["trials"], strict=False):
            arm.trials.append(Trial.of(trial, job, arm.loop))

    def times(self, measure: str) -> list[Timed]:
        return [measures[measure] for measures in self.ours]

    def ratio(self, measure: str, prompts: int, *theirs: str) -> dict[str, Any]:
        """Sets a measure of ours against the best of the peers in any of `theirs`, or else in the same one."""
        return against_best(self.times(measure), self.theirs, theirs or [measure], prompts)


def mode_of(drafter: PeerDrafter, library: LlamaCpp) -> list[Draft]:
    kind = drafter.kind.removeprefix("draft-").replace("simple", "model")
    loaded = kind == "mtp" and drafter.path.resolve() == library.model.resolve()
    return [Draft(Method(kind, kind, drafter.k, None if loaded else str(drafter.path.absolute())), drafter.k)]


def side_by_side(
    loop: Loop,
    libraries: Sequence[LlamaCpp],
    jobs: Sequence[Job],
    prompts: int,
    peer_drafter: PeerDrafter | None,
    journal: Journal,
) -> dict[str, Any]:
    check_kernels(loop.target)
    with (
        unseen(loop, jobs[:prompts]) as learns,
        progress("Timing the engines", len(jobs)) as advance,
        Comparison(loop, libraries) as comparison,
    ):
        costs = warm_up(loop, jobs[0]) if loop.drafter else {}
        trial = comparison.try_passes(jobs[0], journal=journal)
        if peer_drafter:
            trial = trial | comparison.try_servers(jobs[:1], [mode_of(peer_drafter, libraries[0])], trial, journal)
        timings = []
        for number, job in enumerate(jobs):
            timings.append(journal.once(f"peers {number}", partial(comparison.time_all, job, number)))
            advance()
    for taken, job in zip(timings, jobs, strict=True):
        comparison.add(taken, job)
    shared = [measure for measure in comparison.ours[0] if measure != "speculation" or peer_drafter]
    ratios = {measure: comparison.ratio(measure, prompts) for measure in shared}
    if loop.drafter:
        ratios["speculation, against its plain decode"] = comparison.ratio("speculation", prompts, "decode")
    figures: dict[str, Any] = {"kind": "measured", "ratios": ratios, "step_bytes": step_bytes(loop.target)}
    figures |= {"drafter_learns": learns, "peers": [library.build.name for library in libraries], "peer_trial": trial}
    figures["peer_failures"] = comparison.passes.failures | comparison.servers.failures
    if comparison.bandwidths and (decoding := ratios["decode"]["our_tps"]):
        bandwidth = float(np.median(comparison.bandwidths))
        figures |= {"bandwidth": bandwidth, "bandwidth_share": figures["step_bytes"] * decoding / bandwidth}
    if peer_drafter:
        best = comparison.ratio("decode", prompts, "speculation")
        passes = (Timed(*turn[f"{best['peer']} {best['peer_setting']}"]["passes"]) for turn in comparison.theirs)
        figures |= {"peer_k": peer_drafter.k, "peer_spec_type": peer_drafter.kind, "speculating_peer": best["peer"]}
        figures["peer_accepted_length"] = speed(passes)
    return (compare(comparison.plain, comparison.spec, prompts, costs).figures if loop.drafter else {}) | figures
