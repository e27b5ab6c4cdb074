"""A pass uses CUDA graphs wherever nothing that it does rules them out."""

from types import SimpleNamespace

import pytest

from ntx_gds.runner.batch import Batch
from ntx_gds.runner.execution_mode import MAX_GRAPH_ROWS, ExecutionMode, choose_execution_mode


def mode_of(
    *,
    num_rows=1,
    tree=False,
    snapshot=False,
    streams_units=False,
    kv_in_ram=False,
    host_fetches_experts=False,
    self_draft=False,
    reports_progress=False,
):
    plan = SimpleNamespace(streams_units=streams_units, kv_ram_bytes=4096 if kv_in_ram else 0)
    batch = Batch(
        tokens=[0] * num_rows,
        tree_mask=[1 if tree else 0] * num_rows,
        snapshots={num_rows: (0, None)} if snapshot else {},
    )
    return choose_execution_mode(
        plan,
        batch,
        host_fetches_experts=host_fetches_experts,
        self_draft=self_draft,
        reports_progress=reports_progress,
    )


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({}, ExecutionMode.FULL_GRAPH),
        ({"num_rows": MAX_GRAPH_ROWS, "tree": True}, ExecutionMode.FULL_GRAPH),
        ({"streams_units": True, "self_draft": True}, ExecutionMode.FULL_GRAPH),
        ({"num_rows": MAX_GRAPH_ROWS + 1}, ExecutionMode.EAGER),
        ({"streams_units": True}, ExecutionMode.EAGER),
        ({"kv_in_ram": True}, ExecutionMode.EAGER),
        ({"snapshot": True}, ExecutionMode.EAGER),
        ({"reports_progress": True}, ExecutionMode.EAGER),
    ],
)
def test_a_pass_that_needs_no_expert_from_the_host(conditions, expected):
    assert mode_of(**conditions) is expected


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({}, ExecutionMode.PIECEWISE_GRAPHS),
        ({"reports_progress": True}, ExecutionMode.PIECEWISE_GRAPHS),
        ({"num_rows": 2}, ExecutionMode.EAGER_WITH_PREFETCH),
        ({"tree": True}, ExecutionMode.EAGER_WITH_PREFETCH),
        ({"kv_in_ram": True}, ExecutionMode.EAGER_WITH_PREFETCH),
        ({"snapshot": True}, ExecutionMode.EAGER_WITH_PREFETCH),
        ({"streams_units": True}, ExecutionMode.EAGER),
    ],
)
def test_a_pass_in_which_the_host_fetches_experts(conditions, expected):
    assert mode_of(host_fetches_experts=True, **conditions) is expected
