"""Describes how a feed-forward network, dense or an expert, joins its gate and up projections."""

from enum import IntEnum
from typing import NamedTuple


class GateFunction(IntEnum):
    """Names a function of gate g and up u. The values are those of kernels/cores/arithmetic.h."""

    SWIGLU = 0  # silu(g) * u
    GEGLU = 1  # gelu(g) * u, with GELU in its tanh form
    GPT_OSS = 2  # g * sigmoid(1.702 * g) * (u + 1)


class Activation(NamedTuple):
    """A gate function, with a limit on its inputs.

    If there is a limit, g is first cut to at most `limit`, and u to between -`limit` and `limit`.
    """

    function: GateFunction = GateFunction.SWIGLU
    limit: float = 0.0  # 0 means none.


SWIGLU = Activation()
GEGLU = Activation(GateFunction.GEGLU)
GPT_OSS_SWIGLU = Activation(GateFunction.GPT_OSS, limit=7.0)
