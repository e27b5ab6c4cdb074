"""Parses and checks the header of one GGUF file."""

import math
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType

from ntx_gds.errors import NtxError
from ntx_gds.modelfile.header_reader import HeaderReader, damaged
from ntx_gds.sizes import round_up

MAX_KEYS = 65_536
MAX_TENSORS = 65_536
MAX_NAME_BYTES = 1_024
MAX_DIMENSIONS = 4

_VERSIONS = (2, 3)
_SNIFF_BYTES = 64
_OLD_GGML_MAGICS = (b"lmgg", b"fmgg", b"tjgg", b"algg")
_RETIRED_TYPES = {
    4: "Q4_2",
    5: "Q4_3",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    36: "IQ4_NL_4_4",
    37: "IQ4_NL_4_8",
    38: "IQ4_NL_8_8",
}


@dataclass(frozen=True)
class TensorInfo:
    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # NumPy's order: a matrix is (rows, columns), and blocks run along a row
    path: Path  # the shard that holds it
    offset: int  # from the start of that file
    nbytes: int


@dataclass(frozen=True)
class Header:
    path: Path
    size: int
    metadata: dict[str, Any]
    tensors: list[TensorInfo]


def read_header(path: Path) -> Header:
    with _open(path) as reader:
        tensor_count, key_count = _read_preamble(reader)
        metadata = _read_metadata(reader, key_count)
        tensors = [_read_tensor(reader) for _ in range(tensor_count)]
    alignment = _alignment(path, metadata)
    _check_layout(path, tensors, alignment)
    data_start = round_up(reader.position, alignment)
    tensors = [replace(tensor, offset=data_start + tensor.offset) for tensor in tensors]
    _check_size(path, tensors, reader.size)
    return Header(path, reader.size, metadata, tensors)


@contextmanager
def _open(path: Path) -> Iterator[HeaderReader]:
    try:
        if not stat.S_ISREG(
            path.stat().st_mode
        ):  # before opening: opening a pipe waits for a writer
            raise NtxError(
                f"{path} is not a regular file. Weights are read again and again, so save them to a disk."
            )
        with path.open("rb", buffering=0) as file:
            with suppress(
                AttributeError, OSError
            ):  # no read-ahead into the tensor data, where the system can be told
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            yield HeaderReader(path, file.fileno(), os.fstat(file.fileno()).st_size)
    except FileNotFoundError:
        problem = (
            "is a link to a file that does not exist" if path.is_symlink() else "does not exist"
        )
        raise NtxError(f"{path} {problem}. Check the path.") from None
    except OSError as error:
        raise NtxError(
            f"cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from None


def _read_preamble(reader: HeaderReader) -> tuple[int, int]:
    magic = reader.take(min(4, reader.size))
    if magic != b"GGUF":
        start = magic + reader.take(min(_SNIFF_BYTES, reader.size) - len(magic))
        raise NtxError(f"{reader.path} {_describe_foreign_file(start)}")
    _check_version(reader.path, *reader.unpack("<I"))
    tensor_count, key_count = reader.unpack("<QQ")
    for what, count, limit in (
        ("tensors", tensor_count, MAX_TENSORS),
        ("metadata keys", key_count, MAX_KEYS),
    ):
        if count > limit:
            raise damaged(
                reader.path, f"its header claims {count:,} {what}, and the limit is {limit:,}"
            )
    return tensor_count, key_count


def _describe_foreign_file(start: bytes) -> str:
    if not start:
        return "is empty. Download it again."
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model. Run `git lfs pull`, or give -m the hub name owner/repo."
    if start[:4] in _OLD_GGML_MAGICS:
        return "is in the old GGML format. Get a GGUF build of the model."
    if start[4:9] == b"\0\0\0\0{":
        return "is a safetensors file, not GGUF. Give -m the model's hub name, owner/repo, to have it converted."
    if start.startswith(b"PK\x03\x04"):
        return "is a zip archive or a PyTorch checkpoint, not GGUF. Get a GGUF build of the model."
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        return "is an HTML page, not a model: the download probably saved an error or a preview page. Fetch the file."
    if not any(start):
        return "starts with zeros, as an unfinished download does. Download it again."
    return f"is not a GGUF file: it starts with {start[:16]!r}. Give -m a .gguf file."


def _check_version(path: Path, version: int) -> None:
    if version in _VERSIONS:
        return
    if int.from_bytes(version.to_bytes(4, "little"), "big") in _VERSIONS:
        raise NtxError(
            f"{path} is a big-endian GGUF file. Get the little-endian build, or run gguf-convert-endian."
        )
    raise NtxError(
        f"{path} is GGUF version {version}, and ntx-gds reads 2 and 3. Get another build of the model."
    )


def _read_name(reader: HeaderReader) -> str:
    (length,) = reader.unpack("<Q")
    if length > MAX_NAME_BYTES:
        raise damaged(
            reader.path,
            f"its header has a name of {length:,} bytes, and the limit is {MAX_NAME_BYTES:,}",
        )
    return reader.take(length).decode("utf-8", "backslashreplace")


def _read_metadata(reader: HeaderReader, count: int) -> dict[str, Any]:
    metadata: dict[str, Any] = {}
    for _ in range(count):
        key = _read_name(reader)
        if key in metadata:
            raise damaged(reader.path, f"the key {key!r} appears twice")
        metadata[key] = reader.value(*reader.unpack("<I"))
    return metadata


def _read_tensor(reader: HeaderReader) -> TensorInfo:
    """The offset still counts from the start of the data."""
    path, name = reader.path, _read_name(reader)
    (rank,) = reader.unpack("<I")
    if not 1 <= rank <= MAX_DIMENSIONS:
        raise damaged(path, f"tensor {name} has {rank:,} dimensions, not 1 to {MAX_DIMENSIONS}")
    *sizes, type_number, offset = reader.unpack(f"<{rank}QIQ")
    shape = tuple(reversed(sizes))
    if 0 in shape:
        raise damaged(path, f"tensor {name} has the empty shape {shape}")
    kind = _tensor_type(path, name, type_number)
    block_size, block_bytes = GGML_QUANT_SIZES[kind]
    if shape[-1] % block_size:
        raise damaged(
            path,
            f"tensor {name} has rows of {shape[-1]:,}, not whole {kind.name} blocks of {block_size}",
        )
    return TensorInfo(name, kind, shape, path, offset, math.prod(shape) // block_size * block_bytes)


def _tensor_type(path: Path, name: str, number: int) -> GGMLQuantizationType:
    if number in GGML_QUANT_SIZES:
        return GGMLQuantizationType(number)
    kind = (
        f"the type {_RETIRED_TYPES[number]}, which llama.cpp has retired"
        if number in _RETIRED_TYPES
        else f"an unknown type (number {number}), from a newer llama.cpp or a fork of it"
    )
    raise NtxError(
        f"{path}: tensor {name} has {kind}. Use a standard quantisation such as Q4_K_M or Q8_0."
    )


def _alignment(path: Path, metadata: dict[str, Any]) -> int:
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise damaged(path, f"general.alignment is {alignment!r:.40}, not a power of two")
    return alignment


def _check_layout(path: Path, tensors: list[TensorInfo], alignment: int) -> None:
    previous = None
    for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
        if tensor.offset % alignment:
            raise damaged(
                path,
                f"tensor {tensor.name} is at offset {tensor.offset:,}, not a multiple of {alignment}",
            )
        if previous and previous.offset + previous.nbytes > tensor.offset:
            raise damaged(path, f"tensors {previous.name} and {tensor.name} overlap")
        previous = tensor


def _check_size(path: Path, tensors: list[TensorInfo], size: int) -> None:
    expected = max((tensor.offset + tensor.nbytes for tensor in tensors), default=0)
    if expected > size:
        raise NtxError(
            f"{path} is cut short: expected {expected:,} bytes, found {size:,}. Finish the download, or start it again."
        )
