"""Turns a VRAM budget into llama.cpp's flags, from the sizes of a model's tensors."""

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.sizes import MIB

# Both are fitted to the peaks that NVML saw on an H100.
_CONTEXT_BYTES = 620 * MIB
_ROW_BYTES = 180 << 10  # of activations, for each row of a micro-batch


class PeerMemory:
    """`tokens` is the size of the KV cache, and `rows` that of a micro-batch."""

    def __init__(self, model: Path, budget: int, tokens: int, rows: int) -> None:
        file = open_gguf(model)
        tensors, arch = file.tensors, file.string("general.architecture")
        layers = file.integer(f"{arch}.block_count")
        state_bytes = (
            4
            * file.integer(f"{arch}.ssm.inner_size", 0)
            * file.integer(f"{arch}.ssm.state_size", 0)
        )
        self._experts, self._others = [0] * layers, [0] * layers
        for name, tensor in tensors.items():
            if name.startswith("blk."):
                cache = (
                    2
                    * tokens
                    * tensor.shape[0]
                    * name.endswith((".attn_k.weight", ".attn_v.weight"))
                )
                cache += state_bytes * name.endswith(".ssm_out.weight")
                (self._experts if "_exps." in name else self._others)[int(name.split(".")[1])] += (
                    tensor.nbytes + cache
                )
        head = tensors.get("output.weight") or tensors["token_embd.weight"]
        logits_bytes = 4 * head.shape[0]  # it reserves them for every row
        self._room = budget - _CONTEXT_BYTES - head.nbytes - rows * (logits_bytes + _ROW_BYTES)

    def gpu_layers(self) -> int:
        """For -ngl, which counts the head as a layer."""
        return 1 + _last_that_fit(self._others, self._room)

    def cpu_expert_layers(self) -> int:
        """For -ncmoe."""
        return len(self._experts) - _last_that_fit(self._experts, self._room - sum(self._others))

    def cache_mib(self) -> int:
        """For --moe-cache-mib, with all experts in RAM."""
        return max(self._room - sum(self._others), 0) // MIB


def _last_that_fit(sizes: Sequence[int], room: int) -> int:
    """Rounded to the nearest layer."""
    totals = list(accumulate(reversed(sizes), initial=0))
    return min(range(len(totals)), key=lambda count: abs(totals[count] - room))
