from contextlib import nullcontext

import pytest
from gguf import GGMLQuantizationType as Type

from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.models.blocks.moe import PREFILL_ROWS
from ntx_gds.models.decoder import Decoder
from ntx_gds.runner.expert_prefetch import MAX_ROWS, ExpertPrefetch
from ntx_gds.weights.experts.host_fetch import HostFetcher
from tests.support.backends import one_slot
from tests.support.tiny import write_tiny

LAYERS, EXPERTS, USED = 4, 12, 3


def types(name):
    """Two sizes of expert, with slices that start at odd offsets."""
    return Type.Q5_0 if name.startswith(("blk.1.ffn_down", "blk.2.ffn_down")) else Type.Q8_0


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    path = tmp_path_factory.mktemp("mixture") / "mixture.gguf"
    sizes = {"layers": LAYERS, "experts": EXPERTS, "experts_used": USED, "n_ff": 96}
    return write_tiny(path, arch="qwen3moe", types=types, shards=3, tied=True, **sizes)


ALL = LAYERS * EXPERTS


def room_for(slots):
    """Everything else is resident."""

    def room(model):
        experts = (
            slots
            * sum(stack.slot_bytes for stack in model.expert_layers)
            // len(model.expert_layers)
        )
        return model.head.nbytes + sum(unit.nbytes for unit in model.units) + experts + 2 * 4096

    return room


def least(model):
    return (
        one_slot(model)
        + max(unit.nbytes for unit in model.units)
        + 4 * model.expert_layers[0].slot_bytes
    )


def ram_for(path, slots):
    return slots * Decoder(open_gguf(path)).expert_layers[0].slot_bytes


def always_look_ahead(patch):
    """Returns the experts that get read on a guess."""
    guessed, start = [], HostFetcher._start_guess

    def spy(cache, guess, waiting):
        before = set(cache._loading)
        start(cache, guess, waiting)
        guessed.extend(set(cache._loading) - before)

    patch.setattr(
        ExpertPrefetch, "one_pass", lambda _, rows: nullcontext(not MAX_ROWS < rows < PREFILL_ROWS)
    )
    patch.setattr(HostFetcher, "_start_guess", spy)
    return guessed
