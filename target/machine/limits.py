"""The cores and memory that this process may use, under its affinity and the cgroups of Docker, Slurm or systemd."""

import math
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

PROCESS, CPUS, MEMORY = Path("/proc/self"), Path("/sys/devices/system/cpu"), Path("/proc/meminfo")


def text_of(path: Path) -> str:
    """Returns the file's text, or none where this system, or this version of cgroups, lacks it."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def number_in(path: Path) -> float:
    """Returns the first word of the file as a count. Any other word, such as `max` or -1, means no limit."""
    word, *_ = text_of(path).split() or [""]
    return int(word) if word.isdecimal() else math.inf


def cgroups(controller: str) -> Iterator[Path]:
    """Yields the folder of this process's cgroup and of each one above it, as all their limits apply."""
    own: dict[str, Path] = {}  # by controller; version 2 names none
    for line in text_of(PROCESS / "cgroup").splitlines():
        _, names, group = line.split(":", 2)
        own |= dict.fromkeys(names.split(","), Path(group))
    for line in text_of(PROCESS / "mountinfo").splitlines():
        _, _, _, root, mount, *_, kind, _, options = line.split(" ")
        if kind != "cgroup2" and not (kind == "cgroup" and controller in options.split(",")):
            continue
        path = own.get("" if kind == "cgroup2" else controller)
        if path and path.is_relative_to(root):  # a container mounts only its own part of the tree
            inner = path.relative_to(root)
            yield from (Path(mount, folder) for folder in (inner, *inner.parents))


def cpu_quota() -> float:
    """Returns how many cores' worth of time this process's cgroups allow."""
    quotas = [math.inf]
    for folder in cgroups("cpu"):
        words = text_of(folder / "cpu.max").split()
        words = words or [text_of(folder / f"cpu.cfs_{name}_us").strip() for name in ("quota", "period")]
        if words[0].isdecimal():
            quotas.append(int(words[0]) / int(words[1]))
    return min(quotas)


def memory_of(folder: Path) -> tuple[float, float]:
    """Returns a cgroup's limit, and how much of that is free. Cached files count as free, as they give way."""
    stats = {key: int(value) for key, value in map(str.split, text_of(folder / "memory.stat").splitlines())}
    limits = [number_in(folder / f"memory.{name}") for name in ("max", "high", "limit_in_bytes")]
    limit = min(*limits, stats.get("hierarchical_memory_limit", math.inf))
    used = min(number_in(folder / f"memory.{name}") for name in ("current", "usage_in_bytes"))
    cached = sum(stats.get(f"total_{key}", stats.get(key, 0)) for key in ("active_file", "inactive_file"))
    return limit, limit if used == math.inf else max(limit - max(used - cached, 0), 0)


def host_memory() -> int:
    """Returns this computer's memory, or a cgroup's limit if that is lower."""
    size = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return int(min([size, *(memory_of(folder)[0] for folder in cgroups("memory"))]))


def free_host_memory() -> int:
    """Returns the bytes that this process could take now without swapping. Off Linux, that is taken to be all."""
    sizes = dict(line.split()[:2] for line in text_of(MEMORY).splitlines())
    size = int(sizes["MemAvailable:"]) << 10 if sizes else host_memory()
    return int(min([size, *(memory_of(folder)[1] for folder in cgroups("memory"))]))


def mapped_on_huge_pages() -> int:
    """Returns the bytes of files that this process has mapped on huge pages, which only some file systems give."""
    found = re.search(r"FilePmdMapped:\s*(\d+)", text_of(PROCESS / "smaps_rollup"))
    return int(found[1]) << 10 if found else 0


def allowed_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else list(range(os.cpu_count() or 1))


def usable_cpus() -> int:
    """Returns how many threads can be busy at once. A quota is rounded down, as a spinning thread would use it up."""
    return max(1, int(min(len(allowed_cpus()), cpu_quota())))


def default_threads() -> int:
    import torch  # which describing a machine does not need

    return min(torch.get_num_threads(), usable_cpus())


def launched() -> bool:
    """Returns whether this process is one of several that torchrun has started."""
    return {"RANK", "MASTER_ADDR"} <= set(os.environ) and int(os.environ.get("WORLD_SIZE", 1)) > 1


def share_of_cores(neighbours: list[list[int]]) -> int:
    """Returns this process's threads, given the allowed CPUs of each rank on this machine, itself included."""
    own = set(allowed_cpus())
    cores = {text_of(CPUS / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in own}
    sharers = sum(not own.isdisjoint(cpus) for cpus in neighbours)
    return max(1, int(min(len(cores) / sharers, cpu_quota() / len(neighbours))))
