"""Turns a VRAM budget into llama.cpp's flags, and reads what its expert cache achieved."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from operator import add
from pathlib import Path

from ntx_gds.modelfile.gguf_file import GGUFFile, open_gguf
from ntx_gds.sizes import KIB, MIB

# Both are fitted to the peaks that NVML saw on an H100.
_CUDA_CONTEXT_BYTES = 620 * MIB
_ACTIVATION_BYTES_PER_ROW = 180 * KIB

_F16_BYTES = 2
_F32_BYTES = 4

_HIT_RATE_LINE = re.compile(r"llama_moe_cache: ubatch <= 8: .*hit rate = (?P<percent>[\d.]+)%")


class PeerMemory:
    """Estimates how much of a model llama.cpp can keep in `vram_bytes`.

    `kv_tokens` is the size of its KV cache (-c), and `ubatch_rows` that of a micro-batch (-ub).
    `server` means llama-server, whose scratch differs from that of the benchmark programs.
    """

    def __init__(
        self,
        model: Path,
        vram_bytes: int,
        kv_tokens: int,
        ubatch_rows: int,
        *,
        server: bool = False,
    ) -> None:
        file = open_gguf(model)
        arch = file.string("general.architecture")
        num_layers = file.integer(f"{arch}.block_count")
        self.num_layers = num_layers
        self._num_experts = file.integer(f"{arch}.expert_count", 0)
        self._top_k = file.integer(f"{arch}.expert_used_count", 0)
        ssm_inner_size = file.integer(f"{arch}.ssm.inner_size", 0)
        ssm_state_size = file.integer(f"{arch}.ssm.state_size", 0)
        recurrent_state_bytes = _F32_BYTES * ssm_inner_size * ssm_state_size

        # The lists are by layer. A layer's KV cache or recurrent state counts as dense, and so
        # does its feed-forward block, if that has no experts.
        self._expert_bytes = [0] * num_layers
        self._dense_bytes = [0] * num_layers
        self._ffn_bytes = [0] * num_layers
        for name, tensor in file.tensors.items():
            if not name.startswith("blk."):
                continue
            layer = int(name.split(".")[1])
            if "_exps." in name:
                self._expert_bytes[layer] += tensor.nbytes
            else:
                self._dense_bytes[layer] += tensor.nbytes
            if name.endswith((".ffn_gate.weight", ".ffn_up.weight", ".ffn_down.weight")):
                self._ffn_bytes[layer] += tensor.nbytes
            elif name.endswith((".attn_k.weight", ".attn_v.weight")):
                self._dense_bytes[layer] += _F16_BYTES * kv_tokens * tensor.shape[0]
            elif name.endswith(".ssm_out.weight"):
                self._dense_bytes[layer] += recurrent_state_bytes

        lm_head = file.tensors.get("output.weight") or file.tensors["token_embd.weight"]
        if server:
            scratch_bytes = _server_scratch_bytes(file, kv_tokens, ubatch_rows)
        else:
            logit_bytes_per_row = _F32_BYTES * lm_head.shape[0]  # They reserve every row's.
            scratch_bytes = ubatch_rows * (logit_bytes_per_row + _ACTIVATION_BYTES_PER_ROW)
        self.layer_budget = vram_bytes - _CUDA_CONTEXT_BYTES - lm_head.nbytes - scratch_bytes
        self._expert_budget = self.layer_budget - sum(self._dense_bytes)

    @property
    def has_experts(self) -> bool:
        return any(self._expert_bytes)

    def gpu_layers(self) -> int:
        """Returns the value for -ngl, which counts the LM head as a layer."""
        layer_bytes = list(map(add, self._dense_bytes, self._expert_bytes))
        return 1 + _count_last_layers_that_fit(layer_bytes, self.layer_budget)

    def cpu_ffn_layers(self) -> int:
        """Returns the value for -ncffn: the number of layers whose dense FFN stays in RAM."""
        ffn_budget = self._expert_budget + sum(self._ffn_bytes)
        return len(self._ffn_bytes) - _count_last_layers_that_fit(self._ffn_bytes, ffn_budget)

    def cpu_expert_layers(self) -> int:
        """Returns the value for -ncmoe: the number of layers whose experts stay in RAM."""
        layers_in_vram = _count_last_layers_that_fit(self._expert_bytes, self._expert_budget)
        return len(self._expert_bytes) - layers_in_vram

    def cache_mib(self) -> int:
        """Returns the value for --moe-cache-mib, with all experts in RAM."""
        return max(self._expert_budget, 0) // MIB

    def spare_slot_bytes(self, *, has_cpu_share: bool) -> int:
        """Returns the bytes of the cache that hold no expert. Each size of expert has its own."""
        one_of_each_size = sum(set(self._expert_bytes)) // self._num_experts
        return self._spare_slots(has_cpu_share=has_cpu_share) * one_of_each_size

    def max_cached_rows(self) -> int:
        """Returns the most rows for whose experts a cache with a CPU share always has slots.

        The layers whose experts have one size share their slots.
        """
        layers_by_size = Counter(nbytes for nbytes in self._expert_bytes if nbytes)
        share_cached = self.cache_mib() * MIB / sum(self._expert_bytes)
        slots = int(share_cached * min(layers_by_size.values()) * self._num_experts)
        return max(slots - self._spare_slots(has_cpu_share=True), 0) // self._top_k

    def _spare_slots(self, *, has_cpu_share: bool) -> int:
        # One slot is padding. Those of zeros stand in for the experts that the CPU computes.
        return 1 + self._top_k if has_cpu_share else 1


def logged_hit_rate(log: str) -> float | None:
    """Returns the hit rate of llama.cpp's expert cache, in passes of up to 8 tokens.

    llama.cpp logs it as it exits, from verbosity 4.
    """
    found = _HIT_RATE_LINE.search(log)
    return float(found["percent"]) / 100 if found else None


def _server_scratch_bytes(file: GGUFFile, kv_tokens: int, ubatch_rows: int) -> int:
    """Estimates llama-server's compute buffer, which is fullest in a feed-forward block.

    The server reserves logits for only one row of each sequence, so they do not count.
    """
    arch = file.string("general.architecture")
    n_embd = file.integer(f"{arch}.embedding_length")
    top_k = file.integer(f"{arch}.expert_used_count", 1)
    up_matrices = [
        tensor
        for name, tensor in file.tensors.items()
        if name.endswith((".ffn_up.weight", ".ffn_up_exps.weight"))
    ]
    n_ff = up_matrices[-1].shape[-2]

    # Each selected expert has a gate, an up, their product and an output. Beside those are the
    # residual stream and its norm.
    floats_per_row = top_k * (3 * n_ff + n_embd) + 2 * n_embd
    mask_bytes_per_row = _F16_BYTES * kv_tokens
    q8_input_bytes_per_row = top_k * n_embd * 9 // 8
    bytes_per_row = _F32_BYTES * floats_per_row + mask_bytes_per_row + q8_input_bytes_per_row

    # A prefill uploads the weights that are in RAM, one tensor at a time.
    upload_bytes = max(
        tensor.nbytes for name, tensor in file.tensors.items() if name.startswith("blk.")
    )
    return ubatch_rows * bytes_per_row + upload_bytes


def _count_last_layers_that_fit(layer_bytes: Sequence[int], budget: int) -> int:
    """Counts how many of the last layers come nearest to the budget, which they may exceed."""
    totals = accumulate(reversed(layer_bytes), initial=0)
    distances = [abs(total - budget) for total in totals]
    return distances.index(min(distances))
