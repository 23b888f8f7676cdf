"""Finds a model's config or GGUF headers without downloading its weights."""

import atexit
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub

from target.checkpoint.hub import cached, fetch_file, list_files, locate_header, reaching
from target.checkpoint.hub_ids import HubId, hub_id
from target.checkpoint.shards import MAX_HEADER, CutShort, read_file

FIRST_BYTES = 1 << 20
SMALL_TENSOR = "rope_freqs.weight"  # the only one that opening a file reads


def locate_headers(path: str, setting: str) -> Path:
    """Returns a config.json or a GGUF file. For GGUF on the hub, that is a temporary copy whose weights are holes."""
    if not (id := hub_id(path)):
        return locate_header(path, setting)
    if found := cached(path, setting):
        return found / "config.json" if found.is_dir() else found
    with reaching(id, setting):
        if not id.names_gguf and (config := fetch_file(id, "config.json")):
            return config
        sizes = list_files(id)
    names, folder = id.choose_gguf(sizes, setting), Path(tempfile.mkdtemp(prefix="spec-headers-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for name in names:
        copy_header(id, name, sizes.get(name, 0), folder / Path(name).name, setting)
    return folder / Path(names[0]).name


def optional_file(id: HubId, name: str) -> Path | None:
    """Returns a small file, if the repository has it and the hub answers."""
    with suppress(Exception):  # as in `reaching`
        return fetch_file(id, name)
    return None


def copy_header(id: HubId, name: str, size: int, copy: Path, setting: str) -> None:
    """A header does not give its length, so this fetches more until it can be read."""
    with copy.open("wb", buffering=0) as file:
        while True:
            stop = min(max(FIRST_BYTES, 4 * (start := file.tell())), size, MAX_HEADER)
            file.write(read_range(id, name, start, stop, setting))
            try:
                weights = read_file(copy, whole=False).weights
                break
            except CutShort:
                if stop == min(size, MAX_HEADER):
                    raise
        file.truncate(size)
        if small := weights.get(SMALL_TENSOR):
            file.seek(small.offset)
            file.write(read_range(id, name, small.offset, small.offset + min(small.size, FIRST_BYTES), setting))


def read_range(id: HubId, name: str, start: int, stop: int, setting: str) -> bytes:
    with reaching(id, setting):
        files = hub.HfFileSystem(skip_instance_cache=True)
        data: bytes = files.cat_file(f"{id.repo}/{name}", start, stop, revision=id.revision, cache_type="none")
        if len(data) != stop - start:
            raise OSError("the server did not send the bytes that were asked for")
        return data
