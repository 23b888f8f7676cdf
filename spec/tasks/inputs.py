"""What a run reads from outside its settings, as digests. Each key completes the message "... changed"."""

import ast
import json
import logging
import site
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass
from importlib.util import find_spec
from os.path import expanduser, isdir, isfile
from pathlib import Path
from typing import Any

from drafter.deepseek_v4.files import open_drafter
from drafter.dspark.load import path_of
from drafter.snapshot import OURS
from spec.cli.settings import Settings
from spec.loading.choices import choose_drafter
from spec.loading.resolve import match_for
from spec.prompts.corpus import corpus_files
from spec.prompts.records import Prompt
from target.checkpoint.digests import checkpoint_digest, digest_of, files_digest
from target.checkpoint.hf import Checkpoint
from target.checkpoint.hub import commit_of, locate
from target.checkpoint.hub_ids import at_revision
from target.models.standin import COMMIT_FILE
from target.step.sampling import Sampling
from target.text.tokenizer import Tokenizer

Facts = dict[str, str]

DRAFTER_FILES = "the drafter's files have"


@contextmanager
def quiet(level: int = logging.INFO) -> Iterator[None]:
    """Silences the log up to this level, for work that would repeat what loading has said."""
    logging.disable(level)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def inputs_of(settings: Settings, checkpoint: Checkpoint, tokenizer: Tokenizer, prompts: Sequence[Prompt]) -> Facts:
    """Returns the digests of the models, the prompts and the plug-ins. No model need be loaded.

    Training reads even the largest model once, so that hours of work can go on from a copy of its files.
    """
    backend = tokenizer.backend
    return model_inputs(settings, checkpoint) | {
        "the tokenizer has": digest_of([backend and backend.to_str(), tokenizer.special, sorted(tokenizer.stop_ids)]),
        "the chat template has": digest_of(tokenizer.source),
        "the prompts' contents have": value_digest([given(prompt, but="origin") for prompt in prompts]),
        "the sampling has": sampling_digest([settings.sampling()]),
        **({"lookup.corpus has": files_digest(corpus_files(settings.corpus))} if settings.corpus else {}),
        **plugin_inputs(settings, "policy"),
        **plugin_inputs(settings, "verify"),
    }


def model_inputs(settings: Settings, checkpoint: Checkpoint) -> Facts:
    """Returns the digests of the target and the drafter. A user's drafter or head is known by its code."""
    trains = settings.kind.trains
    facts = {"the target's files have": checkpoint_digest(checkpoint, portable=trains)}
    with quiet(logging.WARNING):
        if path := drafter_path(settings, checkpoint):
            drafter = open_drafter(locate(path, "drafter.path", settings.download))
            facts[DRAFTER_FILES] = checkpoint_digest(drafter, portable=trains)
    for setting, name in settings.classes.items():
        facts[f"the code of {setting} has"] = files_digest(code_of(name))
    return facts | plugin_inputs(settings, "drafter")


def plugin_inputs(settings: Settings, group: str) -> Facts:
    if not (plugin := getattr(settings, group))._target_:
        return {}
    return {
        f"the code of {group}._target_ has": files_digest(code_of(plugin._target_)),
        f"a file that {group}.options names has": files_digest(files_named(plugin.options)),
    }


def drafter_path(settings: Settings, checkpoint: Checkpoint) -> str | None:
    """Returns the drafter that a run reads, or that its training starts from."""
    if settings.kind.trains:
        return path_of(settings.train.start) if settings.train.start else None
    if settings.drafter._target_ or settings.drafter.name == "none":
        return None
    choice = choose_drafter(settings.target, settings.drafter, match_for(settings.target, checkpoint).preset)
    return choice.path and at_revision(choice.path, choice.revision)


def commits_of(settings: Settings, checkpoint: Checkpoint) -> dict[str, str | None]:
    """Returns the hub's commits that the models came from. The stand-in has its source's, and a local model None."""
    with quiet(logging.WARNING):
        path = drafter_path(settings, checkpoint)
        drafter = commit_of(locate(path, "drafter.path", settings.download)) if path else None
    noted = checkpoint.path / COMMIT_FILE
    standin = "standin" in checkpoint.config and noted.exists()
    return {"target": noted.read_text() if standin else commit_of(checkpoint.path), "drafter": drafter}


def given(record: Any, but: str = "") -> dict[str, Any]:
    """Returns a dataclass's fields that are not at their defaults, so that a release may add one."""
    values = ((field, getattr(record, field.name)) for field in fields(record) if field.init and field.name != but)
    return {field.name: value for field, value in values if repr(value) != repr(field.default)}


def value_digest(value: Any) -> str:
    def plain(item: Any) -> Any:
        if is_dataclass(item):
            return given(item)
        if isinstance(item, set | frozenset):
            return sorted(item)
        return dict(item) if isinstance(item, Mapping) else type(item).__name__  # a repr may hold an address

    return digest_of(json.dumps(value, default=plain))


def sampling_digest(samplings: Iterable[Sampling]) -> str:
    """A user's rule is left out, as it is known by its code and options."""
    return value_digest([given(sampling, but="rule") for sampling in samplings])


def files_named(option: Any) -> Iterator[Path]:
    """Yields the files that a plug-in's options name, and those directly in a folder that they name."""
    if isinstance(option, dict | list):
        for item in option.values() if isinstance(option, dict) else option:
            yield from files_named(item)
    elif isinstance(option, str):
        path = expanduser(option)
        yield from filter(isfile, Path(path).iterdir() if isdir(path) else [Path(path)])


def code_of(name: str) -> set[Path]:
    """Returns the files of a plug-in's module or package, and of all that it imports but installed libraries."""
    own = name.replace(":", ".").partition(".")[0]
    libraries = *site.getsitepackages(), site.getusersitepackages()
    pending, seen, files = [own], {*OURS, *sys.stdlib_module_names}, set()
    while pending:
        if (module := pending.pop()) in seen:
            continue
        seen.add(module)
        if module == own or not str(next(files_of(module), "")).startswith(libraries):
            files |= (more := set(files_of(module)))
            pending += [imported for file in more if file.suffix == ".py" for imported in imports_in(file)]
    return files


def files_of(module: str) -> Iterator[Path]:
    """Yields the code of a top-level module or package, without running it."""
    with suppress(ValueError):  # a module that was made in memory
        if found := find_spec(module):
            if found.has_location:
                yield Path(str(found.origin))
            for folder in found.submodule_search_locations or ():
                yield from (file for file in Path(folder).rglob("*") if file.suffix in (".py", ".so"))


def imports_in(file: Path) -> Iterator[str]:
    """Yields the top-level names that a file imports, even inside its functions."""
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]
