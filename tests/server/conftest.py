from contextlib import ExitStack, closing

import pytest

from tests.support.scripted import write_scripted
from tests.support.server import Server
from tests.support.tiny import write_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "tiny.gguf"
    return write_tiny(path, layers=2, n_embd=64, heads=1, kv_heads=1, n_ff=128, context=16384)


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    """Gives a model that says TickTock for ever."""
    path = tmp_path_factory.mktemp("model") / "endless.gguf"
    return write_scripted(path, ["Tick", "Tock"], endless=True, context=1 << 17)


@pytest.fixture
def serve(tmp_path):
    """Gives a function that starts a server, which is closed after the test."""
    with ExitStack() as stack:

        def start(*arguments, **options):
            server = Server(tmp_path, *arguments, **options)
            return stack.enter_context(closing(server))

        yield start
