"""The table of tasks. Whatever differs between tasks, outside their own modules, is a column here."""

from typing import NamedTuple

from target.base.errors import check_choice


class Task(NamedTuple):
    """A row of the task table. Its module has `run(settings, group)`, where `group` is None without torchrun."""

    module: str
    summary: str
    reads: str  # the settings that it uses, as keys, patterns and the groups in unused.py
    tokens: int | None = 128  # the default of max_new_tokens
    timed: bool = False  # whether it needs a second token, as timing starts at the first
    paired: bool = False  # whether a baseline runs beside the engine
    fits_context: bool = False  # whether a GPU's context is cut to what the prompts need
    finds_k: bool = False  # whether it runs at one K, which it looks for unless one is given
    modelled: bool = False  # whether it takes a `hardware` that is not this machine
    trains: bool = False  # whether it takes train.seed, and resumes from its own state
    carries: bool = False  # whether it takes adapt.* for train.start and train.minutes
    data_parallel: bool = False  # whether every rank runs it, on a whole target of its own
    answers: bool = False  # whether its text is what the user wants, so that it may run with another drafter, or none
    serves: bool = False  # whether its prompts and seeds come from clients

    @property
    def verifies(self) -> bool:
        """Whether its results depend on the acceptance rule."""
        return "verify.*" in self.reads.split()


ENGINE = "model machine batch"
SPECULATES = f"{ENGINE} drafter.* policy.* lookup.corpus verify.* length decoding seed thinking"
RUNS = f"{SPECULATES} input"
TIMES = f"{RUNS} repeats"
TUNES = "tune.minutes tune.drafters tune.command tune.url tune.timeout"
MODELS = "hardware.* target.name target.path target.dtype target.quant target.indexer target.adapter"
MODELS += " cache.dtype drafter.* policy.*"

TASKS = {
    "generate": Task("spec.tasks.generate", "Streams each prompt's text", f"{RUNS} constraint tune.use", answers=True),
    "chat": Task(
        "spec.tasks.chat",
        "Holds a conversation",
        f"{SPECULATES} prompt chat.* lookup.memory tune.use",
        tokens=None,
        answers=True,
    ),
    "bench": Task(
        "experiments.tasks.bench",
        "Times speculation against the baseline",
        f"{TIMES} constraint tune.use",
        timed=True,
        paired=True,
        fits_context=True,
    ),
    "plan": Task(
        "spec.tasks.plan",
        "Says whether the models fit",
        f"{MODELS} target.repack download offload.* batch plan.*",
        modelled=True,
    ),
    "convert": Task(
        "spec.tasks.convert",
        "Writes a GLM or a drafter as GGUF",
        "target.name target.path target.quant download drafter.* threads convert.*",
    ),
    "selftest": Task("spec.tasks.selftest", "Checks and times the kernels", f"{ENGINE} selftest.*"),
    "serve": Task(
        "spec.tasks.serve",
        "Serves OpenAI's and Anthropic's APIs",
        f"{SPECULATES} draft_forced server.* lookup.memory tune.use",
        tokens=None,
        answers=True,
        serves=True,
    ),
    "sweep": Task(
        "experiments.tasks.sweep",
        "Charts speedup against target speed",
        f"{TIMES} constraint sweep.* adapt.*",
        tokens=48,  # it decodes every prompt eight times
        timed=True,
        paired=True,
        fits_context=True,
        finds_k=True,
    ),
    "speeds": Task(
        "experiments.tasks.speeds",
        "Measures that chart on several real targets",
        "speeds.* sweep.most_k sweep.search_prompts adapt.* policy.* target.quant target.dtype target.repack "
        "cache.dtype download machine batch input length decoding seed thinking repeats",
        timed=True,
        paired=True,
        fits_context=True,
        finds_k=True,
    ),
    "compare": Task(
        "experiments.tasks.compare",
        "Tables several drafters and policies",
        f"{TIMES} constraint compare.*",
        timed=True,
        paired=True,
        fits_context=True,
    ),
    "tune": Task(
        "experiments.tasks.tune",
        "Finds the fastest settings, for this engine or another",
        f"{ENGINE} drafter.* lookup.corpus input length decoding seed thinking hardware.* {TUNES}",
        tokens=None,  # it follows from the time and the model's speed
        timed=True,
        paired=True,
    ),
    "train": Task(
        "experiments.tasks.train",
        "Trains a drafter",
        "model machine context input thinking seed train.* corrections",
        trains=True,
        data_parallel=True,
    ),
    "adapt": Task(
        "experiments.tasks.adapt",
        "Carries a trained drafter to this target, in minutes",
        "model machine context input thinking seed train.* adapt.* corrections",
        trains=True,
        carries=True,
    ),
    "peer": Task(
        "experiments.tasks.peer",
        "Times this engine beside llama.cpp and ik_llama.cpp",
        f"{TIMES} peer.*",
        timed=True,
        paired=True,
    ),
    "replay": Task(
        "experiments.tasks.replay",
        "Prices every K from one pass",
        f"{RUNS} replay.* sweep.speeds",
        timed=True,
        paired=True,
    ),
    "predict": Task(
        "experiments.tasks.predict",
        "Forecasts the speedup, with no weights",
        f"{MODELS} split kernels threads offload.* predict.*",
        modelled=True,
    ),
    "doctor": Task(
        "experiments.tasks.doctor",
        "Finds why drafts fail",
        "model machine context drafter.* policy.* input length thinking",
        tokens=48,
        timed=True,
    ),
    "ablate": Task(
        "experiments.tasks.ablate",
        "Runs the DSpark paper's ablations",
        f"{ENGINE} input length decoding seed thinking verify.* train.* ablate.*",
        timed=True,
        paired=True,
        trains=True,
    ),
    "traffic": Task(
        "experiments.tasks.traffic",
        "Times the server under load, or on agents' conversations",
        f"{TIMES} traffic.* server.requests server.cache_tokens tune.timeout",
        timed=True,
        paired=True,
    ),
}


def task_named(name: str) -> Task:
    check_choice("task", name, TASKS)
    return TASKS[name]
