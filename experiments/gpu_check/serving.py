"""Stages on a whole engine with SmolLM2-135M's shapes, random weights and the shipped drafter."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice, product
from typing import Any, cast

import torch

from drafter.base import Drafter, Proposal, Text
from drafter.dspark.drafter import DSpark
from drafter.settings import DrafterSettings
from experiments.gpu_check.folders import random_smollm2
from experiments.gpu_check.stage import Setup
from spec import Engine, Fixed, Sampling
from spec.cli.settings import Settings
from spec.engine.precompile import precompile
from spec.loading.options import TargetSettings
from spec.prompts.records import Job

CHANCE = 0.7  # that a scripted draft is right, if those before it are


class Scripted(Drafter):
    """Runs the real drafter, and then puts the known answers in its drafts, each token right by a seeded chance."""

    def __init__(self, real: Drafter, texts: list[list[int]]) -> None:
        self.real, self.texts = real, texts
        for name in ("block", "taps", "scratch", "context", "on_device", "captures", "allocate", "observe"):
            setattr(self, name, getattr(real, name))

    def propose(self, texts: Sequence[Text], k: int) -> list[Proposal]:
        proposals = list(self.real.propose(texts, k))
        for known, (line, text) in product(self.texts, enumerate(texts)):
            if known[: (at := len(text.tokens))] == text.tokens and (ahead := known[at : at + k]):
                rng = random.Random(at)
                drafts = [token ^ (rng.random() > CHANCE) for token in ahead]
                proposals[line] = replace(proposals[line], tokens=drafts, confidences=None)
        return proposals


def scripted(setup: Setup) -> None:
    options: dict[str, Any] = dict(context=1024, batch_size=1)
    packed: dict[str, Any] = dict(quant="q8_0", drafter_quant="q8_0", device=setup.device, policy=Fixed())
    real, tokens = Engine.load(random_smollm2(setup), **packed, **options), setup.sized(48, 8)
    assert real.drafter
    prompts = [[*range(n, 40 + 3 * n)] for n in range(setup.sized(6, 1))]
    texts = [real.generate(ids, max_new_tokens=tokens + real.drafter.block, ignore_eos=True).tokens for ids in prompts]
    precompile(engine := Engine(real.target, real.tokenizer, Scripted(real.drafter, texts), Fixed(3), **options))
    found = engine.bench(prompts, repeats=1, max_new_tokens=tokens, ignore_eos=True)
    setup.check("the text", lambda: not found["identical"] and "it differs from the baseline's")
    setup.note(
        acceptance="scripted",
        **{name: found[name] for name in ("baseline_tps", "spec_tps", "speedup", "accepted_length", "verify_costs")},
        headline=f"scripted acceptance, {found['accepted_length']:.2f} tokens a round at K=3: {found['speedup']:.2f}x",
    )


def server(setup: Setup) -> None:
    from experiments.traffic.bursts import served
    from spec.tasks.serve import load_for_serving

    target, tokens = TargetSettings(path=str(random_smollm2(setup)), quant="q8_0"), setup.sized(64, 3)
    settings = Settings("serve", target, DrafterSettings(quant="q8_0"), device=setup.device)
    settings.max_new_tokens, settings.ignore_eos, rng = tokens, True, random.Random(0)
    engine = load_for_serving(settings)
    steps = engine.verifier.forward, cast(DSpark, engine.drafter).draft, cast(DSpark, engine.drafter).append
    texts: list[list[Any]] = []
    jobs = [
        Job(rng.choices(range(9999), k=rng.randint(2, setup.sized(700, 6))), Sampling(seed=0), "") for _ in range(5)
    ]

    def state() -> tuple[int, int, int]:
        reserved = 0 if setup.rehearsal else torch.cuda.memory_reserved(engine.target.kernels.device)
        return sum(step.hits for step in steps), sum(step.misses for step in steps), reserved

    with served(engine, settings) as arm:
        for clients in (1, 8, 32):
            setup.starting(f"{clients} clients")
            before = state()
            burst = arm([*islice(cycle(jobs), max(len(jobs), setup.sized(2, 1) * clients))], clients)
            hits, misses, grown = (b - a for a, b in zip(before, state(), strict=True))
            texts, speed = texts or burst.answers[: len(jobs)], burst.tokens / burst.seconds
            problems = {
                "the texts differ from one client's": burst.answers != [*islice(cycle(texts), len(burst.answers))],
                f"{misses} steps had no graph": misses and engine.target.piecewise.uses_graphs,
                "a kernel gave way to its reference kernel": not engine.target.kernels.tuned,
            }
            setup.check(f"{clients} clients", partial("; ".join, filter(problems.get, problems)))
            setup.note(
                **dict(clients=clients, tps=speed, graph_hits=hits, graph_misses=misses, reserved_bytes=state()[2]),
                headline=f"{clients} clients: {speed:,.0f} t/s; {hits} of {hits + misses} steps replayed; "
                f"{state()[2] / (1 << 30):.1f} GiB reserved, {grown >> 20} MiB of it new",
            )
