"""The user's command line for a server, as words. No shell ever sees it."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from experiments.tune.engines import DIALECTS, Dialect
from target.base.errors import UserError
from target.base.files import read_bytes

ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
OPERATOR = re.compile(r"[|&;]+|\d?[<>].*|&>.*")
ELSEWHERE = {"docker", "podman", "ssh", "srun", "kubectl", "sudo"}  # what they start, we could not stop
SECRET_FLAGS = "--(admin-)?api-key|--hf-token|-hft"
SECRET_VARIABLE = re.compile(r"\w*(KEY|TOKEN|SECRET|PASSWORD)=(.+)", re.DOTALL)
HIDDEN = "YOUR_KEY"


@dataclass(frozen=True)
class Command:
    """The leading NAME=value words, the program with any wrapper before it, and its arguments."""

    variables: tuple[str, ...]
    program: tuple[str, ...]
    arguments: tuple[str, ...]
    dialect: Dialect

    @classmethod
    def parse(cls, line: str, setting: str = "tune.command") -> "Command":
        """Its errors quote none of the line, which may hold a key."""
        or_url = ", or start it yourself and give tune.url" * (setting == "tune.command")
        try:
            words = shlex.split(re.sub(r"\\\r?\n", " ", line))
        except ValueError as error:
            raise UserError(f"{setting} cannot be split into words: {str(error).lower()}. Check it.") from None
        words = [os.path.expanduser(word) for word in words]
        first = next((n for n, word in enumerate(words) if not ASSIGNMENT.match(word)), len(words))
        variables, words = tuple(words[:first]), words[first:]
        if any(map(OPERATOR.fullmatch, words[-2:])) or {"|", "&&", "||", ";"} & {*words}:
            raise UserError(
                f"{setting} runs with no shell, so it takes no |, &, ; or >. Give only the server's command."
            )
        if words and Path(words[0]).name in ELSEWHERE:
            raise UserError(
                f"{setting} cannot reach and stop a server that {Path(words[0]).name} starts. "
                f"Run this where the server runs{or_url}."
            )
        for count in range(1, len(words) + 1):
            for dialect in DIALECTS:
                if re.search(dialect.program, " ".join(words[:count]) + " "):
                    command = cls(variables, tuple(words[:count]), tuple(words[count:]), dialect)
                    if not shutil.which(words[0], path=command.environment.get("PATH")):
                        raise UserError(f"{setting} starts {words[0]}, which is not found. Give its whole path.")
                    return command
        raise UserError(
            f"{setting} starts no server that is known. Use llama-server, `vllm serve`, `sglang serve` or "
            f"`python -m sglang.launch_server`{or_url}."
        )

    @property
    def environment(self) -> dict[str, str]:
        return {**os.environ, **dict(variable.split("=", 1) for variable in self.variables)}

    def _groups(self) -> Iterator[tuple[str, list[str]]]:
        """Yields each flag's plain name with its words, and any other word under no name."""
        words = [*self.arguments]
        while words:
            word = words.pop(0)
            name = word.partition("=")[0].replace("_", "-") if re.match(r"--?[A-Za-z]", word) else ""
            takes = name and "=" not in word and words and not re.match(r"--?[A-Za-z]", words[0])
            yield name, [word, *([words.pop(0)] if takes else [])]

    def words_of(self, flags: str) -> list[str]:
        return [word for name, words in self._groups() if re.fullmatch(flags, name) for word in words]

    def values(self, flags: str) -> list[str]:
        found = (words for name, words in self._groups() if re.fullmatch(flags, name))
        return [value for words in found if (value := words[1] if words[1:] else words[0].partition("=")[2])]

    def without(self, flags: str) -> "Command":
        kept = (word for name, words in self._groups() if not re.fullmatch(flags, name) for word in words)
        return replace(self, arguments=tuple(kept))

    def adding(self, words: Sequence[str]) -> "Command":
        return replace(self, arguments=(*self.arguments, *words))

    @property
    def model(self) -> str | None:
        positional = [word for word in self.arguments[:1] if not word.startswith("-")]
        return next(reversed(self.values(self.dialect.model) or positional), None)

    @property
    def keys(self) -> list[str]:
        """The keys that the server accepts."""
        files = (Path(file) for file in self.values("--api-key-file"))
        listed = [line for file in files for line in read_bytes(file).decode(errors="replace").split()]
        given = [*self.values("--api-key"), self.environment.get(self.dialect.key_variable, "")]
        return [key for key in ",".join(given + listed).split(",") if key]

    def hide(self, text: str) -> str:
        """Returns text for a file or the log, with no key in it. Some servers print their arguments."""
        variables = (SECRET_VARIABLE.fullmatch(word) for word in (*self.variables, *self.program))
        secrets = {*self.values(SECRET_FLAGS), *self.keys, *(found[2] for found in variables if found)}
        secrets |= {*self._following(SECRET_FLAGS)}
        for secret in sorted(secrets, key=len, reverse=True):
            text = re.sub(rf"(?<![\w.-]){re.escape(secret)}(?![\w-])", HIDDEN, text)
        return text

    def _following(self, flags: str) -> Iterator[str]:
        """Yields the words after a flag's first value, as vLLM's --api-key takes several."""
        last = ""
        for name, words in self._groups():
            if not name and re.fullmatch(flags, last) and words[0] != self.model:
                yield words[0]
            last = name or last

    def line(self, hidden: bool = True) -> str:
        """Returns the line to paste into a shell."""
        hide = self.hide if hidden else str
        pairs = (hide(variable).split("=", 1) for variable in self.variables)
        words = (shlex.quote(hide(word)) for word in (*self.program, *self.arguments))
        return " ".join([*(f"{name}={shlex.quote(value)}" for name, value in pairs), *words])
