"""Rotary embeddings as a table, computed once in double precision. All scaling happens here, and none in kernels."""

import math
from dataclasses import dataclass

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.errors import NtxError
from ntx_gds.modelfile.gguf_file import GGUFFile
from ntx_gds.models.metadata import Metadata, damaged


@dataclass(frozen=True)
class Rope:
    frequencies: Array  # radians a position, by pair
    magnitude: float = 1.0
    yarn_factor: float = 1.0

    @property
    def size(self) -> int:
        """The values of a head that turn."""
        return 2 * len(self.frequencies)

    def angles(self, positions: int) -> Array:
        """float32 [position, pair, (cos, sin)]"""
        table = np.empty((positions, len(self.frequencies), 2), np.float32)
        turns = np.outer(np.arange(positions), self.frequencies)
        table[..., 0], table[..., 1] = (
            self.magnitude * np.cos(turns),
            self.magnitude * np.sin(turns),
        )
        return table


def read_rope(
    metadata: Metadata, head_dim: int, *, partial: bool = False, divisors: Array | float = 1.0
) -> Rope:
    size = metadata.size("rope.dimension_count", 1024, head_dim)
    if size != head_dim and not partial:
        raise metadata.unsupported(
            f"whose rope.dimension_count is {size} where a head has {head_dim} values"
        )
    base, kind = (
        metadata.positive("rope.freq_base", 10_000.0),
        metadata.string("rope.scaling.type", "linear"),
    )
    factor = metadata.multiplier(
        "rope.scaling.factor" if "rope.scaling.factor" in metadata else "rope.scale_linear"
    )
    if base <= 1 or size % 2 or size > head_dim:
        raise damaged(
            metadata.file,
            f"its rope has base {base}, and turns {size} of a head's {head_dim} values",
        )
    frequencies = base ** (-np.arange(0, size, 2) / size) / divisors
    magnitude = metadata.positive("rope.scaling.attn_factor", 1.0)
    if kind == "yarn":
        # Pairs that turn often within the original context keep their speed, and those that hardly turn are slowed.
        original = metadata.positive(
            "rope.scaling.original_context_length", metadata.size("context_length", 1 << 32)
        )
        bounds = (
            metadata.multiplier("rope.scaling.yarn_beta_fast", 32),
            metadata.multiplier("rope.scaling.yarn_beta_slow", 1),
        )
        fast, slow = (
            size * math.log(original / (turns * math.tau)) / (2 * math.log(base))
            for turns in bounds
        )
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), size - 1)
        slowed = np.clip((np.arange(size // 2) - first) / max(last - first, 0.001), 0, 1)
        return Rope(
            frequencies * (1 - slowed + slowed / factor),
            magnitude * (1 + 0.1 * math.log(factor)),
            factor,
        )
    if kind not in ("none", "linear"):
        raise NtxError(
            f"{metadata.file.path} scales its rope by {kind[:80]!r}. Supported: none, linear, yarn."
        )
    return Rope(frequencies / (factor if kind == "linear" else 1), magnitude)


def read_divisors(file: GGUFFile) -> Array:
    """Llama 3's scaling, from a tensor whose shape has been checked."""
    info = file.tensors["rope_freqs.weight"]
    divisors = np.fromfile(info.path, np.float32, info.shape[0], offset=info.offset)
    if len(divisors) != info.shape[0] or not (divisors > 0).all():
        raise damaged(file, "rope_freqs.weight holds a factor that is not positive")
    return divisors
