"""Learns a model's form of call from the calls that its chat template renders."""

import functools
import re
from dataclasses import fields
from typing import Any

from spec.reply.calls import CALL, BracedCalls, CallForm, JsonCalls, Spelling, TaggedCalls
from target.text.traits import FIRST, NUMBER, OTHER_KEY, SECOND, TEXT, TEXT_KEY, THINK, Traits, Variables

LONGEST_TURN = 4096  # characters, which bounds the time that the patterns take
ARGUMENTS = {TEXT_KEY: TEXT, OTHER_KEY: NUMBER}
BRACED = f'<|tool_call>call:{FIRST}{{{TEXT_KEY}:<|"|>{TEXT}<|"|>,{OTHER_KEY}:{NUMBER}}}<tool_call|>'
MARK = r"(?:[^<>]*>|</[^<>]+>\s*<[^<>]+>)\n?"  # what comes between a key and its value

# Each pattern matches a call with ARGUMENTS, and perhaps one with none. Its groups are the fields of the form.
OPENING = rf"(?P<thought>{THINK.closing})?(?P<lead>\s*)(?P<opening><(?P<tag>[^<>/]*call[^<>]*)>)(?P<after_opening>\s*)"
FURTHER = rf"(?P<again>\s*</(?P=tag)>)?(?P<between>\s*)(?(again)(?P=opening)\s*)(?P=before_name){SECOND}(?P=after_name)"
CLOSING = r"(?P<before_closing>\s*)(?P<closing></(?P=tag)>)(?P<trail>\s*)"
PATTERNS: dict[type[CallForm], str] = {
    JsonCalls: rf"""{OPENING}
        (?P<before_name>\{{\s*"name":\s*") {FIRST} (?P<after_name>",\s*"(?:arguments|parameters)":\s*)
        \{{"{TEXT_KEY}":\s*"{TEXT}",\s*"{OTHER_KEY}":\s*{NUMBER}\}} (?P<end>\}})
        (?:{FURTHER} \{{\}} \}})? {CLOSING}""",
    TaggedCalls: rf"""{OPENING}
        (?P<before_name>(?:<[^<>]+)?) {FIRST} (?P<after_name>(?:"?>)?) (?P<before_arguments>\s*)
        (?P<before_key><[^<>]+>?) {TEXT_KEY} (?P<before_string>{MARK}) {TEXT} (?P<after_value>\n?</[^<>]+>)
        (?P<between_arguments>\s*)
        (?P=before_key) {OTHER_KEY} (?P<before_other>{MARK}) {NUMBER} (?P=after_value)
        (?P<after_arguments>\s*) (?P<end>(?!</(?P=tag)>)</[^<>]+>|)
        (?:{FURTHER} (?P<no_arguments>\s*) (?P=end))? {CLOSING}""",
}


@functools.lru_cache(16)
def form_of(traits: Traits) -> CallForm | None:
    """Returns the form of call that a template writes or asks for, or None if it is none that can be read here."""
    calls: tuple[Variables, ...] = ARGUMENTS, {}
    if SECOND not in traits.calls(False, *calls):  # some templates take only one call in a turn
        calls = calls[:1]
    plain, thoughtful = (traits.calls(thinking, *calls)[:LONGEST_TURN] for thinking in (False, True))
    if BRACED in plain:
        return BracedCalls()
    for kind, pattern in PATTERNS.items():
        found = re.search(pattern, plain, re.VERBOSE)
        if found and FIRST not in plain[: found.start()]:  # as a header that names the tool would be
            form = form_from(kind, found, re.search(pattern, thoughtful, re.VERBOSE), spelling_of(traits))
            return form if form.starts[1:] or not form.grouped else None
    asks = CALL in traits.offer and '"arguments"' in traits.offer
    return JsonCalls() if asks and (CALL in plain or FIRST not in plain) else None


def form_from(kind: type[CallForm], found: re.Match[str], later: re.Match[str] | None, spelling: Spelling) -> CallForm:
    """`later` is the same calls after a thought."""
    names = {field.name for field in fields(kind)}
    pieces: dict[str, Any] = {name: text for name, text in found.groupdict().items() if name in names}
    if pieces["between"] is None:
        pieces["between"] = pieces["after_opening"]
    if kind is TaggedCalls and pieces["no_arguments"] is None:
        pieces["no_arguments"] = pieces["before_arguments"]
    grouped = found["between"] is not None and not found["again"]
    lead = later["lead"] if later and later["thought"] else None
    return kind(**pieces, grouped=grouped, lead_after_thought=lead, spelling=spelling)


def spelling_of(traits: Traits) -> Spelling:
    text = traits.calls(False, {TEXT_KEY: True, OTHER_KEY: {TEXT: [NUMBER, "\xe9"]}}).partition(TEXT_KEY)[2]
    colon, comma = found.groups() if (found := re.search(rf'"{TEXT}"(: ?)\[{NUMBER}(, ?)', text)) else (": ", ", ")
    return Spelling(comma, colon, "\\u00e9" in text, "True" in text.partition(OTHER_KEY)[0])
