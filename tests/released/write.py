"""Writes tests/golden/released with the code of the release that introduced version 1 of each format.

    git worktree add OLD 44950bc && cp -r tests/released OLD/tests && cd OLD && python -m tests.released.write

It interrupts that release through its internals, so it runs nowhere else.
"""

import json
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from string import ascii_letters
from unittest.mock import patch

import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from spec import Engine, Fixed, run
from target.checkpoint.hf import Checkpoint
from target.models import standin
from tests.released.cases import COMMON, CONVERT, PROMPTS, RUNS, STORED, TRAIN, prepare, seeded_rounds, undated
from tests.support import save_model

SMALL = dict(hidden_size=32, intermediate_size=32, num_attention_heads=2)


def cli(*arguments):
    sys.argv = ["spec.run", *arguments]
    run.main()


def interrupted(arguments, name, when):
    """Runs a command until Ctrl-C comes, at the first call of `name` for which `when` holds."""
    function = resolve_name(name)

    def watched(*values):
        if when(*values):
            raise KeyboardInterrupt
        return function(*values)

    with patch(name, watched), suppress(SystemExit):
        cli(*arguments)


def add_tokenizer(folder):
    """A GGUF file needs one, with at least one merge."""
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate([*ascii_letters[:47], "ab"])}, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.save(f"{folder}/tokenizer.json")


def write_runs():
    for task, arguments in RUNS.items():
        cli(*arguments, f"out=finished/{task}")
        line = *arguments, f"out=unfinished/{task}"
        interrupted(line, "spec.loop.Loop.add", lambda loop, ids, sampling: ids == PROMPTS[2])
    for file in (*Path("finished").glob("*/*.png"), *Path("finished").glob("*/*.html")):
        file.unlink()


def write_training():
    cli(*TRAIN, "out=trained")
    shutil.move("trained/drafter", "drafter")
    interrupted((*TRAIN, "out=training"), "drafter.dspark.trainer.Trainer.step", lambda trainer: trainer.done == 2)
    add_tokenizer(shutil.copytree("pair/target", "worded"))
    cli("task=convert", "target.path=worded", "drafter.path=drafter", "convert.drafter=f32", "out=drafter.gguf")
    request = Engine.load("pair/target", "drafter", policy=Fixed(), dtype="float32").generate(
        PROMPTS[0], max_new_tokens=24
    )
    return [round.draft for round in request.rounds]


def write_conversion():
    sizes = dict(num_key_value_heads=2, kv_lora_rank=32, num_hidden_layers=2, indexer_types=["full", "shared"])
    save_model(Path("glm"), "GlmMoeDsa", **SMALL, **sizes, n_routed_experts=4, index_n_heads=2)
    add_tokenizer("glm")
    undated(Path("glm"))
    cli(*CONVERT, "out=whole.gguf")
    line = *CONVERT, "out=conversion/glm.gguf"
    interrupted(line, "target.checkpoint.writer.write_tensor", lambda _, __, entry, *rest: "blk.1" in entry.name)


def write_standin():
    sizes = dict(num_key_value_heads=1, head_dim=16, num_hidden_layers=4, tie_word_embeddings=True)
    model = save_model(Path("llama"), "Llama", **SMALL, **sizes)
    standin.build(Checkpoint(Path("llama")), Path("glm-standin-v1"))
    return model.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=8, do_sample=False)[0].tolist()


def write_profile():
    with patch("spec.costs.SAVE_SECONDS", 0):
        cli(*COMMON, "policy=auto", "out=auto")
    shutil.move(next(Path("cache/costs-v1").iterdir()), "profile.json")


if __name__ == "__main__":
    os.chdir(folder := Path(tempfile.mkdtemp()))
    os.environ["SPEC_CACHE"] = str(folder / "cache")
    prepare(folder)
    write_runs()
    write_conversion()
    write_profile()
    expected = {"rounds": seeded_rounds(), "trained_drafts": write_training(), "standin_tokens": write_standin()}
    Path("expected.json").write_text(json.dumps(expected, separators=(",", ":")))
    STORED.mkdir()
    kept = "finished unfinished training drafter drafter.gguf glm conversion glm-standin-v1 profile.json expected.json"
    for name in kept.split():
        shutil.move(name, STORED)
