"""Lists the library's sources, and the flags that any compiler needs for them."""

from pathlib import Path

from tools.dev.environment import ROOT

KERNELS = ROOT / "kernels"
LANGUAGE_FLAGS = (
    "-std=gnu17",
    "-pthread",
    "-ffp-contract=off",  # A fused product and sum would round unlike the GPU's.
    "-fno-math-errno",
    "-Wall",
    "-Wextra",
)


def c_sources() -> list[Path]:
    """Lists the files to compile."""
    return sorted(KERNELS.glob("cpu/**/[!.]*.c"))


def prepare_includes(folder: Path) -> list[str]:
    """Writes the generated headers into `folder`. Returns the flags that find every header."""
    from tools.native.grids import grid_headers  # Only a build needs to load the gguf package.

    folder.mkdir(parents=True, exist_ok=True)
    for name, text in grid_headers().items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return [f"-I{KERNELS}", f"-I{folder}"]
