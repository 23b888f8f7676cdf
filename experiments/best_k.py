"""The K that suits a target and its drafter, from rounds of whole blocks and the measured cost of each width."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from drafter.lookup.drafters import Ngram
from spec.cli.settings import Settings
from spec.engine.loop import Loop
from spec.engine.request import Request
from spec.engine.round import Seconds
from spec.policy.costs import FIRST_SAMPLES, Curve
from spec.prompts.files import read_prompts
from spec.prompts.records import Job, Prompt, fitting
from spec.tasks.inputs import quiet
from target.base.errors import TooLong, UserError

OTHERS = Path(__file__).with_name("training") / "judging.jsonl"
SEARCHED = 9  # the most of them that a search runs


class Search(NamedTuple):
    """How a sweep finds its K. None of these jobs is timed, so that the choice cannot flatter the result."""

    most_k: int
    jobs: Sequence[Job]


def search_for(settings: Settings, loop: Loop, jobs: Sequence[Job]) -> Search | None:
    """There is no search if a preset gave K, or for lookup, which drafts what it finds."""
    if not (settings.sweep.most_k and loop.policy.leaves_k) or isinstance(loop.drafter, Ngram):
        return None
    return Search(settings.sweep.most_k, other_jobs(loop, jobs, settings))


def other_jobs(loop: Loop, timed: Sequence[Job], settings: Settings) -> list[Job]:
    """Returns jobs to find K on, none of which is timed. Ours are of the timed categories, where we have those."""
    taken, sampling = {tuple(job.prompt_ids) for job in timed}, settings.sampling()

    def untimed(prompts: Sequence[Prompt]) -> list[Job]:
        jobs = fitting(prompts, loop, sampling, settings.thinking)[1]
        return [job for job in jobs if tuple(job.prompt_ids) not in taken]

    if file := settings.sweep.search_prompts:
        if not (jobs := untimed(read_prompts(Path(file).expanduser()))):
            raise UserError(f"sweep.search_prompts={file} has only prompts that are also timed. Give it others.")
        return jobs
    jobs = []
    if loop.tokenizer.backend:
        with quiet(logging.WARNING), suppress(TooLong):
            jobs = untimed(read_prompts(OTHERS))
    if not jobs:  # then the timed prompts' tokens, in another order, are all the text that there is
        turned = [[*job.prompt_ids[::-1], job.prompt_ids[0]][-loop.context // 2 :] for job in timed[:SEARCHED]]
        return untimed([*map(Prompt, turned)])
    kinds: dict[str, list[Job]] = {}
    wanted = {job.domain for job in timed}
    for job in jobs:
        kinds.setdefault(job.domain, []).append(job)
    alike = [some for kind, some in kinds.items() if kind in wanted] if wanted <= kinds.keys() else kinds.values()
    return [job for row in zip_longest(*alike) for job in row if job][:SEARCHED]


def stretches(request: Request) -> Iterator[int]:
    """Yields the number of tokens from each rejected draft to the next, across rounds that keep all their drafts."""
    tokens = 0
    for round in request.rounds:
        tokens += round.length
        if round.accepted < len(round.draft):
            yield tokens
            tokens = 0
    if tokens:
        yield tokens


def round_seconds(times: Sequence[Seconds]) -> float:
    """Returns a round's typical time.

    Medians keep the machine's noise out. Observing is averaged, as a small model runs only after some rounds.
    """
    return median(seconds.draft + seconds.target + seconds.host for seconds in times) + fmean(s.observe for s in times)


def speedups_by_k(whole: Sequence[Request], widths: dict[int, list[Seconds]]) -> list[float]:
    """Returns the modelled speedup for each K from 1 up.

    With K drafts, n tokens between two rejections take n / (K + 1) rounds, rounded up.
    """
    lengths = [length for request in whole for length in stretches(request)]
    points = {width - 1: round_seconds(times) for width, times in widths.items()}
    if not lengths or 0 not in points:
        return []
    plain = median(seconds.target + seconds.host for seconds in widths[1])
    seconds = Curve(points, dict.fromkeys(points, FIRST_SAMPLES)).table(max(points))
    return [
        sum(lengths) * plain / (sum(-(-length // (k + 1)) for length in lengths) * seconds[k])
        for k in range(1, len(seconds))
    ]
