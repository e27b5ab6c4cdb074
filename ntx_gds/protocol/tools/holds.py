"""A call that may only be a draft or an example is held: it is parsed aside until that is clear."""

from enum import Enum, auto


class Hold(Enum):
    """Says what a call must show before it counts."""

    NONE = auto()
    UNTIL_CLOSED = auto()
    UNTIL_TURN_ENDS = auto()
