"""Converts a folder of safetensors to one GGUF, a few rows at a time."""

import os
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGML_QUANT_VERSION, GGMLQuantizationType, LlamaFileType
from gguf.quants import quantize
from numpy.typing import NDArray

from ntx_gds.errors import NtxError
from ntx_gds.hub.convert.hf_config import HFConfig, read_config
from ntx_gds.hub.convert.hf_files import weight_files
from ntx_gds.hub.convert.hf_tensors import OUTPUT, Expected, expected_tensors, flattened, is_derived
from ntx_gds.hub.convert.hf_vocab import vocab_metadata
from ntx_gds.hub.convert.safetensors import StoredTensor, open_safetensors
from ntx_gds.hub.disk_space import require_space
from ntx_gds.modelfile.gguf_write import TensorSpec, write_header
from ntx_gds.report import Reporter

# Raise this whenever the same source would convert differently: cached files are then made again.
FORMAT_VERSION = 1
FORMAT_KEY = "ntx_gds.conversion_version"
DEFAULT_QUANT = "Q8_0"

_FILE_TYPES = {
    "Q8_0": LlamaFileType.MOSTLY_Q8_0,
    "F16": LlamaFileType.MOSTLY_F16,
    "F32": LlamaFileType.ALL_F32,
}
_CHUNK_VALUES = 1 << 21
_THREADS = min(8, os.cpu_count() or 1)


_Read = Callable[[range], NDArray[np.float32]]


@dataclass(frozen=True)
class _Job:
    spec: TensorSpec
    parts: list[tuple[_Read, range]]  # the rows that make it up, and where to read them
    interleave: bool = False


def convert(
    source: Path, out: Path, quant: str, reporter: Reporter, name: str | None = None
) -> None:
    """`quant` is Q8_0, F16 or F32. `out` appears only when it is whole."""
    name = name or source.resolve().name
    quant, config = check_quant(quant, name), read_config(source)
    jobs = _jobs(source, config, quant)
    metadata = config.metadata() | _provenance(name, quant) | vocab_metadata(source, config.vocab)
    total = sum(job.spec.nbytes for job in jobs)
    require_space([(out, total)])
    _announce(name, quant, config, reporter)
    partial = out.with_name(f"{out.name}.{uuid.uuid4().hex}.partial")
    try:
        offsets = write_header(partial, metadata, [job.spec for job in jobs])
        with reporter.progress(f"Converting {name}", total, in_bytes=True) as advance:
            _write_tensors(partial, zip(jobs, offsets, strict=True), config.head_dim, advance)
        partial.replace(out)
    finally:
        partial.unlink(missing_ok=True)


def check_quant(quant: str, name: str) -> str:
    if quant.upper() not in _FILE_TYPES:
        raise NtxError(
            f"{name} holds safetensors, which convert to {', '.join(_FILE_TYPES)}, not {quant}. "
            "For other types, name a GGUF repository or run llama-quantize on the F16."
        )
    return quant.upper()


def converted_bytes(source: Path, quant: str) -> int:
    """Needs no weights, and raises what `convert` would about the other files: call it before a long download."""
    config = read_config(source)
    vocab_metadata(source, config.vocab)
    return sum(_spec(tensor, quant).nbytes for tensor in expected_tensors(config, not config.tied))


def _provenance(name: str, quant: str) -> dict[str, Any]:
    return {
        "general.type": "model",
        "general.name": name,
        "general.file_type": _FILE_TYPES[quant].value,
        "general.quantization_version": GGML_QUANT_VERSION,
        FORMAT_KEY: FORMAT_VERSION,
    }


def _announce(name: str, quant: str, config: HFConfig, reporter: Reporter) -> None:
    if quant == "Q8_0":
        reporter.note(
            f"Quantising {name} to Q8_0, once. Add :F16 to the model's name to keep it unquantised."
        )
    if config.window:
        reporter.warn(
            f"{name} has a sliding_window of {config.window:,} tokens, which its GGUF cannot express. "
            f"The GGUF's context length is {config.window:,} instead of {config.context:,}."
        )


def _jobs(source: Path, config: HFConfig, quant: str) -> list[_Job]:
    stored = {
        name: tensor
        for file in weight_files(source)
        for name, tensor in open_safetensors(source / file).items()
    }
    expected = expected_tensors(config, with_output=OUTPUT in stored or not config.tied)
    _check_tensors(source, stored, expected)
    reads = {
        name: replace(tensor, shape=flattened(tensor.shape)).read for name, tensor in stored.items()
    }
    jobs = [
        _Job(
            _spec(tensor, quant),
            [(reads[part.source], part.rows) for part in tensor.parts()],
            tensor.interleave,
        )
        for tensor in expected
    ]
    if (factors := config.rope_factors) is not None:
        spec = TensorSpec("rope_freqs.weight", GGMLQuantizationType.F32, factors.shape)
        jobs.insert(
            0, _Job(spec, [(lambda rows: factors[rows.start : rows.stop], range(len(factors)))])
        )
    return jobs


def _check_tensors(source: Path, stored: dict[str, StoredTensor], expected: list[Expected]) -> None:
    used = set()
    for name, shape, _ in (part for tensor in expected for part in tensor.parts()):
        if name not in stored or stored[name].shape != shape:
            found = (
                f"it has shape {stored[name].shape}" if name in stored else "the weights lack it"
            )
            raise NtxError(
                f"The config.json in {source} calls for {name} of shape {shape}, but {found}. "
                "Check that all the files come from one model."
            )
        used.add(name)
    for name, tensor in stored.items():
        if name not in used and not is_derived(name):
            raise NtxError(
                f"{tensor.path} has a tensor {name} that this architecture does not use, and dropping it could "
                "change the model's answers. Use a GGUF of this model, or another model."
            )


def _spec(tensor: Expected, quant: str) -> TensorSpec:
    exact = len(tensor.shape) == 1 or tensor.name.endswith(
        ".ffn_gate_inp.weight"
    )  # a rounded router picks others
    type = GGMLQuantizationType["F32" if exact else quant]
    if tensor.shape[-1] % GGML_QUANT_SIZES[type][0]:
        type = GGMLQuantizationType.F16
    return TensorSpec(tensor.name, type, tensor.shape)


def _write_tensors(
    path: Path, jobs: Iterator[tuple[_Job, int]], head_dim: int, advance: Callable[[float], None]
) -> None:
    def write(job: _Job, offset: int, read: _Read, rows: range) -> int:
        data = _encode(job, read(rows), head_dim)
        with path.open("r+b") as file:
            file.seek(offset)
            return file.write(data)

    pool = ThreadPoolExecutor(_THREADS)
    try:
        chunks = [
            pool.submit(write, job, *chunk)
            for job, offset in jobs
            for chunk in _chunks(job, offset, head_dim)
        ]
        for chunk in chunks:
            advance(chunk.result())
    finally:
        pool.shutdown(cancel_futures=True)
    with path.open("rb") as file:
        os.fsync(file.fileno())  # or a power cut could leave the final name on a file with holes


def _chunks(job: _Job, offset: int, head_dim: int) -> Iterator[tuple[int, _Read, range]]:
    """Ranges of rows that hold whole heads, each after its offset in the file."""
    count, *columns = flattened(job.spec.shape)
    step = max(1, _CHUNK_VALUES // prod(columns) // head_dim) * head_dim
    for read, rows in job.parts:
        for start in range(0, len(rows), step):
            yield offset, read, (chunk := rows[start : start + step])
            offset += len(chunk) * job.spec.nbytes // count


def _encode(job: _Job, values: NDArray[np.float32], head_dim: int) -> bytes:
    limit = np.finfo(np.float32 if job.spec.type == GGMLQuantizationType.F32 else np.float16).max
    if not np.abs(values).max() <= limit:
        raise NtxError(
            f"The weights of {job.spec.name} are not finite, or too large for {job.spec.type.name}. "
            "Download the model again, or convert it with :F32."
        )
    if job.interleave:
        values = (
            values.reshape(-1, 2, head_dim // 2, values.shape[1])
            .swapaxes(1, 2)
            .reshape(values.shape)
        )
    return quantize(values, job.spec.type).tobytes()
