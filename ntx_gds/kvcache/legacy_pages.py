"""Decides which pages of format 1, which release 0.1.0 wrote, belong to the loaded model.

Their key hashes the model's path, size and modification time. Another model may have had all three,
and a path that was pointed elsewhere during a load left its pages under the wrong key with no
trace. So the key only finds candidates. A page is used if it was last used after the file's last
change, and if the loaded weights give the same KV again for the tokens that disk_search.py chooses.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.cpu.kv_cache import unpack_kv
from ntx_gds.backend.ops.core import PAGE_SIZE, Dims
from ntx_gds.kvcache.disk_search import LegacyKey, StoredPage
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.kvcache.storage import KVStorage
from ntx_gds.modelfile.identity import version_1_key
from ntx_gds.models.decoder import Decoder

# Rounding depends on the shape of a batch. It may move a token's K or V by this share of its norm.
TOLERANCE = 0.02
_CTIME_LAG_NS = 10_000_000  # The clock that stamps files may be a whole tick behind.

# This runs one pass, which overwrites the sequence's KV at each position with that of its token.
Recompute = Callable[[CachedSequence, Mapping[int, int]], None]


def legacy_key(model: Decoder, storage: KVStorage) -> LegacyKey | None:
    """Returns where format 1 filed the model's pages, or None if none of them can be proven."""
    if model.recurrent_blocks:  # Only a whole prefill could check a recurrent state.
        return None
    shards = model.file.identity_shards.values()
    changed_ns = max(shard.stamp().ctime_ns for shard in shards) + _CTIME_LAG_NS
    return LegacyKey(storage.identity_with(version_1_key(shards)), changed_ns)


class LegacyPages:
    """Checks legacy pages against the loaded weights, on the engine's thread."""

    def __init__(
        self, key: LegacyKey, dims: Dims, storage: KVStorage, recompute: Recompute
    ) -> None:
        self.key = key
        self._dims = dims
        self._storage = storage
        self._recompute = recompute

    def count_proven(self, sequence: CachedSequence, pages: Sequence[StoredPage]) -> int:
        """Counts the leading `pages` that may be used. They are the last pages of `sequence`.

        If any of them needs a check, it runs one pass. Blocks.
        """
        first_index = len(sequence.pages) - len(pages)
        token_at = {}
        for index, page in enumerate(pages, first_index):
            for offset in page.offsets_to_check:
                token_at[index * PAGE_SIZE + offset] = page.row.tokens[offset]
        if token_at:
            self._recompute(sequence, token_at)

        for count, page in enumerate(pages):
            if page.offsets_to_check:
                recomputed = self._read_page(sequence, first_index + count)
                if not self._agree(page, recomputed):
                    return count
        return len(pages)

    def _read_page(self, sequence: CachedSequence, index: int) -> Array:
        """Returns one of the sequence's pages, as the disk stores it. Blocks."""
        tables = [sequence.pages, *sequence.window_pages]
        return self._storage.layout.join([self._storage.read(table[index]) for table in tables])

    def _agree(self, page: StoredPage, recomputed: Array) -> bool:
        """Compares the K and the V of each checked token in each layer, each on its own."""
        with np.errstate(all="ignore"):  # Any bytes may be there. A NaN compares as unequal.
            stored_kv = self._vectors(page.data, page.offsets_to_check)
            expected_kv = self._vectors(recomputed, page.offsets_to_check)
            errors = np.linalg.norm(stored_kv - expected_kv, axis=-1)
            limits = TOLERANCE * np.linalg.norm(expected_kv, axis=-1)
            return bool(np.all(errors <= limits))

    def _vectors(self, data: Array, offsets: tuple[int, ...]) -> Array:
        """Converts a page's bytes to float32 [layer * offset, k or v, value]."""
        slot_bytes = self._dims.kv_slot_bytes
        by_slot = data.view(np.uint8).reshape(-1, PAGE_SIZE, slot_bytes)
        kv = unpack_kv(by_slot[:, list(offsets)].reshape(-1, slot_bytes), self._dims)
        return kv.reshape(*kv.shape[:2], -1)
