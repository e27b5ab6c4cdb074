"""Placement keeps to its budgets. These tests also cover how the budgets are parsed."""

from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntx_gds.errors import NtxError
from ntx_gds.sizes import GIB, MIB, parse_size, round_up
from ntx_gds.weights.placement import min_vram, place
from ntx_gds.weights.split import parts_of, place_split


def footprint(nbytes):
    return round_up(nbytes, 16)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    sizes=st.lists(st.integers(1, 900), min_size=1, max_size=40),
    fixed_bytes=st.integers(0, 500),
    extra_vram=st.integers(0, 9000),
    ram=st.integers(0, 9000),
)
def test_any_placement_keeps_its_budgets(sizes, fixed_bytes, extra_vram, ram):
    vram = min_vram(sizes, fixed_bytes, ram, footprint) + extra_vram
    placement = place(sizes, fixed_bytes, vram, ram, footprint)
    total_bytes = sum(sizes) + fixed_bytes
    assert placement.device_bytes <= vram
    assert placement.bytes_in["ram"] <= ram
    assert sum(placement.bytes_in.values()) == total_bytes
    for size, tier in zip(sizes, placement.tiers, strict=True):
        assert tier == "vram" or size <= placement.slot_bytes[tier]
    is_resident = set(placement.tiers) == {"vram"}
    assert is_resident == (footprint(total_bytes) <= vram)


def test_a_70b_fills_both_budgets_and_interleaves_its_tiers():
    sizes = []
    for layer in range(80):
        attention_mib = 83
        feed_forward_mib = 436 if layer % 2 else 378
        sizes += [attention_mib * MIB, feed_forward_mib * MIB]
    vram = 21 * GIB
    ram = 6 * GIB
    placement = place(sizes, 822 * MIB, vram, ram, footprint)

    assert vram - placement.device_bytes < 170 * MIB
    assert ram - placement.bytes_in["ram"] < 170 * MIB
    feed_forward_units = range(1, len(sizes), 2)
    for tier in ("ram", "disk"):
        units = [unit for unit in feed_forward_units if placement.tiers[unit] == tier]
        largest_gap = max(following - unit for unit, following in pairwise(units))
        assert largest_gap <= 2 * len(sizes) / len(units)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(vram=st.integers(2 * GIB, 40 * GIB), ram=st.integers(0, 40 * GIB))
def test_a_split_keeps_the_budgets_and_every_tensor_and_never_streams_more(llama_70b, vram, ram):
    units = llama_70b.units
    fixed_bytes = llama_70b.fixed_bytes
    whole = place([unit.nbytes for unit in units], fixed_bytes, vram, ram, footprint)
    split = place_split(units, fixed_bytes, vram, ram, footprint)
    assert split.device_bytes <= vram
    assert split.bytes_in["ram"] <= ram
    assert split.bytes_in["disk"] <= whole.bytes_in["disk"]

    bytes_in = Counter(vram=fixed_bytes)
    for unit, unit_tier in zip(units, split.tiers, strict=True):
        tensor_names = []
        for part, tier in parts_of(unit, unit_tier, split).items():
            tensor_names.extend(part.tensors())
            bytes_in[tier] += part.nbytes
            assert tier == "vram" or part.nbytes <= split.slot_bytes[tier]
        assert sorted(tensor_names) == sorted(unit.tensors())
    assert bytes_in == Counter(split.bytes_in)


@pytest.mark.parametrize(("vram_gib", "num_matrices"), [(23, 2), (35, 1)])
def test_a_70b_streams_a_matrix_or_two_of_each_layer(llama_70b, vram_gib, num_matrices):
    split = place_split(llama_70b.units, llama_70b.fixed_bytes, vram_gib * GIB, 64 * GIB, footprint)
    assert split.num_slots == 2
    assert split.slot_bytes["ram"] // MIB == 126 * num_matrices


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        ("0", 0),
        ("96MiB", 96 * MIB),
        ("1.5 g", 1536 * MIB),
        ("8GB", 8 * 10**9),
        ("4096", 4096),
        ("2Ki", 2048),
    ],
)
def test_sizes_are_parsed(text, nbytes):
    assert parse_size(text, "--ram") == nbytes


@pytest.mark.parametrize("text", ["", "-1", "lots", "1e9", "8 GiBs"])
def test_a_bad_size_names_its_option(text):
    with pytest.raises(NtxError, match="--ram"):
        parse_size(text, "--ram")
