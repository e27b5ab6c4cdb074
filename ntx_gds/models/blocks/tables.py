"""A block may look up rows of a table that is far too large to load, by token ids alone."""

from collections.abc import Callable
from dataclasses import dataclass

from ntx_gds.arrays import Array
from ntx_gds.modelfile.gguf_file import TensorInfo

NO_TOKEN = -1  # This stands for the tokens before a sequence's first.


@dataclass(frozen=True, eq=False)
class TableSpec:
    """Declares a table that stays in its file. It is part of no unit, and no plan places it.

    The runner starts to read a batch's rows when the pass begins. By the time that the block runs,
    `ForwardContext.table_rows` has them.

    Attributes:
        tensor: The table, [row, value].
        ngram_size: A token's rows depend on so many tokens: itself, and those just before it.
        select: Maps n-grams, [token, ngram_size] with the latest first, to the indices of their
            rows, [token, rows_per_token].
    """

    tensor: TensorInfo
    ngram_size: int
    rows_per_token: int
    select: Callable[[Array], Array]

    @property
    def values_per_token(self) -> int:
        return self.rows_per_token * self.tensor.shape[1]
