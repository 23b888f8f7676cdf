"""task=peer: this engine beside builds of llama.cpp and ik_llama.cpp."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from experiments.llama_cpp import Build, LlamaCpp, PeerDrafter
from experiments.peers import WIDTHS, side_by_side
from experiments.report.charts import interval_chart
from experiments.report.page import Chart, Section, write_page
from experiments.report.table import Table, fixed
from spec.bench import verdict
from spec.bench.paired import repeated
from spec.cli.settings import Settings
from spec.results import folder as results
from spec.tasks.common import say
from spec.tasks.resume import resumable
from target.base.errors import UserError
from target.checkpoint.digests import files_digest
from target.parallel.group import ProcessGroup


def run(settings: Settings, group: ProcessGroup | None) -> None:
    builds = Build.all_in(settings.peer.folders)
    model = Path(settings.target.path or "").expanduser()
    if model.suffix.lower() != ".gguf" or settings.target.quant not in (None, "none"):
        raise UserError(
            "task=peer runs every engine on one file. Set target.path to a .gguf file, and no target.quant."
        )
    named = settings.peer.drafter
    peer_drafter = None if named is None else PeerDrafter.read(Path(named).expanduser(), model, settings.peer.k)
    if peer_drafter and not settings.sampling().greedy:
        raise UserError("peer.drafter is compared on greedy text. Drop it, or set temperature=0.")
    settings.device = "cpu"
    facts = {"the build of llama.cpp has": files_digest([file for build in builds for file in build.files])}
    if peer_drafter:
        facts["peer.drafter has"] = files_digest([peer_drafter.path])
        facts["the peers' servers have"] = files_digest([build.server for build in builds])
    with resumable(settings, group, facts=facts, batch_size=1, room=WIDTHS[-1]) as start:
        engine, jobs = start.engine, start.jobs(settings.thinking)
        longest = max(len(job.prompt_ids) for job in jobs)
        context = min(longest + settings.sampling().max_new_tokens, engine.context) + 2 * WIDTHS[-1]
        libraries = [LlamaCpp(build, model, context, engine.target.kernels.threads) for build in builds]
        trials = repeated(jobs, settings.repeats)
        figures = side_by_side(engine, libraries, trials, len(jobs), peer_drafter, start.journal)
        figures = start.about(settings) | figures
        tables, notes = write_report(start.out, figures)
        results.write_summary(start.out, asdict(settings), figures)
    say("\n\n".join([*(table.terminal() for table in tables), "\n".join([*notes, f"Results are in {start.out}"])]))


def write_report(out: Path, figures: dict[str, Any]) -> tuple[list[Table], list[str]]:
    ratios = figures["ratios"]
    timed = {measure: row for measure, row in ratios.items() if row["ratio"]}

    def cells(row: dict[str, Any]) -> list[str]:
        speeds = fixed(row["our_tps"], 1), fixed(row["peer_tps"], 1), fixed(row["ratio"])
        return [*speeds, verdict.interval(row, "low", "high"), row["peer"], row["peer_setting"]]

    def steps(key: str) -> list[str]:
        return [fixed(width * ratios["verify 1"][key] / ratios[f"verify {width}"][key]) for width in WIDTHS[1:]]

    header = ["Measured t/s", "Ours", "Peer", "Ratio", "95% interval", "Fastest peer", "Its best"]
    speeds = Table(header, [[measure, *cells(row)] for measure, row in timed.items()])
    rows = [["Ours", *steps("our_tps")], ["The fastest peer", *steps("peer_tps")]]
    costs = Table(["A pass in one-row steps, by rows", *map(str, WIDTHS[1:])], rows)
    lines = [(measure, row["ratio"], row["low"], row["high"]) for measure, row in timed.items()]
    chart = Chart("ratios", interval_chart(lines, "Our speed over the fastest peer's (measured)", "Ratio"))
    sections = [
        Section("Speeds", "\n".join(notes := notes_of(figures)), chart, speeds),
        Section("Extra rows", table=costs),
    ]
    speeds.save(out)
    title = f"This engine beside {' and '.join(figures['peers'])}, on {figures['target']['label']}"
    write_page(out / "report.html", title, sections)
    return [speeds, costs], notes


def notes_of(figures: dict[str, Any]) -> list[str]:
    notes = []
    if note := verdict.samples_sentence(figures["ratios"]["decode"], "low", "high"):
        notes.append(f"Which decodes faster is not settled. {note}")
    if figures.get("bandwidth_share", 0) > 1:
        rate = figures["bandwidth"] / 1e9
        notes.append(
            f"Our plain decoding reads its weights faster than the {rate:.1f} GB/s of our probe of the memory."
        )
    elif "bandwidth" in figures:
        notes.append(
            f"Our plain decoding reads its weights at {figures['bandwidth_share']:.0%} of the measured memory "
            f"bandwidth, {figures['bandwidth'] / 1e9:.1f} GB/s."
        )
    if figures["drafter"]:
        notes += [verdict.speed_sentence(figures), verdict.acceptance_sentence(figures), verdict.text_sentence(figures)]
    if figures.get("peer_accepted_length"):
        how = f"{figures['peer_spec_type']} and K={figures['peer_k']}"
        peer, length = figures["speculating_peer"], figures["peer_accepted_length"]
        notes.append(f"{peer}'s accepted length is {length:.2f}, with {how}.")
    notes += [f"{label} was left out. {reason}" for label, reason in figures["peer_failures"].items()]
    return notes + verdict.caveats(figures)
