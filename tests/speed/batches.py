"""Many requests at once. The speeds are of new tokens, and the times include the prompts."""

import time
from contextlib import ExitStack, closing

from experiments.clients import burst
from experiments.peer_servers import Serving, server_command
from experiments.rivals import Timed
from spec import Sampling
from spec.prompts.records import Prompt
from tests.speed import inputs
from tests.speed.limits import Limits
from tests.speed.peers import beside, fastest_of_each, race
from tests.speed.rows import PYTHON, SERVER, Row, estimate

PROMPT, REPLY, FEW, MANY, ROOM = 8, 16, 8, 32, 16


class Bursts(Serving):
    """A server that gets a list of jobs at once."""

    timeout = 60  # ik_llama.cpp's server can hang on a burst

    def time(self, jobs):
        with self.running() as server:
            extra = server.dialect.fields
            bodies = [
                server.body(Prompt(job.prompt_ids), job.sampling.max_new_tokens) | extra() | self.fields(job)
                for job in jobs
            ]
            seconds, replies = burst(server.client, bodies, len(bodies))
        return {"batch": Timed(sum(tokens for _, tokens in replies), seconds)}


class Batches(ExitStack):
    """This engine in Python and as a server, with its default drafter, and each peer's fastest server."""

    def __init__(self, setup, key):
        super().__init__()
        self.setup, self.label, self.prompt, reply = setup, setup.label(key), setup.tokens(PROMPT), setup.tokens(REPLY)
        context, self.sampling = self.prompt + reply + ROOM, Sampling(max_new_tokens=reply, ignore_eos=True, seed=0)
        self.engine = setup.engine(key, batch_size=MANY, context=context)
        rivals = [
            [Bursts(own.build.name, flags, server_command(own, flags, slots=MANY)) for flags in own.build.settings()]
            for own in setup.libraries(key, context)
        ]
        self.rivals = self.enter_context(fastest_of_each(rivals, self.bursts(FEW, 1), "batch"))
        self.server = self.enter_context(closing(Bursts("this", "engine", setup.server(key).command)))

    def bursts(self, requests, count):
        jobs = inputs.excerpts(self.engine, self.sampling, self.prompt, requests * count)
        return [jobs[n::count] for n in range(count)]

    def in_python(self, jobs):
        began, requests = time.perf_counter(), [self.engine.add(job.prompt_ids, job.sampling) for job in jobs]
        while self.engine.step():
            pass
        return {"batch": Timed(sum(len(request.token_ids) for request in requests), time.perf_counter() - began)}


def batch(batches, requests, turns):
    first, *bursts = batches.bursts(requests, batches.setup.count(turns) + 1)
    ours, limits = {PYTHON: batches.in_python, SERVER: batches.server.time}, Limits(batches.engine.target)
    for arm in ours.values():
        arm(first)
    times, theirs = race(ours | {"limits": lambda _: limits.probe()}, batches.rivals, bursts)
    reply = batches.sampling.max_new_tokens
    input = f"{requests} requests of {batches.prompt} + {reply} tokens"
    for interface in ours:
        found = [measures["batch"] for measures in times[interface]]
        row = Row(f"{batches.label}: a batch", interface, input, estimate(found))
        work = [(reply, tokens + requests * (batches.prompt - 1), tokens, seconds) for tokens, seconds in found]
        row.share, row.limit = limits.share(work)
        yield beside(row, found, theirs, ["batch"], batches.rivals)
