"""Times the settings of the user's server, each in a launch of its own.

llama-servers on a CPU stay up together while memory lasts, and take turns by the prompt. Otherwise one server runs at a
time, with the baseline before and after, and the intervals leave out what differs between launches. A launch counts for
at most five seconds of `tune.minutes`. A server whose lookup may remember answers is restarted before it gets a prompt
again.
"""

import math
import re
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from experiments.clients import Json, Refused, ServerFailed
from experiments.tune.command import Command
from experiments.tune.prompts import Split
from experiments.tune.race import Race, Timings
from experiments.tune.samples import Drafts, Sample, Setting, speed_of
from experiments.tune.server import Launch, Server
from experiments.turns import in_turns
from spec.cli.settings import Settings
from spec.prompts.records import Prompt
from spec.results.journal import Journal
from target.base.errors import UserError
from target.machine.limits import free_host_memory

WARM_UP, WARM_TOKENS = Prompt("Name the months of the year, and then name them again in the same order."), 24
CHARGED_START = 5  # the most seconds that a launch takes from the budget
PATIENCE, LEAST_PATIENCE = 20, 30  # a server has hung after so many times the baseline's time, and so many seconds
LEAST_BYTES, HEADROOM = 1 << 28, 1.5  # of a launch's own memory, as a drafter adds to it

Check = Callable[[Sequence[Sample]], str | None]  # says what is wrong with a setting's replies, if anything


def on_cpu_alone(command: Command) -> bool:
    """Asks llama-server for its devices. A second server on a GPU would get less of it than the first."""
    if not command.dialect.llama_cpp:
        return False
    with suppress(OSError, subprocess.SubprocessError):
        line, environment = [*command.program, "--list-devices"], command.environment
        listed = subprocess.run(line, input=b"", capture_output=True, check=True, env=environment, timeout=60).stdout
        return b"Available devices" in listed and not re.search(rb"\([1-9]\d* MiB", listed)
    return False


class Fleet(Race[Prompt]):
    """Servers on a CPU stay up together while memory lasts, and take turns by the prompt.

    Otherwise one runs at a time. For the report each then takes half of the prompts, and in reverse order the rest.
    """

    def __init__(self, settings: Settings, command: Command, prompts: Split[Prompt], journal: Journal) -> None:
        super().__init__(Setting("off", ()), prompts, settings.tune.minutes)
        self.settings, self.journal, self.commands = settings, journal, {self.off: command}
        self.checks: dict[Setting, Check] = {}
        self.remembering: set[Setting] = set()
        self.up: dict[Setting, tuple[Launch, Server | None]] = {}
        self.asked: dict[Setting, set[int]] = {}
        self.room, self.launches, self.slowest, self.starting = 1, 0, 0.0, 0.0
        self.patience = math.inf  # for a launch
        self.refusals: list[str] = []  # the baseline's, one for each time that a prompt was skipped
        self.apart = False  # whether the last heat's servers ran one at a time

    def stop(self, *settings: Setting) -> None:
        for setting in settings:
            if setting in self.up:
                self.up.pop(setting)[0].close()

    def close(self) -> None:
        self.stop(*self.up)

    def server_for(self, setting: Setting, prompt: Prompt) -> Server:
        """Returns the setting's server, warm. One that may remember its answer to this prompt is started again."""
        if setting in self.remembering and id(prompt) in self.asked.get(setting, ()):
            self.stop(setting)
        if not (server := self.up.get(setting, (None, None))[1]):
            self.stop(*[*self.up][: max(len(self.up) + 1 - self.room, 0)])
            began, launch = perf_counter(), Launch(self.commands[setting])
            self.up[setting], self.asked[setting] = (launch, None), set()
            self.launches += 1
            (server := launch.ready(self.settings, math.inf if setting == self.off else self.patience)).ask(
                WARM_UP, WARM_TOKENS
            )
            self.up[setting] = launch, server
            if setting == self.off:
                self.patience = max(PATIENCE * (perf_counter() - began), LEAST_PATIENCE)
            self.starting += min(perf_counter() - began, CHARGED_START)
        self.asked[setting].add(id(prompt))
        return server

    def turn(self, setting: Setting, prompts: Sequence[Prompt], tokens: int, again: bool = False) -> Json:
        """Returns the replies with their times, or the failure. Nothing can go on without the baseline."""
        launches, self.starting, samples, seconds, refusals = self.launches, 0.0, [], [], []
        try:
            for prompt in prompts:
                server, began = self.server_for(setting, prompt), perf_counter()
                if self.slowest and setting != self.off:
                    limit = min(max(PATIENCE * self.slowest, LEAST_PATIENCE), self.settings.tune.timeout)
                    server = replace(server, client=replace(server.client, timeout=limit))
                try:
                    samples.append(server.ask(prompt, tokens))
                except Refused as error:
                    samples.append(Sample(prompt.domain, 0, 0, "", Drafts()))
                    refusals.append(self.commands[self.off].hide(f"The server {error}"))
                seconds.append(perf_counter() - began)
                if setting == self.off:
                    self.slowest = max(self.slowest, seconds[-1])
        except ServerFailed as error:
            launch, was_ready = self.up[setting]
            failure = {"error": self.commands[self.off].hide(f"The server {error}."), "output": launch.last_output()}
            self.stop(setting)
            if setting != self.off:
                return failure
            if was_ready and not again:
                return self.turn(setting, prompts, tokens, again=True)
            raise UserError(
                f"tune.command does not work even with no speculation. {failure['error']} Its last output:\n"
                f"{failure['output']}"
            ) from None
        spent = {"seconds": sum(seconds) + self.starting, "launches": self.launches - launches}
        return {"samples": samples, "refusals": refusals, **spent}

    def once(self, key: str, work: Callable[[], dict[str, Json]]) -> dict[str, Json]:
        """Runs a turn of several settings, unless the journal has it."""
        replayed, found = key in self.journal.earlier, self.journal.once(key, work)
        self.spend(sum(taken.get("seconds", 0) for taken in found.values()))
        self.launches += sum(taken.get("launches", 0) for taken in found.values()) if replayed else 0
        return found

    def start(self) -> None:
        """Starts the baseline, and learns its speed and how many like it fit in memory."""
        command = self.commands[self.off]

        def first() -> dict[str, Json]:
            before, shortest = free_host_memory(), min(self.prompts.search, key=lambda one: len(repr(one.content)))
            taken, after = self.turn(self.off, [shortest], WARM_TOKENS), free_host_memory()
            own, model = max(before - after, LEAST_BYTES), Path(command.model or "")
            shared = (
                sum(file.stat().st_size for file in model.parent.glob(shards_of(model))) if model.is_file() else after
            )
            room = 1 + max(int((after - shared) / (HEADROOM * own)), 0)
            return {"off": taken | {"room": room, "on_cpu": on_cpu_alone(command)}}

        taken = self.once("start", first)["off"]
        samples = [*map(Sample.restored, taken["samples"])]
        self.on_cpu: bool = taken["on_cpu"]
        self.room = taken["room"] if self.on_cpu else 1
        self.begin(speed_of(samples), self.settings.max_new_tokens)

    def together(self, arms: int) -> bool:
        return arms <= self.room

    def time(self, settings: Sequence[Setting], prompts: Sequence[Prompt]) -> Timings:
        self.stop(*(self.up.keys() - {*settings}))
        self.apart, timings = not self.together(len(settings)), {setting: list[Sample]() for setting in settings}
        size = -(-len(prompts) // (2 if self.reporting else 1)) if self.apart else 1
        for number, start in enumerate(range(0, len(prompts), size)):
            group, named = prompts[start : start + size], {setting.label: setting for setting in timings}
            turns = {label: partial(self.turn, setting, group, self.tokens) for label, setting in named.items()}
            reverse = number + (0 if self.apart else self.heats * len(prompts))
            found = self.once(f"heat {self.heats} {number}", partial(in_turns, turns, reverse))
            self.refusals += (refusals := found[self.off.label]["refusals"])
            for label, taken in found.items():
                if "error" in taken or len(taken["refusals"]) > len(refusals):
                    self.fail(named[label], taken.get("error") or taken["refusals"][-1], taken.get("output", ""))
                    del timings[named[label]]
                else:
                    timings[named[label]] += map(Sample.restored, taken["samples"])
        for setting in [*timings]:
            if not speed_of(timings[self.off]):
                break
            problem = None if speed_of(timings[setting]) else "The server sent no reply that could be timed."
            if problem := problem or (setting in self.checks and self.checks[setting](timings[setting])) or None:
                self.fail(setting, problem, self.up[setting][0].last_output() if setting in self.up else "")
                del timings[setting]
        return timings

    def untimed(self) -> str:
        if self.refusals:
            return f"The server refused the prompts. {self.refusals[-1]}"
        return f"{super().untimed()} Or a proxy holds the stream back."

    def repeats_itself(self, prompt: Prompt, earlier: Sample) -> bool:
        """Returns whether the baseline gives one prompt the same text again."""
        again: Any = self.once("again", lambda: {"off": self.turn(self.off, [prompt], self.tokens)})["off"]
        return Sample.restored(again["samples"][0]).text == earlier.text


def shards_of(model: Path) -> str:
    """Returns a pattern for all of a model's files, whose mapped pages its servers share."""
    return re.sub(r"-\d{5}-of-", "-*-of-", re.sub(r"([*?[])", r"[\1]", model.name))
