"""Stands in for KvikIO 26.10 without a GPU. It reads into host memory.

As in KvikIO, the settings are global. A file takes its compatibility mode and its descriptors from
them when it is opened, and each read asks them again whether to use O_DIRECT.
"""

import ctypes
import os
import sys
from contextlib import ExitStack
from types import ModuleType, SimpleNamespace

DEFAULTS = {
    "compat_mode": "auto",
    "num_threads": 1,
    "bounce_buffer_size": 1 << 20,
    "auto_direct_io_read": False,
    "auto_direct_io_write": True,
}


class FakeKvikio(ModuleType):
    """Records in `reads` the route and the number of threads of each read."""

    CompatMode = SimpleNamespace(ON="on", OFF="off")

    def __init__(self):
        super().__init__("kvikio")
        self.settings = dict(DEFAULTS)
        self.defaults = SimpleNamespace(set=self._set)
        self.reads = []
        self.registered = set()
        self.pool_resets = 0

    def install(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "kvikio", self)
        monkeypatch.setitem(sys.modules, "kvikio.defaults", self.defaults)

    def CuFile(self, path, flags):
        return _File(self, path)

    def bounce_buffer_free(self):
        pass

    def memory_register(self, buffer):
        if self.settings["compat_mode"] == "off":
            self.registered.add(_address(buffer))

    def memory_deregister(self, buffer):
        if self.settings["compat_mode"] == "off":
            self.registered.remove(_address(buffer))

    def _set(self, settings):
        restore = ExitStack()
        restore.callback(self._apply, {key: self.settings[key] for key in settings})
        self._apply(settings)
        return restore

    def _apply(self, settings):
        self.settings |= settings
        self.pool_resets += "num_threads" in settings


class _File:
    def __init__(self, kvikio, path):
        settings = kvikio.settings
        self._kvikio = kvikio
        self._descriptor = os.open(path, os.O_RDONLY)
        self._uses_cufile = settings["compat_mode"] == "off"
        self._has_o_direct = settings["auto_direct_io_read"] or settings["auto_direct_io_write"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self._descriptor)

    def pread(self, buffer, nbytes, offset, task_bytes):
        settings = self._kvikio.settings
        if self._uses_cufile:
            route = "gds"
        elif self._has_o_direct and settings["auto_direct_io_read"]:
            route = "direct"
        else:
            route = "buffered"
        self._kvikio.reads.append((route, settings["num_threads"]))

        data = os.pread(self._descriptor, nbytes, offset)
        ctypes.memmove(_address(buffer), data, len(data))
        return SimpleNamespace(get=lambda: len(data))


def _address(buffer):
    address, _ = buffer.__cuda_array_interface__["data"]
    return address
