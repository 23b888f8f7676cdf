"""Plain decoding, passes of several rows, and prefill: at the start of a text, and after a long document."""

from experiments.peers import Comparison
from experiments.rivals import MOST_KEPT, contenders
from spec import Sampling
from spec.bench.departure import common_prefix
from spec.bench.timing import warm_up
from tests.speed import inputs
from tests.speed.limits import Limits
from tests.speed.peers import beside
from tests.speed.rows import PYTHON, Row, estimate
from tests.speed.speculation import DEFAULT, speculative_row

TURNS, SHORT, STEPS, TRIAL_PROMPT, ROOM = 5, 32, 16, 128, 64
ASKED, LONG_REPLY = 32, 64  # after a document: an excerpt, and a speculative reply
HEAVY, FEW_STEPS = ("q8", "bf16", "slice"), 8


def sampling_for(key, tokens):
    """Random weights would repeat one token, and so choose the same experts for every row."""
    return Sampling(max_new_tokens=tokens, ignore_eos=True, temperature=5 * (key == "slice"), seed=0)


def timed(comparison, jobs, context=0):
    limits = Limits(comparison.plain.loop.target, context)
    for number, job in enumerate(jobs):
        comparison.add(comparison.time_all(job, number), job)
        limits.probe()
    return limits


def row_of(comparison, limits, measure, feature, input):
    times = comparison.times(measure)
    passes = {"decode": lambda n: (n, n, n), "prefill": lambda n: (1, n, 1)}.get(measure, lambda n: (1, n, n))
    row = Row(feature, PYTHON, input, estimate(times))
    row.share, row.limit = limits.share([(*passes(tokens), seconds) for tokens, seconds in times])
    if measure.startswith("verify"):
        pairs = zip(times, comparison.times("verify 1"), strict=True)
        row.over_plain, row.plain_unit = estimate([(wide.seconds, one.seconds) for wide, one in pairs]), "steps"
    return beside(row, times, comparison.theirs, [measure], comparison.passes)


def try_out(comparison, job, key, kinds=()):
    """A model that is slow to time keeps only one setting of the peers for each kind of measure."""
    speeds = comparison.try_passes(job, kinds)
    comparison.passes.keep(contenders(speeds, kinds, most=1 if key in HEAVY else MOST_KEPT))


def decoding(setup, key, widths=(4, 8, 16), tokens=SHORT):
    engine, label, tokens = setup.engine(key, None), setup.label(key), setup.tokens(tokens)
    steps = setup.tokens(FEW_STEPS if key in HEAVY else STEPS)
    first, *jobs = inputs.excerpts(engine, sampling_for(key, steps + 1), tokens, setup.count(TURNS) + 1)
    libraries = setup.libraries(key, tokens + steps + ROOM)
    with Comparison(engine, libraries, (1, *widths), needed=False) as comparison:
        try_out(comparison, first, key)
        limits = timed(comparison, jobs)
    yield row_of(comparison, limits, "decode", f"{label}: decode", f"after {tokens} tokens")
    for width in widths:
        yield row_of(comparison, limits, f"verify {width}", f"{label}: {width} rows", f"after {tokens} tokens")
    yield row_of(comparison, limits, "prefill", f"{label}: prefill", f"{tokens} tokens")


def prefill(setup, key, tokens=512):
    engine, tokens = setup.engine(key, None), setup.tokens(tokens)
    first, *jobs = inputs.excerpts(engine, sampling_for(key, 2), tokens, setup.count(TURNS) + 1)
    with Comparison(engine, setup.libraries(key, tokens + ROOM), (), needed=False) as comparison:
        try_out(comparison, first._replace(prompt_ids=first.prompt_ids[:TRIAL_PROMPT]), key, ["prefill"])
        comparison.our_turn(first)
        limits = timed(comparison, jobs)
    yield row_of(comparison, limits, "prefill", f"{setup.label(key)}: prefill", f"{tokens} tokens")


def long_context(setup, key, tokens, drafts=False):
    """We read the document once, and each job resumes from it. In the peers' caches its rows are blank."""
    tokens, asked, label = setup.tokens(tokens), setup.tokens(ASKED), setup.label(key)
    reply = setup.tokens(LONG_REPLY if drafts else FEW_STEPS) + 1
    engine = setup.engine(key, *[None] * (not drafts), share_prefixes=True)
    first, *jobs = inputs.questions_after(engine, sampling_for(key, reply), tokens, asked, setup.count(TURNS) + 1)
    shared = min(common_prefix(first.prompt_ids, job.prompt_ids) for job in jobs)
    context = max(len(job.prompt_ids) for job in (first, *jobs)) + reply + ROOM
    libraries, steps = setup.libraries(key, context, shared), setup.tokens(FEW_STEPS)
    with engine.sources.forgetful(), Comparison(engine, libraries, (1, 4), steps, needed=False) as comparison:
        if drafts:
            warm_up(engine, first)
        try_out(comparison, first, key)
        limits = timed(comparison, jobs, shared)
    input = f"after {tokens:,} tokens"
    for measure, name in {"decode": "decode", "verify 4": "4 rows", "prefill": "prefill"}.items():
        yield row_of(comparison, limits, measure, f"{label}: {name}", input)
    if drafts:
        yield speculative_row(comparison, f"{label}: {DEFAULT}", input)
