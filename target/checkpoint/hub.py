"""Turns a folder name or a hub id into a folder on disk."""

import logging
import re
from fnmatch import fnmatch
from itertools import accumulate
from pathlib import Path

import huggingface_hub as hub

from target.checkpoint.hf import INDEX, WEIGHTS
from target.errors import UserError
from target.files import read_json

log = logging.getLogger(__name__)

FREE_BYTES = 2_000_000_000  # anything larger needs download=true
FILES = ["config.json", "generation_config.json", "tokenizer*.json", "chat_template.jinja", "model*.safetensors", INDEX]


def locate(path: str, setting: str, download: bool = False, size: int = 0) -> Path:
    """`size` is the download's, in bytes, where that is known without asking the hub."""
    local = Path(path).expanduser()
    if local.suffix == ".gguf":
        raise UserError(f"{setting}={path}: GGUF files are not supported. Give a folder of safetensors or a hub id.")
    if local.is_dir():
        return local
    if local.exists():
        raise UserError(f"{setting}={path} is a file. Give the folder that holds config.json and the weights.")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path):
        raise UserError(f"{setting}={path} does not exist. Give a checkpoint folder, or a hub id such as owner/name.")
    return cached(path) or fetch(path, setting, download, size)


def cached(repo: str) -> Path | None:
    """An earlier download, if it finished. Using it needs no network."""
    config = hub.try_to_load_from_cache(repo, "config.json")
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    files = read_json(folder / INDEX).get("weight_map", {}).values() if (folder / INDEX).exists() else [WEIGHTS]
    return folder if all((folder / file).exists() for file in files) else None


def fetch(repo: str, setting: str, download: bool, size: int) -> Path:
    large = UserError(f"{repo} is larger than 2 GB. Add download=true to fetch it, or set {setting} to a local copy.")
    if size > FREE_BYTES and not download:
        raise large
    try:
        names = [name for name in hub.list_repo_files(repo) if any(fnmatch(name, pattern) for pattern in FILES)]
        weights = [name for name in names if name.endswith(".safetensors")]
        sizes = (hub.get_hf_file_metadata(hub.hf_hub_url(repo, name)).size or 0 for name in weights)
        if not download and any(total > FREE_BYTES for total in accumulate(sizes)):
            raise large
        log.info("Downloading %s", repo)
        # The weights come last, so that `cached` never takes a half-finished download for a whole one.
        hub.snapshot_download(repo, allow_patterns=[name for name in names if name not in weights])
        return Path(hub.snapshot_download(repo, allow_patterns=names))
    except UserError:
        raise
    except Exception as error:  # the hub's client lets its HTTP library's errors through, and has changed library
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
            raise UserError(
                f"{setting}={repo} is neither a folder nor a hub model open to you. Check the name, or set HF_TOKEN."
            ) from error
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(
            f"{repo} is not on this machine, and downloading it failed: {reason}\n"
            f"The first run needs the network. Connect and run again, or set {setting} to a local copy."
        ) from error
