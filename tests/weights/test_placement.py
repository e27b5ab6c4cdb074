from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntx_gds.errors import NtxError
from ntx_gds.io.host_memory import available_ram
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.modelfile.gguf_write import write_header
from ntx_gds.models.decoder import Decoder
from ntx_gds.sizes import GIB, MIB, parse_size, round_up
from ntx_gds.weights.placement import least_vram, place
from ntx_gds.weights.split import parts_of, place_split
from tools.synthetic.catalogue import SHAPES
from tools.synthetic.write import tensor_specs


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
        tier == "vram" or size <= placement.slot_bytes[tier]
        for size, tier in zip(sizes, placement.tiers, strict=True)
    )
    assert (set(placement.tiers) == {"vram"}) == (footprint(sum(sizes) + fixed) <= vram)


def test_a_70b_fills_both_budgets_and_interleaves_its_tiers():
    sizes = [size * MIB for layer in range(80) for size in (83, 436 if layer % 2 else 378)]
    placement = place(sizes, 822 * MIB, 21 * GIB, 6 * GIB, footprint)
    assert (
        21 * GIB - placement.device_bytes < 170 * MIB
        and 6 * GIB - placement.bytes_in["ram"] < 170 * MIB
    )
    for tier in ("ram", "disk"):
        large = [i for i, own in enumerate(placement.tiers) if own == tier and i % 2]
        assert max(b - a for a, b in pairwise(large)) <= 2 * len(sizes) / len(large)


@pytest.fixture(scope="module")
def llama_70b(tmp_path_factory):
    shape, path = (
        replace(SHAPES["llama-3.1-70b"], rope_factor=0),
        tmp_path_factory.mktemp("sparse") / "70b.gguf",
    )
    write_header(path, shape.metadata(), tensor_specs(shape, "Q4_K_M"))
    return Decoder(open_gguf(path))


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(2 * GIB, 40 * GIB), st.integers(0, 40 * GIB))
def test_cuts_keep_the_budgets_and_every_tensor_and_never_stream_more(llama_70b, vram, ram):
    units, limits = llama_70b.units, (llama_70b.fixed_bytes, vram, ram, footprint)
    whole, cut = place([unit.nbytes for unit in units], *limits), place_split(units, *limits)
    assert (
        cut.device_bytes <= vram
        and cut.bytes_in["ram"] <= ram
        and cut.bytes_in["disk"] <= whole.bytes_in["disk"]
    )
    held = Counter(vram=llama_70b.fixed_bytes)
    for unit, tier in zip(units, cut.tiers, strict=True):
        parts = parts_of(unit, tier, cut)
        assert sorted(key for part in parts for key in part.tensors()) == sorted(unit.tensors())
        for part, home in parts.items():
            held[home] += part.nbytes
            assert home == "vram" or part.nbytes <= cut.slot_bytes[home]
    assert held == Counter(cut.bytes_in)


@pytest.mark.parametrize(("vram_gib", "matrices"), [(23, 2), (35, 1)])
def test_a_70b_streams_a_matrix_or_two_of_each_layer(llama_70b, vram_gib, matrices):
    cut = place_split(llama_70b.units, llama_70b.fixed_bytes, vram_gib * GIB, 64 * GIB, footprint)
    assert cut.slots == 2 and cut.slot_bytes["ram"] // MIB == 126 * matrices


def machine(root, cgroup, files):
    for name, text in {
        "proc/meminfo": f"MemAvailable: {64 << 20} kB",
        "proc/self/cgroup": cgroup,
        **files,
    }.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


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
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    assert available_ram(machine(tmp_path, cgroup, files)) == expected_gib * GIB


def test_sizes():
    texts = ["0", "96MiB", "1.5 g", "8GB", "4096", "2Ki"]
    assert [parse_size(text, "--ram") for text in texts] == [
        0,
        96 * MIB,
        1536 * MIB,
        8 * 10**9,
        4096,
        2048,
    ]
    for bad in ("", "-1", "lots", "1e9", "8 GiBs"):
        with pytest.raises(NtxError, match="--ram"):
            parse_size(bad, "--ram")
