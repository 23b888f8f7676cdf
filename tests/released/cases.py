"""The commands and calls behind tests/golden/released. They run in a folder that `prepare` has filled."""

import json
import os
import shutil

from tests.support import PAIR, ROOT

STORED = ROOT / "tests" / "golden" / "released"
TARGET = "target.path=pair/target", "target.dtype=float32", "threads=1"
COMMON = *TARGET, "drafter.path=pair", "prompts=p.jsonl", "max_new_tokens=12", "temperature=1", "seed=5", "repeats=1"
RUNS = {
    "generate": (*COMMON, "policy.k=3"),
    "bench": (*COMMON, "task=bench", "policy.k=3"),
    "sweep": (*COMMON, "task=sweep", "sweep.speeds=[900]"),
    "replay": (*COMMON, "task=replay", "policy.k=3"),
}
RECIPE = "conversations=6 answer_tokens=8 steps=4 batch=2 layers=1 heads=2 kv_heads=1 head_dim=16 mlp=32 rank=4 block=3"
TRAIN = *TARGET, "task=train", "prompts=p.jsonl", "train.draft_vocab=32", *(f"train.{s}" for s in RECIPE.split())
CONVERT = "task=convert", "target.path=glm", "convert.experts=q8_0", "threads=1"
PROMPTS = [[1, 2, 3], [7, 7, 9, 1, 7], [40, 2], [5]]
SAMPLINGS = [
    {},
    {"temperature": 0.8},
    {"temperature": 0.8, "rule": "ratio"},
    {"temperature": 1.2, "rule": "ratio", "top_k": 6, "top_p": 0.9, "repetition_penalty": 1.2},
    {"frequency_penalty": 0.3, "stop_ids": [11]},
]


def prepare(folder):
    shutil.copytree(PAIR, folder / "pair")
    (folder / "p.jsonl").write_text("".join(json.dumps({"prompt_ids": ids}) + "\n" for ids in PROMPTS))


def undated(folder):
    """A conversion knows its sources by their size and time, and git keeps no times."""
    for file in folder.iterdir():
        os.utime(file, ns=(0, 0))


def seeded_rounds():
    """Returns the tokens and rounds of each drafter, policy and sampling, with several requests in a step."""
    from spec import Engine, Fixed, Sampling, Threshold

    setups = {
        "dspark": (PAIR, {}),
        "dspark, K=2": (PAIR, {"policy": Fixed(2)}),
        "dspark, threshold": (PAIR, {"policy": Threshold(5, threshold=0.4)}),
        "ngram": ("ngram", {}),
        "mix": ("mix", {"drafter_path": PAIR}),
        "model": ("model", {"drafter_path": PAIR.with_name("e2e_zlab") / "target", "policy": Fixed(2)}),
    }
    found = {}
    for name, (drafter, options) in setups.items():
        engine = Engine.load(
            PAIR / "target", drafter, dtype="float32", batch_size=3, prefill_chunk=4, **{"policy": Fixed()} | options
        )
        samplings = [Sampling(max_new_tokens=24, seed=n, **sampling) for n, sampling in enumerate(SAMPLINGS)]
        requests = [engine.add(PROMPTS[n % len(PROMPTS)], sampling) for n, sampling in enumerate(samplings)]
        while engine.step():
            pass
        found[name] = [[r.token_ids, [[x.draft, x.accepted, x.length] for x in r.rounds]] for r in requests]
    return found
