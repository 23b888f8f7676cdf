"""task=bench: the baseline against speculation."""

from dataclasses import asdict
from typing import Any

from spec.bench import verdict
from spec.bench.paired import bench
from spec.cli.settings import Settings
from spec.results import folder as results
from spec.tasks.common import say
from spec.tasks.resume import resumable
from target.parallel.group import ProcessGroup


def run(settings: Settings, group: ProcessGroup | None) -> None:
    with resumable(settings, group, batch_size=1) as start:
        measured = bench(start.engine, start.jobs(settings.thinking), settings.repeats, start.journal)
        figures = results.write_summary(start.out, asdict(settings), start.about(settings) | measured.figures)
    say(f"{'domain':<16}{'plain t/s':>10}{'spec t/s':>10}{'speedup':>9}{'95% interval':>14}{'accepted length':>17}")
    for domain, row in figures["domains"].items():
        if row["speedup"]:
            say(table_row(domain, row))
    if figures["speedup_low"] and (note := verdict.too_few_sentence(figures["domains"].values())):
        say(note)
    sentences = verdict.speed_sentence, verdict.acceptance_sentence, verdict.text_sentence
    say("\n".join(["", *(sentence(figures) for sentence in sentences), *verdict.caveats(figures)]))
    if counts := figures.get("distinct_experts"):
        listed = ", ".join(f"{counts[width]:.1f} for {width}" for width in ("1", "2", "4", "8") if width in counts)
        say(f"Distinct experts in a layer, by rows verified: {listed}.")
    say(f"Results are in {start.out}")


def table_row(domain: str, row: dict[str, Any]) -> str:
    speeds = f"{row['baseline_tps']:>10.1f}{row['spec_tps']:>10.1f}{row['speedup']:>9.2f}"
    return f"{domain:<16}{speeds}{verdict.interval(row):>14}{row['accepted_length']:>17.2f}"
