"""Stages on a whole engine with SmolLM2-135M's shapes, random weights and the shipped drafter."""

import json
import random
import shutil
from dataclasses import replace
from itertools import cycle, islice, takewhile

import torch
from safetensors.torch import save_file

from drafter.base import Drafter
from drafter.settings import DrafterSettings
from spec import Engine, Fixed, Sampling
from spec.cli.settings import Settings
from spec.engine.precompile import precompile
from spec.loading.options import TargetSettings
from spec.prompts.records import Job
from target.base.files import atomic
from target.checkpoint.config import Config
from target.models.llama import Llama


def random_smollm2(setup):
    if not (folder := setup.scratch / "smollm2").exists():
        with atomic(folder) as partial:
            shutil.copytree(setup.packed("smollm2"), partial, copy_function=shutil.copyfile)
            shapes = Llama(Config(json.loads((partial / "config.json").read_text()), partial)).shapes()
            torch.manual_seed(0)
            made = {n: torch.randn(s) * s[-1] ** -0.5 if len(s) > 1 else torch.ones(s) for n, s in shapes.items()}
            save_file({name: tensor.bfloat16() for name, tensor in made.items()}, partial / "model.safetensors")
    return folder


def right_drafts(text):
    """For each anchor of a traced text, how many of the drafts were right."""
    tokens = text["token_ids"]
    pairs = (zip(proposal["tokens"], tokens[at + 1 :], strict=False) for at, proposal in enumerate(text["proposals"]))
    return [sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], block)) for block in pairs]


class Scripted(Drafter):
    """Runs the real drafter, then makes as many of its drafts right as the trace says, and the next one wrong."""

    def __init__(self, real, scripts):
        self.real, self.scripts = real, scripts
        for name in ("block", "taps", "scratch", "context", "on_device", "captures", "allocate", "observe"):
            setattr(self, name, getattr(real, name))

    def propose(self, texts, k):
        proposals = self.real.propose(texts, k)
        for prompt, answer, rights in self.scripts:
            for line, text in enumerate(texts):
                if text.tokens[: len(prompt)] == prompt and (at := len(text.tokens) - len(prompt)) <= len(rights):
                    drafts = [token ^ (n >= rights[at - 1]) for n, token in enumerate(answer[at : at + k])]
                    proposals[line] = replace(proposals[line], tokens=drafts, confidences=None)
        return proposals


def scripted(setup):
    texts = json.loads(setup.packed("trace.json").read_text())["texts"][: setup.sized(None, 1)]
    options, tokens = dict(context=1024, batch_size=1), setup.sized(48, 8)
    real = Engine.load(
        random_smollm2(setup), quant="q8_0", drafter_quant="q8_0", device=setup.device, policy=Fixed(), **options
    )
    prompts = [text["prompt_ids"] for text in texts]
    answers = [
        real.generate(ids, max_new_tokens=tokens + real.drafter.block, ignore_eos=True).token_ids for ids in prompts
    ]
    drafter = Scripted(real.drafter, list(zip(prompts, answers, map(right_drafts, texts), strict=True)))
    precompile(engine := Engine(real.target, real.tokenizer, drafter, Fixed(3), **options))
    found = engine.bench(prompts, repeats=1, max_new_tokens=tokens, ignore_eos=True)
    setup.check("the text", lambda: not found["identical"] and "it differs from the baseline's")
    setup.note(
        acceptance="scripted",
        **{name: found[name] for name in ("baseline_tps", "spec_tps", "speedup", "accepted_length", "verify_costs")},
        headline=f"scripted acceptance, {found['accepted_length']:.2f} tokens a round at K=3: {found['speedup']:.2f}x",
    )


def server(setup):
    from experiments.traffic.bursts import served
    from spec.tasks.serve import load_for_serving

    target, tokens = TargetSettings(path=str(random_smollm2(setup)), quant="q8_0"), setup.sized(64, 3)
    settings = Settings("serve", target, DrafterSettings(quant="q8_0"), device=setup.device)
    settings.max_new_tokens, settings.ignore_eos, rng = tokens, True, random.Random(0)
    engine, texts = load_for_serving(settings), []
    steps = engine.verifier.forward, engine.drafter.draft, engine.drafter.append
    jobs = [
        Job(rng.choices(range(9999), k=rng.randint(2, setup.sized(700, 6))), Sampling(seed=0), "") for _ in range(5)
    ]

    def state():
        reserved = 0 if setup.rehearsal else torch.cuda.memory_reserved(engine.target.kernels.device)
        return sum(step.hits for step in steps), sum(step.misses for step in steps), reserved

    with served(engine, settings) as arm:
        for clients in (1, 8, 32):
            setup.starting(f"{clients} clients")
            before, time_job = (
                state(),
                arm([*islice(cycle(jobs), max(len(jobs), setup.sized(2, 1) * clients))], clients),
            )
            (hits, misses, grown), speed = (
                (b - a for a, b in zip(before, state(), strict=True)),
                time_job.tokens / time_job.seconds,
            )
            texts = texts or time_job.answers[: len(jobs)]
            problems = {
                "the texts differ from one client's": time_job.answers
                != [*islice(cycle(texts), len(time_job.answers))],
                f"{misses} steps had no graph": misses and engine.target.piecewise.uses_graphs,
                "a kernel gave way to its reference kernel": not engine.target.kernels.tuned,
            }
            setup.check(f"{clients} clients", lambda problems=problems: "; ".join(filter(problems.get, problems)))
            setup.note(
                **dict(clients=clients, tps=speed, graph_hits=hits, graph_misses=misses, reserved_bytes=state()[2]),
                headline=f"{clients} clients: {speed:,.0f} t/s; {hits} of {hits + misses} steps replayed; "
                f"{state()[2] / (1 << 30):.1f} GiB reserved, {grown >> 20} MiB of it new",
            )
