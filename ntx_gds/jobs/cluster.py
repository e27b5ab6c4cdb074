"""Joins a Ray cluster, and decides which engines run where."""

import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from typing import Any, get_args
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ntx_gds.config import Settings
from ntx_gds.errors import NtxError
from ntx_gds.io.host_memory import available_ram
from ntx_gds.report import Reporter
from ntx_gds.speculative.config import DraftMethod

_CONNECT_S = 10
_RAM_SHARE = 0.8  # of a node's free RAM, for all its engines


@dataclass(frozen=True)
class Seat:
    """A place for one engine."""

    host: str
    options: dict[str, Any]  # Ray's, for the actor
    settings: Settings


@contextmanager
def connected(address: str) -> Iterator[None]:
    if address != "auto":
        _check_reachable(address)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError, RayError) as error:
        raise NtxError(
            f"cannot join Ray at {address}: {describe(error)} Run this on a node of the cluster, after `ray start`."
        ) from None
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Ray's handler prints a stack dump
    try:
        with redirect_stdout(sys.stderr):  # where Ray reports a node's death
            yield
    finally:
        ray.shutdown()


def find_seats(settings: Settings, reporter: Reporter) -> list[Seat]:
    """One for each GPU, or on the CPU one for each node."""
    nodes = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    mirrors = [path.absolute() for path in settings.mirrors or ()]
    settings = replace(
        settings,
        model=_absolute(settings.model),
        draft=_absolute_draft(settings.draft),
        mirrors=mirrors,
    )
    if settings.backend != "cpu":
        if seats := [seat for node in nodes for seat in _gpu_seats(node, settings)]:
            return seats
        if settings.backend == "cuda":
            raise NtxError(
                "The Ray cluster has no GPU, so --backend cuda cannot work. Add one, or use --backend cpu."
            )
        reporter.warn("The Ray cluster has no GPU. Using the CPU backend, which is much slower.")
    on_cpu = replace(settings, backend="cpu")
    seats = [
        Seat(_host(node), _on(node, num_cpus=1), on_cpu)
        for node in nodes
        if node["Resources"].get("CPU", 0) >= 1
    ]
    if not seats:
        raise NtxError(
            "No node of the Ray cluster offers a CPU. Start one with `ray start --num-cpus 1`."
        )
    return seats


def describe(error: BaseException) -> str:
    """One line, where Ray's own text has a traceback."""
    cause = error.cause if isinstance(error, RayTaskError) else error
    lines = str(cause).strip().splitlines() or [type(cause).__name__]
    return f"{lines[0].rstrip('.')}."


def _check_reachable(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or parts.netloc != address:
        raise NtxError(
            f"--ray {address!r} is not an address. Give HOST:PORT as `ray start --head` prints it, or auto."
        )
    try:
        socket.create_connection((host, port), _CONNECT_S).close()
    except (OSError, UnicodeError) as error:
        raise NtxError(
            f"cannot reach Ray at {address}: {error}. Check the address, or run `ray start --head`."
        ) from None


def _gpu_seats(node: dict[str, Any], settings: Settings) -> list[Seat]:
    gpus, ram = int(node["Resources"].get("GPU", 0)), settings.ram
    if gpus > 1 and ram is None:  # else each engine would plan with all that is free
        ram = str(int(_free_ram(node) * _RAM_SHARE / gpus))
    return [
        Seat(
            _host(node),
            _on(node, num_cpus=0, num_gpus=1),
            replace(settings, backend="cuda", ram=ram),
        )
    ] * gpus


def _free_ram(node: dict[str, Any]) -> int:
    try:
        return int(ray.get(ray.remote(available_ram).options(**_on(node, num_cpus=0)).remote()))
    except RayError as error:
        raise NtxError(
            f"cannot ask {_host(node)} for its free RAM: {describe(error)} Give --ram."
        ) from None


def _on(node: dict[str, Any], **resources: int) -> dict[str, Any]:
    return {
        "scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
        **resources,
    }


def _host(node: dict[str, Any]) -> str:
    return str(node["NodeManagerAddress"])


def _absolute(model: str) -> str:
    """A worker starts in another folder. A hub name stays as it is."""
    path = os.path.expanduser(model)
    return (
        os.path.abspath(path)
        if os.path.exists(path) or os.path.exists(path.rpartition(":")[0])
        else model
    )


def _absolute_draft(draft: str) -> str:
    return draft if draft in get_args(DraftMethod) else _absolute(draft)
