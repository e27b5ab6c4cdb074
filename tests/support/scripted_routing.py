"""Runs a loaded MoE's expert cache on routing that the test makes up, and checks every output.

Only `cache_admit` and `run_experts` run, so a layer costs the emulator little. Every row has the
same input, which makes an expert's output the same bits in any pass.
"""

from contextlib import contextmanager, nullcontext
from functools import cache

import numpy as np
from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.ops.moe import HOST_SLOT, LOCATION_WORDS, SLOT_START, Routing
from ntx_gds.native.read_queue import QUEUE_COMMANDS, CommandKind
from ntx_gds.runner.batch import Batch
from ntx_gds.runner.execution_mode import choose_eager_mode
from ntx_gds.weights.experts.expert_pass import ExpertAccess
from tests.support.backends import load
from tests.support.disk_tier import load_on_disk, read_queue

_MAX_ROWS = 4


class ScriptedRouting:
    """Stands in for a runner's routers. Experts are numbered within their layer."""

    def __init__(self, runner, expected_outputs=None):
        self.runner = runner
        self._expected_outputs = expected_outputs
        self._experts = runner._experts
        self._pools = self._experts._pools
        self._blocks = [block.moe for block in runner.model.layer_blocks if block.moe]

        n_embd = runner.model.dims.n_embd
        self._x = self._alloc((_MAX_ROWS, n_embd), Type.F32)
        row = np.random.default_rng(0).standard_normal(n_embd).astype(np.float32)
        runner.backend.from_host(np.tile(row, (_MAX_ROWS, 1)), self._x)
        max_pairs = _MAX_ROWS * self._experts.top_k
        self._outputs = [self._alloc((max_pairs, n_embd), Type.F32) for _ in self._blocks]
        self._picked_ids = [self._alloc((max_pairs,), Type.I32) for _ in self._blocks]
        self._guessed_ids = [self._alloc((max_pairs,), Type.I32) for _ in self._blocks]

    def run(self, picks, guesses=None):
        """Runs one pass. Both arguments map a layer to its experts, as [row][rank].

        The layers that `picks` lacks are left out. A layer's guesses are posted by the one before.
        """
        for layer, outputs in self.outputs(picks, guesses).items():
            expected = self._expected_outputs[layer][np.ravel(picks[layer])]
            assert np.array_equal(outputs, expected), f"layer {layer} with {picks[layer]}"

    def outputs(self, picks, guesses=None):
        """Is `run`, but returns each layer's outputs as [pair, n_embd] instead of checking them."""
        runner = self.runner
        picked = self._upload(picks, self._picked_ids)
        guessed = self._upload(guesses or {}, self._guessed_ids)
        num_rows = len(next(iter(picks.values())))
        batch = Batch()
        batch.tokens.extend([0] * num_rows)

        outputs = {}
        with self._experts.in_use():
            mode = choose_eager_mode(batch, self._experts)
            cores = runner._cores_for(mode, num_rows, self_draft=False)
            with (
                self._experts.one_pass(
                    mode.expert_access, num_rows, len(picks), uses_cores=bool(cores)
                ) as experts,
                cores.sharing() if cores else nullcontext(),
            ):
                for layer, topk_ids in picked.items():
                    if layer + 1 in guessed and mode.expert_access is ExpertAccess.DEVICE_FETCH:
                        experts.guess(self._blocks[layer + 1].stack, guessed[layer + 1])
                    if mode.expert_access is ExpertAccess.HOST_FETCH:
                        experts.start_fetch(self._blocks[layer].stack, topk_ids, None)
                    outputs[layer] = self._queue_layer(experts, layer, topk_ids)
        return {layer: runner.backend.to_host(out) for layer, out in outputs.items()}

    def tiers(self, layer):
        """Returns the sets of the layer's experts in VRAM and in RAM, as kernels see them."""
        self._pools.refresh_locations()
        table = self.runner.backend.to_host(self._pools.expert_table(layer).locations)
        table = table.view(np.int32).reshape(-1, LOCATION_WORDS)
        in_vram = np.flatnonzero(table[:, SLOT_START] >= 0)
        in_ram = np.flatnonzero(table[:, HOST_SLOT] >= 0)
        return set(in_vram.tolist()), set(in_ram.tolist())

    def in_vram(self, layer):
        return sorted(self.tiers(layer)[0])

    def only_in_ram(self, layer):
        in_vram, in_ram = self.tiers(layer)
        return sorted(in_ram - in_vram)

    def only_on_disk(self, layer):
        in_vram, in_ram = self.tiers(layer)
        return sorted(set(range(self._pools.n_expert)) - in_vram - in_ram)

    def commands(self, *kinds):
        """Lists what kernels have posted since they took the cache over, or only those kinds."""
        queue = read_queue(self.runner)
        assert queue.posted <= QUEUE_COMMANDS
        posted = queue.commands[: queue.posted]
        return [command for command in posted if command.kind in (kinds or list(CommandKind))]

    def _alloc(self, shape, dtype):
        return self.runner.backend.alloc(4 * int(np.prod(shape))).view(0, shape, dtype)

    def _upload(self, ids_by_layer, buffers):
        tensors = {}
        for layer, ids in sorted(ids_by_layer.items()):
            values = np.array(ids, np.int32)
            tensors[layer] = buffers[layer].view(0, values.shape, Type.I32)
            self.runner.backend.from_host(values, tensors[layer])
        return tensors

    def _queue_layer(self, experts, layer, topk_ids):
        block = self._blocks[layer]
        num_rows, top_k = topk_ids.shape
        routing = Routing(self._x.rows(0, num_rows), topk_ids, topk_weights=None, shared_gates=None)
        weights = block.expert_weights({}, experts.expert_table(block.stack))
        out = self._outputs[layer].rows(0, num_rows * top_k)
        for group in experts.use(block.stack, weights, routing):
            self.runner.ops.run_experts(routing, weights, group.expert_ids, out)
        return out


@cache
def resident_outputs(path, backend):
    """Returns the output of each expert while all are in VRAM, as [layer, expert, n_embd]."""
    with load(path, backend) as runner:
        routing = ScriptedRouting(runner)
        stacks = runner.model.expert_layers
        all_ids = np.arange(stacks[0].n_expert).reshape(-1, _MAX_ROWS, runner._experts.top_k)
        passes = [routing.outputs(dict.fromkeys(range(len(stacks)), ids)) for ids in all_ids]
    return np.concatenate([np.stack(list(outputs.values())) for outputs in passes], axis=1)


@contextmanager
def load_scripted(path, backend, *, copy=None, **options):
    """Yields a `ScriptedRouting` on a model with experts on disk, or on a `copy` of its file.

    It takes the options of `load_on_disk`.
    """
    expected_outputs = resident_outputs(path, backend)
    with load_on_disk(copy or path, backend, **options) as runner:
        yield ScriptedRouting(runner, expected_outputs)
