"""Checks how much RAM is found, on fake /proc and /sys trees."""

import pytest

from ntx_gds.io.host_memory import Ram, read_ram
from ntx_gds.sizes import GIB


def write_fake_root(root, cgroup, cgroup_files):
    """Writes the /proc and /sys of a machine with 128 GiB, of which 64 are available."""
    meminfo = f"MemTotal: {128 << 20} kB\nMemAvailable: {64 << 20} kB"
    files = {"proc/meminfo": meminfo, "proc/self/cgroup": cgroup}
    for name, text in cgroup_files.items():
        files[f"sys/fs/cgroup/{name}"] = text
    for name, text in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("cgroup", "files", "expected_gib"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/b/memory.current": 60 * GIB}, 64),
        (
            "0::/a/b",
            {"a/b/memory.max": 16 * GIB, "a/memory.max": "max", "a/memory.high": 8 * GIB},
            8,
        ),
        (
            "0::/",
            {
                "memory.max": 8 * GIB,
                "memory.current": 8 * GIB,
                "memory.stat": f"inactive_file {7 * GIB}",
            },
            7,
        ),
        (
            "4:cpu:/x\n5:memory:/gone",
            {"memory/memory.limit_in_bytes": 4 * GIB, "memory/memory.usage_in_bytes": GIB},
            3,
        ),
    ],
)
def test_ram_follows_the_tightest_cgroup(tmp_path, cgroup, files, expected_gib):
    write_fake_root(tmp_path, cgroup, files)
    assert read_ram(tmp_path).available == expected_gib * GIB


def test_a_cgroups_limit_is_the_total(tmp_path):
    write_fake_root(tmp_path, "0::/", {"memory.max": 40 * GIB, "memory.current": GIB})
    assert read_ram(tmp_path) == Ram(total=40 * GIB, available=39 * GIB)


def test_vram_that_linux_lists_as_a_numa_node_is_not_ram(tmp_path):
    write_fake_root(tmp_path, "0::/", {})
    for node, cpus, total_gib, free_gib in [(0, "0-71", 88, 20), (1, "", 40, 39), (2, "", 0, 0)]:
        folder = tmp_path / f"sys/devices/system/node/node{node}"
        folder.mkdir(parents=True)
        (folder / "cpulist").write_text(f"{cpus}\n")
        (folder / "meminfo").write_text(
            f"Node {node} MemTotal: {total_gib << 20} kB\n"
            f"Node {node} MemFree: {free_gib << 20} kB\n"
        )
    assert read_ram(tmp_path) == Ram(total=88 * GIB, available=25 * GIB)


@pytest.mark.parametrize(
    ("total_gib", "available_gib", "num_processes", "budget_gib"),
    [(16, 12, 1, 8), (60, 50, 1, 42), (60, 50, 4, 9), (4, 3, 1, 0)],
)
def test_the_automatic_budget(total_gib, available_gib, num_processes, budget_gib):
    ram = Ram(total_gib * GIB, available_gib * GIB)
    assert ram.automatic_budget(num_processes) == budget_gib * GIB
