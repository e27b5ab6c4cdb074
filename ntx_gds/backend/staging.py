"""A staging buffer carries small arrays from the host to the device."""

from collections.abc import Sequence

import numpy as np
from gguf import GGMLQuantizationType as Type

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend
from ntx_gds.backend.tensor import Tensor


class Staging:
    """A device buffer, and pinned host memory of the same size. Fill `host()`, then `send`."""

    def __init__(self, backend: Backend, device: Tensor) -> None:
        self.device = device
        self._stream = backend.compute
        self._host = backend.alloc_pinned(device.nbytes)
        self._sent = backend.event()

    def host(self) -> Array:
        """Returns the host's bytes. Blocks until the last upload has finished reading them."""
        self._sent.sync()
        return self._host

    def send(self, nbytes: int) -> None:
        """Queues an upload of the first `nbytes` on the compute stream."""
        self._stream.upload(self._host[:nbytes], self.device)
        self._stream.record(self._sent)

    def send_indices(self, indices: Sequence[int]) -> Tensor:
        """Uploads integers. Returns them as an int32 tensor, which the next upload overwrites."""
        count = len(indices)
        self.host().view(np.int32)[:count] = indices
        self.send(4 * count)
        return self.device.view(0, (count,), Type.I32)
