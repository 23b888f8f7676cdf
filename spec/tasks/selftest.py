"""task=selftest: a report on this machine's kernels, to paste into a bug report."""

from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from drafter.settings import DrafterSettings
from spec.cli.groups import SelftestSettings
from spec.cli.settings import Settings
from spec.results import folder as results
from spec.results.format import SUMMARY
from spec.selftest import kernels, logprobs
from spec.selftest.slice import time_slice
from spec.tasks.common import load_engine, out_folder, say
from target.base.errors import UserError, check_choice
from target.kernels.checks.cases import all_cases
from target.kernels.checks.examples import SMALL
from target.kernels.ops import Kernels
from target.kernels.select import select_kernels
from target.machine.devices import CPU, find_devices, name_of
from target.machine.names import ARCHITECTURES, TRITON
from target.parallel.group import ProcessGroup

Report = dict[str, Any]


def run(settings: Settings, group: ProcessGroup | None) -> None:
    options, out = settings.selftest, out_folder(settings)
    for architecture in options.architectures:
        check_choice("selftest.architectures", architecture, ARCHITECTURES)
    for name in options.only:
        check_choice("selftest.only", name, dict.fromkeys(case.name.split()[0] for case in all_cases(SMALL)))
    saved = logprobs.read_saved(Path(options.logprobs).expanduser()) if options.logprobs else None
    devices = find_devices(settings.device, settings.kernels)
    results.claim(out, asdict(settings))
    names = [name_of(device) for device in devices]
    say(", ".join(f"{name} {version}" for name, version in results.versions().items()))
    say(", ".join(f"{name} {value}" for name, value in results.hardware(names).items()))

    report: Report = {"kind": "measured", "target": {"devices": names}, "back_ends": [], "compiled": {}}
    for device in devices:
        ops = select_kernels(settings.kernels, settings.threads, device=device)
        report["back_ends"].append(try_back_end(ops, options, timed=device == devices[0]))
    if devices[0].type != "cuda":
        without_a_gpu(report, options, interpret=settings.kernels not in TRITON)
    if saved:
        engine = load_engine(replace(settings, drafter=DrafterSettings("none")), group, batch_size=1)
        report["logprobs"] = found = logprobs.compare(engine.target, engine.tokenizer, saved)
        say(
            f"\n{engine.target.label} against llama.cpp, on {found['tokens']} tokens: mean KL divergence "
            f"{found['divergence']:.2g}, same top token {found['same_top']:.1%}. {found['problem'] or 'ok'}"
        )

    lists = [*(back_end["cases"] for back_end in report["back_ends"]), *report["compiled"].values()]
    problems = sum(
        bool(entry.get("problem")) for entries in (*lists, [report.get("logprobs", {})]) for entry in entries
    )
    results.write_summary(out, asdict(settings), report | {"problems": problems})
    if problems:
        raise UserError(f"{problems} checks failed. Please report them, with the output above or {out / SUMMARY}.")
    say(f"\nEvery check passed. Results are in {out}")


def try_back_end(guarded: Kernels, options: SelftestSettings, timed: bool) -> Report:
    ops = guarded.unguarded()
    clock = kernels.Clock(ops) if timed and not ops.interpreted else None
    bandwidth = clock.bandwidth() if clock else 0
    reading = f", which reads memory at {bandwidth / 1e9:.0f} GB/s" if clock else ""
    say(f"\nThe {ops.name} kernels on {name_of(ops.device)}{reading}")
    if clock:
        say(f"{'at GLM-5.2 sizes':<24}{'1 row, us':>10}{'of bandwidth':>14}{'8 rows':>8}  against the reference")
    cases = []
    for case in kernels.check(ops, options.only):
        if clock and not case["problem"] and case["case"] != "batch invariance":
            case |= kernels.time_case(clock, case["case"], bandwidth)
            share = f"{case['bandwidth_share']:.0%}" if case["bandwidth_share"] else "-"
            say(f"{case['case']:<24}{case['seconds'] * 1e6:>10.0f}{share:>14}{case['eight_rows']:>7.2f}x  ok")
        elif clock or case["problem"]:
            say(f"{case['case']:<56}  {case['problem'] or 'ok'}")
        cases.append(case)
    if not clock:
        say(f"{sum(not case['problem'] for case in cases)} of {len(cases)} cases match the reference kernels.")
    report: Report = {
        "kernels": ops.name,
        "device": name_of(ops.device),
        "bandwidth": bandwidth or None,
        "cases": cases,
    }
    if clock and (ops.device.type == "cuda" if options.slice is None else options.slice):
        del clock
        report["slice"] = found = time_slice(guarded, bandwidth)
        say(
            f"\nA slice of 2-bit GLM-5.2 with {found['experts']} experts, after {found['context']} tokens. "
            "The aims are for an H200.\n"
            f"  decode reads at {found['bandwidth_share']:.0%} of bandwidth (aim: 50%)\n"
            f"  8 rows cost {found['eight_rows']:.2f} steps (aim: 1.15 for the dense kernels above)\n"
            f"  prefill in chunks of {found['prefill_chunk']}, extrapolated to 78 layers: "
            f"{found['extrapolated_prefill_tps']:.1f} t/s (aim: 1,500)\n"
            f"  a draft of the published size, in Q8_0: {found['draft_seconds'] * 1e3:.1f} ms (aim: 2)"
        )
    return report


def without_a_gpu(report: Report, options: SelftestSettings, interpret: bool) -> None:
    if find_spec("triton") is None:
        say("\nTriton is not installed, so the GPUs' kernels are neither interpreted nor compiled.")
        return
    if interpret:
        report["back_ends"].append(try_back_end(select_kernels("triton", device=CPU), options, timed=False))
    if options.architectures:
        say(f"\nNo GPU is in use, so nothing below has run on one. Compiling for {', '.join(options.architectures)}.")
    for architecture, compiled in kernels.compile_everywhere(options.architectures, options.only):
        report["compiled"][architecture], sound = compiled, [entry for entry in compiled if not entry["problem"]]
        most = {key: max((entry[key] for entry in sound), default=0) for key in ("registers", "shared")}
        say(
            f"{architecture}: {len(sound)} of {len(compiled)} kernels compile within its limits, with at most "
            f"{most['registers']} registers and {most['shared'] // 1024} KiB of shared memory."
        )
        for entry in compiled:
            if finding := entry["problem"] or entry.get("remark"):
                say(f"  {entry['case']} ({entry['kernel']}): {finding}")
