"""Generated text, marked by what became of each draft."""

import codecs
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from experiments.report.page import Passage, Section, Span
from spec.engine.round import Round
from spec.results.folder import restored_round
from target.base.errors import printable
from target.text.tokenizer import Tokenizer

Record = Mapping[Any, Any]  # as `spec.results.folder.generation` gives, with a `drafter` and a `policy` if they vary

MOST_TEXTS, UNFOLDED = 24, 3
PROMPT_END = 200  # characters of the prompt that are shown
KEY = [
    Span("prompt", "the end of the prompt (italic)"),
    Span("accepted", "accepted drafts (underlined)"),
    Span("rejected", "rejected drafts (struck through)"),
    Span("corrected", "the target's correction (bold)"),
    Span("plain", "the target's own token, where no draft was left to judge"),
]
TREES = (
    "Of a tree, the first rejected branch after the accepted drafts is shown. "
    "A raised number counts the round's other rejected drafts."
)


def rejected_branch(round: Round) -> list[int]:
    """Returns the drafts that would have followed the accepted ones. Where a tree forks, it takes the first child."""
    branch, node = [], round.accepted - 1
    while node in round.parents:
        node = round.parents.index(node)
        branch.append(round.draft[node])
    return branch


def marked(record: Record, bytes_of: Callable[[int], bytes]) -> Iterator[Span]:
    """Yields the spans of a generation. A character that is split over tokens goes to the one that completes it."""
    tokens, decoder = record["token_ids"], codecs.getincrementaldecoder("utf-8")("replace")

    def kept(kind: str, start: int, stop: int | None) -> Span:
        return Span(kind, decoder.decode(b"".join(map(bytes_of, tokens[start:stop])), final=stop is None))

    yield kept("plain", 0, at := 1)  # the first token comes with the prompt
    for round in map(restored_round, record["rounds"]):
        yield kept("accepted", at, own := at + round.accepted)
        if own < len(tokens):  # unless the text ended among the accepted drafts
            if branch := rejected_branch(round):
                lost = (decoder.getstate()[0] + b"".join(map(bytes_of, branch))).decode(errors="backslashreplace")
                yield Span("rejected", lost.replace("\n", "\u21b5"))
            if others := len(round.draft) - round.accepted - len(branch):
                yield Span("more", f"+{others}")
            yield kept("corrected" if branch else "plain", own, own + 1)
        at += round.length
    yield kept("plain", at, None)


def spans_of(record: Record, tokenizer: Tokenizer | None) -> list[Span]:
    """Without a tokenizer that can spell them, tokens are shown by their ids."""
    bytes_of = tokenizer.bytes_of if tokenizer and tokenizer.backend else lambda token: b" %d" % token
    prompt = b"".join(map(bytes_of, record["prompt_ids"])).decode(errors="replace")
    prompt = prompt if len(prompt) <= PROMPT_END else f"\u2026{prompt[-PROMPT_END:]}"
    spans = Span("prompt", prompt), *marked(record, bytes_of)
    return [Span(kind, printable(text.replace("\r", "\u240d"))) for kind, text in spans if text]


def passages(records: Sequence[Record], tokenizer: Tokenizer | None) -> list[Passage]:
    """Returns the first text of every domain and arm, then the second, and so on up to `MOST_TEXTS`."""
    seen: Counter[tuple[str, ...]] = Counter()
    domains, ranked = [*dict.fromkeys(record["domain"] for record in records)], []
    for record in records:
        seen[names := tuple(str(record[key]) for key in ("drafter", "policy", "domain") if key in record)] += 1
        ranked.append((seen[names], domains.index(record["domain"]), ", ".join(names), record))
    return [
        Passage(f"{name}: text {number}", spans_of(record, tokenizer), folded=place >= UNFOLDED)
        for place, (number, _, name, record) in enumerate(sorted(ranked, key=lambda entry: entry[:2])[:MOST_TEXTS])
    ]


def text_section(
    records: Sequence[Record], tokenizer: Tokenizer | None, title: str = "Generated text", text: str = ""
) -> Section:
    """Returns the generations, with a key. `text` goes before what the section says itself."""
    shown = passages(records, tokenizer)
    sentences = [text, f"These are {len(shown)} of the {len(records)} texts." if len(shown) < len(records) else ""]
    if any(span.kind == "more" for passage in shown for span in passage.spans):
        sentences.append(TREES)
    key = Passage("Key", [part for span in KEY for part in (Span("plain", "\n"), span)][1:])
    return Section(title, " ".join(filter(None, sentences)), texts=[key, *shown])
