"""These fixtures give the real models that tests need. Each is made once, in the user's cache."""

import signal
import subprocess
from pathlib import Path

import pytest

from ntx_gds.cli.options import DEFAULT_MODEL
from ntx_gds.errors import NtxError
from ntx_gds.hub import cache as model_cache
from ntx_gds.hub.resolve import resolve_model
from ntx_gds.paths import cache_dir
from ntx_gds.report import Reporter
from tests.support.oracles import llama_cpp
from tools.native.checkout import update_libraries

pytest_plugins = [
    "tests.support.architecture_models",
    "tests.support.dense_models",
    "tests.support.draft_models",
    "tests.support.moe_models",
    "tests.support.disk_tier",
    "tests.support.small_model",
]


_DOWNLOADED_MODELS = {"smol_q8", "smol_f16", "granite_f16"}


def pytest_configure():
    """Restores Ctrl-C. A background run ignores it, and so would the programs that it starts."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)  # This comes before xdist starts its workers.
def pytest_sessionstart():
    """Builds the C library if its sources have changed. Test modules load it as they are read."""
    try:
        update_libraries(cache_dir() / "zig")
    except NtxError as error:
        raise pytest.UsageError(str(error)) from None


@pytest.hookimpl(tryfirst=True)  # The marks must be there before `-m` selects by them.
def pytest_collection_modifyitems(items):
    """Marks every test that takes a real model as slow."""
    for item in items:
        if _DOWNLOADED_MODELS.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def smol_q8() -> Path:
    return resolve_model(DEFAULT_MODEL, Reporter())


@pytest.fixture(scope="session")
def smol_f16() -> Path:
    return resolve_model(f"{DEFAULT_MODEL}:F16", Reporter())


@pytest.fixture(scope="session")
def smol_q4km(smol_f16) -> Path:
    return _quantized(smol_f16)


@pytest.fixture(scope="session")
def granite_f16() -> Path:
    return resolve_model("ibm-granite/granite-3.1-1b-a400m-instruct:F16", Reporter())


@pytest.fixture(scope="session")
def granite_q4km(granite_f16) -> Path:
    return _quantized(granite_f16)


def _quantized(f16: Path) -> Path:
    out = f16.parent / "llama-quantize" / "Q4_K_M.gguf"
    with model_cache.conversion_lock(out, Reporter()) as needed:
        if needed:
            partial = out.with_suffix(".partial")
            subprocess.run(
                [llama_cpp("llama-quantize"), f16, partial, "Q4_K_M"],
                check=True,
                capture_output=True,
            )
            partial.replace(out)
    return out
