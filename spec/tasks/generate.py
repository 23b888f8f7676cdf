"""task=generate: streams each prompt's text to standard output."""

import logging
from dataclasses import asdict

from spec import metrics, results
from spec.config import Settings
from spec.request import Round
from spec.tasks.common import about, begin, say
from spec.verdict import acceptance_sentence

log = logging.getLogger(__name__)


def run(settings: Settings) -> None:
    engine, jobs, out = begin(settings, bundled=1, batch_size=1)
    rounds: list[Round] = []
    tokens = 0
    for job in jobs:
        request = engine.add(job.prompt_ids, job.sampling)
        for piece in engine.follow(request):
            say(piece, end="")
        say("" if engine.tokenizer.backend else str(request.token_ids))
        results.append_generation(out, request, job.domain)
        rounds += request.rounds
        tokens += len(request.token_ids[1:])
    speed = metrics.share(tokens, sum(sum(round.seconds) for round in rounds))
    figures = (
        about(engine)
        | {"rule": settings.verify.rule, "policy": engine.policy.name, "decode_tps": speed}
        | metrics.acceptance(rounds)
    )
    results.write_summary(out, asdict(settings), figures)
    if speed:
        log.info(
            "Measured %.0f t/s, with no warm-up. %s", speed, acceptance_sentence(figures) if engine.drafter else ""
        )
    log.info("Results are in %s", out)
