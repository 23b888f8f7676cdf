"""Turns a path or a hub id into a folder of safetensors or a GGUF file on disk."""

import logging
import re
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, cast

import huggingface_hub as hub
from huggingface_hub.constants import HF_HUB_CACHE

from target.checkpoint.hf import INDEX, WEIGHTS, some
from target.checkpoint.shards import shard_names
from target.errors import UserError
from target.files import check_space, read_json

log = logging.getLogger(__name__)

FREE_BYTES = 2_000_000_000  # anything larger needs download=true
FILES = ["config.json", "generation_config.json", "tokenizer*.json", "chat_template.jinja", "model*.safetensors", INDEX]
# owner/name, then perhaps @revision, then perhaps a GGUF file in that repository
HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?<!\.gguf)(?:@(\w[\w.-]*))?(?:/(\w.*\.gguf))?")


def locate(path: str, setting: str, download: bool = False, size: int = 0) -> Path:
    """Returns the local path, downloading if needed. `size` is the download's bytes, if known without the hub."""
    local = Path(path).expanduser()
    if local.is_dir():
        return (
            local if (local / "config.json").exists() and any(local.glob("*.safetensors")) else gguf_in(local, setting)
        )
    if local.is_file():
        with local.open("rb") as file:
            if local.suffix.lower() == ".gguf" or file.read(4) == b"GGUF":
                return local
        raise UserError(f"{setting}={path} is not a GGUF file. For safetensors, give the folder that holds them.")
    if not HUB_ID.fullmatch(path) or (local.suffix == ".gguf" and Path(local.parts[0]).exists()):
        raise UserError(f"{setting}={path} does not exist. Give a folder, a GGUF file, or a hub id such as owner/name.")
    return cached(path) or fetch(path, setting, download, size)


def locate_header(path: str, setting: str) -> Path:
    """Finds a config.json or a GGUF file, with no need for weights. For a hub model it fetches only the config."""
    local = Path(path).expanduser()
    if local.is_dir() and (found := gguf_in(local, setting)) != local:
        return found
    if local.is_dir() or (local.is_file() and local.suffix.lower() == ".json"):
        return local / "config.json" if local.is_dir() else local
    if local.exists() or not HUB_ID.fullmatch(path) or local.suffix == ".gguf":
        return locate(path, setting)
    repo, revision, _ = parse(path)
    known = hub.try_to_load_from_cache(repo, "config.json", **revision)
    try:
        return Path(known if isinstance(known, str) else hub.hf_hub_download(repo, "config.json", **revision))
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise UserError(f"{setting}={path} is not on disk, and the hub gave no config.json. Check the name.") from error


def gguf_in(folder: Path, setting: str) -> Path:
    """Returns the folder's one GGUF model, or else the folder, so that opening it reports the missing files."""
    models = sorted({shard_names(file.name)[0] for file in folder.glob("*.gguf")})
    if len(models) > 1:
        raise UserError(f"{setting}={folder} holds several models: {some(models)}. Give one of them.")
    return folder / models[0] if models else folder


def parse(path: str) -> tuple[str, dict[str, Any], list[str]]:
    """Splits a hub id into the repository, the revision as keyword arguments, and any GGUF file's shard names."""
    repo, revision, file = cast(re.Match[str], HUB_ID.fullmatch(path)).groups()
    return repo, {"revision": revision} if revision else {}, shard_names(file) if file else []


def cached(path: str) -> Path | None:
    """Returns an earlier download if it finished, without using the network."""
    repo, revision, shards = parse(path)
    found = [hub.try_to_load_from_cache(repo, name, **revision) for name in shards or ["config.json"]]
    if not all(isinstance(file, str) for file in found):
        return None
    if shards:
        return Path(str(found[0]))
    folder = Path(str(found[0])).parent
    files = read_json(folder / INDEX).get("weight_map", {}).values() if (folder / INDEX).exists() else [WEIGHTS]
    return folder if all((folder / file).exists() for file in files) else None


def fetch(path: str, setting: str, download: bool, size: int) -> Path:
    repo, revision, shards = parse(path)
    large = UserError(f"{path} is larger than 2 GB. Add download=true to fetch it, or set {setting} to a local copy.")
    if size > FREE_BYTES and not download:
        raise large
    try:
        listed = shards or hub.list_repo_files(repo, **revision)
        names = shards or [name for name in listed if any(fnmatch(name, pattern) for pattern in FILES)]
        weights, total = [name for name in names if name.endswith((".safetensors", ".gguf"))], 0
        if not weights and (files := [name for name in listed if name.endswith(".gguf")]):
            raise UserError(f"{path} holds GGUF files. Name one, as in {setting}={path}/{files[0]}")
        for name in weights:
            if not isinstance(hub.try_to_load_from_cache(repo, name, **revision), str):
                total += hub.get_hf_file_metadata(hub.hf_hub_url(repo, name, **revision)).size or 0
            if total > FREE_BYTES and not download:
                raise large
        check_space(Path(HF_HUB_CACHE), total, path, "Free some space, or set HF_HUB_CACHE.")
        log.info("Downloading %s", path)
        # The weights come last, so that `cached` never takes a half-finished download for a whole one.
        if others := [name for name in names if name not in weights]:
            hub.snapshot_download(repo, allow_patterns=others, **revision)
        return Path(hub.snapshot_download(repo, allow_patterns=names, **revision), *shards[:1])
    except UserError:
        raise
    except Exception as error:  # the hub's client lets its HTTP library's errors through, and has changed library
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
            raise UserError(
                f"{setting}={path} is neither on disk nor a hub model open to you. Check the name, or set HF_TOKEN."
            ) from error
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(
            f"{path} is not on this machine, and downloading it failed: {reason}\n"
            f"The first run needs the network. Connect and run again, or set {setting} to a local copy."
        ) from error
