"""task=bench: the baseline against speculation."""

from dataclasses import asdict

from experiments.report.bench import findings_of, write_report
from experiments.report.rounds import domain_table
from spec.bench.paired import bench
from spec.bench.verdict import caveats
from spec.cli.settings import Settings
from spec.results import folder as results
from spec.results.read import Run
from spec.tasks.common import say
from spec.tasks.resume import resumable
from target.parallel.group import ProcessGroup


def run(settings: Settings, group: ProcessGroup | None) -> None:
    with resumable(settings, group, batch_size=1) as start:
        measured = bench(start.engine, start.jobs(settings.thinking), settings.repeats, start.journal)
        figures = results.write_summary(start.out, asdict(settings), start.about(settings) | measured.figures)
        say("\n".join([domain_table([figures]).terminal(), "", *findings_of(figures), *caveats(figures)]))
        write_report(Run(start.out), start.engine.tokenizer)
    say(f"Results are in {start.out}, and the report is {start.out / 'report.html'}")
