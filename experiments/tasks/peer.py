"""task=peer: this engine beside a build of llama.cpp."""

from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from experiments.llama_cpp import SPECULATOR, LlamaCpp, PeerDrafter, find, library_in
from experiments.peers import WIDTHS, side_by_side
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
    if settings.peer.build is None:
        raise UserError("task=peer needs peer.build, the folder of a llama.cpp build.")
    library = library_in(build := Path(settings.peer.build).expanduser())
    model = Path(settings.target.path or "").expanduser()
    if model.suffix.lower() != ".gguf" or settings.target.quant not in (None, "none"):
        raise UserError(
            "task=peer runs both engines on one file. Set target.path to a .gguf file, and no target.quant."
        )
    named = settings.peer.drafter
    peer_drafter = None if named is None else PeerDrafter.read(Path(named).expanduser(), model, settings.peer.k)
    if peer_drafter and not settings.sampling().greedy:
        raise UserError("peer.drafter is compared on greedy text. Drop it, or set temperature=0.")
    settings.device = "cpu"
    programs = library, *library.parent.glob("libggml*"), *filter(None, [find(build, SPECULATOR)])
    facts = {"the build of llama.cpp has": files_digest(programs)}
    if peer_drafter:
        facts["peer.drafter has"] = files_digest([peer_drafter.path])
    with resumable(settings, group, facts=facts, batch_size=1, room=WIDTHS[-1]) as start:
        engine, jobs = start.engine, start.jobs(settings.thinking)
        longest = max(len(job.prompt_ids) for job in jobs)
        context = min(longest + settings.sampling().max_new_tokens, engine.context) + 2 * WIDTHS[-1]
        with closing(LlamaCpp(build, model, context, engine.target.kernels.threads)) as peer:
            trials = repeated(jobs, settings.repeats)
            figures = side_by_side(engine, peer, trials, len(jobs), peer_drafter, start.journal)
        summary = results.write_summary(start.out, asdict(settings), start.about(settings) | figures)
    show(summary)
    say(f"Results are in {start.out}")


def show(figures: dict[str, Any]) -> None:
    say(f"{'tokens/s, measured':<40}{'ours':>9}{'llama.cpp':>11}{'ratio':>7}{'95% interval':>14}  its best")
    ratios = figures["ratios"]
    for measure, row in ratios.items():
        if row["ratio"]:
            interval = verdict.interval(row, "low", "high")
            speeds = f"{row['our_tps']:>9.1f}{row['peer_tps']:>11.1f}{row['ratio']:>7.2f}"
            say(f"{measure:<40}{speeds}{interval:>14}  {row['peer_setting']}")
    if note := verdict.samples_sentence(ratios["decode"], "low", "high"):
        say(f"Which decodes faster is not settled. {note}")
    say("\nVerify cost in one-row steps, from 2 rows on:")
    for name, key in (("ours", "our_tps"), ("llama.cpp", "peer_tps")):
        costs = (width * ratios["verify 1"][key] / ratios[f"verify {width}"][key] for width in WIDTHS[1:])
        say(f"  {name:<10}" + "".join(f"{cost:>6.2f}" for cost in costs))
    if "bandwidth" in figures:
        say(
            f"Our plain decoding reads its weights at {figures['bandwidth_share']:.0%} of the measured memory "
            f"bandwidth, {figures['bandwidth'] / 1e9:.1f} GB/s."
        )
    if figures["drafter"]:
        sentences = verdict.speed_sentence, verdict.acceptance_sentence, verdict.text_sentence
        say("\n".join(sentence(figures) for sentence in sentences))
    if figures.get("peer_accepted_length"):
        how = f"{figures['peer_spec_type']} and K={figures['peer_k']}"
        say(f"llama.cpp's accepted length is {figures['peer_accepted_length']:.2f}, with {how}.")
    for caveat in verdict.caveats(figures):
        say(caveat)
