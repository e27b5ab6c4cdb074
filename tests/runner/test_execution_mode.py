"""A pass uses CUDA graphs wherever nothing that it does rules them out."""

from types import SimpleNamespace

import pytest

from ntx_gds.runner.batch import Batch
from ntx_gds.runner.execution_mode import (
    MAX_DECODE_PREFETCH_ROWS,
    MAX_DEVICE_FETCH_ROWS,
    MAX_GRAPH_ROWS,
    choose_eager_mode,
    choose_execution_mode,
)
from ntx_gds.weights.experts.expert_pass import ExpertAccess

TOP_K = 8


def expert_cache(*, reads_disk, device_can_fetch):
    return SimpleNamespace(
        all_fit=False,
        top_k=TOP_K,
        reads_disk=reads_disk,
        device_can_fetch=lambda rows: device_can_fetch,
    )


# These stand in for expert caches.
ALL_FIT = SimpleNamespace(all_fit=True)
IN_RAM = expert_cache(reads_disk=False, device_can_fetch=True)
ON_DISK = expert_cache(reads_disk=True, device_can_fetch=True)
CRAMPED = expert_cache(reads_disk=True, device_can_fetch=False)


def mode_of(
    *,
    num_rows=1,
    tree=False,
    snapshot=False,
    streams_units=False,
    kv_in_ram=False,
    experts=None,
    trial_guesses=TOP_K,
    self_draft=False,
    eager=False,
):
    plan = SimpleNamespace(kv_ram_bytes=4096 if kv_in_ram else 0)
    batch = Batch(
        tokens=[0] * num_rows,
        tree_mask=[1 if tree else 0] * num_rows,
        snapshots={num_rows: (0, None)} if snapshot else {},
    )
    return choose_execution_mode(
        plan,
        batch,
        experts,
        trial_guesses=trial_guesses,
        streams_units=streams_units,
        self_draft=self_draft,
        eager=eager,
    )


@pytest.mark.parametrize("experts", [None, ALL_FIT, IN_RAM, ON_DISK])
@pytest.mark.parametrize(
    ("conditions", "is_graph"),
    [
        ({}, True),
        ({"num_rows": MAX_DEVICE_FETCH_ROWS, "tree": True}, True),
        ({"streams_units": True, "self_draft": True}, True),
        ({"num_rows": MAX_GRAPH_ROWS + 1}, False),
        ({"streams_units": True}, False),
        ({"kv_in_ram": True}, False),
        ({"snapshot": True}, False),
        ({"eager": True}, False),
    ],
)
def test_what_rules_a_graph_out(experts, conditions, is_graph):
    assert mode_of(experts=experts, **conditions).is_graph == is_graph


@pytest.mark.parametrize(
    ("experts", "num_rows", "access", "posts_reads"),
    [
        (None, MAX_GRAPH_ROWS, ExpertAccess.RESIDENT, False),
        (ALL_FIT, MAX_GRAPH_ROWS, ExpertAccess.RESIDENT, False),
        (IN_RAM, MAX_DEVICE_FETCH_ROWS, ExpertAccess.DEVICE_FETCH, False),
        (IN_RAM, MAX_DEVICE_FETCH_ROWS + 1, ExpertAccess.HOST_FETCH, False),
        (ON_DISK, MAX_DEVICE_FETCH_ROWS, ExpertAccess.DEVICE_FETCH, True),
        (ON_DISK, MAX_DEVICE_FETCH_ROWS + 1, ExpertAccess.HOST_FETCH, False),
        (CRAMPED, 1, ExpertAccess.HOST_FETCH, False),
    ],
)
def test_only_the_hosts_fetches_break_the_graph(experts, num_rows, access, posts_reads):
    mode = mode_of(experts=experts, num_rows=num_rows)
    assert mode.expert_access is access
    assert mode.posts_reads == posts_reads
    assert mode.is_graph == (access is not ExpertAccess.HOST_FETCH)


@pytest.mark.parametrize(
    ("conditions", "guesses_per_row", "is_trial"),
    [
        ({}, TOP_K, True),
        ({"trial_guesses": 0}, 0, True),
        ({"num_rows": MAX_DECODE_PREFETCH_ROWS, "eager": True}, TOP_K, True),
        ({"num_rows": MAX_DECODE_PREFETCH_ROWS + 1}, 0, False),
        ({"experts": IN_RAM}, 0, False),
        ({"experts": CRAMPED}, 0, False),
        ({"streams_units": True}, 0, False),
        ({"num_rows": MAX_DEVICE_FETCH_ROWS + 1}, TOP_K // 2, False),
        ({"num_rows": MAX_DEVICE_FETCH_ROWS + 1, "experts": IN_RAM}, TOP_K // 2, False),
        ({"num_rows": MAX_GRAPH_ROWS, "streams_units": True}, 0, False),
    ],
)
def test_prompts_prefetch_and_decode_from_disk_asks_the_trial(
    conditions, guesses_per_row, is_trial
):
    mode = mode_of(**{"experts": ON_DISK} | conditions)
    assert mode.guesses_per_row == guesses_per_row
    assert mode.is_prefetch_trial == is_trial


def test_the_eager_mode_reads_the_disk_without_a_graph_or_guesses():
    mode = choose_eager_mode(Batch(tokens=[0]), ON_DISK)
    assert mode.posts_reads
    assert not mode.is_graph
    assert mode.guesses_per_row == 0
