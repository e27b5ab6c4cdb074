"""The size that a multi-token-prediction layer adds to `Dims.extras`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Joined:
    width: int  # of an embedding and a hidden state side by side, which one matrix projects
