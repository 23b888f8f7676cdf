"""The drafters that another engine could use for the user's model."""

import json
from contextlib import suppress
from pathlib import Path

from experiments.llama_cpp import PeerDrafter
from experiments.tune.command import Command
from experiments.tune.engines import Method
from spec.cli.settings import Settings
from spec.loading.options import TargetSettings
from spec.loading.resolve import recognised
from target.base.errors import UserError
from target.base.files import read_json
from target.checkpoint.config import Config
from target.checkpoint.hub import cached, locate_header
from target.checkpoint.hub_ids import hub_id

DEEPEST = {"model": 6, "mtp": 5, "eagle3": 6, "dflash": 7, "dflash2": 7, "dspark": 7}
MTP_KEYS = "num_nextn_predict_layers", "mtp_num_hidden_layers"


def method(kind: str, path: str | None = None, block: int | None = None) -> Method:
    name = {"model": "a small model", "mtp": "MTP", "eagle3": "EAGLE-3"}.get(kind, kind[:2].upper() + kind[2:])
    deepest = max(min(DEEPEST[kind], block or DEEPEST[kind]), 1)
    return Method(f"{name} ({Path(path).name})" if path else name, kind, deepest, path)


def config_of(path: str, setting: str, download: bool) -> Config:
    file = locate_header(path, setting, download)
    if file.suffix != ".json":
        raise UserError(f"{setting} has {path}, but this server takes a folder or a hub id. Name one of those.")
    return Config(read_json(file), file)


def named(entry: str, command: Command, download: bool, setting: str = "tune.drafters") -> Method:
    """An entry is `mtp`, a path, or kind:path. llama-server takes GGUF files, and the others folders and hub ids."""
    kind, colon, path = entry.partition(":")
    if entry == "mtp":
        return method("mtp")
    kind, path = (kind, path) if colon and kind in DEEPEST else ("", entry)
    path = path if hub_id(path) and not command.dialect.llama_cpp else str(Path(path).expanduser())
    if command.dialect.llama_cpp:
        if not Path(path).is_file() or Path(path).suffix.lower() != ".gguf":
            raise UserError(f"{setting} has {path}, which is not a .gguf file. Name one that llama.cpp can draft with.")
        stored = PeerDrafter.read(Path(path), Path(command.model or ""), 1).kind.removeprefix("draft-")
        return method(kind or stored.replace("simple", "model"), path)
    values = config_of(path, setting, download).values
    stated = json.dumps([values.get(key) for key in ("architectures", "speculators_model_type")]).lower()
    kind = kind or next((name for name in ("dspark", "dflash", "eagle3") if name in stated), "model")
    block = values.get("block_size")
    return method(kind, path, block - (kind != "dspark") if isinstance(block, int) else None)


def in_the_command(command: Command) -> str | None:
    """Returns the drafter that the user's own flags name."""
    for value in command.values(command.dialect.speculation):
        with suppress(ValueError, TypeError, KeyError):
            return str(json.loads(value)["model"])
    return next(reversed(command.values(command.dialect.drafter)), None)


def of_the_model(command: Command, download: bool) -> list[Method]:
    """Returns the model's MTP layer and its preset's drafters, as far as its files here tell. Nothing is fetched."""
    model, found = command.model or "", list[Method]()
    with suppress(UserError):
        if command.dialect.llama_cpp:
            own = Path(model).is_file() and PeerDrafter.read(Path(model), Path(model), 1).kind == "draft-mtp"
            return [method("mtp")] if own else []
        if not (model and (download or Path(model).exists() or cached(model))):
            return []
        config = config_of(model, "tune.command", download)
        inner = config.values.get("text_config")
        if any((inner if isinstance(inner, dict) else {}).get(key) or config.values.get(key) for key in MTP_KEYS):
            found.append(method("mtp"))
        preset = recognised(TargetSettings(path=model), config).preset
        published = (path for path in (preset.drafter, preset.small_model) if path and hub_id(path))
        found += [named(path, command, download) for path in published if download or cached(path)]
    return found


def methods_for(command: Command, settings: Settings) -> list[Method]:
    """`command` is as the user gave it. A drafter that they name must exist."""
    entries = (entry for entry in settings.tune.drafters if entry != "ngram")
    found = [named(entry, command, settings.download) for entry in entries]
    if own := in_the_command(command):
        found.append(named(own, command, settings.download, "tune.command"))
    distinct = {(one.kind, one.path): one for one in [*of_the_model(command, settings.download), *found]}
    labels = [one.label for one in distinct.values()]
    told = [
        one._replace(label=f"{one.kind}:{one.path}") if labels.count(one.label) > 1 else one
        for one in distinct.values()
    ]
    return [*command.dialect.lookups, *told]
