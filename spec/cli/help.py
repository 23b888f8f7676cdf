"""What --help prints: the overview, or the settings of the task that the command line names."""

import shutil
import textwrap
from typing import Any

from omegaconf import OmegaConf

from spec.cli.described import sections
from spec.cli.overview import overview
from spec.cli.task import task_named
from spec.loading.options import conf_folder

WIDEST = 100
PAGES = {
    "generate": "settings.md#decoding",
    "chat": "settings.md#chat",
    "bench": "experiments.md#a-benchmark",
    "plan": "devices.md#the-plan",
    "convert": "drafters.md#writing-for-other-engines models.md#glm-52",
    "selftest": "devices.md#the-gpu-check",
    "serve": "serving.md",
    "sweep": "experiments.md#a-sweep",
    "speeds": "experiments.md#real-targets-of-many-speeds",
    "compare": "experiments.md#comparing-drafters-and-policies",
    "tune": "tuning.md",
    "train": "training.md#training",
    "adapt": "training.md#adapting",
    "peer": "experiments.md#beside-llamacpp",
    "replay": "experiments.md#trace-and-replay",
    "predict": "forecast.md",
    "doctor": "drafters.md#when-acceptance-is-poor",
    "ablate": "experiments.md#the-papers-ablations",
    "traffic": "experiments.md#traffic",
}


def pages_of(task: str) -> str:
    return " and ".join(f"docs/{page}" for page in PAGES[task].split())


def help_for(arguments: list[str]) -> str:
    given = dict(argument.lstrip("+").partition("=")[::2] for argument in arguments)
    file = conf_folder() / "experiment" / f"{given.get('experiment')}.yaml"
    experiment: Any = OmegaConf.load(file) if file.is_file() else {}
    named = given.get("task") or experiment.get("task")
    return "\n\n".join(map(task_help, named.split(","))) if named else overview()


def task_help(name: str) -> str:
    task, width = task_named(name), min(max(shutil.get_terminal_size().columns, 40), WIDEST)

    def wrapped(text: str, indent: int = 0) -> list[str]:
        lines = textwrap.wrap(text, width - indent, break_long_words=False, break_on_hyphens=False)
        return [" " * indent + line for line in lines]

    lines = [f"Usage: python -m spec.run task={name} [key=value ...]", ""]
    lines += wrapped(f"{task.summary}. See {pages_of(name)}. Each setting is shown with its default, if it has one.")
    for section in sections(task):
        lines += ["", f"{section.title}:", *wrapped(section.text, 2)]
        for setting in section.settings:
            lines += [f"  {setting.name}={setting.shown_default}".removesuffix("="), *wrapped(setting.text, 6)]
    return "\n".join(lines)
