"""What a command imports before it answers. Torch alone takes over a second."""

import json
import subprocess
import sys

import pytest

from spec.cli.task import TASKS
from tests.support import PAIR, ROOT

HEAVY = "torch", "pandas", "pyarrow", "matplotlib", "fastapi", "tokenizers", "transformers"
# Runs each command in one process, as starting one for each would take long, and notes what has been imported by then.
SCRIPT = """
import json, os, sys
from spec import run
answers, sys.stdout = [], open(os.devnull, "w")
for line in json.loads(sys.argv[1]):
    sys.argv, error = ["spec.run", *line.split()], None
    try:
        run.main()
    except SystemExit as stop:
        error = stop.code
    answers.append([error, list(sys.modules)])
json.dump(answers, sys.__stdout__)
"""
HELP = ["--help", "--hydra-help", "--cfg job", "+experiment=paper --help", *(f"task={name} --help" for name in TASKS)]
MISTAKES = {
    "temprature=1": "Did you mean 'temperature'",
    "task=gnerate": "Choose from: generate",
    "drafter=ngrm": "Did you mean 'ngram'",
    "top_k=many": "Bad value for top_k",
    "top_p=7": "top_p=7.0 is out of range",
    "context=1": "context=1 is out of range",
    "lookup.memory=-1": "lookup.memory=-1 is out of range",
    "kernels=avx": "kernels=avx is not available",
    "target.quant=q9": "target.quant=q9 is not available",
    "policy.k=-1": "policy.k=-1 is out of range",
    "policy=tree verify=ratio temperature=1": "cannot verify a tree",
    "task=train train.loss=distil": "train.loss=distil is not available",
    "task=serve regex=a": "regex cannot take effect",
    "target.path=absent.gguf policy.k=3": "target.path=absent.gguf does not exist",
    "task=bench drafter.path=./absent": "drafter.path=./absent does not exist",
    "prompts=absent.jsonl": "Cannot read absent.jsonl",
    "lookup.corpus=absent": "lookup.corpus names absent",
    "json_schema=absent.json": "neither JSON nor a file",
}


def answers_to(lines, folder):
    """Each command's error, and the modules that were imported by its end."""
    line = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{SCRIPT}", json.dumps(lines)]
    return dict(zip(lines, json.loads(subprocess.check_output(line, cwd=folder)), strict=True))


@pytest.mark.slow
def test_the_help_and_a_mistake_import_no_torch(tmp_path):
    for line, (error, modules) in answers_to([*HELP, *MISTAKES], tmp_path).items():
        assert MISTAKES[line] in error if line in MISTAKES else not error, (line, error)
        assert not set(HEAVY) & set(modules), line


def test_the_command_line_imports_no_torch():
    check = f"import sys, spec.run; assert not sys.modules.keys() & {HEAVY}"
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)


@pytest.mark.slow
def test_generating_imports_no_library_that_it_does_not_use(tmp_path):
    line = f"target.path={PAIR / 'target'} drafter.path={PAIR} prompt_ids=[1] max_new_tokens=2"
    error, modules = answers_to([line], tmp_path)[line]
    assert error is None and {*HEAVY, "huggingface_hub.hf_api"} & set(modules) == {"torch", "tokenizers"}


@pytest.mark.slow
def test_a_run_that_has_imported_triton_ends_quietly(tmp_path):
    pytest.importorskip("triton")
    settings = f"target.path={PAIR / 'target'} drafter=none kernels=triton prompt_ids=[1] max_new_tokens=1"
    line = [sys.executable, "-m", "spec.run", *settings.split(), f"out={tmp_path / 'o'}"]
    assert "leaked" not in subprocess.run(line, cwd=ROOT, capture_output=True, text=True, check=True).stderr
