"""Finds a model's config or GGUF headers without downloading its weights."""

import atexit
import shutil
import tempfile
import urllib.request
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.utils import build_hf_headers

from target.checkpoint.hub import cached, fetch_file, hub_id, list_files, locate_header, reaching
from target.checkpoint.hub_ids import HubId
from target.checkpoint.shards import MAX_HEADER, CutShort, read_file

FIRST_BYTES, TIMEOUT = 1 << 20, 60
SMALL_TENSOR = "rope_freqs.weight"  # the only one that opening a file reads


def locate_hollow(path: str, setting: str) -> Path:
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
        url = hub.hf_hub_url(id.repo, name, revision=id.revision)
        location = hub.get_hf_file_metadata(url).location
        request = urllib.request.Request(location, headers={"Range": f"bytes={start}-{stop - 1}"})
        for header, value in build_hf_headers().items() if location == url else ():  # the token is for the hub alone
            request.add_unredirected_header(header, value)
        with urllib.request.urlopen(request, timeout=TIMEOUT) as response:
            skipped = 0 if response.status == 206 else start  # a server may send the whole file
            if skipped > MAX_HEADER or len(data := response.read(skipped + stop - start)[skipped:]) < stop - start:
                raise OSError("the server did not send the bytes that were asked for")
            return data
