"""Counts what lookup would get right in models' greedy answers, and stores that for forecasts. Nothing is timed.

python -m experiments.forecast.count_lookup MODEL.gguf [MODEL.gguf ...]
"""

import argparse
import json
from pathlib import Path

from drafter.lookup.drafters import USUAL_BLOCK
from experiments.forecast.lookup import COUNTS, Lookup, Stretches, by_position, mean_round, pooled, stretches_of
from experiments.tune.prompts import OURS
from spec.api import Engine
from spec.prompts.files import read_prompts
from spec.prompts.records import prepare
from target.base.errors import UserError
from target.step.sampling import Sampling

PROMPTS = [Path(__file__).with_name("workloads.jsonl"), OURS]  # they are model-written
TOKENS, BATCH = 256, 16


def count(engine: Engine, files: list[Path], tokens: int) -> dict[str, list[Stretches]]:
    """Returns the stretches of each answer to each category of prompt."""
    prompts = [prompt for file in files for prompt in read_prompts(file)]
    jobs = prepare(prompts, engine, Sampling(max_new_tokens=tokens), None)
    requests = [(job.domain, engine.add(job.prompt_ids, job.sampling)) for job in jobs]
    while engine.running or engine.waiting:
        engine.step()
    return {
        name: [stretches_of(each.prompt_ids, each.token_ids) for domain, each in requests if domain == name]
        for name in dict(requests)
    }


def halves(answers: list[Stretches]) -> list[Stretches]:
    """Pools the answers that copy least, and those that copy most. A forecast's range covers both."""
    ranked = sorted(filter(None, answers), key=lambda one: Lookup().outcome([1.0] * (USUAL_BLOCK + 1), one).length)
    return [*filter(None, map(pooled, (ranked[: len(ranked) // 2], ranked[len(ranked) // 2 :])))]


def table_row(model: str, workload: str, stretches: Stretches) -> str:
    rounds = Lookup().rounds(free := [1.0] * (USUAL_BLOCK + 1), stretches)
    length, _, drafting = mean_round(rounds, free)
    kept, tokens = ", ".join(f"{share:.0%}" for share in by_position(rounds)), round(length * rounds.total())
    return f"| {model} | {workload} | {tokens:,} | {drafting:.0%} | {kept} | {length:.2f} |"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="presets, folders, GGUF files or hub ids")
    parser.add_argument("--prompts", type=Path, nargs="+", default=PROMPTS, help="files whose categories are workloads")
    parser.add_argument("--tokens", type=int, default=TOKENS, help="the most in an answer")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--out", type=Path, default=COUNTS, help="by default, the file that forecasts read")
    asked, entries = parser.parse_args(arguments), []
    print(f"| Model | Workload | Tokens | Rounds that draft | Kept, by position | Length at K={USUAL_BLOCK} |")
    print("|---" * 6 + "|")
    for path in asked.models:
        model = Path(path).name.removesuffix(".gguf")
        try:
            engine = Engine.load(path, None, threads=asked.threads, batch_size=BATCH, context=1024 + asked.tokens)
            counts = count(engine, asked.prompts, asked.tokens)
        except UserError as error:
            parser.exit(1, f"{error}\n")
        shape = engine.sizes.hidden, engine.sizes.depth, engine.sizes.vocab
        for workload, answers in ((name, found) for name, found in counts.items() if any(found)):
            for half in halves(answers):
                rows = [[*stretch, times] for stretch, times in sorted(half.items())]
                entries.append(json.dumps([model, shape, workload, rows]))
            print(table_row(model, workload, pooled(answers)), flush=True)
    asked.out.write_text("[\n" + ",\n".join(entries) + "\n]\n")


if __name__ == "__main__":
    main()
