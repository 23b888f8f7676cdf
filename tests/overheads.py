"""python -m tests.overheads [TARGET]: what masks and the finite check cost, and what forced tokens gain.

The prompts and schemas are model-written. docs/benchmarks.md has the figures.
"""

import sys
from dataclasses import replace
from statistics import median
from time import perf_counter

import torch

from spec import Engine, Fixed, Sampling
from spec.bench import metrics
from spec.bench.paired import baseline_of
from spec.bench.timing import Arm, time_jobs, warm_up
from spec.bench.verdict import interval
from spec.engine import logits
from spec.engine.stopwatch import timed
from spec.prompts.records import Prompt, job_for

TEXT, COUNT, FLAG = {"type": "string", "maxLength": 80}, {"type": "integer", "minimum": 0}, {"type": "boolean"}
PASSES = 3
MASKING = "adjust", "sample_again", "resample_forbidden"


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def several(items):
    return {"type": "array", "items": items, "minItems": 2, "maxItems": 4}


QUESTIONS = {
    "Describe the city of Lisbon.": record(city=TEXT, country=TEXT, population=COUNT, landmarks=several(TEXT)),
    "Give a recipe for pancakes.": record(title=TEXT, ingredients=several(record(name=TEXT, grams=COUNT))),
    "List some planets.": record(planets=several(record(name=TEXT, moons=COUNT, has_rings=FLAG))),
    "Classify this review: The battery died in a day, and nobody answered my emails.": record(
        sentiment={"enum": ["positive", "neutral", "negative"]}, topics=several(TEXT), needs_reply=FLAG
    ),
    "Extract the order: two blue mugs and three tea towels, to arrive by 2027-03-04.": record(
        items=several(record(product=TEXT, quantity=COUNT)), deliver_by={"type": "string", "format": "date"}
    ),
    "Write a bug report: the export button does nothing in Firefox.": record(
        summary=TEXT, severity={"enum": ["low", "medium", "high"]}, steps_to_reproduce=several(TEXT)
    ),
    "Describe the element iron.": record(
        name=TEXT, symbol=TEXT, atomic_number=COUNT, is_metal=FLAG, uses=several(TEXT)
    ),
    "Plan a morning of exercise.": record(activities=several(record(activity=TEXT, duration_minutes=COUNT))),
    "Document a function that reverses a string.": record(
        function_name=TEXT, description=TEXT, parameters=several(record(name=TEXT, type=TEXT)), returns=TEXT
    ),
    "Write a quiz question about rivers.": record(question=TEXT, options=several(TEXT), correct_index=COUNT),
    "Translate some colours into French.": record(translations=several(record(english=TEXT, french=TEXT))),
    "Summarise how rain forms.": record(topic=TEXT, stages=several(record(stage=TEXT, explanation=TEXT))),
}


class Timed(Arm):
    """Adds up the time of walking the grammar, of masking, and of sampling again."""

    masking = 0.0

    def step(self, request):
        parts = [(self.loop.constraints, "apply"), *((logits, name) for name in MASKING)]
        works = [getattr(*part) for part in parts]
        for part, work in zip(parts, works, strict=True):
            setattr(*part, self.counting(work))
        super().step(request)
        for part, work in zip(parts, works, strict=True):
            setattr(*part, work)

    def counting(self, work):
        def counted(*arguments):
            result, seconds = timed(work, *arguments)
            self.masking += seconds
            return result

        return counted


class Unforced(Timed):
    def start(self, job, cleanup):
        super().start(job._replace(sampling=replace(job.sampling, draft_forced=False)), cleanup)


def constrained(engine, **options):
    print(options or "greedy")
    sampling = Sampling(max_new_tokens=160, seed=0, **options)
    asked = ((Prompt(f"{question} Answer in JSON."), schema) for question, schema in QUESTIONS.items())
    jobs = [job_for(prompt, engine, replace(sampling, json_schema=schema), None) for prompt, schema in asked]
    arms = {"plain": Timed(baseline_of(engine)), "without forced tokens": Unforced(engine), "with": Timed(engine)}
    for arm in arms.values():
        warm_up(arm.loop, jobs[0])
    time_jobs(list(arms.values()), jobs * PASSES, lambda: None)
    for name, arm in arms.items():
        assert [trial.request.tokens for trial in arm.trials] == [t.request.tokens for t in arms["plain"].trials]
        speeds, rounds = metrics.speeds(arms["plain"].trials, arm.trials, len(jobs)), metrics.rounds_of(arm.trials)
        print(
            f"{name}: {speeds['spec_tps']:.0f} t/s, {speeds['speedup']:.2f}x ({interval(speeds)}), accepted length "
            f"{metrics.acceptance(rounds)['accepted_length']:.2f}, masks {1e3 * arm.masking / len(rounds):.2f} ms, "
            f"or {arm.masking / sum(trial.seconds for trial in arm.trials):.1%} of a round"
        )
    return median(round.seconds.target for round in metrics.rounds_of(arms["plain"].trials))


def finite_check(engine, step_seconds):
    """It is called from Python here, which a recorded step does not pay for."""
    ops, seconds = engine.target.kernels, []
    row, sampled = ops.put(torch.randn(1, engine.sizes.vocab)), ops.put(torch.zeros(1, dtype=torch.int64))
    for _ in range(1000):
        began = perf_counter()
        ops.finite(row, sampled)
        ops.wait()
        seconds.append(perf_counter() - began)
    print(f"finite check: {1e6 * median(seconds):.0f} us, or {median(seconds) / step_seconds:.2%} of a step")


if __name__ == "__main__":
    engine = Engine.load(*sys.argv[1:] or ["smollm2"], policy=Fixed(3), batch_size=2)
    finite_check(engine, constrained(engine))
    constrained(engine, temperature=0.7)
    constrained(engine, temperature=0.7, top_p=0.9)
