"""The text files that lookup.corpus names."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from spec.prompts.contents import text_of
from target.base.errors import UserError
from target.base.files import read_bytes

MOST_BYTES, MOST_FILES = 16 << 20, 50_000
LARGEST_FOUND = 1 << 20  # a larger file in a folder is taken for data
REMEDY = "Name fewer files."


def visible_files(folder: Path) -> Iterator[Path]:
    """Hidden names and links are left out, as they may lead to secrets."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from (f for f in files if f.is_file() and not f.is_symlink() and f.stat().st_size <= LARGEST_FOUND)


def corpus_files(paths: Sequence[str]) -> dict[Path, bool]:
    """Returns each file, and whether it was named itself."""
    found, size = dict[Path, bool](), 0
    for path in (Path(name).expanduser() for name in paths):
        if not (path.is_dir() or path.is_file()):
            raise UserError(f"lookup.corpus names {path}, which is no file or folder. Check the path.")
        for file in visible_files(path) if path.is_dir() else [path]:
            size += file.stat().st_size * (file not in found)
            found[file] = found.get(file) or file is path
            if size > MOST_BYTES or len(found) > MOST_FILES:
                raise UserError(f"lookup.corpus has over {MOST_BYTES >> 20} MiB or {MOST_FILES:,} files. {REMEDY}")
    return found


def read_corpus(paths: Sequence[str]) -> tuple[str, ...]:
    """A file that was named must be text. In a folder, any other is passed over."""
    texts = []
    for file, named in corpus_files(paths).items():
        with suppress(*() if named else [UserError]):
            texts.append(text_of(read_bytes(file, MOST_BYTES), file, not named, "lookup.corpus"))
    if paths and not any(texts):
        raise UserError("lookup.corpus holds no text. Name text files, or folders of them.")
    return tuple(filter(None, texts))
