"""Checks that the host's view of the read queue and of the reader matches the C headers."""

import ctypes
import os
import shutil
import subprocess

import pytest

from ntx_gds.backend.cuda import cufile
from ntx_gds.io.reader import ALIGNMENT
from ntx_gds.native import read_queue, reader
from ntx_gds.paths import shipped_dir

STRUCTS = {
    "ReadCommand": read_queue.ReadCommand,
    "ReadQueue": read_queue.ReadQueue,
    "Incident": reader.Incident,
    "Stamp": reader._Stamp,
    "Source": reader._Source,
    "Route": reader._Route,
    "ReaderSetup": reader._ReaderSetup,
    "ReaderTotals": reader._ReaderTotals,
    "DriveTotals": reader._DriveTotals,
    "CuFileRoute": cufile._NativeRoute,
}
CONSTANTS = {
    **{name: value for name, value in vars(read_queue).items() if name.isupper()},
    **read_queue.CommandKind.__members__,
    **reader.Verdict.__members__,
    "MAX_READING_THREADS": reader._MAX_THREADS,
    "ROUTE_COUNT": reader._ROUTE_COUNT,
    "READ_ALIGNMENT": ALIGNMENT,
    "CUDA_ERROR_BASE": cufile._CUDA_ERROR_BASE,
}


def test_structs_and_constants_match_the_headers():
    if not shutil.which("gcc") and not os.environ.get("CI"):
        pytest.skip("reading the headers needs gcc")
    claims = [f"{name} == {int(value)}" for name, value in CONSTANTS.items()]
    for name, struct in STRUCTS.items():
        claims.append(f"sizeof(struct {name}) == {ctypes.sizeof(struct)}")
        for field, _ in struct._fields_:
            layout = getattr(struct, field)
            claims.append(f"offsetof(struct {name}, {field}) == {layout.offset}")
            claims.append(f"sizeof(((struct {name}*)0)->{field}) == {layout.size}")
    lines = [f'_Static_assert({claim}, "{claim}");' for claim in claims]
    source = "\n".join(['#include "cpu/reader/reader.h"', *lines])

    command = ["gcc", "-fsyntax-only", "-I", shipped_dir("kernels"), "-x", "c", "-"]
    process = subprocess.run(command, input=source, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
