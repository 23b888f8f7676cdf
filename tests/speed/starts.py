"""Whole commands and cold processes, with warm files: help, a mistake, a first token, a reply, and adapting."""

import gc
import os
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

from experiments.llama_cpp import SERVER as PEER_SERVER
from experiments.peer_servers import Serving, server_command
from experiments.rivals import Rival, Rivals, Text, Timed
from spec import Run, Sampling
from spec.prompts.records import Prompt
from target.base.errors import UserError
from target.base.files import cache_folder
from tests.speed import inputs
from tests.speed.models import python
from tests.speed.peers import beside, fastest, race
from tests.speed.rows import COMMAND, PYTHON, SERVER, Figure, Row, estimate

TURNS, SHORT, ROOM = 5, 16, 64


def run(line, statuses=(0,), first_output=False, environment=None):
    """Times a command until it ends, or until it first prints."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        began = time.perf_counter()
        with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=log, env=environment) as process:
            process.stdout.read(1)
            printed = time.perf_counter()
            process.stdout.read()
        if process.returncode not in statuses:
            log.seek(0)
            raise UserError(f"The command ended with status {process.returncode}: {log.read()[-300:].strip()}")
    return {"start": Timed(1, (printed if first_output else time.perf_counter()) - began)}


class Program(Rival):
    """A peer's server with one word. The fork's help ends with status 1."""

    def __init__(self, build, word):
        super().__init__(build.name, f"{PEER_SERVER} {word}")
        self.build, self.word = build, word

    def time(self, text):
        return run([self.build.server, self.word], (0, 1))

    def close(self):
        pass


class Starting(Serving):
    """A server that is started for one reply. Every build has one, so it stands for the peers' command lines too."""

    def time(self, text):
        began, job = time.perf_counter(), text.job
        with self.running() as server:
            server.ask(Prompt(job.prompt_ids), job.sampling.max_new_tokens, **self.fields(job))
        seconds = time.perf_counter() - began
        self.close()
        return {"start": Timed(1, seconds)}


def rows_of(feature, input, ours, rivals, texts):
    """Each of ours runs once before it is timed."""
    with rivals:
        for arm in ours.values():
            arm(texts[0])
        times, theirs = race(ours, rivals, texts)
    for interface, turns in times.items():
        found = [measures["start"] for measures in turns]
        row = Row(feature, interface, input, estimate([(seconds, 1) for _, seconds in found]), "s")
        row.starts_python = interface != PYTHON
        yield beside(row, found, theirs, ["start"], rivals)


def word(setup, feature, ours, theirs, statuses=(0,)):
    rivals = Rivals((Program(build, theirs) for build in setup.builds), needed=False)
    arm = {COMMAND: lambda _: run(python("-m", "spec.run", ours), statuses)}
    return rows_of(feature, ours, arm, rivals, [None] * setup.count(TURNS))


def generate(setup, key, text):
    job = text.job
    with tempfile.TemporaryDirectory() as out:
        settings = f"prompt_ids={job.prompt_ids}", f"max_new_tokens={job.sampling.max_new_tokens}", "ignore_eos=true"
        line = setup.command(key, *settings, "tune.use=false", f"out={out}")
        return run(line, first_output=job.sampling.max_new_tokens == 1)


def load(setup, key, text):
    gc.collect()
    began = time.perf_counter()
    setup.engine(key).generate(text.job.prompt_ids, max_new_tokens=text.job.sampling.max_new_tokens, ignore_eos=True)
    return {"start": Timed(1, time.perf_counter() - began)}


def start(setup, key, interfaces, prompt=SHORT, reply=1, turns=TURNS):
    """From nothing to a reply's last token. In Python, the imports are done."""
    prompt, reply = setup.tokens(prompt), reply if reply == 1 else setup.tokens(reply)
    sampling = Sampling(max_new_tokens=reply, ignore_eos=True, seed=0)
    texts = [*map(Text, inputs.excerpts(setup.engine(key, None), sampling, prompt, setup.count(turns)))]
    arms = {COMMAND: partial(generate, setup, key), PYTHON: partial(load, setup, key)}
    arms[SERVER] = Starting("this", "engine", setup.server(key).command).time
    rivals = [
        Starting(library.build.name, f"{PEER_SERVER} {setting}", server_command(library, f"{setting} --no-warmup"))
        for library in setup.libraries(key, prompt + reply + ROOM)
        for setting in library.build.settings()
    ]
    feature = f"{setup.label(key)}: from the start to {'a first token' if reply == 1 else 'a whole reply'}"
    input = f"{prompt} tokens" if reply == 1 else f"{prompt} + {reply} tokens"
    ours = {interface: arms[interface] for interface in interfaces}
    return rows_of(feature, input, ours, fastest(rivals, texts[:1], "start"), texts)


def adapting(setup, key, minutes):
    """It has a cache of its own, so that its drafter replaces none of the user's."""
    minutes *= setup.size
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernels").symlink_to(cache_folder() / "kernels")
        line = setup.command(key, "task=adapt", f"adapt.minutes={minutes:g}", f"out={folder}/run")
        seconds = run(line, environment=os.environ | {"SPEC_CACHE": folder})["start"].seconds
        length = Run(f"{folder}/run").summary["accepted_length"]
    row = Row(f"{setup.label(key)}: adapting a drafter", COMMAND, f"adapt.minutes={minutes:g}", Figure(seconds), "s")
    row.details = {"accepted_length": length}
    yield row
