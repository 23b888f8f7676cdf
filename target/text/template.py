"""Renders chat templates, which come with checkpoints and are not trusted.

Jinja's sandbox keeps a template from the system, but not from looping or from filling memory. So this file also runs
as a small process of its own, where limits on time and memory hold whatever the template does.
"""

import contextlib
import functools
import json
import os
import resource
import signal
import subprocess
import sys
import threading
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.meta
from jinja2.ext import Extension
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MOST_SECONDS, MOST_MEMORY, MOST_CHARACTERS = 5, 1 << 30, 64 << 20
DEFAULTS = {"tools": None, "documents": None, "add_generation_prompt": True}  # as in transformers


def refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes HTML, which templates do not expect."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class Generation(Extension):
    """transformers' {% generation %} block, which marks the assistant's text for training and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Node:
        next(parser.stream)
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


@functools.lru_cache(8)
def compiled(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", Generation]
    )
    environment.filters["tojson"] = to_json
    environment.globals.update(raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return environment.from_string(source)


def answer(source: str, variables: dict[str, Any] | None) -> dict[str, str]:
    """Renders a template or, if it is given no variables, lists those that it reads."""
    try:
        if variables is None:
            text = " ".join(jinja2.meta.find_undeclared_variables(compiled(source).environment.parse(source)))
        else:
            text = compiled(source).render(variables)
    except MemoryError:
        return {"error": f"it needs more than {MOST_MEMORY >> 30} GiB of memory"}
    except Exception as error:  # a template can raise whatever Python's operators do
        return {"error": str(error)[:300]}
    return (
        {"text": text} if len(text) <= MOST_CHARACTERS else {"error": f"it writes over {MOST_CHARACTERS:,} characters"}
    )


def serve() -> None:
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (MOST_MEMORY, MOST_MEMORY))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for line in sys.stdin:
        seconds, *question = json.loads(line)
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)  # whose signal ends the process, even inside C
        print(json.dumps(answer(*question)), flush=True)


class Renderer:
    """Renders templates in a child process, which starts when it is needed and ends with this one."""

    def __init__(self) -> None:
        self.forget()
        os.register_at_fork(after_in_child=self.forget)

    def forget(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        self.lock = threading.Lock()

    def start(self) -> None:
        """Starts the process ahead of its first use, and does not wait for it."""
        with self.lock:
            self.process = self._running()

    def _running(self) -> subprocess.Popen[bytes]:
        if self.process and self.process.poll() is None:
            return self.process
        line, environment = [sys.executable, "-P", __file__], {"PYTHONPATH": os.pathsep.join(sys.path)}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen(line, **pipes, env=os.environ | environment, start_new_session=True)

    def variables(self, source: str) -> list[str]:
        """Lists what a template reads. That evaluates its constants, and so needs the same limits as a render."""
        return self(source, None).split()

    def __call__(self, source: str, variables: dict[str, Any] | None) -> str:
        question = json.dumps([MOST_SECONDS, source, variables], default=plain).encode() + b"\n"
        with self.lock:
            process, self.process = self._running(), None  # an exchange that is cut short must not be taken up again
            assert process.stdin and process.stdout
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(question)
                process.stdin.flush()
            if not (reply := process.stdout.readline()).endswith(b"\n"):
                late = process.wait() == -signal.SIGVTALRM
                refuse(f"it takes over {MOST_SECONDS} seconds" if late else "the process that renders it has died")
            self.process = process
        found = json.loads(reply)
        return str(found["text"]) if "text" in found else refuse(found["error"])


def plain(value: Any) -> Any:
    """Converts any other mapping or sequence to a dict or list, for JSON."""
    return dict(value) if hasattr(value, "keys") else list(value)


render = Renderer()

if __name__ == "__main__":
    serve()
