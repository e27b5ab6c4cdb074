from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntx_gds.backend.host import available_ram
from ntx_gds.errors import NtxError
from ntx_gds.sizes import GIB, MIB, parse_size, round_up
from ntx_gds.weights.placement import least_vram, place


def footprint(nbytes):
    return round_up(nbytes, 16)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(st.integers(1, 900), min_size=1, max_size=40),
    st.integers(0, 500),
    st.integers(0, 9000),
    st.integers(0, 9000),
)
def test_any_placement_keeps_its_budgets(sizes, fixed, more, ram):
    vram = least_vram(sizes, fixed, ram, footprint) + more
    placement = place(sizes, fixed, vram, ram, footprint)
    assert placement.device_bytes <= vram and placement.bytes_in["ram"] <= ram
    assert sum(placement.bytes_in.values()) == sum(sizes) + fixed
    assert all(
        tier == "vram" or size <= placement.slot_bytes[tier] for size, tier in zip(sizes, placement.tiers, strict=True)
    )
    assert (set(placement.tiers) == {"vram"}) == (footprint(sum(sizes) + fixed) <= vram)


def test_a_70b_fills_both_budgets_and_interleaves_its_tiers():
    sizes = [size * MIB for layer in range(80) for size in (83, 436 if layer % 2 else 378)]
    placement = place(sizes, 822 * MIB, 21 * GIB, 6 * GIB, footprint)
    assert 21 * GIB - placement.device_bytes < 170 * MIB and 6 * GIB - placement.bytes_in["ram"] < 170 * MIB
    for tier in ("ram", "disk"):
        large = [i for i, own in enumerate(placement.tiers) if own == tier and i % 2]
        assert max(b - a for a, b in pairwise(large)) <= 2 * len(sizes) / len(large)


def machine(root, cgroup, files):
    for name, text in {"proc/meminfo": f"MemAvailable: {64 << 20} kB", "proc/self/cgroup": cgroup, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


@pytest.mark.parametrize(
    ("cgroup", "files", "expected_gib"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/b/memory.current": 60 * GIB}, 64),
        ("0::/a/b", {"a/b/memory.max": 16 * GIB, "a/memory.max": "max", "a/memory.high": 8 * GIB}, 8),
        ("0::/", {"memory.max": 8 * GIB, "memory.current": 8 * GIB, "memory.stat": f"inactive_file {7 * GIB}"}, 7),
        ("4:cpu:/x\n5:memory:/gone", {"memory/memory.limit_in_bytes": 4 * GIB, "memory/memory.usage_in_bytes": GIB}, 3),
    ],
)
def test_ram_follows_the_tightest_cgroup(tmp_path, cgroup, files, expected_gib):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    assert available_ram(machine(tmp_path, cgroup, files)) == expected_gib * GIB


def test_sizes():
    texts = ["0", "96MiB", "1.5 g", "8GB", "4096", "2Ki"]
    assert [parse_size(text, "--ram") for text in texts] == [0, 96 * MIB, 1536 * MIB, 8 * 10**9, 4096, 2048]
    for bad in ("", "-1", "lots", "1e9", "8 GiBs"):
        with pytest.raises(NtxError, match="--ram"):
            parse_size(bad, "--ram")
