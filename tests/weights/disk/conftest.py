import pytest

from tests.support.read_faults import ReadFaults
from tests.weights.disk.rig import Rig


@pytest.fixture
def faults(monkeypatch):
    return ReadFaults(monkeypatch)


@pytest.fixture
def make_rig(tmp_path):
    """Returns a function that makes a `Rig`, whose reader is closed after the test."""
    rigs = []

    def make(**options):
        rigs.append(Rig(tmp_path, **options))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.reader.close()
