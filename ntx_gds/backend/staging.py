"""A staging buffer carries small arrays from the host to the device."""

from collections.abc import Sequence

import numpy as np
from gguf import GGMLQuantizationType as Type

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend
from ntx_gds.backend.tensor import Tensor


class Staging:
    """A device buffer and its pinned twin."""

    def __init__(self, backend: Backend, device: Tensor) -> None:
        self._stream, self.device = backend.compute, device
        self._host, self._sent = backend.alloc_pinned(device.nbytes), backend.event()

    def host(self) -> Array:
        """Blocks until the last upload has left it."""
        self._sent.sync()
        return self._host

    def send(self, nbytes: int) -> None:
        self._stream.upload(self._host[:nbytes], self.device)
        self._stream.record(self._sent)

    def send_indices(self, indices: Sequence[int]) -> Tensor:
        self.host().view(np.int32)[: len(indices)] = indices
        self.send(4 * len(indices))
        return self.device.view(0, (len(indices),), Type.I32)
