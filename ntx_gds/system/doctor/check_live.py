"""What the live read showed. It outranks every other check."""

from ntx_gds.system.doctor.facts import Facts
from ntx_gds.system.doctor.finding import NO_CUDA, Finding

COUNTERS = {"nvidia-fs": "n_nvfs_reads", "P2PDMA": "n_p2p_reads"}
_NO_SAMPLE = Finding(
    "unknown",
    "No file of 1 MiB or more was found here, and none could be made.",
    "Name a model file, or a folder that you can write to.",
)
_CORRUPT = Finding("fail", "The bytes in VRAM differ from the file's.", "Do not use this path. Check `dmesg`.")


def proven_routes(facts: Facts) -> list[str]:
    if not facts.probe or facts.io_path != "gds":
        return []
    return [route for route, counter in COUNTERS.items() if facts.probe.routes["gds"].counters.get(counter, 0) > 0]


def cuda(facts: Facts) -> Finding:
    if not facts.probe:
        return _NO_SAMPLE
    if facts.probe.error:
        return Finding("fail", f"CUDA did not start: {facts.probe.error}", "Fix the checks above; try `nvidia-smi`.")
    return Finding("pass", "CUDA starts.")


def ram_copy(facts: Facts) -> Finding:
    if not facts.probe:
        return _NO_SAMPLE
    if facts.probe.ram_gb_s:
        return Finding("pass", f"Pinned RAM to GPU: {facts.probe.ram_gb_s:.1f} GB/s.")
    return NO_CUDA if facts.probe.error else Finding("unknown", "The copy from RAM was not measured.")


def read_gds(facts: Facts) -> Finding:
    finding = _read(facts, "gds", "Disk to GPU through cuFile")
    if not facts.probe or finding.status != "pass":
        return finding
    route = facts.probe.routes["gds"]
    if not route.counters:
        return Finding("unknown", f"{finding.detail} cuFile gave no counters, so DMA is not proven.")
    counts = ", ".join(f"{name}={route.counters.get(name, '?')}" for name in (*COUNTERS.values(), "n_posix_reads"))
    if route.proves_dma:
        return Finding("pass", f"{finding.detail} DMA by {' and '.join(proven_routes(facts))}: {counts}.")
    outcome = "cuFile fell back to host memory" if route.counters.get("n_posix_reads") else "DMA is not proven"
    return Finding("fail", f"{finding.detail} But {outcome}: {counts}.", "Clear the blockers of one route.")


def read_direct(facts: Facts) -> Finding:
    return _read(facts, "direct", "Disk to GPU with O_DIRECT")


def read_buffered(facts: Facts) -> Finding:
    return _read(facts, "buffered", "Disk to GPU through the page cache")


def _read(facts: Facts, name: str, label: str) -> Finding:
    if not facts.probe:
        return _NO_SAMPLE
    route = facts.probe.routes.get(name)
    if route is None:
        return NO_CUDA if facts.probe.error else Finding("skip", "This path was not tried.")
    if route.error is not None:
        return Finding("fail", f"{label} failed: {route.error}", "Fix the failed checks above.")
    if not route.bytes_match:
        return _CORRUPT
    return Finding("pass", f"{label}: {f'{route.gb_s:.2f} GB/s, ' if route.gb_s else ''}bytes match.")
