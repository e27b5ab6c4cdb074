"""Turns a VRAM budget into llama.cpp's flags, from the sizes of a model's tensors."""

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.sizes import KIB, MIB

# Both are fitted to the peaks that NVML saw on an H100.
_CUDA_CONTEXT_BYTES = 620 * MIB
_ACTIVATION_BYTES_PER_ROW = 180 * KIB

_F16_BYTES = 2
_F32_BYTES = 4


class PeerMemory:
    """Estimates how much of a model llama.cpp can keep in `vram_bytes`.

    `kv_tokens` is the size of its KV cache (-c), and `ubatch_rows` that of a micro-batch (-ub).
    """

    def __init__(self, model: Path, vram_bytes: int, kv_tokens: int, ubatch_rows: int) -> None:
        file = open_gguf(model)
        arch = file.string("general.architecture")
        num_layers = file.integer(f"{arch}.block_count")
        ssm_inner_size = file.integer(f"{arch}.ssm.inner_size", 0)
        ssm_state_size = file.integer(f"{arch}.ssm.state_size", 0)
        recurrent_state_bytes = _F32_BYTES * ssm_inner_size * ssm_state_size

        # Both lists are by layer. A layer's KV cache or recurrent state counts as dense.
        self._expert_bytes = [0] * num_layers
        self._dense_bytes = [0] * num_layers
        for name, tensor in file.tensors.items():
            if not name.startswith("blk."):
                continue
            layer = int(name.split(".")[1])
            if "_exps." in name:
                self._expert_bytes[layer] += tensor.nbytes
            else:
                self._dense_bytes[layer] += tensor.nbytes
            if name.endswith((".attn_k.weight", ".attn_v.weight")):
                self._dense_bytes[layer] += _F16_BYTES * kv_tokens * tensor.shape[0]
            elif name.endswith(".ssm_out.weight"):
                self._dense_bytes[layer] += recurrent_state_bytes

        lm_head = file.tensors.get("output.weight") or file.tensors["token_embd.weight"]
        logit_bytes_per_row = _F32_BYTES * lm_head.shape[0]  # llama.cpp reserves every row's.
        scratch_bytes = ubatch_rows * (logit_bytes_per_row + _ACTIVATION_BYTES_PER_ROW)
        self._layer_budget = vram_bytes - _CUDA_CONTEXT_BYTES - lm_head.nbytes - scratch_bytes
        self._expert_budget = self._layer_budget - sum(self._dense_bytes)

    def gpu_layers(self) -> int:
        """Returns the value for -ngl, which counts the LM head as a layer."""
        return 1 + _count_last_layers_that_fit(self._dense_bytes, self._layer_budget)

    def cpu_expert_layers(self) -> int:
        """Returns the value for -ncmoe: the number of layers whose experts stay in RAM."""
        layers_in_vram = _count_last_layers_that_fit(self._expert_bytes, self._expert_budget)
        return len(self._expert_bytes) - layers_in_vram

    def cache_mib(self) -> int:
        """Returns the value for --moe-cache-mib, with all experts in RAM."""
        return max(self._expert_budget, 0) // MIB


def _count_last_layers_that_fit(layer_bytes: Sequence[int], budget: int) -> int:
    """Counts how many of the last layers come nearest to the budget, which they may exceed."""
    totals = accumulate(reversed(layer_bytes), initial=0)
    distances = [abs(total - budget) for total in totals]
    return distances.index(min(distances))
