"""task=predict: a forecast from a config or a GGUF header, with no weights."""

from dataclasses import asdict

from experiments.forecast.advice import advice
from experiments.forecast.answer import answer
from experiments.forecast.question import Question
from experiments.forecast.verdict import verdict
from spec.cli.settings import Settings
from spec.results import folder as results
from spec.tasks.common import out_folder, say
from target.parallel.group import ProcessGroup

COLUMNS = {"accepted_length": "accepted", "verify_steps": "verify", "draft_steps": "draft", "round_steps": "round"}
COLUMNS |= {"speedup": "speedup"}


def run(settings: Settings, group: ProcessGroup | None) -> None:
    results.check_unused(out := out_folder(settings))
    question = Question(settings)
    chosen = question.chosen()
    figures = answer(question, [chosen, *question.others(chosen)])
    figures |= {"verdict": verdict(chosen, figures), **advice(question, figures)}
    results.claim(out, asdict(settings))
    results.write_summary(out, asdict(settings), figures)
    say("\n".join(["Forecast, not a measurement:", *(f"  {line}" for line in figures["verdict"]), ""]))
    say(
        f"This is drafter={chosen.kind}, with costs in plain steps.\n{'K':>3}"
        + "".join(f"{name:>10}" for name in COLUMNS.values())
    )
    for row in figures["by_k"]:
        say(f"{row['k']:>3}" + "".join(f"{row[key]:>10.2f}" for key in COLUMNS))
    say("\n".join(["\nAssumptions:", *(f"  {line}" for line in figures["assumptions"]), *figures["warnings"]]))
    say(f"Results are in {out}")
    say("\n".join(["\nWhat to do:", *(f"  {line}" for line in figures["advice"])]))
