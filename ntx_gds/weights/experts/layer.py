"""One layer's experts. The expert is a tensor's slowest axis, so each is read in place, as a slice of every tensor."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ntx_gds.backend.tensor import Tensor
from ntx_gds.io.reader import ALIGNMENT
from ntx_gds.modelfile.gguf_file import TensorInfo
from ntx_gds.sizes import round_up
from ntx_gds.weights.units import Unit


class ExpertStack:
    """The tensors are gate, up and down. The first two may be one, with the gate's rows first."""

    def __init__(
        self, name: str, tensors: Mapping[str, TensorInfo], file_sizes: Mapping[Path, int]
    ) -> None:
        self.name, self._tensors, self._file_sizes = name, tensors, file_sizes
        self._units: dict[int, Unit] = {}
        self.experts = next(iter(tensors.values())).shape[0]
        slices = [info.nbytes // self.experts for info in tensors.values()]
        self.expert_bytes = sum(slices)
        self.slot_bytes = sum(
            round_up(nbytes, ALIGNMENT) + ALIGNMENT for nbytes in slices
        )  # at any offset

    def unit(self, expert: int) -> Unit:
        if expert not in self._units:
            slices = {key: self._slice(info, expert) for key, info in self._tensors.items()}
            self._units[expert] = Unit(f"{self.name}.{expert}", slices, self._file_sizes)
        return self._units[expert]

    def matrices(self, expert: int = 0) -> list[Tensor]:
        """Gate, up and down, with addresses from the start of the unit."""
        first, *rest = map(self.unit(expert).tensors().__getitem__, self._tensors)
        size = first.shape[0] // 2
        return (
            [first, *rest]
            if len(rest) == 2
            else [first.rows(0, size), first.rows(size, size), *rest]
        )

    def _slice(self, info: TensorInfo, expert: int) -> TensorInfo:
        nbytes = info.nbytes // self.experts
        return replace(
            info, shape=info.shape[1:], offset=info.offset + expert * nbytes, nbytes=nbytes
        )
