"""Checks that the installed CUDA packages suit the driver. It imports none of them.

A driver runs the packages of its own CUDA generation and of older ones.
"""

from contextlib import suppress
from importlib import metadata

from ntx_gds.errors import NoCudaError

_GENERATIONS = (12, 13)


def install_advice(driver_version: int) -> str:
    """Names the extra for a driver. `driver_version` is 1000 * major + 10 * minor."""
    generation = min(driver_version // 1000, max(_GENERATIONS))
    # The wheels of two generations overwrite each other's files.
    return f"install ntx-gds with its cu{generation} extra, in a fresh environment"


def check_generation(driver_version: int) -> None:
    """Raises NoCudaError if the driver is too old for ntx-gds, or for the installed packages."""
    major = driver_version // 1000
    minor = driver_version % 1000 // 10
    driver = f"The NVIDIA driver runs CUDA {major}.{minor}"
    if major < min(_GENERATIONS):
        raise NoCudaError(f"{driver}, which is too old; update it to 525 or newer")
    for name, generation in _installed_generations().items():
        if generation > major:
            advice = install_advice(driver_version)
            raise NoCudaError(f"{driver}, but {name} is for CUDA {generation}; {advice}")


def _installed_generations() -> dict[str, int]:
    """Returns the CUDA generation of each package that the backend would load."""
    generations = {}
    for generation in _GENERATIONS:
        name = f"kvikio-cu{generation}"
        with suppress(metadata.PackageNotFoundError):
            metadata.version(name)
            generations[name] = generation
    with suppress(metadata.PackageNotFoundError):
        version = metadata.version("cuda-bindings")
        generations[f"cuda-bindings {version}"] = int(version.partition(".")[0])
    return generations
