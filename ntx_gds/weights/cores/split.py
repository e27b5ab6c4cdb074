"""Splits the matrices of a streamed part by rows, between the link and the CPU's cores."""

from collections.abc import Mapping
from typing import NamedTuple

from gguf import GGMLQuantizationType as Type

from ntx_gds.arrays import Array
from ntx_gds.backend.arena import TENSOR_ALIGNMENT
from ntx_gds.backend.base import Backend
from ntx_gds.backend.tensor import Tensor
from ntx_gds.sizes import round_up
from ntx_gds.weights.units import Unit

# The cores' rows of a matrix come with a unit's tensors, under its name with these endings.
HOST_ROWS = ".host_rows"
MAPPED_ROWS = ".mapped_rows"

_COPY_ALIGNMENT = 16  # The upload kernel moves chunks of this size.
# Shares are rounded to so many steps, so that most passes can use the last one's splits.
_SHARE_STEPS = 128


class Piece(NamedTuple):
    """Maps a run of bytes in a part's copy in RAM to the part's memory in a slot."""

    host_offset: int
    slot_offset: int
    nbytes: int


class SplitPart:
    """Lays out a part whose matrices keep their last rows in RAM.

    Only the other bytes cross PCIe. They are packed in the slot, so that the ring can load further
    ahead. `core_rows` says how many rows of which matrices stay.

    Attributes:
        pieces: The copies that fill the slot.
        nbytes: The size of the part in its slot.
        core_bytes: The size of the rows that stay.
    """

    def __init__(
        self, part: Unit, core_rows: Mapping[str, int], host_address: int, mapped_address: int
    ) -> None:
        self.pieces: list[Piece] = []
        self.nbytes = 0
        self.core_bytes = 0
        self._in_slot: dict[str, Tensor] = {}  # Their addresses count from the part's start.
        self._in_ram: dict[str, Tensor] = {}

        for name, tensor in part.tensors().items():
            link_bytes = tensor.nbytes
            if name in core_rows:
                rows = tensor.rows(tensor.shape[0] - core_rows[name], core_rows[name])
                self._in_ram[name + HOST_ROWS] = rows.view(host_address, rows.shape, rows.type)
                self._in_ram[name + MAPPED_ROWS] = rows.view(mapped_address, rows.shape, rows.type)
                self.core_bytes += rows.nbytes
                link_bytes -= rows.nbytes
            # A run of a merged tensor's rows may start inside a chunk. The copy takes all of that.
            skew = tensor.address % _COPY_ALIGNMENT
            link_bytes += skew
            self._in_slot[name] = Tensor(self.nbytes + skew, tensor.shape, tensor.type)
            piece = Piece(tensor.address - skew, self.nbytes, round_up(link_bytes, _COPY_ALIGNMENT))
            self.pieces.append(piece)
            self.nbytes += round_up(link_bytes, TENSOR_ALIGNMENT)

    def tensors(self, address: int) -> dict[str, Tensor]:
        """Returns the tensors in a slot. A split matrix has its whole shape, but not all rows."""
        in_slot = {
            name: tensor.view(address, tensor.shape, tensor.type)
            for name, tensor in self._in_slot.items()
        }
        return in_slot | self._in_ram


class RowSplitter:
    """Splits parts as the cores' shares of each weight type say.

    `splittable` names, for each unit's name, the matrices that the ops can take in two pieces.
    """

    def __init__(self, backend: Backend, splittable: Mapping[str, frozenset[str]]) -> None:
        self._backend = backend
        self._splittable = splittable
        self._shares: dict[Type, float] = {}
        self._splits: dict[Unit, SplitPart | None] = {}

    def set_shares(self, shares: Mapping[Type, float]) -> None:
        """Sets the share of the rows that the cores take in later splits."""
        rounded = {
            dtype: round(share * _SHARE_STEPS) / _SHARE_STEPS for dtype, share in shares.items()
        }
        if rounded != self._shares:
            self._shares = rounded
            self._splits.clear()

    def split(self, part: Unit, host_copy: Array) -> SplitPart | None:
        """Returns None if the whole part must cross the link."""
        if part not in self._splits:
            self._splits[part] = self._make_split(part, host_copy)
        return self._splits[part]

    def _make_split(self, part: Unit, host_copy: Array) -> SplitPart | None:
        core_rows = {}
        for name, tensor in part.tensors().items():
            if name in self._splittable[part.name]:
                num_rows = round(self._shares[tensor.type] * tensor.shape[0])
                if num_rows:
                    core_rows[name] = num_rows

        # If the cores are late, kernels read their rows from RAM. So that must be possible.
        mapped_address = self._backend.mapped_address(host_copy)
        if not core_rows or mapped_address is None:
            return None
        split = SplitPart(part, core_rows, host_copy.ctypes.data, mapped_address)
        return split if split.nbytes <= part.nbytes else None
