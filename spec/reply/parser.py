"""Sorts a reply's text into reasoning, content and tool calls as it arrives. How the text is cut changes nothing."""

from collections.abc import Callable, Sequence
from typing import Any

from spec.reply.calls import Call
from spec.reply.format import ReplyFormat
from spec.reply.scanner import Incomplete, Malformed, Scanner

REASONING, CONTENT, CALLS = "reasoning_content", "content", "tool_calls"
EARLY = 256  # characters of a call within which every piece is judged. Later, only one that may end a tag is.

Part = tuple[str, str | Call]  # a field, and what it gains


def unfinished(text: str, marks: Sequence[str]) -> int:
    """Returns how many characters at the text's end may be the start of one of the marks."""
    return max((n for mark in marks for n in range(1, len(mark)) if text.endswith(mark[:n])), default=0)


class ReplyParser:
    """Each state consumes what it is sure of, and returns whether another state should go on.

    Stop strings apply to the content alone. `exact` content follows a grammar, and is passed on untouched.
    """

    def __init__(self, format: ReplyFormat, stops: Sequence[str] = (), exact: bool = False) -> None:
        self.format, self.stops, self.exact = format, stops, exact
        self.starts = format.form.starts if format.form else ()
        self.tags = tags = format.tags
        self.recurring = (tags.opening, tags.closing) if tags.recurring and not exact else ()
        self.exact_calls = exact or format.constrains_calls
        self.state: Callable[[], bool] = self._thought if format.thinking else self._opening
        self.parts: list[Part] = []
        self.thoughts: list[range] = []  # where in the reply each part of a thought lies
        self.stop: str | None = None  # the stop string that ended it
        self.text = ""  # what no state has consumed
        self.held = ""  # content before that, which may be the start of a stop string
        self.fed = 0
        self.last = self.complete = self.stopped = self.reads_calls = False
        self.spoke = self.called = False  # whether there is content, and whether a call came after the last of it

    @property
    def settled(self) -> int:
        """How many characters of the reply are in `parts`, or were only its format."""
        return self.fed - len(self.text) - len(self.held)

    def feed(self, text: str) -> None:
        if self.stopped:
            return
        self.text, self.fed = self.text + text, self.fed + len(text)
        if len(self.text) < EARLY or ">" in text or not self.text.lstrip().startswith(self.starts):
            self._run()

    def _run(self) -> None:
        while not self.stopped and self.state():
            pass

    def close(self, complete: bool) -> None:
        """Ends the reply. It is `complete` if the model ended it."""
        self.last, self.complete = True, complete
        self._run()
        if not self.stopped:
            self._release(len(self.held))

    def message(self) -> dict[str, Any]:
        """Returns the reply so far as an assistant's message in OpenAI's form."""
        thought, content = ("".join(str(v) for f, v in self.parts if f == field) for field in (REASONING, CONTENT))
        calls = [
            {"id": f"call_{n}", "type": "function", "function": call._asdict()}
            for n, call in enumerate(value for _, value in self.parts if isinstance(value, Call))
        ]
        message: dict[str, Any] = {"role": "assistant", CONTENT: content or (None if calls else "")}
        return message | {field: value for field, value in ((REASONING, thought), (CALLS, calls)) if value}

    def _take(self, count: int) -> str:
        taken, self.text = self.text[:count], self.text[count:]
        return taken

    def _may_become(self, text: str, literal: str) -> bool:
        return not self.last and text != literal and literal.startswith(text)

    def _before(self, tags: Sequence[str]) -> tuple[int, str]:
        """Returns how much of the text is sure to come before any of these tags, and the first of them, if any."""
        found = [(at, tag) for tag in tags if (at := self.text.find(tag)) >= 0]
        return min(found, default=(len(self.text) - (0 if self.last else unfinished(self.text, tags)), ""))

    def _opening(self) -> bool:
        begun, opening = self.text.removeprefix("\n"), self.tags.opening
        if self.format.may_think and self._may_become(begun, opening):
            return False
        if self.format.may_think and begun.startswith(opening):
            self.text, self.state = begun.removeprefix(opening), self._padding
        else:
            self.state = self._answer
        return True

    def _padding(self) -> bool:
        if self._may_become(self.text, self.tags.padding):
            return False
        self.text, self.state = self.text.removeprefix(self.tags.padding), self._thought
        return True

    def _thought(self) -> bool:
        """Tags here are text, unless the model ends its turn with calls and never closes the thought."""
        closings = self.tags.padding + self.tags.closing, self.tags.closing
        sure, found = self._before((*closings, *(() if self.exact_calls else self.starts)))
        self._reason(sure)
        if not found:
            return False
        thought, closed, rest = self.text.partition(self.tags.closing)
        if closed:
            self._reason(len(thought.removesuffix(self.tags.padding)))
            self.text, self.state = rest, self._gap
            return True
        scanner = self._scanner()
        try:
            while scanner.is_at(*self.starts):
                self._read_call(scanner)
                if self.complete and not self.text[scanner.at :].strip():
                    self.state = self._answer
                    return True
        except Malformed:
            pass
        except Incomplete:
            if not self.last:
                return False
        self._reason(1)
        return True

    def _reason(self, count: int) -> None:
        if count:
            self.thoughts.append(range(start := self.fed - len(self.text), start + count))
            self.parts.append((REASONING, self._take(count)))

    def _gap(self) -> bool:
        if self.exact:
            if self._may_become(self.text, self.format.gap):
                return False
            self.text = self.text.removeprefix(self.format.gap)
        elif not (text := self.text.lstrip("\n")):
            self.text = ""
            return False
        else:
            self.text = text
        self.state = self._answer
        return True

    def _answer(self) -> bool:
        """A constrained answer is calls or content from its start, so a tag inside its content is text."""
        form, text = self.format.form, self.text.lstrip()
        if form and self.exact and self._may_become(text, form.opening):
            return False
        self.reads_calls = bool(form and (not self.exact or text.startswith(form.opening)))
        self.state = self._content
        return True

    def _content(self) -> bool:
        sure, found = self._before((*self.starts * self.reads_calls, *self.recurring))
        if found in self.recurring:  # a further thought, or a closing tag that closes nothing
            self._say(sure)
            self._take(len(found))
            self.state = self._padding if found == self.tags.opening else self._content
            return True
        self._say(len(self.text[:sure].rstrip()) if self.reads_calls else sure)  # space before a call is its format
        if found:
            return not self.stopped and self._call()
        if self.last and not self.stopped:
            self.text = "" if self.called else self.text
            self._say(len(self.text))
        return False

    def _call(self) -> bool:
        """Reads the call that comes next. One that is malformed or cut short is content.

        So is one to an unknown tool, if it has no opening tag and follows no call.
        """
        scanner, meant = self._scanner(), self.called or self.text.lstrip().startswith(self.starts[0])
        try:
            call = self._read_call(scanner)
            if not (meant or any(tool.name == call.name for tool in self.format.tools)):
                raise Malformed
        except Incomplete:
            if self.last:
                self._say(len(self.text))
            return False
        except Malformed:
            self._say(len(self.text[: scanner.at].rstrip()))
            return True
        self._release(len(self.held))
        self._take(scanner.at)
        self.parts.append((CALLS, call))
        self.called, self.stopped = True, self.format.single
        return True

    def _scanner(self) -> Scanner:
        return Scanner(self.text, self.last, self.exact_calls)

    def _read_call(self, scanner: Scanner) -> Call:
        assert self.format.form
        return self.format.form.read(scanner, self.format)

    def _say(self, count: int) -> None:
        """Makes content of that many characters, up to the stop string that ends first."""
        if not (text := self._take(count)):
            return
        self.held += text.lstrip() if self.called and not self.spoke else text
        self.spoke, self.called = True, False
        found = [(at + len(stop), at, stop) for stop in self.stops if (at := self.held.find(stop)) >= 0]
        self.stopped, self.stop = bool(found), min(found)[2] if found else None
        self._release(min(found)[1] if found else len(self.held) - unfinished(self.held, self.stops))

    def _release(self, count: int) -> None:
        if count:
            self.parts.append((CONTENT, self.held[:count]))
            self.held = self.held[count:]
