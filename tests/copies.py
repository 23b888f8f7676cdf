"""python -m tests.copies MODEL [KERNELS]: how fast a file comes back with one name changed, and lookup's own time."""

import ast
import random
import sys
import sysconfig
from collections import Counter
from pathlib import Path
from time import perf_counter

import numpy as np

from drafter.base import Text
from drafter.lookup.archive import Archive
from drafter.lookup.drafters import Ngram
from spec import Engine, Sampling
from spec.bench.verdict import interval
from spec.engine.options import USUAL_MEMORY
from spec.engine.sources import LEAST_MATCH, encoded
from tests.support import ROOT

FILES = "drafter/ends spec/engine/verifier spec/server/connection target/base/progress target/kernels/loader".split()
FILES += ["target/models/llama"]
FENCE = "```python\n"  # begins each reply, or a small model may explain the file in place of returning it
TOKENS = 448  # fewer than any of those files has


def renaming(name):
    source = (ROOT / f"{name}.py").read_text()
    names = Counter(node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name))
    old = next(name for name, _ in names.most_common() if name.islower() and f"{name}: " in source and name != "self")
    return f"Here is a file:\n\n```python\n{source}```\n\nRename `{old}` to `given_{old}`, and return the whole file."


def proposal_seconds(tokenizer):
    """Python's own library fills the memory. Each proposal follows one new token, of texts that are not in it."""
    files, archive = sorted(Path(sysconfig.get_paths()["stdlib"]).glob("*.py")), Archive(USUAL_MEMORY, LEAST_MATCH)
    random.Random(0).shuffle(files)
    texts = encoded([file.read_text() for file in files], tokenizer, "This")
    for tokens in texts[10:]:
        archive.add(tokens)
    drafter, seconds = Ngram(), []
    for tokens in (tokens for tokens in texts[:10] if len(tokens) > 1000):
        text = Text(tokens[:500], [], Sampling(), prompt_tokens=500, archives=[archive])
        for token in tokens[500:2500]:
            text.tokens.append(token)
            began = perf_counter()
            drafter.propose([text], 47)
            seconds.append(perf_counter() - began)
    return sum(len(tokens) for *_, tokens in archive.texts), seconds


def main(model, kernels="auto"):
    engine = Engine.load(model, kernels=kernels)
    held, seconds = proposal_seconds(engine.tokenizer)
    mean, most = 1e3 * np.mean(seconds), 1e3 * np.quantile(seconds, 0.99)
    print(f"A proposal from {held:,} tokens: {mean:.3f} ms on average, and {most:.3f} ms at the 99th percentile")
    fence = encoded([FENCE], engine.tokenizer, "This")[0]
    figures = engine.bench([engine.tokenizer.chat(renaming(name)) + fence for name in FILES], max_new_tokens=TOKENS)
    line = "{drafter_name}: {baseline_tps:.1f} to {spec_tps:.1f} t/s, {speedup:.2f}x ({}), length {accepted_length:.1f}"
    print(line.format(interval(figures), **figures), "with equal text" if figures["identical"] else "with OTHER text")
    print("A round's ms:", {part: round(1e3 * value, 2) for part, value in figures["round_seconds"].items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
