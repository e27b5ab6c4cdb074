"""Measures how fast weights can leave RAM: over PCIe, to the CPU's cores, and both ways at once.

The probe is a process of its own, whose CUDA context is gone before a server starts.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import harmonic_mean
from typing import NamedTuple

from ntx_gds.backend import links
from ntx_gds.backend.base import Backend
from ntx_gds.backend.select import open_backend
from ntx_gds.modelfile.tensor_types import TYPES_BY_NAME
from ntx_gds.report import Reporter
from tools.bench.process import watch
from tools.bench.run_log import say

_TIMEOUT_S = 30
_MAX_ERROR_CHARS = 500
_MIN_TYPE_SHARE = 0.02  # A type with less of the bytes is not worth the time to measure.


class Ceiling(NamedTuple):
    """Holds GB/s of weights. A rate is None if it was not measured."""

    link_gb_s: float | None = None
    cores_gb_s: float | None = None
    together_gb_s: float | None = None
    disk_gb_s: float | None = None  # This comes from the drive's own probe.


def measure_ceiling(
    nbytes_by_type: dict[str, int],
    prefix: list[str],
    cache_home: Path,
    used_vram: Callable[[], int],
) -> Ceiling:
    """Prints and returns the ceiling for that mix of types. It is empty if the probe fails.

    `prefix` holds the probe to the servers' CPUs, among which it picks workers as our server does.
    """
    command = [*prefix, "env", f"XDG_CACHE_HOME={cache_home}", sys.executable, "-m", __name__]
    outcome = watch([*command, json.dumps(nbytes_by_type)], _TIMEOUT_S, used_vram)
    if outcome.failure:
        say(f"  The probe of the ceilings {outcome.failure}:\n{outcome.stderr[-_MAX_ERROR_CHARS:]}")
        return Ceiling()

    result = json.loads(outcome.stdout.splitlines()[-1])
    ceiling = Ceiling(*result["ceiling"])
    rates = f"PCIe {ceiling.link_gb_s:.1f} GB/s"
    if ceiling.cores_gb_s:
        rates += f", {result['workers']} workers {ceiling.cores_gb_s:.1f}"
        rates += f", together {ceiling.together_gb_s:.1f}, on {' '.join(nbytes_by_type)}"
    say(f"  {result['device']}. {rates} | {outcome.seconds:.0f} s")
    return ceiling


def probe(backend: Backend, nbytes_by_type: dict[str, int]) -> Ceiling:
    """Measures each type, and returns the rates at which the whole mix would be read."""
    link_gb_s = links.ram_gb_s(backend)
    if not backend.worker_cpus:
        return Ceiling(link_gb_s)

    min_bytes = _MIN_TYPE_SHARE * sum(nbytes_by_type.values())
    names = [name for name, nbytes in nbytes_by_type.items() if nbytes >= min_bytes]
    sizes = [nbytes_by_type[name] for name in names]
    rates = [links.cpu_rates(backend, TYPES_BY_NAME[name]) for name in names]
    cores_gb_s = harmonic_mean([rate.alone_gb_s for rate in rates], sizes)
    # Each type is shared between the cores and the link at its own joint rate.
    together_gb_s = harmonic_mean([rate.joint_gb_s for rate in rates], sizes)
    return Ceiling(link_gb_s, cores_gb_s, together_gb_s)


def main() -> None:
    with open_backend("cuda", None, Reporter()) as backend:
        result = {
            "device": backend.description,
            "workers": len(backend.worker_cpus),
            "ceiling": probe(backend, json.loads(sys.argv[1])),
        }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
