"""A Lark grammar as a regular expression, against llguidance's own reading of the grammar."""

import random

import pytest
from llguidance import LLMatcher

from spec.reply.lark import pattern, single_bytes
from spec.reply.regular import enforceable_pattern, regex_of

EDITS = r"""
// One or more changes
start: "** Begin" LF change+ "** End" LF?
?change: added | "- " NAME LF  -> removed
    | "[" ("0".."2")~2..3 "]" ["(a|b)"] LF
added: "+ "i NAME LF (">" /(.*)/ LF)*
NAME: /[ab]\/[ab]/ | "$^\\\"" | DIGIT

%import common.LF
%import common.DIGIT
"""
PIECES = ["+ a/b\n", "- 7\n", '- $^\\"\n', "[01]\n", "[210](a|b)\n", "+ 1\n>x y\n>\n"]
WRONG = ["[0]\n", "[0000]\n", "[03]\n", "[01]a\n", "- a\n", "- 7\n>x\n", "\n", "+ a/b"]


def matches(grammar, text):
    matcher = LLMatcher(single_bytes(), grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.try_consume_tokens(list(text.encode())) == len(text.encode()) and matcher.is_accepting()


def test_the_expression_matches_what_the_grammar_does():
    rng, regex, found = random.Random(0), f"start: {pattern(regex_of(EDITS))}", []
    for _ in range(200):
        pieces = rng.choices(PIECES * 4 + WRONG, k=rng.randrange(4))
        text = "".join(["** Begin\n", *pieces, "** End", "\n" * rng.randrange(3)])
        found.append(matches(EDITS, text))
        assert matches(regex, text) == found[-1], text
    assert 40 < sum(found) < 160


@pytest.mark.parametrize(
    "grammar",
    [
        'start: "(" start? ")"',
        'start: a\na: "a" b?\nb: a',
        'start: "a"+\n%ignore " "',
        "start: missing",
        'begin: "a"',
        'start: ("a"',
        'start: "\\q"',
        "start: /a(?=b)/",
        "start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(99)) + 'r99: "a"',
        'start: "\ud800"',
    ],
    ids=range(10),
)
def test_what_cannot_be_a_pattern_is_none(grammar):
    assert enforceable_pattern(regex_of(grammar)) is None
