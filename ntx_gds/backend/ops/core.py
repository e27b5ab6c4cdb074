"""Declares the ops that every model uses. backend/cpu/ is their specification.

Ops are queued on the compute stream and allocate nothing. They read every length that changes from
token to token from device memory, so a sequence of them can be replayed as a CUDA graph.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self, TypeVar

from gguf import GGMLQuantizationType as Type

from ntx_gds.arrays import Array
from ntx_gds.backend.ops.activation import SWIGLU, Activation
from ntx_gds.backend.tensor import Tensor
from ntx_gds.modelfile.tensor_types import F8_E4M3, Q2_0
from ntx_gds.sizes import round_up

KVType = Literal["f16", "q8_0"]
_ExtraDims = TypeVar("_ExtraDims")

PAGE_SIZE = 16  # KV slots in a page
LOGIT_ROWS = 64  # The LM head takes at most this many rows at once.
FEW_ROWS = 256  # A pass of more rows than this takes its scratch from the VRAM pool.
TILE_FIELDS = 5  # the columns of `Rows.tiles`
COPY_FIELDS = 3  # the numbers that describe a copy to `copy_in_order`

_FLOAT_TYPES = (Type.F32, Type.F16, Type.BF16, F8_E4M3)
_LEGACY_TYPES = (Type.Q8_0, Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1)
_K_TYPES = (Type.Q2_K, Type.Q3_K, Type.Q4_K, Type.Q5_K, Type.Q6_K)
_LOW_IQ_TYPES = (Type.IQ1_S, Type.IQ1_M, Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S)
_HIGH_IQ_TYPES = (Type.IQ3_XXS, Type.IQ3_S, Type.IQ4_NL, Type.IQ4_XS)
_OTHER_TYPES = (Type.MXFP4, Type.NVFP4, Type.TQ1_0, Type.TQ2_0, Type.Q1_0, Q2_0)
WEIGHT_TYPES = frozenset(
    _FLOAT_TYPES + _LEGACY_TYPES + _K_TYPES + _LOW_IQ_TYPES + _HIGH_IQ_TYPES + _OTHER_TYPES
)


def kv_entry_bytes(num_values: int, kv_type: KVType) -> int:
    """Returns the size of one token's values in a cache. kernels/attention/kv.cuh lays them out."""
    if kv_type == "f16":
        return 2 * num_values
    scale_bytes = num_values // 16  # Each 32 values have an FP16 scale.
    return round_up(num_values + scale_bytes, 16)


@dataclass(frozen=True)
class Dims:
    """The sizes and settings of a model that the ops need to know."""

    n_embd: int
    n_head: int
    n_head_kv: int
    head_dim: int
    n_ff: int
    vocab_size: int
    eps: float  # of every RMS norm
    rope_neox: bool  # Rope pairs value i with value i + rope_dim / 2, and not with its neighbour.
    kv_type: KVType = "f16"
    # MLA stores only keys, and this many leading values of a key serve as its value.
    kv_lora_rank: int = 0
    # These are the sizes for other families of ops, such as `MoeDims`. Layers may differ.
    extras: tuple[Hashable, ...] = ()

    def extra(self, dims_type: type[_ExtraDims]) -> _ExtraDims | None:
        """Returns the first of `extras` that has this type, if the model has one."""
        return next(iter(self.all_extras(dims_type)), None)

    def all_extras(self, dims_type: type[_ExtraDims]) -> list[_ExtraDims]:
        """Returns those of `extras` that have this type."""
        return [extra_dims for extra_dims in self.extras if isinstance(extra_dims, dims_type)]

    @property
    def kv_slot_values(self) -> int:
        """Returns how many values a token has in one layer's KV cache."""
        key_values = self.n_head_kv * self.head_dim
        return key_values if self.kv_lora_rank else 2 * key_values

    @property
    def kv_slot_bytes(self) -> int:
        """Returns the size of those values."""
        return kv_entry_bytes(self.kv_slot_values, self.kv_type)


class CoreRows(NamedTuple):
    """The last rows of a matrix, which are in pinned RAM for the CPU's cores to compute."""

    host: Tensor  # as the cores address them
    mapped: Tensor  # as kernels do


class Linear(NamedTuple):
    """A linear layer, which computes scale * (x @ weight.T) + bias."""

    weight: Tensor  # [outputs, inputs], of any of WEIGHT_TYPES
    bias: Tensor | None = None  # float32 [outputs]
    scale: Tensor | None = None  # float32 [1]
    core_rows: CoreRows | None = None  # `weight` then lacks these. Only one row can use the layer.


class Rows(NamedTuple):
    """The metadata of a chunk of a batch's rows, as int32 tensors on the device.

    A row is one token. It attends to the first `visible` keys of its sequence. A node of a draft
    tree also attends to key `visible + j` for each bit j of its `tree_mask`.

    A tile is a run of one sequence's rows that attention takes together. Its fields are its first
    row, its number of rows, its sequence, the number of keys that any of its rows sees, and the
    number of leading keys that all of them see.
    """

    first: int  # the index in the batch of the chunk's first row
    tokens: Tensor  # [row]
    sequences: Tensor  # [row]: the index of the row's sequence, as in `page_table`
    positions: Tensor  # [row]
    slot_mapping: Tensor  # [row]: the KV slot that takes the row's key and value
    visible: Tensor  # [row]
    tree_mask: Tensor  # [row, word]
    page_table: Tensor  # [sequence, page]
    tiles: Tensor  # [tile, TILE_FIELDS]
    tile_rows: int  # the most rows that a tile may have
    # [sequence, 2]: the slot of its recurrent state, and the first record of its tree
    states: Tensor | None = None
    # [group - 1, row of the batch]: the KV slots in the page groups of sliding-window layers
    window_slots: Tensor | None = None
    # Each group's page table starts so many entries after that of the group before it. So they
    # overlap, and a window group's entries are valid only within the window.
    window_stride: int = 0
    # Each of the model's RoPEs has the rows' angles, as float32 [row, pair, (cos, sin)].
    cos_sin: tuple[Tensor, ...] = ()
    # The most keys that a row sees. It is 0 in a pass of up to FEW_ROWS, which a graph may replay.
    max_keys: int = 0

    @property
    def size(self) -> int:
        return self.positions.shape[0]

    @property
    def max_pages(self) -> int:
        """Bounds a sequence's pages in one group. A row of `page_table` also has the windows'."""
        num_windows = self.window_slots.shape[0] if self.window_slots else 0
        return self.page_table.shape[1] - num_windows * self.window_stride

    def in_group(self, group: int) -> "Rows":
        """Returns these rows with the KV slots and pages of a page group. They have group 0's."""
        if group == 0:
            return self
        assert self.window_slots
        _, batch_rows = self.window_slots.shape
        first_slot = (group - 1) * batch_rows + self.first
        slot_mapping = self.window_slots.view(4 * first_slot, (self.size,), Type.I32)
        table_offset = 4 * group * self.window_stride
        page_table = self.page_table.view(table_offset, self.page_table.shape, Type.I32)
        return self._replace(slot_mapping=slot_mapping, page_table=page_table)

    def of(self, per_row: Tensor) -> Tensor:
        """Returns this chunk's part of a tensor that has a row for each row of the batch."""
        return per_row.rows(self.first, self.size)


class TopLogits(NamedTuple):
    """The largest of one row's logits, or all of them, on the host and in no order."""

    token_ids: Array
    logits: Array
    logsumexp: float  # of the whole row


class Ops(ABC):
    """The arithmetic that all transformers share. Attention is in gqa.py and mla.py.

    Activations are float32 [row, value], with no more rows than the ops were made for. The weight
    of a norm is float32 [value], and an input whose `norm` is None is used as it is.

    `cache` is one layer's KV cache, as [page, byte]. The layer's PAGE_SIZE entries lead each row,
    and the rest of it belongs to other layers.
    """

    @property
    @abstractmethod
    def kv_type(self) -> KVType:
        """Returns `Dims.kv_type` of the model for which the ops were made."""

    def with_workspace(self, memory: Tensor, max_rows: int) -> Self:
        """Returns ops for up to `max_rows` rows, from these ops for up to FEW_ROWS.

        The two share what they can of the workspace, and the rest is in the caller's `memory`. That
        must have `Backend.long_workspace_bytes`, and need keep nothing from one op to the next.
        """
        return self

    @abstractmethod
    def tile_rows(self, longest: int) -> int:
        """Returns the `Rows.tile_rows` for a chunk where no sequence has over `longest` rows."""

    @abstractmethod
    def dequantize(self, blocks: Tensor, out: Tensor) -> None:
        """Converts a matrix of any weight type to float32."""

    @abstractmethod
    def requantize(self, blocks: Tensor, out: Tensor) -> None:
        """Converts a matrix of any weight type to Q4_0."""

    @abstractmethod
    def copy_rows(
        self, source: Tensor, source_rows: Tensor | None, out: Tensor, out_rows: Tensor | None
    ) -> None:
        """Gathers out[i] = source[source_rows[i]], or scatters out[out_rows[i]] = source[i].

        Exactly one of the two int32 lists is given. A row's size is a multiple of 16 bytes.
        """

    @abstractmethod
    def copy_in_order(self, memory: Tensor, copies: Tensor) -> None:
        """Runs lists of copies within `memory`. Each list runs in order, and none affects another.

        `copies` is int64 [list, copy, (source offset, target offset, size)], all in bytes and
        multiples of 16. Two of a list's ranges either start at the same byte or are disjoint.
        """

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
        """Computes out = layer(x), where x is [row, inputs] and out is [row, outputs].

        With `norm`, the input is rms_norm(x) * norm. With `add`, the result is added to `out`.
        """

    @abstractmethod
    def feed_forward(
        self,
        x: Tensor,
        norm: Tensor | None,
        gate: Linear,
        up: Linear,
        down: Linear,
        out: Tensor,
        activation: Activation = SWIGLU,
    ) -> None:
        """Computes out += down(activation(gate(h), up(h))), where h is the normed x."""

    @abstractmethod
    def top_logits(self, logits: Tensor, top_k: int) -> list[TopLogits]:
        """Returns at least the top-k logits of each row, with all that tie with them. Blocks.

        `logits` is [row, vocab_size], with up to LOGIT_ROWS rows.
        """
