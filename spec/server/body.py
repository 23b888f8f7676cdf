"""Reads a request's body. A field that is not ours is taken as another name for one, refused, or ignored.

Clients send new labels with each release, so only what would change the answer is refused.
"""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from difflib import SequenceMatcher
from typing import Any, TypeVar

from pydantic import ValidationError

from spec.reply.scanner import no_constant
from spec.server.protocol import MOST_DEPTH, MOST_KEYS, NO_LIMIT, ApiError, Chat, Fields, Options, unsupported

log = logging.getLogger(__name__)

MOST_UNKNOWN = 500  # different names, in one request and in the log
# What llama.cpp, vLLM and others call our options.
OTHER_NAMES = {
    "max_tokens": "max_completion_tokens n_predict num_predict max_new_tokens max_output_tokens",
    "temperature": "temp",
    "repetition_penalty": "repeat_penalty",
    "n": "n_cmpl",
    "seed": "random_seed sampling_seed",
    "stop": "stop_sequences",
    "stop_token_ids": "stop_ids",
    "json_schema": "guided_json",
    "regex": "guided_regex",
}
EMPTY: list[Any] = [0, "", [], {}]  # false too, which equals 0
SAMPLERS = """samplers mirostat mirostat_mode dry_multiplier xtc_probability dynatemp_range smoothing_factor top_a
    epsilon_cutoff eta_cutoff penalty_alpha no_repeat_ngram_size use_beam_search repetition_detection logits_processors
    custom_logit_processor"""
CONSTRAINTS = """grammar ebnf guided_choice guided_grammar structured_outputs structural_tag allowed_token_ids bad_words
    min_tokens min_new_tokens min_length max_length n_indent stop_regex include_stop_str_in_output no_stop_trim"""
INPUTS = """prompt messages tools functions system system_prompt instructions documents suffix audio images image_data
    prompt_embeds chat_template previous_response_id lora lora_path input_schema prefix partial"""
OTHERS = (
    "options sampling_params extra_body moderation logprob_token_ids post_sampling_probs return_tokens_as_token_ids"
)
BUDGETS = "budget_tokens reasoning_budget reasoning_budget_tokens thinking_budget thinking_budget_tokens"
# Options that would change the answer and cannot be honoured, each with the values that ask for nothing.
NO_OP_VALUES: dict[str, list[Any]] = {
    **dict.fromkeys(f"{SAMPLERS} {CONSTRAINTS} {INPUTS} {OTHERS}".split(), EMPTY),
    **{name: [1] for name in "best_of num_beams length_penalty guidance_scale typical_p typ_p tfs tfs_z".split()},
    **{name: [True] for name in "do_sample include_reasoning separate_reasoning".split()},
    **{name: [-1] for name in f"{BUDGETS} thinking_token_budget truncate_prompt_tokens adaptive_target".split()},
    **{name: [-1, 0] for name in "top_n_sigma t_max_predict_ms".split()},
    **{name: [] for name in "prompt_logprobs web_search_options".split()},
    "min_keep": [0, 1],
    "modalities": [["text"]],
    "function_call": ["none", "auto", {}],
    "reasoning_format": ["auto", "deepseek"],
}
WOULD_CHANGE = ", and ignoring it would change the answer. Leave it out"

Form = TypeVar("Form", bound=Options)


class Ignored:
    """Logs each name that a server ignores, once: of a field, a hosted tool or another model."""

    def __init__(self) -> None:
        self.logged: set[tuple[str, str]] = set()

    def note(self, name: str, kind: str = "field") -> None:
        name = re.sub(r"\[\d+\]", "[]", name[:200])
        if (kind, name) not in self.logged and len(self.logged) < MOST_UNKNOWN:
            self.logged.add((kind, name))
            log.warning("Requests' %s %a is not used by this server, and is ignored.", kind, name)


def validated(form: type[Form], given: dict[str, Any]) -> Form:
    given_as = rename(given)
    try:
        return form.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:80]}" for part in first["loc"])[1:]
        param = given_as.get(param, param)
        raise ApiError(400, f"`{param}`: {first['msg'].removeprefix('Value error, ')}.", param) from error


def parse_openly(form: type[Form], given: dict[str, Any], ignored: Ignored) -> Form:
    """Reads the body of an API that gains fields with each release of its clients. So none is taken for a slip."""
    asked = validated(form, given)
    for name, value in (asked.model_extra or {}).items():
        if name not in NO_OP_VALUES:
            ignored.note(name)
        elif value not in NO_OP_VALUES[name]:
            raise unsupported(name, WOULD_CHANGE)
    return asked


def parse(form: type[Form], body: bytes, ignored: Ignored) -> Form:
    given = load_json(body)
    if given.pop("add_special_tokens", None) not in (None, form is not Chat):  # a chat's template adds its own
        raise unsupported("add_special_tokens", f" except as {json.dumps(form is not Chat)}")
    asked = validated(form, given)
    unknown: dict[tuple[type, str], tuple[str, Fields]] = {}
    for param, owner, name, value in take_unknown(asked):
        if name not in NO_OP_VALUES:
            unknown.setdefault((type(owner), name), (param, owner))
        elif value not in NO_OP_VALUES[name]:
            raise unsupported(param, WOULD_CHANGE)
    if len(unknown) > MOST_UNKNOWN:
        raise ApiError(400, f"The body has more than {MOST_UNKNOWN} unknown fields. Leave them out.")
    for (_, name), (param, owner) in unknown.items():
        if meant := misspelt(name, names_open(owner)):
            raise unsupported(param, f". Write `{meant}` if you meant that, or leave it out")
        ignored.note(param)
    return asked


def rename(given: dict[str, Any]) -> dict[str, str]:
    """Gives options our names, and returns the name that each came under. A limit outweighs the word for none."""
    given_as: dict[str, str] = {}
    for ours, others in OTHER_NAMES.items():
        found = {name: value for name in (ours, *others.split()) if (value := given.pop(name, None)) is not None}
        found = {name: value for name, value in found.items() if value != NO_LIMIT} or found
        for name, value in found.items():
            if given.setdefault(ours, value) != value:
                raise ApiError(400, f"`{given_as[ours]}` and `{name}` differ. Give one of them.", given_as[ours])
            given_as.setdefault(ours, name)
    return given_as


def take_unknown(fields: Fields, path: str = "") -> Iterator[tuple[str, Fields, str, Any]]:
    """Removes the unknown fields at every depth, so that no template sees one. Yields each with its path and owner."""
    while fields.model_extra:
        name, value = fields.model_extra.popitem()
        fields.model_fields_set.discard(name)
        yield path + name[:80], fields, name[:80], value
    for name, value in vars(fields).items():
        if isinstance(value, Fields):
            yield from take_unknown(value, f"{path}{name}.")
        elif isinstance(value, list) and value and isinstance(value[0], Fields):
            for n, item in enumerate(value):
                yield from take_unknown(item, f"{path}{name}[{n}].")


def names_open(owner: Fields) -> list[str]:
    """Returns the fields that an unknown one may have been meant for. Beside `content`, `context` is only a label."""
    own = type(owner).model_fields
    if isinstance(owner, Options):
        return [*(name for name in own if name != "model"), "max_completion_tokens", "n_predict", "repeat_penalty"]
    return [field.alias or name for name, field in own.items() if name not in owner.model_fields_set]


def misspelt(name: str, known: Iterable[str]) -> str | None:
    """Returns the known name that is a slip or two away, whatever the case and the separators."""

    def slips(other: str) -> int:
        a, b = (re.sub(r"[\W_]", "", word.lower()) for word in (name, other))
        return max(len(a), len(b)) - sum(block.size for block in SequenceMatcher(None, a, b).get_matching_blocks())

    return min((other for other in known if slips(other) <= min(len(other) // 4, 2)), key=slips, default=None)


def load_json(body: bytes) -> dict[str, Any]:
    too_deep = ApiError(400, f"The body is nested more than {MOST_DEPTH} deep.")
    try:
        value = json.loads(body, parse_constant=no_constant)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from error
    except RecursionError as error:
        raise too_deep from error
    if not isinstance(value, dict):
        raise ApiError(400, "The body should be a JSON object.")
    level: list[Any] = [value]
    for _ in range(MOST_DEPTH):
        if any(isinstance(item, dict) and len(item) > MOST_KEYS for item in level):
            raise ApiError(400, f"The body has an object with more than {MOST_KEYS:,} keys.")
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for items in children for child in items if type(child) in (dict, list)]
    if level:
        raise too_deep
    return value
