"""Provides the systems that the tests patch."""

import os
import shutil

import pytest

from tests.system.patching.real_system import real_system
from tests.system.patching.systems import CUFILE_JSON, FakeSystem
from tools.dev import dkms_packages


@pytest.fixture
def fake(tmp_path):
    """Returns a system with a driver, an H100 and a cufile.json, on which no program runs."""
    system = FakeSystem(tmp_path)
    system.add_driver()
    system.add_gpu()
    system.load_driver()
    system.write("/etc/cufile.json", CUFILE_JSON)
    return system


@pytest.fixture(scope="package")
def _real_once(tmp_path_factory):
    give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    if not dkms_packages.folder().is_dir():
        give_up("needs dkms and kernel headers: run tools/dev/dkms_packages.py")
    if not all(map(shutil.which, ("unshare", "gcc", "make", "patch", "openssl", "xz"))):
        give_up("needs unshare, gcc, make, patch, openssl and xz")
    with real_system(tmp_path_factory.mktemp("scratch"), dkms_packages.folder()) as system:
        if system is None:
            give_up("needs root, to mount in a private namespace")
        yield system


@pytest.fixture
def real(_real_once):
    """Returns the scratch root with the real dkms, in its fresh state."""
    _real_once.restore("fresh")
    return _real_once
