"""The arithmetic that a backend offers. `cpu_ops` is its specification.

Ops are queued on the compute stream, allocate nothing, and read every length that changes from
token to token from device memory, so a sequence of them can be replayed.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from gguf import GGMLQuantizationType as Type

from ntx_gds.arrays import Array
from ntx_gds.backend.tensor import Tensor
from ntx_gds.sizes import round_up

KVType = Literal["f16", "q8_0"]
_Sizes = TypeVar("_Sizes")

PAGE_SIZE = 16
LOGIT_ROWS = 64  # that the head takes at once
FEW_ROWS = 256  # for which ops leave most of their workspace idle
WEIGHT_TYPES = frozenset(
    Type[name]
    for name in (
        *(
            "F32",
            "F16",
            "BF16",
            "Q8_0",
            "Q4_0",
            "Q4_1",
            "Q5_0",
            "Q5_1",
            "Q2_K",
            "Q3_K",
            "Q4_K",
            "Q5_K",
            "Q6_K",
        ),
        *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"),
        *("MXFP4", "NVFP4", "TQ1_0", "TQ2_0"),
    )
)


@dataclass(frozen=True)
class Dims:
    """What the ops need to know about a model."""

    n_embd: int
    heads: int
    kv_heads: int
    head_dim: int
    n_ff: int
    vocab_size: int
    eps: float
    rope_neox: bool  # rotate value i with i + head_size / 2, rather than neighbours
    kv_type: KVType = "f16"
    kv_lora_rank: int = 0  # in latent attention only keys are stored, and so many of a key's values serve as the value
    extras: tuple[
        Hashable, ...
    ] = ()  # the sizes that the ops of `extra` work with, each of its own type

    def extra(self, kind: type[_Sizes]) -> _Sizes | None:
        return next((each for each in self.extras if isinstance(each, kind)), None)

    @property
    def kv_slot_values(self) -> int:
        return (1 if self.kv_lora_rank else 2) * self.kv_heads * self.head_dim

    @property
    def kv_slot_bytes(self) -> int:
        """One token in one layer's cache; kernels/attention/kv.cuh has the layout."""
        values = self.kv_slot_values
        return 2 * values if self.kv_type == "f16" else round_up(values + values // 16, 16)


class Linear(NamedTuple):
    """y = scale * (x @ weight.T) + bias"""

    weight: Tensor
    bias: Tensor | None = None
    scale: Tensor | None = None


class Rows(NamedTuple):
    """A chunk of a batch's rows, as int32 arrays on the device. `engine.batch.Batch` defines the fields."""

    first: int
    positions: Tensor
    slot_mapping: Tensor
    visible: Tensor
    tree_mask: Tensor
    page_table: Tensor
    tiles: Tensor  # [tile, 5]: first row, rows, sequence, keys that any row sees, leading keys that all see
    tile_rows: int  # the most rows that a tile may have
    states: Tensor | None = (
        None  # [sequence, 2]: its recurrent state's slot, and its tree's first record
    )

    @property
    def size(self) -> int:
        return self.positions.shape[0]

    def of(self, per_row: Tensor) -> Tensor:
        return per_row.rows(self.first, self.size)


class TopLogits(NamedTuple):
    """Some or all of one row of logits, on the host, in no order."""

    tokens: Array
    logits: Array
    logsumexp: float  # log of the sum of exp over the whole row


class Ops(ABC):
    """Activations are float32 tensors of [rows, values], with no more rows than the ops were made for."""

    def idle_workspace(self) -> list[tuple[Tensor, int]]:
        """Parts of it that hold nothing between ops, each with the most rows for which no op touches it."""
        return []

    @abstractmethod
    def tile_rows(self, longest: int) -> int:
        """How many rows attention wants in a tile, when no sequence has more than `longest` in the chunk."""

    @abstractmethod
    def dequantize(self, blocks: Tensor, out: Tensor) -> None: ...

    @abstractmethod
    def requantize(self, blocks: Tensor, out: Tensor) -> None:
        """Quantises a matrix again, to Q4_0."""

    @abstractmethod
    def copy_rows(
        self, source: Tensor, source_rows: Tensor | None, out: Tensor, out_rows: Tensor | None
    ) -> None:
        """out[out_rows] = source[source_rows], with exactly one of the two index lists."""

    @abstractmethod
    def linear(
        self,
        x: Tensor,
        layer: Linear,
        out: Tensor,
        *,
        norm: Tensor | None = None,
        add: bool = False,
    ) -> None:
        """out = layer(rms_norm(x) * norm), or of plain x; with `add`, out += instead."""

    @abstractmethod
    def feed_forward(self, x: Tensor, norm: Tensor, gate: Linear, up: Linear, down: Linear) -> None:
        """x += down(silu(gate(h)) * up(h)), where h = rms_norm(x) * norm."""

    @abstractmethod
    def project_qkv(
        self,
        x: Tensor,
        norm: Tensor,
        qkv: tuple[Linear, Linear, Linear],
        head_norms: tuple[Tensor, Tensor] | None,
        angles: Tensor,
        rows: Rows,
        cache: Tensor,
        out: Tensor,
    ) -> None:
        """Norms x, projects it, norms the heads of q and k, and rotates them by angles[position, pair] = (cos, sin).

        With fewer pairs than a head has, its leading values alone turn. q goes to `out`; k and v go to the cache.
        """

    @abstractmethod
    def attention(self, q: Tensor, rows: Rows, cache: Tensor, out: Tensor) -> None:
        """`out` may be `q`."""

    @abstractmethod
    def top_logits(self, logits: Tensor, wanted: int) -> list[TopLogits]:
        """For each of up to LOGIT_ROWS rows, at least its `wanted` largest, with all that tie with them. Blocks."""


TILE_FIELDS = 5
