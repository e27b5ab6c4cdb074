"""Backends and engines for tests."""

import os
import shutil
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from ntx_gds.backend.cpu.backend import CpuBackend
from ntx_gds.backend.ops.core import LOGIT_ROWS
from ntx_gds.backend.select import open_cuda
from ntx_gds.errors import NoCudaError
from ntx_gds.kvcache.pages import CachedSequence
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.models.decoder import Decoder
from ntx_gds.planner.capacity import Capacity
from ntx_gds.report import Reporter
from ntx_gds.runner.batch import Batch
from ntx_gds.speculative.config import SpeculativeConfig
from tests.support.cards import CARDS
from tests.support.emulator import EmulatedBackend

GPU = pytest.param("gpu", marks=pytest.mark.gpu)


def one_slot(model):
    """A `room` for `load`: the head, and about the least that streaming can work with."""
    return model.head.nbytes + max(unit.nbytes for unit in model.units) + 3 * 4096


def half(model):
    return model.head.nbytes + sum(unit.nbytes for unit in model.units) // 2


def make_backend(kind, reporter=None):
    """`cpu`, `emulated` or `gpu`. NTX_TEST_PTX=75 or 86 gives kernels that card's shapes, and the GPU its PTX."""
    reporter = reporter or Reporter()
    if kind == "cpu":
        return CpuBackend(reporter)
    if kind == "emulated":
        if not shutil.which("g++") and not os.environ.get("CI"):
            pytest.skip("the kernel emulator needs g++")
        return EmulatedBackend(
            replace(CARDS[int(os.environ.get("NTX_TEST_PTX", 86))], multiprocessors=6)
        )
    try:
        backend = open_cuda(0, reporter)
    except NoCudaError:
        if os.path.exists("/dev/nvidiactl"):
            raise
        pytest.skip("no GPU")
    if arch := os.environ.get("NTX_TEST_PTX"):
        with backend:
            return type(backend)(0, reporter, imitate=CARDS[int(arch)])
    return backend


@contextmanager
def load(path, backend="cpu", **options):
    with load_drafted(path, backend, **options) as (runner, _):
        yield runner


@contextmanager
def load_drafted(
    path,
    backend="cpu",
    *,
    speculative=None,
    room=None,
    ram=None,
    io="auto",
    kv_type="f16",
    reporter=None,
    **capacity,
):
    """`room` is a function from the model to the VRAM for weights and slots; by default all of it fits."""
    speculative, reporter = speculative or SpeculativeConfig(), reporter or Reporter()
    model = Decoder(open_gguf(path), kv_type, with_mtp=speculative.drafter == "mtp")
    capacity = Capacity(**{"context": 256, **capacity})
    with make_backend(backend, reporter) if isinstance(backend, str) else backend as device:
        plan = speculative.plan(model, device, capacity, None, ram, reporter)
        if room:
            vram = (
                plan.vram_bytes
                - plan.placement.device_bytes
                - plan.experts.device_bytes
                + room(model)
            )
            plan = speculative.plan(model, device, capacity, vram, ram, reporter)
        with speculative.load(model, device, plan, io, reporter) as (runner, draft):
            yield runner, speculative.speculator(runner, draft)


def logits_of(runner, rows):
    groups = (rows[first : first + LOGIT_ROWS] for first in range(0, len(rows), LOGIT_ROWS))
    return np.concatenate([runner.backend.to_host(runner.logits(group)) for group in groups])


def run(runner, *passes):
    """Feeds one sequence, a list of tokens to a pass. Returns the logits of every token."""
    sequence, results = CachedSequence(), []
    for tokens in passes:
        batch = Batch()
        rows = batch.append(runner.pages, sequence, tokens)
        runner.forward(batch)
        results.append(logits_of(runner, rows))
    runner.pages.truncate(sequence, 0)
    return np.concatenate(results)


def random_tokens(count, seed=0, vocabulary=290):
    return np.random.default_rng(seed).integers(vocabulary, size=count).tolist()


def error(actual, expected):
    """The worst row's relative error. NaN compares as too large."""
    actual, expected = (np.atleast_2d(values).astype(np.float64) for values in (actual, expected))
    assert actual.shape == expected.shape
    return (np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()
