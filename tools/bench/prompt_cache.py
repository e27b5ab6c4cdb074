"""Measures what a full prompt cache costs a request, at several sizes of the cache.

The filler pages are small and belong to no model, so only their number counts.
"""

import argparse
import itertools
import os
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from ntx_gds.backend.ops.core import PAGE_SIZE
from ntx_gds.config import Settings
from ntx_gds.kvcache.disk_cache import FILE_NAME, DiskCache, DiskCacheConfig
from ntx_gds.planner.workload import InteractiveWorkload
from ntx_gds.report import Reporter
from ntx_gds.runtime import Runtime
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.sampling.sampler_config import SamplerConfig
from ntx_gds.scheduler.loop import EngineLoop
from ntx_gds.sizes import KIB

_FILLER_DATA_BYTES = KIB
_FILLER_ROW_BYTES = 64 * KIB  # This is what a filler page counts against the size limit.
_CONTEXT = 64
_PAUSE_S = 0.02  # The writer catches up between two requests.


def _fill(config: DiskCacheConfig, num_pages: int) -> None:
    DiskCache(config, Reporter()).close()
    with closing(sqlite3.connect(config.folder / FILE_NAME)) as db, db:
        for row_id in range(1, num_pages + 1):
            page = [row_id, os.urandom(32), os.urandom(64), row_id, _FILLER_ROW_BYTES]
            db.execute("INSERT INTO pages VALUES (?, ?, ?, ?, 0, ?)", page)
            contents = [row_id, _FILLER_DATA_BYTES]
            db.execute("INSERT INTO contents VALUES (?, 0, zeroblob(?))", contents)


def _overhead_ms(engine: EngineLoop, requests: Iterator[GenerationRequest], count: int) -> float:
    """Returns the median time that a request takes on the engine's thread, beside its pass."""
    times_s = []
    for request in itertools.islice(requests, count):
        time.sleep(_PAUSE_S)
        pass_s_before = engine.prefill.seconds
        started = time.perf_counter()
        engine.add(request)
        engine.run(lambda: engine.busy, after_pass=lambda requests: None)
        times_s.append(time.perf_counter() - started - (engine.prefill.seconds - pass_s_before))
    return 1e3 * statistics.median(times_s)


def _measure(runtime: Runtime, config: DiskCacheConfig, count: int) -> str:
    started = time.perf_counter()
    DiskCache(config, Reporter()).close()
    open_ms = 1e3 * (time.perf_counter() - started)

    # Each request misses, fills one page and so evicts another.
    requests = (
        GenerationRequest([token] * PAGE_SIZE, runtime.tokenizer, SamplerConfig(), _CONTEXT, 1)
        for token in itertools.count()
    )
    with runtime.engine(InteractiveWorkload(), config) as engine:
        alone_ms = _overhead_ms(engine, requests, count)
        with closing(sqlite3.connect(config.folder / FILE_NAME)) as reader:
            reader.execute("BEGIN")
            reader.execute("SELECT count(*) FROM pages").fetchone()
            beside_reader_ms = _overhead_ms(engine, requests, 1)
    return (
        f"open and close {open_ms:.1f} ms; a request {alone_ms:.2f} ms; "
        f"one beside a reader of the file {beside_reader_ms:.2f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.prompt_cache", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("pages", type=int, nargs="+", help="the sizes of the cache")
    parser.add_argument("--requests", type=int, default=50)
    parser.add_argument("--backend", default="auto")
    options = parser.parse_args()

    settings = Settings(model=options.model, context=_CONTEXT, backend=options.backend)
    runtime = Runtime(settings, Reporter())
    for num_pages in options.pages:
        with tempfile.TemporaryDirectory() as folder:
            config = DiskCacheConfig(Path(folder), num_pages * _FILLER_ROW_BYTES)
            _fill(config, num_pages)
            print(f"{num_pages} pages: {_measure(runtime, config, options.requests)}", flush=True)


if __name__ == "__main__":
    main()
