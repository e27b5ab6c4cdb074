"""The embedding table stays on the host. Only the rows of a batch's tokens go to the device."""

from collections.abc import Callable

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.io.host_memory import host_array
from ntx_gds.io.reader import ALIGNMENT, Reader
from ntx_gds.sizes import round_up
from ntx_gds.weights.units import Unit


class Embedding:
    """Looks up rows of the embedding table: in RAM once it is loaded, and otherwise in its file."""

    def __init__(self, unit: Unit, reader: Reader[Array]) -> None:
        self._unit = unit
        self._reader = reader
        (self._table,) = unit.tensors().values()
        self._rows_in_ram: Array | None = None  # This is uint8 [token, byte].

    def load(self, advance: Callable[[float], None]) -> None:
        """Reads the whole table into RAM. Blocks."""
        memory = host_array(self._unit.nbytes)
        bytes_read = sum(self._reader.read_all(self._unit.host_ranges(memory)))
        advance(bytes_read)
        table = self._table
        table_bytes = memory[table.address : table.address + table.nbytes]
        self._rows_in_ram = table_bytes.reshape(table.shape[0], -1)

    def gather(self, tokens: Array, out: Array) -> None:
        """Fills out[token, byte] with the tokens' rows, in the file's type. Blocks."""
        if self._rows_in_ram is not None:
            out[:] = self._rows_in_ram[tokens]
            return
        distinct_tokens, inverse = np.unique(tokens, return_inverse=True)
        distinct_rows = self._read_rows(distinct_tokens.tolist())
        out[:] = distinct_rows[inverse]

    def _read_rows(self, tokens: list[int]) -> Array:
        """Reads each token's row from the file. Returns uint8 [token, byte]."""
        (extent,) = self._unit.extents
        table_offset = extent.file_offset + self._table.address
        row_bytes = self._table.row_bytes
        # A read must start at an aligned offset, so it takes in some bytes before the row.
        buffer_bytes = round_up(row_bytes, ALIGNMENT) + ALIGNMENT
        buffers = host_array(len(tokens) * buffer_bytes).reshape(-1, buffer_bytes)

        reads = []
        rows = []
        for token, buffer in zip(tokens, buffers, strict=True):
            row_offset = table_offset + token * row_bytes
            padding = row_offset % ALIGNMENT
            reads.append((extent.path, row_offset - padding, padding + row_bytes, buffer))
            rows.append(buffer[padding : padding + row_bytes])
        for _ in self._reader.read_all(reads):
            pass  # The reads run as the iterator is consumed.
        return np.stack(rows)
