"""python -m tests.long_contexts [TOKENS ...]: the speedup of `auto` after long documents, for docs/benchmarks.md.

The documents are pages of Python's own help, so they differ a little between its versions.
"""

import sys
from pydoc_data.topics import topics

from spec import Auto, Engine
from spec.bench.verdict import interval

PAGES = "specialnames", "compound", "types"


def measure(engine, tokens):
    words = engine.tokenizer
    prompts = [f"Explain this text.\n\n{words.decode(words.encode(topics[page])[:tokens])}" for page in PAGES]
    figures = engine.bench(prompts, repeats=2, max_new_tokens=128)
    costs = {cost["width"]: cost["seconds"] for cost in figures["verify_costs"]}
    print(
        f"{len(words.chat(prompts[0])):,} tokens: {figures['speedup']:.2f}x ({interval(figures)}), accepted length "
        f"{figures['accepted_length']:.2f}; four rows cost {costs[4] / costs[1]:.2f} times one",
        flush=True,
    )


if __name__ == "__main__":
    engine = Engine.load("smollm2", policy=Auto(lookup=False), share_prefixes=True, batch_size=1)
    for tokens in sys.argv[1:] or (1000, 2000, 4000, 7800):
        measure(engine, int(tokens))
