"""Turns the lower bounds in pyproject.toml into exact pins, so that the tests can prove them."""

import re
from pathlib import Path

_LOWER_BOUND = re.compile(r"(?P<name>[\w.-]+)(\[.*\])?>=(?P<version>[\d.]+)")


def lowest_pins(pyproject: Path, gpu_extra: str) -> list[str]:
    """Returns a pip constraint for each package that users install with `gpu_extra`."""
    import tomllib  # An old Python lacks it, and must get as far as the message that says so.

    project = tomllib.loads(pyproject.read_text())["project"]
    requirements = list(project["dependencies"])
    for extra in ("serve", "ray", gpu_extra):
        requirements += project["optional-dependencies"][extra]

    pins = []
    for requirement in requirements:
        bound = _LOWER_BOUND.match(requirement)
        if bound:
            pins.append(f"{bound['name']}=={bound['version']}")
    # The tests install these bindings alone where there is no GPU. They share a version.
    pins += [pin.replace("python", "bindings") for pin in pins if pin.startswith("cuda-python=")]
    return pins
