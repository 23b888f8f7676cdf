"""What the doctor can say of a drafter with no config to correct: lookup, a small model, MTP, or a user's own."""

from collections.abc import Sequence
from typing import Any

from spec.bench import metrics
from spec.engine.loop import Loop
from spec.engine.request import Request
from spec.prompts.records import Job
from target.step.sampling import Sampling

SHIFTS = {-1: "the last token of the text, so its drafts begin one position early"}
SHIFTS |= {1: "the token after the next one, so its drafts begin one position late"}
SHIFTED = 0.25  # by how much more of the rounds a first draft must fit another position than its own


def answered(loop: Loop, job: Job) -> Request:
    asked = job.sampling
    request = loop.add(job.prompt_ids, Sampling(max_new_tokens=asked.max_new_tokens, ignore_eos=asked.ignore_eos))
    while loop.step():
        pass
    return request


def first_draft_fits(requests: Sequence[Request], shift: int) -> float:
    """Returns the share of first drafts that equal the token which lies `shift` positions after their own."""
    fits = []
    for request in requests:
        position = len(request.prompt_ids) + 1  # the first new token comes before any round
        for round in request.rounds:
            if round.draft and position + 1 < len(request.tokens):
                fits.append(round.draft[0] == request.tokens[position + shift])
            position += round.length
    return metrics.share(sum(fits), len(fits)) or 0.0


def check_up(loop: Loop, jobs: Sequence[Job]) -> dict[str, Any]:
    """Answers each job greedily and once, and returns how the drafts fared."""
    requests = [answered(loop, job) for job in jobs]
    rounds: dict[str, list[Any]] = {}
    for job, request in zip(jobs, requests, strict=True):
        rounds.setdefault(job.domain, []).extend(request.rounds)
    figures = metrics.acceptance([round for some in rounds.values() for round in some])
    lengths = {domain: metrics.acceptance(some)["accepted_length"] for domain, some in sorted(rounds.items()) if some}
    own = first_draft_fits(requests, 0)
    shift = next((shift for shift in SHIFTS if first_draft_fits(requests, shift) > own + SHIFTED), 0)
    anchors = sum(len(request.token_ids) - 1 for request in requests)
    return figures | {"accepted_length_by_domain": lengths, "shift": shift, "anchors": anchors}


def findings(figures: dict[str, Any]) -> list[str]:
    """Says whether the drafter falls short by proposing too seldom, or by proposing wrongly."""
    if not figures["drafting_share"]:
        return [f"It proposed nothing in any of {figures['rounds']} rounds."]
    lines = [
        f"It proposed drafts in {figures['drafting_share']:.0%} of {figures['rounds']} rounds, "
        f"and the first was accepted in {figures['accepted_by_position'][0]:.0%} of those."
    ]
    if len(lengths := figures["accepted_length_by_domain"]) > 1:
        listed = ", ".join(f"{length:.2f} on {domain}" for domain, length in lengths.items())
        lines.append(f"Its accepted length is {listed}.")
    return lines
