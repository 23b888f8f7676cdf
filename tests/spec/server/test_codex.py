"""The real Codex CLI, set up as the manual says, on a server whose model follows a script."""

import json
import os
import re
import subprocess

import pytest

from tests.serving import in_process, small_puppet
from tests.support import ROOT

pytestmark = pytest.mark.slow

PATCH = "*** Begin Patch\n*** Update File: notes.txt\n@@\n-colour\n+shade\n*** End Patch\n"


@pytest.fixture
def codex(tmp_path):
    """Runs `codex exec` in an empty folder, with a home of its own. Returns its events."""
    if not (program := ROOT / ".venv" / "codex" / "codex_cli_bin" / "bin" / "codex").exists():
        pytest.skip("needs the Codex CLI, which `make slow-tools` installs")
    (recipe,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs" / "agents.md").read_text(), re.DOTALL)
    for name in ("home/.codex", "work"):
        (tmp_path / name).mkdir(parents=True)

    def run(client, model):
        config = recipe.replace("8000", str(client.port)).replace("32768", "200000") + 'env_key = "SPEC_API_KEY"\n'
        (tmp_path / "home" / ".codex" / "config.toml").write_text(config)
        environment = {"HOME": str(tmp_path / "home"), "PATH": os.defpath, "SPEC_API_KEY": client.key}
        line = [
            program,
            "exec",
            "--json",
            "--skip-git-repo-check",
            "--sandbox=workspace-write",
            f"--model={model}",
            "Go.",
        ]
        done = subprocess.run(
            line, cwd=tmp_path / "work", env=environment, input="", capture_output=True, text=True, timeout=120
        )
        assert done.stdout, done.stderr
        return [*map(json.loads, done.stdout.splitlines())]

    return run


def call(name, **arguments):
    return (
        f"<think>\nNext.\n</think>\n\n<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    )


def test_it_runs_a_command_and_edits_a_file(codex, tmp_path):
    """Codex offers `apply_patch`, which is a custom tool with a grammar, only to a model whose name it knows."""

    def script(prompt):
        requests.append(engine.heard)
        return [call("exec_command", cmd="echo sum=$((40 + 2))"), call("apply_patch", input=PATCH), "Done."][
            len(requests) - 1
        ]

    engine, requests = small_puppet(tmp_path / "model", 65536), []
    engine.script = script
    (notes := tmp_path / "work" / "notes.txt").write_text("colour\n")
    with in_process(engine, api_key="k") as client:
        *_, said, last = events = codex(client, "gpt-5.5")
    assert notes.read_text() == "shade\n" and "sum=42" in engine.prompt, events
    assert (said["item"]["text"], last["type"]) == ("Done.", "turn.completed")
    assert last["usage"]["input_tokens"] == sum(len(request.prompt_ids) for request in requests)
    assert last["usage"]["cached_input_tokens"] > sum(len(request.prompt_ids) - 16 for request in requests[:-1])


def test_it_understands_an_overflow(codex, tmp_path):
    with in_process(small_puppet(tmp_path / "model", 2048), api_key="k") as client:
        *_, last = codex(client, "local")
        assert "ran out of room" in last["error"]["message"] and client.metrics()["spec_errors_total 400"] == 1
