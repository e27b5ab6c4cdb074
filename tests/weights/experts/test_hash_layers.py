"""A layer that selects its experts by token is prefetched exactly."""

from dataclasses import replace

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.native.read_queue import CommandKind
from tests.models.test_deepseek4 import SMALL
from tests.support.backends import load, random_tokens, run
from tests.support.disk_tier import BACKENDS, load_on_disk, read_queue
from tests.support.moe_models import force_guesses, record_picks, vram_for
from tests.support.tiny import write_tiny
from tests.weights.experts.test_overlap import record_prefetches

N_EXPERT = 64
HASHED = set(range(N_EXPERT, 2 * N_EXPERT))  # These are the second layer's experts.


@pytest.fixture(scope="module")
def hashed_moe(tmp_path_factory):
    shape = replace(SMALL, experts=N_EXPERT, hash_layers=2)
    return write_tiny(tmp_path_factory.mktemp("hashed") / "v4.gguf", shape, types=Type.Q8_0)


def test_a_short_prompt_prefetches_from_disk_and_wastes_no_read(hashed_moe, monkeypatch):
    tokens = random_tokens(20)
    with load(hashed_moe) as runner:
        expected = run(runner, tokens)
    prefetched = record_prefetches(monkeypatch)
    picked = record_picks(monkeypatch)
    with load(hashed_moe, weight_budget=vram_for(N_EXPERT), ram=0) as runner:
        assert np.array_equal(run(runner, tokens), expected)
    assert HASHED.intersection(prefetched)
    assert HASHED.intersection(prefetched) <= picked


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_decode_prefetches_it_although_no_other_layer_is(hashed_moe, monkeypatch, backend):
    with load(hashed_moe, backend) as runner:
        expected = run(runner, [1], [2])
    force_guesses(monkeypatch, 0)
    with load_on_disk(hashed_moe, backend, slots=24, ram_slots=40) as runner:
        assert np.array_equal(run(runner, [1], [2]), expected)
        queue = read_queue(runner)
        commands = queue.commands[: queue.posted]

        def experts_of(kind):
            return {command.expert for command in commands if command.kind == kind}

        assert experts_of(CommandKind.GUESS_TO_RAM)
        assert experts_of(CommandKind.GUESS_TO_RAM) <= HASHED
        assert not experts_of(CommandKind.READ_TO_RAM) & HASHED
        assert not experts_of(CommandKind.DROP)
