"""Whole replies with a drafter, beside our plain decoding and the peers' fastest mode."""

from contextlib import ExitStack, closing
from dataclasses import replace

from experiments.peers import Comparison
from experiments.rivals import Text, contenders
from experiments.tune.engines import Draft, Method, lookup
from spec import Fixed, Sampling, Tree
from spec.bench import metrics
from spec.bench.timing import warm_up
from tests.speed import inputs
from tests.speed.peers import beside
from tests.speed.rows import PYTHON, SERVER, Row, estimate, speed_over

REPLY, BRIEF, PEER_STEPS, TRIAL_PROMPTS, PEER_CONTEXT = 96, 32, 12, 3, 2048
DEFAULT, LOOKUP = "default drafter", Draft(lookup(5, 15), 15)


def speculative_row(comparison, feature, input, ours=None):
    """`ours` are the times of our server. The peers' plain decoding counts as one of their modes."""
    pairs = zip(comparison.plain.trials, comparison.spec.trials, strict=True)
    if any(plain.request.tokens != spec.request.tokens for plain, spec in pairs):
        raise AssertionError("The drafter changed the text.")
    times = ours or comparison.times("speculation")
    row = Row(feature, SERVER if ours else PYTHON, input, estimate(times))
    row.over_plain = speed_over(times, comparison.times("decode"))
    row.feature = feature.replace(DEFAULT, f"{DEFAULT} ({comparison.spec.applied.drafter.name})")
    if not ours:
        row.details = metrics.acceptance(metrics.rounds_of(comparison.spec.trials))
    return beside(row, times, comparison.theirs, ["decode", "speculation"], comparison.passes, comparison.servers)


class Replies(ExitStack):
    """A model with its default drafter, and the peers at the settings and in the modes that a trial favours.

    Their modes are plain decoding and lookup, and with `small` that model as a drafter.
    """

    def __init__(self, setup, key, small=None):
        super().__init__()
        self.setup, self.key, self.label, self.engine = setup, key, setup.label(key), setup.engine(key)
        self.sampling, modes = Sampling(max_new_tokens=setup.tokens(REPLY), seed=0), [[LOOKUP]]
        if small:
            model = Method("a small model", "model", 7, setup.target(small))
            modes += [[Draft(model, 3)], [LOOKUP, Draft(model, 7, 0.6)]]
        libraries = setup.libraries(key, min(PEER_CONTEXT, self.engine.context))
        comparison = Comparison(self.engine, libraries, (4,), PEER_STEPS, needed=False)
        self.comparison = self.enter_context(comparison)
        jobs = self.prompts(TRIAL_PROMPTS if small else 1)
        passes = comparison.try_passes(jobs[0], ["decode"])
        servers = comparison.try_servers(jobs, modes, passes)
        comparison.servers.keep(contenders(servers, ["speculation"], most=2 if small else 1))
        comparison.widths, self.server = (), self.enter_context(closing(setup.server(key)))

    def prompts(self, count, **options):
        return inputs.from_file(
            self.engine, replace(self.sampling, **options), self.setup.prompts, self.setup.count(count)
        )

    def input(self, jobs, source=None):
        return f"{len(jobs)} {source or f'of {self.setup.prompts.name}'}, {jobs[0].sampling.max_new_tokens} new tokens"

    def time(self, jobs, engine=None, policy=None, after=lambda job: None):
        comparison, engine = self.comparison, engine or self.engine
        comparison.begin(engine, policy)
        for arm in comparison.plain, comparison.spec:
            warm_up(arm.loop, jobs[0])
        for number, job in enumerate(jobs):
            comparison.add(comparison.time_all(job, number), job)
            after(job)

    def row(self, name, jobs, source=None, **how):
        self.time(jobs, **how)
        return speculative_row(self.comparison, f"{self.label}: {name}", self.input(jobs, source))

    def served(self, name, jobs, source=None):
        """Yields a row for Python and one for the server, from the same turns."""
        times = []
        self.server.time(Text(jobs[0]))
        yield self.row(name, jobs, source, after=lambda job: times.append(self.server.time(Text(job))["speculation"]))
        yield speculative_row(self.comparison, f"{self.label}: {name}", self.input(jobs, source), times)


def default(replies, prompts, served=True):
    jobs = replies.prompts(prompts)
    return replies.served(DEFAULT, jobs) if served else [replies.row(DEFAULT, jobs)]


def small_model(replies):
    setup = replies.setup
    engine = setup.engine(replies.key, "model", drafter_path=setup.target("small-file"))
    yield replies.row(
        f"{setup.label('small-file')} as its drafter",
        replies.prompts(5, max_new_tokens=setup.tokens(BRIEF)),
        engine=engine,
    )


def tree(replies):
    yield replies.row("a tree of 15 drafts", replies.prompts(5), policy=Tree(nodes=15))


def editing(replies):
    jobs = inputs.edits(replies.engine, replies.sampling, replies.setup.count(5))
    yield replies.row("lookup", jobs, "functions to edit", engine=replies.setup.engine(replies.key, "ngram"))


def sampled(replies, **options):
    name = ", ".join(f"{option}={value}" for option, value in options.items())
    return replies.served(name, replies.prompts(5, **options))


def constrained(replies):
    return replies.served(
        "a JSON schema", inputs.for_json(replies.engine, replies.sampling, replies.setup.count(5)), "requests"
    )


def temperature(replies):
    """Both are at K=3. Each prompt's four timings make one sample of the share."""
    columns = []
    for name, options in {"K=3, greedy": {}, "K=3, temperature=1": {"temperature": 1}}.items():
        yield (row := replies.row(name, replies.prompts(12, **options), policy=Fixed(3)))
        columns += [replies.comparison.times("speculation"), replies.comparison.times("decode")]

    def share(*sums):
        greedy, plain, hot, hot_plain = (sums[n] / sums[n + 1] for n in range(0, 8, 2))
        return hot / hot_plain / (greedy / plain)

    figure = estimate([sum(times, ()) for times in zip(*columns, strict=True)], share)
    yield Row(f"{replies.label}: K=3, temperature=1", PYTHON, row.input, figure, "of the greedy speedup")
