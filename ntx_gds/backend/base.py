"""A backend is ops and transfers. This file has the transfers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

import numpy as np
from gguf import GGMLQuantizationType as Type

from ntx_gds.arrays import Array
from ntx_gds.backend.ops.core import Dims, Ops
from ntx_gds.backend.tensor import Tensor
from ntx_gds.io.host_memory import host_array
from ntx_gds.io.reader import IOChoice, Reader
from ntx_gds.sizes import round_up

OVERSHOOT_BYTES = 32  # kernels may read this far past a tensor

Upload = Callable[[Array, Tensor], None]


class Event(ABC):
    """A fence. Waiting on one that was never recorded passes at once; otherwise it means its last recording."""

    @abstractmethod
    def sync(self) -> None:
        """Blocks the calling thread, which may be any."""


class Stream(ABC):
    """A queue of device work. Only `sync` blocks; host arrays must stay alive and unchanged until the work is done."""

    @abstractmethod
    def upload(self, source: Array, out: Tensor) -> None: ...

    @abstractmethod
    def download(self, source: Tensor, out: Array) -> None: ...

    @abstractmethod
    def copy(self, source: Tensor, out: Tensor) -> None: ...

    @abstractmethod
    def record(self, event: Event) -> None: ...

    @abstractmethod
    def wait(self, event: Event) -> None: ...

    @abstractmethod
    def sync(self) -> None: ...


class Backend(ABC):
    """Owns all that it hands out, until it is closed."""

    name: str
    description: str
    pci_bus_id: str | None = None  # of the GPU
    compute: Stream
    copy: Stream
    shares_ram = False  # its device memory is the host's
    granule: int  # allocations are rounded up to this
    chunk_rows: int  # the most rows that an op takes. It ignores budgets, so placement cannot change a logit

    def __init__(self) -> None:
        self.allocated_bytes = 0
        self.cleanup = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self.cleanup:
            self.sync()

    @contextmanager
    def scope(self) -> Iterator[ExitStack]:
        """What is allocated or pinned inside is given back at the end, after the stack's own callbacks."""
        outer, self.cleanup, allocated = self.cleanup, ExitStack(), self.allocated_bytes
        try:
            with self.cleanup, ExitStack() as inner:
                inner.callback(self.sync)
                yield inner
        finally:
            self.cleanup, self.allocated_bytes = outer, allocated

    def sync(self) -> None:
        self.copy.sync()
        self.compute.sync()

    def footprint(self, nbytes: int) -> int:
        """What `alloc(nbytes)` costs."""
        return round_up(nbytes + OVERSHOOT_BYTES, self.granule)

    def alloc(self, nbytes: int) -> Tensor:
        """Uninitialised device memory, aligned for direct reads."""
        address = self._allocate(self.footprint(nbytes))
        self.allocated_bytes += self.footprint(nbytes)
        return Tensor(address, (nbytes,))

    def alloc_pinned(self, nbytes: int) -> Array:
        memory = host_array(nbytes)
        self.pin(memory)
        return memory

    def from_host(self, values: Array, out: Tensor) -> None:
        """Blocks until it is there."""
        self.compute.upload(np.ascontiguousarray(values), out)
        self.compute.sync()

    def to_host(self, tensor: Tensor) -> Array:
        """Blocks until the compute stream has produced it."""
        out = np.empty(tensor.nbytes, np.uint8)
        self.compute.download(tensor, out)
        self.compute.sync()
        return out.view(np.float32).reshape(tensor.shape) if tensor.type == Type.F32 else out

    def run_graph(self, key: Hashable, work: Callable[[], None], *, piece: bool = False) -> None:
        """Queues the ops that `work` queues. Equal keys promise equal ops, on the same addresses.

        A `piece` has a few ops, and is one of a bounded number that are all kept.
        """
        work()

    def faster_upload(self, memory: Array, scratch: Tensor) -> Upload | None:
        """A stand-in for `copy.upload` that slows the ops beside it, if it moves this pinned memory faster. Blocks."""
        return None

    def setup_s(self) -> float:
        """The time so far on work that is done once, such as compiling. Timings that include some are not typical."""
        return 0.0

    def overhead_bytes(self) -> int:
        """Device memory to set aside for what the driver and libraries take on our behalf."""
        return 0

    def used_bytes(self) -> int:
        """All of our device memory now, overhead included."""
        return self.allocated_bytes

    def check_weights(self, tensors: Iterable[Tensor]) -> None:
        """Raises if the ops cannot take weights at these addresses."""
        return

    @abstractmethod
    def free_bytes(self) -> int:
        """The device memory that we could have in all, overhead included."""

    @abstractmethod
    def automatic_budget(self) -> int:
        """The part of that which we take unless told otherwise."""

    @abstractmethod
    def _allocate(self, nbytes: int) -> int: ...

    @abstractmethod
    def pin(self, memory: Array) -> bool:
        """Page-locks part of a `host_array`. If the driver refuses, copies from it still work, more slowly."""

    @abstractmethod
    def map_for_kernels(self, memory: Array, scratch: Tensor) -> int | None:
        """Where kernels find pinned memory. None if they read it much more slowly than a stream uploads it."""

    @abstractmethod
    def event(self) -> Event: ...

    @abstractmethod
    def open_reader(self, files: Mapping[Path, int], choice: IOChoice) -> Reader[Tensor]:
        """Reads from files of the given sizes into device memory. Close it before the backend."""

    @abstractmethod
    def workspace_bytes(self, dims: Dims, rows: int) -> int:
        """What `make_ops` allocates."""

    @abstractmethod
    def make_ops(self, dims: Dims, rows: int) -> Ops: ...

    @abstractmethod
    def memory_gb_s(self, budget: int) -> float:
        """Bytes read and written by a copy within device memory, larger than its caches if `budget` allows."""

    @abstractmethod
    def pass_estimator(
        self, budget: int, spare_bytes: int
    ) -> Callable[[Sequence[Tensor], int], float]:
        """From short measurements: the seconds that so many rows take through matrices of these shapes and types."""

    def use_spare(self, constants: Tensor, spare_bytes: int) -> None:
        """Offers unused budget, shared with earlier calls, for speeding up ops on bytes that will not change again."""
        return
