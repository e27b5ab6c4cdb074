"""The embedding table stays on the host, in RAM or in its file. Only the rows of a batch go to the device."""

from collections.abc import Callable

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.io.host_memory import host_array
from ntx_gds.io.reader import ALIGNMENT, Reader
from ntx_gds.sizes import round_up
from ntx_gds.weights.units import Unit


class Embedding:
    def __init__(self, unit: Unit, reader: Reader[Array]) -> None:
        self._unit, self._reader = unit, reader
        (self.table,) = unit.tensors().values()
        self._rows: Array | None = None

    def load(self, advance: Callable[[float], None]) -> None:
        memory = host_array(self._unit.nbytes)
        advance(sum(self._reader.read_all(self._unit.host_ranges(memory))))
        self._rows = memory[self.table.address :][: self.table.nbytes].reshape(
            self.table.shape[0], -1
        )

    def gather(self, tokens: Array, out: Array) -> None:
        """Fills out[token, byte]."""
        if self._rows is not None:
            out[:] = self._rows[tokens]
            return
        (extent,), row_bytes = self._unit.extents, self.table.row_bytes
        distinct, back = np.unique(tokens, return_inverse=True)
        starts = [
            extent.offset + self.table.address + token * row_bytes for token in distinct.tolist()
        ]
        pitch = round_up(row_bytes, ALIGNMENT) + ALIGNMENT
        windows = host_array(len(starts) * pitch).reshape(-1, pitch)
        skews = [start % ALIGNMENT for start in starts]
        reads = zip(starts, skews, windows, strict=True)
        sum(
            self._reader.read_all(
                (extent.path, start - skew, skew + row_bytes, to) for start, skew, to in reads
            )
        )
        out[:] = np.stack(
            [window[skew : skew + row_bytes] for window, skew in zip(windows, skews, strict=True)]
        )[back]
