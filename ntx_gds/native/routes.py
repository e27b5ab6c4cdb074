"""A route is a way for native threads to read a file into one kind of memory.

The functions that they call are in kernels/cpu/reader/routes.c.
"""

import ctypes
import os
from pathlib import Path
from typing import Any

from ntx_gds.native.library import load_library

# Its arguments are the route's context, a file's handle, the target, the size and the file offset.
ReadFunction = ctypes.CFUNCTYPE(ctypes.c_longlong, ctypes.c_void_p, *[ctypes.c_longlong] * 4)


class Route:
    """Holds a `ReadFunction` and its context. By default, a file's handle is its descriptor."""

    def __init__(self, function: Any, context: int) -> None:
        self.function = function
        self.context = context

    def register(self, descriptor: int, path: Path) -> int:
        """Returns the handle by which the function reads a file. The path is for messages."""
        return descriptor

    def describe_error(self, code: int) -> str:
        """Explains an error code, which the function has returned negated."""
        return os.strerror(code)

    def close(self) -> None:
        """Releases the handles. No read may be in flight, and the descriptors must be open."""


def pread_route(base_address: int = 0) -> Route:
    """Returns the route to host memory. Its targets count from `base_address`."""
    return Route(library_function("read_to_host"), base_address)


def library_function(name: str) -> Any:
    """Returns one of the read functions of routes.h."""
    return ReadFunction((name, load_library()))
