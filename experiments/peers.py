"""This engine beside llama.cpp: one file, the same tokens and threads, taking turns."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from experiments.llama_cpp import SETTINGS, LlamaCpp, PeerDrafter
from experiments.turns import in_turns
from spec.bench import metrics
from spec.bench.learning import unseen
from spec.bench.paired import baseline_of, compare
from spec.bench.timing import Arm, Trial, check_kernels, time_jobs, warm_up
from spec.engine.loop import Loop
from spec.prompts.records import Job
from spec.results.journal import Journal
from target.base.errors import UserError
from target.base.progress import progress
from target.kernels.cpu.ops import CpuKernels
from target.kernels.matrix import Packing
from target.models.footprint import weigh, weigh_target
from target.models.target import Target
from target.state.log import NOWHERE, Run
from target.state.recurrent import Part
from target.step.batch import Chunk, lay_out
from target.step.sampling import Sampling

log = logging.getLogger(__name__)

WIDTHS = range(1, 9)


class Timed(NamedTuple):
    """Tokens, and the seconds that they took."""

    tokens: int
    seconds: float


Times = dict[str, list[Timed]]  # by measure, one for each trial


def step_bytes(target: Target) -> int:
    """Returns the bytes of weights that a one-row step reads."""
    architecture, packing = target.architecture, Packing(target.quant, target.weights.repack, target.kernels.exact)
    pieces = weigh_target(architecture, target.checkpoint.weights, packing)[1:-1]
    pieces.append(weigh([("head", target.checkpoint.weights[f"{architecture.head}.weight"])], packing))
    idle = 1 - architecture.experts.top_k / architecture.experts.routed if architecture.experts else 0
    return round(sum(piece.weights - idle * piece.experts for piece in pieces))


class Comparison:
    """The timings of this engine and of llama.cpp, which take turns on each job."""

    def __init__(self, loop: Loop, peer: LlamaCpp, peer_drafter: PeerDrafter | None) -> None:
        self.plain, self.spec, self.peer, self.peer_drafter = Arm(baseline_of(loop)), Arm(loop), peer, peer_drafter
        self.working: dict[str, list[str]] = {}  # the settings that have not failed, by kind of turn
        self.clear()

    def clear(self) -> None:
        self.ours: Times = defaultdict(list)
        self.theirs: dict[str, Times] = {setting: defaultdict(list) for setting in SETTINGS}
        self.bandwidths: list[float] = []
        self.accepted: Counter[str] = Counter()  # how many of llama.cpp's drafts were accepted, by setting
        self.plain.trials, self.spec.trials = [], []

    def _our_widths(self, prompt: list[int], tokens: Sequence[int]) -> list[float]:
        """Times a pass of each width after the prompt. As in llama.cpp, a recurrent state takes in all of its rows."""
        loop, seconds = self.plain.loop, []
        request, store = loop.add(prompt, Sampling(max_new_tokens=2, ignore_eos=True)), loop.store
        while not request.decoding:
            loop.step()
        for width in WIDTHS:
            store.reserve(request, len(prompt) + width)
            chunk = Chunk(tokens[:width], len(prompt), request.pages, width)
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

    def _text(self) -> tuple[list[int], list[int], list[int]]:
        """Returns the last trial's prompt, the tokens that it decoded from, and a block of real tokens to verify."""
        request = self.plain.trials[-1].request
        block = (request.token_ids + request.prompt_ids * len(WIDTHS))[: WIDTHS[-1]]
        return request.prompt_ids, request.token_ids[:-1], block

    def our_turn(self, job: Job) -> None:
        time_jobs([self.plain, self.spec] if self.spec.loop.drafter else [self.plain], [job], lambda: None)
        (prompt, _, block), trial = self._text(), self.plain.trials[-1]
        self.ours["decode"].append(Timed(trial.tokens, trial.seconds))
        self.ours["prefill"].append(Timed(len(prompt), trial.prefill_seconds))
        for width, seconds in zip(WIDTHS, self._our_widths(prompt, block), strict=True):
            self.ours[f"verify {width}"].append(Timed(width, seconds))
        if self.spec.trials:
            self.ours["speculation"].append(Timed(self.spec.trials[-1].tokens, self.spec.trials[-1].seconds))
        if isinstance(kernels := self.plain.loop.target.kernels, CpuKernels):
            self.bandwidths.append(kernels.bandwidth())

    def their_passes(self, setting: str, job: Job) -> None:
        """Times llama.cpp on our last trial's tokens. It samples nothing, which is in its favour."""
        (prompt, decoded, block), times, run = self._text(), self.theirs[setting], partial(self.peer.run, setting)
        prefill, *steps = run(0, [(prompt, False), *(([token], False) for token in decoded)])
        times["decode"].append(Timed(len(steps), sum(steps)))
        times["prefill"].append(Timed(len(prompt), prefill))
        for width in WIDTHS:
            times[f"verify {width}"].append(Timed(width, *run(len(prompt), [(block[:width], True)])))

    def their_speculation(self, setting: str, job: Job) -> None:
        assert self.peer_drafter
        loop, prompt, sampling = self.plain.loop, self._text()[0], job.sampling
        text, room = loop.tokenizer.decode(prompt), min(sampling.max_new_tokens, loop.context - len(prompt))
        tokens, seconds, accepted = self.peer.speculate(setting, self.peer_drafter, text, room, sampling.ignore_eos)
        self.theirs[setting]["speculation"].append(Timed(tokens, seconds))
        self.accepted[setting] += accepted

    def with_setting(self, turn: Callable[[str, Job], None], setting: str, job: Job) -> None:
        """A setting at which llama.cpp fails is left out, as long as another works."""
        if setting not in (working := self.working.setdefault(turn.__name__, [*SETTINGS])):
            return
        try:
            turn(setting, job)
        except UserError as error:
            working.remove(setting)
            if not working:
                raise
            log.warning("With %s: %s", setting, str(error).partition("\n")[0])

    def time_both(self, job: Job) -> dict[str, Any]:
        """Times one job on both engines, and returns the timings without keeping them. Ours gives the tokens."""
        turns = [self.their_passes, *([self.their_speculation] if self.peer_drafter else [])]
        theirs = {f"{turn.__name__} {s}": partial(self.with_setting, turn, s, job) for turn in turns for s in SETTINGS}
        in_turns({"ours": partial(self.our_turn, job)} | theirs)
        trials = [[trial.stored() for trial in arm.trials] for arm in (self.plain, self.spec)]
        taken = {name: getattr(self, name) for name in ("ours", "theirs", "bandwidths", "accepted")}
        self.clear()
        return taken | {"trials": trials}

    def add(self, taken: dict[str, Any], job: Job) -> None:
        """Keeps one job's timings."""
        theirs = ((self.theirs[setting], taken["theirs"][setting]) for setting in SETTINGS)
        for times, stored in ((self.ours, taken["ours"]), *theirs):
            for measure, (timed,) in stored.items():
                times[measure].append(Timed(*timed))
        for arm, trials in zip((self.plain, self.spec), taken["trials"], strict=True):
            arm.trials += [Trial.of(trial, job, arm.loop) for trial in trials]
        self.bandwidths += taken["bandwidths"]
        self.accepted.update(taken["accepted"])


def speed(times: Sequence[Timed]) -> float:
    return metrics.share(sum(timed.tokens for timed in times), sum(timed.seconds for timed in times)) or 0


def speeds_of(theirs: dict[str, Times], measure: str, trials: int) -> dict[str, float]:
    """Returns llama.cpp's speed at each setting that ran every trial, the fastest first."""
    speeds = {setting: speed(times[measure]) for setting, times in theirs.items() if len(times[measure]) == trials}
    if not speeds:
        raise UserError(f"No setting of llama.cpp ran every trial of {measure}. Try another peer.build.")
    return dict(sorted(speeds.items(), key=lambda item: -item[1]))


def ratio(ours: Sequence[Timed], theirs: dict[str, Times], measure: str, prompts: int) -> dict[str, Any]:
    names = {"spec_tps": "our_tps", "baseline_tps": "peer_tps", "speedup": "ratio"}
    best, *_ = by_setting = speeds_of(theirs, measure, len(ours))
    speeds = metrics.speeds(theirs[best][measure], ours, prompts)
    return {names.get(key, key.removeprefix("speedup_")): value for key, value in speeds.items()} | {
        "peer_setting": best,
        "peer_tps_by_setting": by_setting,
    }


def side_by_side(
    loop: Loop, peer: LlamaCpp, jobs: Sequence[Job], prompts: int, peer_drafter: PeerDrafter | None, journal: Journal
) -> dict[str, Any]:
    check_kernels(loop.target)
    with unseen(loop, jobs[:prompts]) as learns, progress("Timing both engines", len(jobs)) as advance:
        comparison = Comparison(loop, peer, peer_drafter)
        costs = warm_up(loop, jobs[0]) if loop.drafter else {}
        comparison.time_both(jobs[0])  # records our steps, and pages llama.cpp's weights in
        timings = []
        for number, job in enumerate(jobs):
            timings.append(journal.once(f"turns {number}", partial(comparison.time_both, job)))
            advance()
    for taken, job in zip(timings, jobs, strict=True):
        comparison.add(taken, job)
    ours, theirs = comparison.ours, comparison.theirs
    shared = [measure for measure in ours if measure != "speculation" or peer_drafter]
    ratios = {measure: ratio(ours[measure], theirs, measure, prompts) for measure in shared}
    if loop.drafter:
        ratios["speculation, against its plain decode"] = ratio(ours["speculation"], theirs, "decode", prompts)
    figures: dict[str, Any] = {"kind": "measured", "ratios": ratios, "step_bytes": step_bytes(loop.target)}
    figures["drafter_learns"] = learns
    if comparison.bandwidths and (decoding := ratios["decode"]["our_tps"]):
        bandwidth = float(np.median(comparison.bandwidths))
        figures |= {"bandwidth": bandwidth, "bandwidth_share": figures["step_bytes"] * decoding / bandwidth}
    if peer_drafter:
        best, *_ = speeds_of(theirs, "speculation", len(jobs))
        tokens = sum(timed.tokens for timed in theirs[best]["speculation"])
        figures |= {
            "peer_k": peer_drafter.k,
            "peer_spec_type": peer_drafter.kind,
            "peer_accepted_length": metrics.share(tokens, tokens - comparison.accepted[best]),
        }
    return (compare(comparison.plain, comparison.spec, prompts, costs).figures if loop.drafter else {}) | figures
