"""Declares sparse attention: an indexer picks some keys for each row, and attention reads those.

A row's *picks* are int32 key indices, as `Rows` counts them. They ascend, hold only keys that the
row sees, and are padded at the end with NO_KEY.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ntx_gds.backend.ops.core import KVType, Linear, Rows
from ntx_gds.backend.tensor import Tensor

NO_KEY = -1
INDEX_NORM_EPS = 1e-6  # of the LayerNorm on index keys


class Entries(NamedTuple):
    """A cache with one vector for every `ratio` tokens. An entry goes by its last token's index.

    A row sees the entries whose last token it sees. Those that a node of a draft tree completes
    differ from branch to branch, so a pooled cache keeps them apart, with a place for every token.
    """

    pages: Tensor  # [page, byte]
    group: int  # its page group
    values: int  # in an entry
    kv_type: KVType = "f16"
    ratio: int = 1
    tree_pages: Tensor | None = None
    tree_group: int = 0
    tree_slot_bytes: int = 0  # The entry leads its token's slot, which has this size.


@dataclass(frozen=True)
class IndexerDims:
    """A model with an indexer has this in `Dims.extras`.

    Attributes:
        top_k: How many entries a row picks.
        ratio: How many tokens an entry stands for.
        expand: The picks list every token of a picked entry, and then the tokens after the last
            whole entry. Otherwise they list only each entry's last token.
        rope_start: The first value of a head that RoPE rotates, where the ops are given angles.
        rope_neox: It pairs the two halves of the rotated values, and not neighbours.
        q_input_dim: The width from which `linear` projects the queries, for the workspace's sake.
    """

    n_head: int
    head_dim: int
    top_k: int
    ratio: int = 1
    expand: bool = False
    rope_start: int = 0
    rope_neox: bool = False
    q_input_dim: int = 0

    @property
    def q_dim(self) -> int:
        return self.n_head * self.head_dim

    @property
    def width(self) -> int:
        """Returns the length of a row's picks."""
        if not self.expand:
            return self.top_k
        return self.top_k * self.ratio + self.ratio - 1


class IndexKeyWeights(NamedTuple):
    """What an indexer over single tokens projects from its layer's input, but for the queries."""

    key: Linear  # to [head_dim]
    norm_weight: Tensor  # [head_dim], of a LayerNorm
    norm_bias: Tensor
    head_weights: Linear  # to [n_head]


@dataclass(frozen=True)
class LatentDims:
    """A model that calls `latent_attention` has this in `Dims.extras`."""

    n_head: int
    head_dim: int


class KeySource(NamedTuple):
    """Says which of a cache's entries a row attends to. By default that is all that it sees."""

    entries: Entries
    window: int = 0  # only so many of the latest
    picks: Tensor | None = None  # only these, as int32 [row, width]


class SparseOps(ABC):
    """The indexer, and attention over lists of entries. All take the `Rows` of page group 0."""

    @abstractmethod
    def store_index_keys(
        self,
        x: Tensor,
        norm: Tensor | None,
        weights: IndexKeyWeights,
        angles: Tensor,
        rows: Rows,
        cache: Tensor,
        dims: IndexerDims,
        head_weights: Tensor,
    ) -> None:
        """Norms x, and stores rope(layer_norm(key(x))) in a cache of FP16 entries.

        It also projects x to `head_weights`, [row, n_head].
        """

    @abstractmethod
    def select_keys(
        self,
        q: Tensor,
        head_weights: Tensor | None,
        keys: Entries,
        rows: Rows,
        dims: IndexerDims,
        out: Tensor,
        *,
        angles: Tensor | None = None,
    ) -> None:
        """Picks each row's best `top_k` entries. Of equal scores, the earlier entry's wins.

        An entry's score is the sum over heads of weight * relu(q . key).

        Args:
            q: The queries, [row, n_head * head_dim]. With `angles`, they are rotated first.
            head_weights: [row, n_head]. Without them, each is 1.
            keys: They must be FP16.
            out: Receives the picks, [row, dims.width].
        """

    @abstractmethod
    def latent_attention(
        self,
        q: Tensor,
        rows: Rows,
        sources: Sequence[KeySource],
        scale: float,
        sinks: Tensor | None,
        out: Tensor,
        *,
        angles: Tensor | None = None,
    ) -> None:
        """Attends with one softmax to one or two sources, whose entries are both key and value.

        `q` and `out` are [row, n_head * head_dim], and must not overlap. `sinks` has one more
        score for each head, with no value. The first source must give every row an entry.

        With `angles`, each result's last values are rotated back, in neighbouring pairs.
        """
