"""Turns a path or a hub id into a folder of safetensors or a GGUF file on disk."""

import glob
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, LocalEntryNotFoundError, RevisionNotFoundError

from target.base.errors import UserError
from target.base.files import check_space, read_json
from target.checkpoint.config import Config
from target.checkpoint.hf import INDEX, WEIGHTS, some, weight_files
from target.checkpoint.hub_ids import (
    MASK_EMBEDDING,
    PICKLES,
    TEMPLATE_FILES,
    TOKENIZER_FILES,
    HubId,
    check_found,
    gigabytes,
    hub_id,
    pickled,
)
from target.checkpoint.nested import text_config
from target.checkpoint.shard_names import shard_names

log = logging.getLogger(__name__)

FREE_BYTES = 2_000_000_000  # anything larger needs download=true

Check = Callable[[Config], object]


class Unreachable(UserError):
    """The hub did not answer."""


def locate(path: str, setting: str, download: bool | None = None, size: int = 0, check: Check | None = None) -> Path:
    """Returns the local path, downloading if needed. A `download` of None means that the caller has no such setting.

    `size` is the download's bytes, if known without the hub. `check` sees config.json before any weights are fetched.
    """
    if not (id := hub_id(path)):
        return on_disk(path, setting)
    if not (found := cached(path, setting)):
        try:
            found = fetch(id, setting, download, size, check)
        except Unreachable:
            if not (found := cached_gguf(id, setting)):
                raise
    elif setting == "target.path" and found.is_dir():
        try:
            fetch_tokenizer(id._replace(revision=commit_of(found)), setting, found)
        except UserError as error:
            log.warning("The cached %s lacks files of its tokenizer. %s", id, error)
    log.info("%s is at commit %s.", id._replace(revision=None), commit_of(found))
    return found


def locate_header(path: str, setting: str, download: bool | None = None) -> Path:
    """Finds a config.json or a GGUF file, with no need for weights. For a hub model it fetches only the config."""
    local = Path(path).expanduser()
    if local.is_dir():
        return found if (found := gguf_in(local, setting)) != local else local / "config.json"
    if local.is_file() and local.suffix.lower() == ".json":
        return local
    if (id := hub_id(path)) and not id.names_gguf:
        with reaching(id, setting):
            if config := fetch_file(id, "config.json"):
                return config
    return locate(path, setting, download)


def locate_tokenizer(path: str, setting: str, download: bool) -> Path:
    """Finds a folder with a model's tokenizer files, and fetches no weights unless they share a GGUF file with it."""
    if (id := hub_id(path)) and not id.names_gguf and not cached_gguf(id, setting):
        if known := in_cache(id, id.file("tokenizer_config.json")):  # so that an earlier download stays as it is
            id = id._replace(revision=commit_of(known))
        with reaching(id, setting):
            found = fetch_matching(id, TEMPLATE_FILES)
        if any(any(found.glob(pattern)) for pattern in TEMPLATE_FILES):
            return found
    return locate(path, setting, download)


def short_name(path: str) -> str:
    """Returns a hub model's id, in whatever form it was given, and any other path as it is."""
    return str(hub_id(path) or path)


def on_disk(path: str, setting: str) -> Path:
    local = Path(path).expanduser()
    if local.is_dir():
        whole = (local / "config.json").exists() and any(local.glob("*.safetensors"))
        if any(local.glob(PICKLES)) and not [*local.glob("*.safetensors"), *local.glob("*.gguf")]:
            raise pickled(f"{setting}={path}")
        return local if whole else gguf_in(local, setting)
    check_found(path, setting)
    with local.open("rb") as file:
        if local.suffix.lower() == ".gguf" or file.read(4) == b"GGUF":
            return local
    raise UserError(f"{setting}={path} is not a GGUF file. For safetensors, give the folder that holds them.")


def gguf_in(folder: Path, setting: str) -> Path:
    """Returns the folder's one GGUF model, or else the folder, so that opening it reports the missing files."""
    models = sorted({shard_names(file.name)[0] for file in folder.glob("*.gguf")})
    if len(models) > 1:
        raise UserError(f"{setting}={folder} holds several models: {some(models)}. Give one of them.")
    return folder / models[0] if models else folder


def commit_of(path: Path) -> str | None:
    """Returns the commit of a file or folder in the hub's cache, and None for any other."""
    snapshots = (part for part in (path, *path.parents) if part.parent.match("models--*/snapshots"))
    return next((part.name for part in snapshots), None)


def in_cache(id: HubId, name: str) -> Path | None:
    found = hub.try_to_load_from_cache(id.repo, name, revision=id.revision)
    return Path(found) if isinstance(found, str) else None


def cached(path: str, setting: str = "drafter.path") -> Path | None:
    """Returns an earlier download if it finished, without using the network."""
    if not (id := HubId.parse(path)):
        return None
    if id.names_gguf:
        return cached_gguf(id, setting, exact=True)
    if not (config := in_cache(id, id.file("config.json"))):
        return None
    files = weight_files(config.with_name(INDEX), config.with_name(WEIGHTS).exists())
    return config.parent if all((config.parent / file).exists() for file in files) else None


def cached_gguf(id: HubId, setting: str, exact: bool = False) -> Path | None:
    """Returns the one finished GGUF download that fits the id. An `exact` one could not lose to a file on the hub."""
    try:
        folder = Path(hub.snapshot_download(id.repo, revision=id.revision, local_files_only=True, allow_patterns=[]))
    except (LocalEntryNotFoundError, ValueError):
        return None
    files = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
    models = id.ggufs(files, drafter := setting == "drafter.path")
    if len(models) != 1 or not set(shard_names(models[0])) <= set(files):
        return None
    return None if exact and not id.surely_means(models[0], drafter) else folder / models[0]


def fetch_file(id: HubId, name: str) -> Path | None:
    """Returns a small file of the id's folder, or None if there is none. The hub's cache remembers either answer."""
    if (known := hub.try_to_load_from_cache(id.repo, id.file(name), revision=id.revision)) is not None:
        return Path(known) if isinstance(known, str) else None
    try:
        return Path(hub.hf_hub_download(id.repo, id.file(name), revision=id.revision))
    except LocalEntryNotFoundError:
        raise
    except EntryNotFoundError:
        return None


def fetch_matching(id: HubId, names: list[str], offline: bool = False) -> Path:
    """Fetches the files of the id's folder that fit these patterns, and returns that folder."""
    patterns = id.patterns(names)
    snapshot = hub.snapshot_download(id.repo, revision=id.revision, allow_patterns=patterns, local_files_only=offline)
    return Path(snapshot, id.inner)


def fetch_tokenizer(id: HubId, setting: str, folder: Path) -> None:
    """Completes a download that has only some of the tokenizer's files, as other programs leave them."""
    if (folder / "tokenizer.json").exists() and (folder / "tokenizer_config.json").exists():
        with suppress(LocalEntryNotFoundError):  # which the client raises if its listing of the commit names more
            fetch_matching(id, TOKENIZER_FILES, offline=True)
            return
    with reaching(id, setting):
        fetch_matching(id, TOKENIZER_FILES)


def list_files(id: HubId) -> dict[str, int]:
    from huggingface_hub.hf_api import RepoFile  # slow to import, and only for a download

    listed = hub.list_repo_tree(id.repo, revision=id.revision, recursive=True)
    return {file.path: file.size for file in listed if isinstance(file, RepoFile)}


def fetch(id: HubId, setting: str, download: bool | None, size: int, check: Check | None) -> Path:
    check_size(id, setting, download, size)
    with reaching(id, setting):
        sizes = list_files(id)
        needed = id.file("config.json") in sizes and (id.file(WEIGHTS) in sizes or id.file(INDEX) in sizes)
        folder = needed and not id.names_gguf and any(name.endswith(".safetensors") for name in sizes)
        config = fetch_file(id, "config.json") if folder else None
    if config and check:
        check(text_config(Config(read_json(config), config)))
    weights = listed_weights(id, setting, sizes) if config else id.choose_gguf(sizes, setting)
    if total := sum(sizes.get(name, 0) for name in weights if not in_cache(id, name)):
        check_size(id, setting, download, total)
        check_space(Path(constants.HF_HUB_CACHE), total, str(id), "Free some space, or set HF_HUB_CACHE.")
        log.info("Downloading %s (%s)", id, gigabytes(total))
    with reaching(id, setting):
        if config:  # the weights come last, so that `cached` never takes a half-finished download for a whole one
            fetch_matching(id, [*TOKENIZER_FILES, MASK_EMBEDDING])
        root = Path(hub.snapshot_download(id.repo, revision=id.revision, allow_patterns=[*map(glob.escape, weights)]))
    if not all((root / name).exists() for name in weights if name in sizes):
        raise Unreachable(f"The hub stopped answering while {id} was downloading. Run again, and it goes on.")
    return root / (id.inner if config else weights[0])


def listed_weights(id: HubId, setting: str, sizes: Mapping[str, int]) -> list[str]:
    """Returns the repository's files that loading will open."""
    with reaching(id, setting):
        index = fetch_file(id, INDEX) if id.file(INDEX) in sizes else None
    names = [*map(id.file, weight_files(index, id.file(WEIGHTS) in sizes) if index else [WEIGHTS])]
    if absent := [name for name in names if name not in sizes]:
        raise UserError(
            f"{setting}={id}: its {INDEX} names {some(absent)}, which the repository lacks. "
            "Use another upload, or another revision."
        )
    return names


def check_size(id: HubId, setting: str, download: bool | None, size: int) -> None:
    if size > FREE_BYTES and not download:
        remedy = "Fetch it, and" if download is None else "Add download=true to fetch it, or"
        raise UserError(
            f"{id} is larger than 2 GB: it takes {gigabytes(size)}. {remedy} set {setting} to a local copy."
        )


@contextmanager
def reaching(id: HubId, setting: str) -> Iterator[None]:
    """Turns what the hub's client raises into the cause and the remedy."""
    try:
        yield
    except GatedRepoError as error:
        raise UserError(
            f"{id.repo} is gated. Accept its licence{licence_of(id)} at {constants.ENDPOINT}/{id.repo}, "
            "and set HF_TOKEN to a token of that account."
        ) from error
    except RevisionNotFoundError as error:
        raise UserError(
            f"{setting}={id}: the repository has no revision '{id.revision}'. "
            f"Check it, or take the latest with {setting}={id._replace(revision=None)}"
        ) from error
    except Exception as error:  # the hub's client lets its HTTP library's errors through, and has changed library
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
            raise UserError(
                f"{setting}={id} is neither on disk nor a hub model open to you. Check the name, or set HF_TOKEN."
            ) from error
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise Unreachable(
            f"{id} is not on this machine, and downloading it failed: {reason}\n"
            f"The first run needs the network. Connect and run again, or set {setting} to a local copy."
        ) from error


def licence_of(id: HubId) -> str:
    """Returns the licence's name in brackets, if the hub gives it."""
    with suppress(Exception):  # as in `reaching`
        if (card := hub.model_info(id.repo).card_data) and (name := card.license_name or card.license):
            return f" ({name})"
    return ""
