"""One allocation holds the KV cache, a long pass's scratch and cached weights.

    0                                          floor                          pool_bytes
    | KV pages, lowest free first | scratch ... |      weights that fit above the floor |

So a large context costs nothing until it is written. Only the floor moves, and no address changes,
which keeps CUDA graphs and cuFile's registration valid.
"""

from typing import Protocol

from ntx_gds.backend.base import Backend
from ntx_gds.planner.plan import Plan


class Tenant(Protocol):
    """A tenant keeps weights in the part of the pool that lies above the floor."""

    def set_floor(self, nbytes: int) -> None:
        """Leaves the pool's first `nbytes` to whatever is queued on the compute stream from now on.

        It is called between passes. If the floor has fallen, the tenant may use the memory again,
        after the work that is on the compute stream so far.
        """


class VramPool:
    """Moves the floor in steps, since each move costs the tenants some work.

    Attributes:
        weight_bytes: The size of the weights in each tier, at the present floor.
    """

    def __init__(self, backend: Backend, plan: Plan) -> None:
        self.memory = backend.alloc(plan.pool_bytes)
        self.floor = 0
        self.weight_bytes = plan.weight_bytes_at(self.floor)
        self.tenants: list[Tenant] = []
        self._plan = plan

    def reserve(self, nbytes: int) -> None:
        """Raises the floor, if the first `nbytes` are not all below it."""
        if nbytes > self.floor:
            self._move_floor(nbytes)

    def fit(self, nbytes: int) -> None:
        """Reserves the first `nbytes`, and gives the weights what is well above them.

        The margin keeps a draft tree's pages, which come and go, from moving the floor each pass.
        """
        if not nbytes <= self.floor <= nbytes + 2 * self._plan.floor_step:
            self._move_floor(nbytes)

    def _move_floor(self, nbytes: int) -> None:
        assert nbytes <= self._plan.max_floor
        self.floor = self._plan.floor_for(nbytes)
        self.weight_bytes = self._plan.weight_bytes_at(self.floor)
        for tenant in self.tenants:
            tenant.set_floor(self.floor)
