"""Tells whether a stored GGUF is what a folder of safetensors converts to. It writes no weights."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from ntx_gds.errors import NtxError
from ntx_gds.hub.convert.convert import (
    CHUNK_VALUES,
    FORMAT_KEY,
    NUM_THREADS,
    Chunk,
    convert_chunk,
    gguf_metadata,
    output_tensors,
    split_into_chunks,
)
from ntx_gds.hub.convert.hf_config import HFConfig, read_config
from ntx_gds.hub.convert.hf_vocab import text_rules_metadata
from ntx_gds.modelfile.gguf_file import WINDOW_KEY, GGUFFile, open_gguf
from ntx_gds.modelfile.gguf_write import TensorSpec, write_header
from ntx_gds.modelfile.open_file import Span
from ntx_gds.report import Reporter
from ntx_gds.tokenizer.vocabulary import STOP_IDS_KEY

_SAMPLE_VALUES = 1 << 13  # A sample has about this many values, and at least one head's rows.


def is_conversion_of(
    source: Path, gguf: Path, quant: str, reporter: Reporter, *, samples_suffice: bool = False
) -> bool:
    """Compares the metadata, then samples of each tensor, and then every weight. Blocks.

    It raises whatever `convert` would about the source.
    """
    config = read_config(source)
    tensors = output_tensors(source, config, quant)
    try:
        stored = open_gguf(gguf)
    except NtxError:
        return False

    with closing(stored):
        stored_specs = [
            TensorSpec(info.name, info.type, info.shape) for info in stored.tensors.values()
        ]
        if stored_specs != [tensor.spec for tensor in tensors]:
            return False
        if not _has_metadata_of(stored, source, config, quant):
            return False

        samples: list[Chunk] = []
        chunks: list[Chunk] = []
        for tensor in tensors:
            offset = stored.tensors[tensor.spec.name].offset
            small_chunks = list(split_into_chunks(tensor, offset, config.head_dim, _SAMPLE_VALUES))
            samples += [small_chunks[0], small_chunks[len(small_chunks) // 2], small_chunks[-1]]
            chunks += split_into_chunks(tensor, offset, config.head_dim, CHUNK_VALUES)
        if not _has_chunks(stored, samples, config.head_dim, Reporter()):
            return False
        return samples_suffice or _has_chunks(stored, chunks, config.head_dim, reporter)


def _has_metadata_of(stored: GGUFFile, source: Path, config: HFConfig, quant: str) -> bool:
    wanted = _as_stored(gguf_metadata(source, config, quant, name=source.resolve().name))
    stated_window = "llama.attention.sliding_window"
    if stated_window in wanted and stated_window not in stored.metadata:
        # An earlier release's Mistral has the window as its context, and still computes the same.
        window = wanted.pop(stated_window)
        wanted |= {"llama.context_length": window, WINDOW_KEY: window}
    keys = (wanted.keys() | stored.metadata.keys()) - {"general.name", FORMAT_KEY}
    if stored.integer(FORMAT_KEY, 0) == 1:  # outdated.py knows where that version's gaps matter.
        keys -= text_rules_metadata(source, config.vocab_size).keys()
        keys -= {WINDOW_KEY, STOP_IDS_KEY}
    return all(_is_equal(stored.metadata.get(key), wanted.get(key)) for key in keys)


def _as_stored(metadata: dict[str, Any]) -> dict[str, Any]:
    """Returns the values that a GGUF gives back, with its types and its rounding."""
    with TemporaryDirectory() as folder:
        path = Path(folder) / "metadata.gguf"
        write_header(path, metadata, tensors=[])
        with closing(open_gguf(path)) as file:
            return file.metadata


def _is_equal(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray) or isinstance(other, np.ndarray):
        return np.array_equal(one, other)
    return bool(one == other)


def _has_chunks(
    stored: GGUFFile, chunks: Sequence[Chunk], head_dim: int, reporter: Reporter
) -> bool:
    """Converts chunks on several threads, until one differs from the GGUF's bytes."""
    file = stored.shards[stored.path]

    def matches(chunk: Chunk) -> bool:
        data = convert_chunk(chunk, head_dim)
        return file.read(Span(chunk.offset, len(data))) == data

    pool = ThreadPoolExecutor(NUM_THREADS)
    try:
        with reporter.progress(f"Checking {stored.path}", len(chunks)) as advance:
            for is_match in pool.map(matches, chunks):
                if not is_match:
                    return False
                advance(1)
    finally:
        pool.shutdown(cancel_futures=True)
    return True
