"""task=generate: streams each prompt's text to standard output."""

import logging
from dataclasses import asdict

from spec.api import Engine
from spec.bench.verdict import acceptance_sentence
from spec.cli.settings import Settings
from spec.engine.round import Round
from spec.prompts.records import Job, converse
from spec.results import folder as results
from spec.results.journal import Journal
from spec.tasks.common import decode_figures, say
from spec.tasks.resume import resumable
from target.parallel.group import ProcessGroup

log = logging.getLogger(__name__)


class Writer:
    """Answers jobs in order, from the journal as far as that goes."""

    def __init__(self, engine: Engine, journal: Journal) -> None:
        self.engine, self.journal, self.count = engine, journal, 0
        self.rounds: list[Round] = []
        self.tokens, self.text = 0, ""

    def answer(self, job: Job) -> None:
        engine, earlier = self.engine, self.journal.generations
        if self.count < len(earlier):
            request = results.restored(earlier[self.count], job.request(engine))
        else:
            request = engine.add(job.prompt_ids, job.sampling)
        for piece in engine.follow(request):
            say(piece, end="")
        self.journal.save_generation(self.count, request, job.domain, job.turn)
        say("" if engine.tokenizer.backend else str(request.token_ids))
        self.rounds += request.rounds
        self.count, self.tokens, self.text = self.count + 1, self.tokens + len(request.token_ids[1:]), request.text


def run(settings: Settings, group: ProcessGroup | None) -> None:
    with resumable(settings, group, bundled=1, batch_size=1) as start:
        engine, writer = start.engine, Writer(start.engine, start.journal)
        for prompt, first in zip(start.prompts, start.firsts, strict=True):
            for job in converse(prompt, first, engine, settings.thinking, lambda _: writer.text):
                writer.answer(job)
        figures = decode_figures(engine, writer.rounds, writer.tokens)
        summary = results.write_summary(start.out, asdict(settings), start.about(settings) | figures)
    if speed := figures["decode_tps"]:
        log.info(
            "Measured %.0f t/s, with no warm-up. %s", speed, acceptance_sentence(summary) if engine.drafter else ""
        )
    log.info("Results are in %s", start.out)
