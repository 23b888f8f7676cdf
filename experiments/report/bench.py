"""The report of a benchmark, made from its folder."""

from typing import Any

from experiments.report import rounds
from experiments.report.charts import interval_chart
from experiments.report.page import Chart, Section, write_page
from experiments.report.text import text_section
from spec.bench import verdict
from spec.bench.metrics import DEFINITIONS
from spec.results.read import Run
from target.text.tokenizer import Tokenizer

KEY = f"Measured. Speedup is {DEFINITIONS['speedup']}."


def findings_of(figures: dict[str, Any]) -> list[str]:
    found = [verdict.speed_sentence(figures), verdict.acceptance_sentence(figures), verdict.text_sentence(figures)]
    if counts := figures.get("distinct_experts"):
        listed = ", ".join(f"{counts[width]:.1f} for {width}" for width in ("1", "2", "4", "8") if width in counts)
        found.append(f"Distinct experts in a layer, by rows verified: {listed}.")
    if figures["speedup_low"] and (note := verdict.too_few_sentence(figures["domains"].values())):
        found.append(note)
    return found


def write_report(run: Run, tokenizer: Tokenizer | None = None) -> None:
    summary = run.summary
    parts = rounds.parts_of(summary)
    rows = [(name, part["speedup"], part["speedup_low"], part["speedup_high"]) for name, part in parts]
    chart = interval_chart(rows, "Speedup, with its 95% interval (measured)", "Speedup")
    (table := rounds.domain_table([summary])).save(run.folder, KEY)
    sections = [
        Section("", "\n".join(findings_of(summary)), Chart("speedup", chart)),
        Section("", KEY, table=table),
        *rounds.acceptance_sections([(verdict.setup(summary), summary)]),
        *rounds.cost_sections([summary]),
        text_section(run.generations.to_dict("records"), tokenizer),
        rounds.run_section(summary),
    ]
    title = f"Speculation against plain decoding on {verdict.label(summary)}"
    write_page(run.folder / "report.html", title, sections, verdict.caveats(summary))
