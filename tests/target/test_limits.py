"""The limits that cgroups of both versions set, read from trees that are laid out as Linux has them."""

import math

import pytest
import torch

from spec import Engine, UserError
from spec.cli.torchrun import threads_of_rank
from target.kernels.select import select_kernels
from target.machine import limits
from target.machine.placement import Hardware
from tests.support import PAIR

GIB = 1 << 30
UNLIMITED = 9223372036854771712  # as version 1 writes it
V2 = "29 23 0:26 {root} {top} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "33 25 0:29 {root} {top}/cpuset rw - cgroup cgroup rw,cpuset\n"
    "34 25 0:30 {root} {top}/cpu,cpuacct rw shared:9 master:2 - cgroup cgroup rw,cpu,cpuacct\n"
    "35 25 0:31 {root} {top}/memory rw - cgroup cgroup rw,memory\n"
    "36 25 0:32 / {top}/unified rw - cgroup2 cgroup2 rw\n"
)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Has 64 GiB, and 16 CPUs, two to a core. Call it with the cgroups' files."""

    def lay_out(mounts="", own="", files=None, root="/"):
        table = "22 1 8:1 / / rw - ext4  rw\n" + mounts.format(root=root, top=tmp_path / "cgroup")
        files = {f"cgroup/{name}": text for name, text in (files or {}).items()}
        files |= {f"cpus/cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)}
        for name, text in (files | {"self/mountinfo": table.strip(), "self/cgroup": own}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n" if text else "")

    monkeypatch.setattr(limits, "PROCESS", tmp_path / "self")
    (tmp_path / "meminfo").write_text(f"MemTotal: {64 << 20} kB\nMemAvailable: {60 << 20} kB\nHugePages_Total: 0\n")
    monkeypatch.setattr(limits, "MEMORY", tmp_path / "meminfo")
    monkeypatch.setattr("os.sysconf", {"SC_PAGE_SIZE": 4096, "SC_PHYS_PAGES": 64 * GIB // 4096}.get)
    monkeypatch.setattr(limits, "CPUS", tmp_path / "cpus")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    return lay_out


def found():
    return limits.cpu_quota(), Hardware().memory / GIB, limits.free_host_memory() / GIB


def test_with_no_cgroups_nothing_is_limited(machine):
    assert found() == (math.inf, 64, 60) and limits.default_threads() == 8


@pytest.mark.parametrize("quota, threads", [("max", 8), ("250000", 2), ("50000", 1), ("3200000", 8)])
def test_a_containers_quota_limits_the_threads(machine, quota, threads):
    machine(V2, "0::/", {"cpu.max": f"{quota} 100000", "memory.max": "max"})
    assert select_kernels().threads == threads and select_kernels(threads=3).threads == 3


@pytest.mark.parametrize("name", ["max", "high"])
def test_version_2_limits_above_the_processs_own_group(machine, name):
    files = {"job/cpu.max": "300000 50000", "job/step/cpu.max": "800000 100000", "job/step/task/cpu.max": "max 100000"}
    files |= {f"job/memory.{name}": 8 * GIB, "job/memory.current": 7 * GIB, "job/step/task/memory.max": 12 * GIB}
    files |= {"job/memory.stat": f"anon 1\nactive_file {GIB}\ninactive_file {3 * GIB}", "other/memory.max": GIB}
    machine(V2, "0::/job/step/task", files)
    assert found() == (6, 8, 5)


def test_a_load_meets_a_containers_limit_and_its_use(machine):
    machine(V2, "0::/", {"memory.high": GIB // 2})
    with pytest.raises(UserError, match="does not fit this machine"):
        Engine.load(PAIR / "target", None)
    machine(V2, "0::/", {"memory.high": 8 * GIB, "memory.current": 8 * GIB - 1000})
    with pytest.raises(UserError, match=r"0\.0 MiB is free"):
        Engine.load(PAIR / "target", None)


def test_version_1_under_slurm(machine):
    job = "slurm/uid_1/job_7"
    files = {f"memory/{job}/memory.limit_in_bytes": 4 * GIB, f"memory/{job}/step_0/memory.limit_in_bytes": UNLIMITED}
    files |= {f"memory/{job}/memory.usage_in_bytes": 3 * GIB}
    files |= {f"memory/{job}/memory.stat": f"inactive_file 0\ntotal_inactive_file {2 * GIB}"}
    files |= {"cpu,cpuacct/cpu.cfs_quota_us": -1, "cpu,cpuacct/cpu.cfs_period_us": 100000}
    machine(V1, f"5:memory:/{job}/step_0\n3:cpu,cpuacct:/\n2:cpuset:/{job}\n0::/", files)
    assert found() == (math.inf, 4, 3)


def test_version_1_in_a_container_that_sees_only_its_own_group(machine):
    files = {"cpu,cpuacct/cpu.cfs_quota_us": 150000, "cpu,cpuacct/cpu.cfs_period_us": 100000}
    files |= {"memory/memory.limit_in_bytes": UNLIMITED, "memory/memory.stat": f"hierarchical_memory_limit {2 * GIB}"}
    machine(V1, "5:memory:/docker/a:b\n3:cpu,cpuacct:/docker/a:b", files, root="/docker/a:b")
    assert found() == (1.5, 2, 2)


def test_ranks_share_out_the_cores(machine, monkeypatch):
    def threads(*others):
        class Group:
            def gather(self, own):
                return [own, *([host or own[0], list(cpus)] for host, cpus in others)]

        return threads_of_rank(Group())

    beside, elsewhere, pinned = (None, range(16)), ("another machine", range(16)), (None, range(16, 32))
    machine(V2, "0::/")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    assert [threads(beside), threads(beside, beside, elsewhere), threads(*[beside] * 9)] == [4, 2, 1]
    assert threads(pinned) == 8
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    assert threads(beside) == 8
    monkeypatch.delenv("OMP_NUM_THREADS")
    machine(V2, "0::/", {"cpu.max": "600000 100000"})
    assert threads(beside) == threads(pinned) == 3
