"""--help and the reference page, which both come from the docstrings of the settings."""

import re
import subprocess
import sys
from dataclasses import dataclass

import pytest
import yaml

from spec.cli import reference
from spec.cli.described import docstrings, every_setting
from spec.cli.overrides import is_group, known_keys
from spec.cli.overview import FIRST_COMMANDS
from spec.cli.task import TASKS
from tests.support import ROOT

PAGE = ROOT / "docs" / "settings.md"


def listed(text):
    """The settings in a task's help, with their defaults."""
    return dict(re.findall(r"^  ([\w.]+)=?(\S*).*\n {6}\S", text, re.MULTILINE))


def test_every_setting_is_described_in_sentences():
    texts = {setting.key: setting.text for setting in every_setting()}
    assert texts.keys() == {key for key in known_keys() if not is_group(key) and not key.startswith("target.preset.")}
    assert [key for key, text in texts.items() if not text.endswith(".")] == []


def test_the_page_is_current():
    page = PAGE.read_text("utf-8")
    assert page == reference.current(page), "Run: python -m spec.cli.reference docs/settings.md"


def test_the_command_rewrites_only_the_generated_part(tmp_path, monkeypatch, capsys):
    (page := tmp_path / "page.md").write_text(f"Before\n{reference.BEGIN}\nstale\n{reference.END}\nAfter\n")
    monkeypatch.setattr(sys, "argv", ["reference", str(page)])
    reference.main()
    text = page.read_text()
    assert text.startswith("Before\n") and text.endswith("\nAfter\n") and "stale" not in text
    assert "| `server.port` | `8000` |" in text and r"`<\|im_end\|>`" in text and "(experiments.md#resuming)" in text
    page.write_text("No marks")
    with pytest.raises(SystemExit):
        reference.main()
    assert page.read_text() == "No marks" and "two marks" in capsys.readouterr().err


@dataclass
class Base:
    """Not a field's."""

    first: int = 1
    """Of two
    lines."""


@dataclass
class Derived(Base):
    bare: int = 2  # a comment
    last: str = "a value"
    """The last."""


def test_a_docstring_belongs_to_the_field_above_it():
    assert docstrings(Derived) == {"first": "Of two lines.", "last": "The last."}


def test_the_overview_fits_a_screen_and_needs_no_torch():
    line = [sys.executable, "-X", "importtime", "-m", "spec.run", "--help"]
    done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True, check=True)
    lines = done.stdout.splitlines()
    assert len(lines) <= 32 and max(map(len, lines)) <= 80 and all(f"task={name} " in done.stdout for name in TASKS)
    assert "spec.cli.task" in done.stderr and "torch" not in done.stderr


@pytest.mark.parametrize("command", FIRST_COMMANDS)
def test_the_first_commands_are_taken(cli, monkeypatch, caplog, command):
    seen = []
    monkeypatch.setattr("spec.run.run_task", lambda settings, _: seen.append(settings))
    assert cli(*re.findall(r'\S+=(?:".*"|\S+)', command)) is None and seen and not caplog.text


@pytest.mark.parametrize("task", TASKS)
def test_every_task_has_help(cli, capsys, tmp_path, task):
    assert cli(f"task={task}", "--help") is None and not list(tmp_path.iterdir())
    assert {"out", "speeds.targets" if task == "speeds" else "target.path"} <= listed(capsys.readouterr().out).keys()


@pytest.mark.parametrize(
    "line, shown, absent",
    [
        (
            "task=serve -h",
            {"server.port": "8000", "max_new_tokens": "", "drafter": "dspark"},
            "prompt repeats train.lr",
        ),
        ("--help task=sweep", {"max_new_tokens": "48", "adapt.minutes": "5", "top_p": "1"}, "server.port hardware"),
        ("+experiment=paper --help", {"ablate.blocks": "[3,15]", "train.lr": "0.012"}, "drafter policy"),
        ("+experiment=paper task=doctor --help", {"drafter.d2t": "", "ignore_eos": "false"}, "temperature train.lr"),
    ],
)
def test_a_tasks_help_has_its_own_settings_and_defaults(cli, capsys, line, shown, absent):
    assert cli(*line.split()) is None
    found = listed(capsys.readouterr().out)
    assert shown.items() <= found.items() and not found.keys() & absent.split()


def test_help_for_no_task_or_a_wrong_one(cli, capsys):
    assert cli("target=smollm2", "--help") is None and "task=doctor" in capsys.readouterr().out
    assert "Choose from: generate" in cli("task=gnerate", "--help")


def test_hydras_own_flags_work_and_agree_on_the_defaults(cli, capsys):
    assert cli("--hydra-help") in (None, 0) and "--multirun" in capsys.readouterr().out
    assert cli("--cfg", "job") in (None, 0)
    config = yaml.safe_load(capsys.readouterr().out)
    for setting in every_setting():
        group, _, key = setting.key.rpartition(".")
        if setting.shown_default and group != "train":  # whose defaults a run chooses
            assert config.get(group, config)[key] == setting.default, setting.key
