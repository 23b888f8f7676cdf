"""task=predict: a forecast from a config or a GGUF header, with no weights."""

from dataclasses import asdict

from experiments.forecast.answer import answer
from spec.cli.settings import Settings
from spec.results import folder as results
from spec.tasks.common import out_folder, say
from target.parallel.group import ProcessGroup

COLUMNS = {"accepted_length": "accepted", "verify_steps": "verify", "draft_steps": "draft", "round_steps": "round"}
COLUMNS |= {"speedup": "speedup"}


def run(settings: Settings, group: ProcessGroup | None) -> None:
    results.check_unused(out := out_folder(settings))
    figures = answer(settings)
    results.claim(out, asdict(settings))
    results.write_summary(out, asdict(settings), figures)
    say(f"Costs are in plain steps.\n{'K':>3}" + "".join(f"{name:>10}" for name in COLUMNS.values()))
    for row in figures["by_k"]:
        say(f"{row['k']:>3}" + "".join(f"{row[key]:>10.2f}" for key in COLUMNS))
    say(
        f"\nForecast, not a measurement: {figures['speedup']:.2f}x ({figures['speedup_low']:.2f} to "
        f"{figures['speedup_high']:.2f}) at K={figures['k']}, from {figures['baseline_tps']:.3g} t/s plain."
    )
    loses = ", and even that loses" if figures["best_speedup"] < 1 else ""
    say(f"The best K is {figures['best_k']}, at {figures['best_speedup']:.2f}x{loses}.")
    if figures["break_even_tps"]:
        say(f"Break-even is {figures['break_even_tps']:.0f} t/s: a slower target gains, a faster one loses.")
    else:
        say(f"There is no break-even: {figures['break_even_reason']}.")
    say("\n".join([*figures["warnings"], "\nAssumptions:", *(f"  {line}" for line in figures["assumptions"])]))
    say(f"Results are in {out}")
