"""Brings a batch's rows of the model's lookup tables from their files to the device.

The reads run on native threads, beside the host's other work and the layers before the table's.
The page cache keeps the rows that are used often, in RAM that nothing else wants.
"""

from collections.abc import Mapping
from contextlib import ExitStack, closing

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.core import FEW_ROWS
from ntx_gds.backend.staging import Staging
from ntx_gds.backend.tensor import Tensor
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.modelfile.open_file import OpenFile
from ntx_gds.models.blocks.tables import NO_TOKEN, TableSpec
from ntx_gds.models.decoder import Decoder
from ntx_gds.native.row_reader import RowReader
from ntx_gds.runner.batch import Batch


class TableInputs:
    """Feeds all of a model's tables, of which most models have none. `cleanup` ends the threads."""

    def __init__(
        self,
        model: Decoder,
        backend: Backend,
        buffers: Mapping[TableSpec, Tensor],
        cleanup: ExitStack,
    ) -> None:
        self._first_layers = model.tables
        self._feeds = {}
        for table, buffer in buffers.items():
            file = model.file.shards[table.tensor.path]
            feed = _TableFeed(table, file, Staging(backend, buffer))
            self._feeds[table] = cleanup.enter_context(closing(feed))

    def start(self, batch: Batch, first_layer: int = 0) -> None:
        """Starts the reads that the layers from `first_layer` on need for the batch."""
        for table, feed in self._feeds.items():
            if self._first_layers[table] >= first_layer:
                feed.start(batch)

    def send(self, layer: int) -> None:
        """Queues the upload of what the layers up to this one need. It waits for those reads."""
        for table, feed in self._feeds.items():
            if self._first_layers[table] <= layer and not feed.is_sent:
                feed.send()


class _TableFeed:
    """Reads and uploads the rows of one table."""

    def __init__(self, table: TableSpec, file: OpenFile, staging: Staging) -> None:
        self._table = table
        self._staging = staging
        self._row_bytes = table.tensor.nbytes // table.tensor.shape[0]
        self._reader = RowReader(file, self._row_bytes)
        self._batch = Batch()
        self._read_of_lookup: Array = np.empty(0, np.intp)
        self.is_sent = True

    def close(self) -> None:
        self._reader.close()

    def start(self, batch: Batch) -> None:
        self._batch = batch
        self._read_of_lookup = self._start_reads(batch_ngrams(batch, self._table.ngram_size))
        self.is_sent = False

    def send(self) -> None:
        rows = self._reader.wait()
        nbytes = len(self._read_of_lookup) * self._row_bytes
        out = self._staging.host()[:nbytes].reshape(-1, self._row_bytes)
        np.take(rows, self._read_of_lookup, axis=0, out=out, mode="clip")  # "raise" would buffer.
        self._staging.send(nbytes)
        self.is_sent = True
        if len(self._batch.tokens) > FEW_ROWS:
            self._read_ahead()

    def _start_reads(self, ngrams: Array) -> Array:
        """Reads each distinct row once, in the file's order. Returns each lookup's read."""
        lookups = self._table.select(ngrams).ravel()
        indices, read_of_lookup = np.unique(lookups, return_inverse=True)
        self._reader.start(self._table.tensor.offset + indices * self._row_bytes)
        return read_of_lookup

    def _read_ahead(self) -> None:
        """Brings the rows of a prompt's next pass into the page cache, while this pass runs."""
        budget = len(self._batch.tokens)
        ngrams = []
        for sequence in self._batch.sequences:
            stop = min(sequence.length + budget, len(sequence.token_ids))
            positions = range(sequence.length, stop)
            if positions:
                ngrams.append(_committed_ngrams(sequence, positions, self._table.ngram_size))
                budget -= len(positions)
        if ngrams:
            self._start_reads(np.concatenate(ngrams))


def batch_ngrams(batch: Batch, ngram_size: int) -> Array:
    """Returns each row's token, and then those before it in its sequence or its tree's path."""
    ngrams = np.empty((len(batch.tokens), ngram_size), np.int64)
    stops = [*batch.starts[1:], len(batch.tokens)]
    for sequence, start, stop in zip(batch.sequences, batch.starts, stops, strict=True):
        while stop > start and batch.tree_mask[stop - 1]:  # The nodes come last.
            stop -= 1
            ngrams[stop] = _node_ngram(sequence, batch.tree_mask[stop], ngram_size)
        if stop > start:
            positions = range(batch.positions[start], batch.positions[stop - 1] + 1)
            ngrams[start:stop] = _committed_ngrams(sequence, positions, ngram_size)
    return ngrams


def _committed_ngrams(sequence: CachedSequence, positions: range, ngram_size: int) -> Array:
    first = positions.start - ngram_size + 1
    padding = [NO_TOKEN] * max(-first, 0)
    tokens = np.array(padding + sequence.token_ids[max(first, 0) : positions.stop], np.int64)
    latest = np.arange(ngram_size - 1, len(tokens))
    ngrams: Array = tokens[latest[:, None] - np.arange(ngram_size)]
    return ngrams


def _node_ngram(sequence: CachedSequence, ancestor_mask: int, ngram_size: int) -> list[int]:
    ngram: list[int] = []
    while ancestor_mask and len(ngram) < ngram_size:
        node = ancestor_mask.bit_length() - 1  # A node comes after its ancestors.
        ngram.append(sequence.node_tokens[node])
        ancestor_mask ^= 1 << node
    position = sequence.length - 1
    while len(ngram) < ngram_size:
        ngram.append(sequence.token_ids[position] if position >= 0 else NO_TOKEN)
        position -= 1
    return ngram
