"""The sizes of latent attention that `Dims` lacks."""

from typing import NamedTuple


class LatentSizes(NamedTuple):
    plain: int  # of a head's query and key, the values that are not rotated
    value: int
    q_rank: int  # 0 where q is projected in one step
