"""The names of a split GGUF model's files."""

import re

SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.IGNORECASE)


def shard_names(name: str) -> list[str]:
    """Returns the file names of all the shards, given the name of any one."""
    if not (match := SHARD.fullmatch(name)) or not 1 <= int(match[2]) <= int(match[3]):
        return [name]
    return [f"{name[: match.start(2)]}{n:05}{name[match.end(2) :]}" for n in range(1, int(match[3]) + 1)]
