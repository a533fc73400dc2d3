"""Core and memory limits, read from made-up /proc and /sys trees."""

import math

import pytest

import graphc as gx
from graphc.runtime import cgroups, cores, memory

V2 = "30 23 0:26 {top} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "31 25 0:27 {top} /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n"
    "32 25 0:28 {top} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
    "33 25 0:29 {top} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n"
)


def limits(root, membership, mounts, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership, "proc/self/mountinfo": mounts}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return cgroups.cpu_limit(root), cgroups.memory_limit(root)


def test_version_2_takes_the_tightest_of_the_group_and_its_ancestors(tmp_path):
    files = {
        "job/cpu.max": "150000 100000",
        "job/memory.max": 9000,
        "job/step/cpu.max": "max 100000",
        "job/step/memory.max": "max",
        "job/step/task/cpu.max": "200000 50000",
        "job/step/task/memory.max": 7000,
        "job/other/memory.max": 1,
    }
    assert limits(tmp_path, "0::/job/step/task", V2.format(top="/"), files) == (1.5, 7000)


def test_version_1_has_a_group_for_each_controller(tmp_path):
    files = {
        "cpu,cpuacct/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
        "cpu,cpuacct/a/cpu.cfs_quota_us": 300000,
        "cpu,cpuacct/a/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": 9223372036854771712,
        "memory/slurm/memory.limit_in_bytes": 5000,
        "memory/a/memory.limit_in_bytes": 1,
    }
    membership = "5:cpuset:/c\n4:memory:/slurm/job:1\n3:cpu,cpuacct:/a/b\n0::/"
    assert limits(tmp_path, membership, V1.format(top="/"), files) == (3, 5000)


@pytest.mark.parametrize(
    ("own", "top", "expected"),
    [
        ("/docker/abc", "/docker/abc", 8000),
        ("/docker/abc/inner", "/docker/abc", 4000),
        ("/my pod/inner", r"/my\040pod", 4000),
        ("/host/path", "/", 8000),
        ("/elsewhere", "/docker/abc", 8000),
        ("/../outside", "/", 8000),
    ],
)
def test_a_container_sees_only_part_of_the_hierarchy(tmp_path, own, top, expected):
    files = {"memory.max": 8000, "inner/memory.max": 4000, "../outside/memory.max": 1}
    assert limits(tmp_path, f"0::{own}", V2.format(top=top), files) == (math.inf, expected)


def test_a_hierarchy_may_be_mounted_anywhere(tmp_path):
    mounts = V2.format(top="/").replace("cgroup rw", "cgroup/unified rw")
    assert limits(tmp_path, "0::/a", mounts, {"unified/a/cpu.max": "50000 100000"}) == (0.5, math.inf)


def test_without_cgroups_there_is_no_limit(tmp_path):
    assert cgroups.cpu_limit(tmp_path) == cgroups.memory_limit(tmp_path) == math.inf


def test_the_limits_bound_threads_and_calls(monkeypatch):
    monkeypatch.setattr(cgroups, "cpu_limit", lambda: 0.5)
    monkeypatch.setattr(cgroups, "memory_limit", lambda: 2**29)
    monkeypatch.setattr(memory, "_machine_limit", memory._machine_limit.__wrapped__)
    assert cores.count() == 1
    with pytest.raises(gx.GraphcError, match=r"allows 0\.5 GiB"):
        memory.require_memory(2**30)
