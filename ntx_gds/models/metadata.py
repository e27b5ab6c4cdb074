"""An architecture's metadata, read with checks."""

import math

from ntx_gds.errors import NtxError
from ntx_gds.modelfile.gguf_file import GGUFFile


class Metadata:
    """Keys are given without the architecture's name. One with no default must be there."""

    def __init__(self, file: GGUFFile) -> None:
        self.file, self.architecture = file, file.string("general.architecture")

    def __contains__(self, key: str) -> bool:
        return self._whole(key) in self.file.metadata

    def size(self, key: str, most: int, default: int | None = None, least: int = 1) -> int:
        if not least <= (value := self.file.integer(self._whole(key), default)) <= most:
            raise damaged(self.file, f"{self._whole(key)} is {value}, outside {least} to {most}")
        return value

    def count(self, key: str, most: int) -> int:
        """0 if it is not there."""
        return self.size(key, most, 0, least=0)

    def positive(self, key: str, default: float | None = None) -> float:
        if not 0 < (value := self.file.number(self._whole(key), default)) < math.inf:
            raise damaged(
                self.file, f"{self._whole(key)} is {value}, but must be a positive number"
            )
        return value

    def multiplier(self, key: str, unset: float = 1.0) -> float:
        """0 stands for unset too."""
        if not (value := self.file.number(self._whole(key), 0.0)):
            return unset
        if not 1e-9 < value < 1e9:
            raise damaged(self.file, f"{self._whole(key)} is {value}, outside 1e-9 to 1e9")
        return value

    def flag(self, key: str, default: bool) -> bool:
        return self.file.flag(self._whole(key), default)

    def string(self, key: str, default: str) -> str:
        return self.file.string(self._whole(key), default)

    def unsupported(self, variant: str) -> NtxError:
        return NtxError(
            f"{self.file.path} is a {self.architecture} {variant}, which is not supported. Use another model."
        )

    def _whole(self, key: str) -> str:
        return f"{self.architecture}.{key}"


def damaged(file: GGUFFile, problem: str) -> NtxError:
    return NtxError(f"{file.path} is not a valid model: {problem}. Download or convert it again.")
