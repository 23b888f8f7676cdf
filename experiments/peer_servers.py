"""A peer's server as a rival, which is how both peers speculate."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from experiments.clients import Json, ServerFailed
from experiments.llama_cpp import LlamaCpp, on_lost
from experiments.rivals import WARM_TOKENS, Measures, Rival, Speeds, Text, Timed, check_room, weight_bytes
from experiments.tune.command import Command
from experiments.tune.engines import Draft, LlamaServer
from experiments.tune.server import Launch, Server
from spec.cli.settings import Settings
from spec.cli.tuning import TuneSettings
from spec.prompts.records import Job, Prompt
from target.base.errors import UserError

SAMPLING = "temperature top_k top_p min_p frequency_penalty presence_penalty ignore_eos".split()


class IkServer(LlamaServer):
    """ik_llama.cpp's server, where each drafter's options follow its type."""

    def flags(self, drafts: Sequence[Draft]) -> list[str]:
        words = []
        for method, k, threshold in drafts:
            if method.match:
                words += ["--spec-type", f"ngram-simple:n_max={k},ngram_size_n={method.match},ngram_size_m={k}"]
            else:
                kind = "draft" if method.kind == "model" else method.kind
                words += ["--model-draft", method.path] if method.path else []
                words += ["--spec-type", f"{kind}:n_max={k},n_min=0,p_min={threshold}"]
        return words


class Serving(Rival):
    """A server that starts when it is first timed. It gets a job's tokens, and writes its own reply."""

    timeout = TuneSettings.timeout

    def __init__(self, peer: str, setting: str, command: Command, size: int = 0) -> None:
        super().__init__(peer, setting)
        self.command, self.size = command, size  # the bytes that it needs
        self.launch: Launch | None = None
        self.server: Server

    def start(self) -> None:
        check_room(self.size, "Its server")
        self.launch = Launch(self.command)
        self.server = self.launch.ready(Settings(tune=TuneSettings(timeout=self.timeout)))

    def fields(self, job: Job) -> Json:
        """Every option is given, as the servers' defaults differ."""
        sampling = job.sampling
        fields: dict[str, Any] = {name: getattr(sampling, name) for name in SAMPLING} | {"seed": sampling.seed % 2**31}
        fields[self.command.dialect.penalty] = sampling.repetition_penalty
        optional = {"logit_bias": dict(sampling.logit_bias), "json_schema": json.loads(sampling.json_schema or "null")}
        return fields | {name: value for name, value in optional.items() if value}

    @contextmanager
    def running(self) -> Iterator[Server]:
        try:
            if not self.launch:
                self.start()
            yield self.server
        except ServerFailed as error:
            last = on_lost(self.launch.last_output(), 0) if self.launch else ""
            raise UserError(f"The server of {self.label} {error}: {last}\nCheck that the files fit it.") from None

    def time(self, text: Text) -> Measures:
        """Its "passes" are the target's, in place of seconds, so that their speed is the accepted length."""
        job, warm = text.job, bool(self.launch)
        with self.running() as server:
            if not warm:
                server.ask(Prompt(job.prompt_ids[-WARM_TOKENS:]), WARM_TOKENS, **self.fields(job))
            sample = server.ask(Prompt(job.prompt_ids), job.sampling.max_new_tokens, **self.fields(job))
        return {"speculation": Timed(sample.tokens, sample.seconds), "passes": Timed(sample.tokens, sample.passes)}

    def close(self) -> None:
        if self.launch:
            self.launch.close()
        self.launch = None


def server_command(library: LlamaCpp, setting: str, drafts: Sequence[Draft] = (), slots: int = 1) -> Command:
    """Returns the command of a server with the library's model, threads and context."""
    dialect = IkServer() if library.build.is_ik else LlamaServer()
    context = slots * (library.context + sum(draft.k for draft in drafts))
    options = {"-m": library.model, "-t": library.threads, "-c": context, "-np": slots, "-cram": 0}
    words = [*(str(word) for pair in options.items() for word in pair), *setting.split()]
    words += ["--log-disable"] * library.build.is_ik  # or it leaves llama.log in the working folder
    # These variables would add options, such as a second kind of drafter.
    unset = [word for name in os.environ if name.startswith("LLAMA_ARG_") for word in ("-u", name)]
    program = "env", *unset, str(library.build.server)
    return Command((), program, (*words, *(dialect.flags(drafts) if drafts else ())), dialect)


def speculating(libraries: Sequence[LlamaCpp], modes: Sequence[Sequence[Draft]], speeds: Speeds) -> Iterator[Serving]:
    """Yields each peer's server in each mode, at the setting that did best in a trial of its passes."""
    for library in libraries:
        peer = library.build.name
        if not (tried := {label.partition(" ")[2]: speeds[label] for label in speeds if label.split()[0] == peer}):
            continue
        setting = max(tried, key=lambda flags: tried[flags]["decode"] * tried[flags].get("verify", 1))
        for drafts in modes:
            name = f"{setting}, {' and '.join(draft.label for draft in drafts)}"
            yield Serving(peer, name, server_command(library, setting, drafts), size=weight_bytes(library.model))
