"""Draws the checks together: the path taken, what blocks each GDS route, and what DMA could gain."""

from dataclasses import dataclass, replace

from ntx_gds.system.doctor.check_live import proven_routes
from ntx_gds.system.doctor.checks import BOTH, CHECKS, GENERATION, NOTHING, NVIDIA_FS, P2PDMA, Check
from ntx_gds.system.doctor.facts import Facts
from ntx_gds.system.doctor.finding import Finding
from ntx_gds.system.doctor.topology import ceiling_gb_s, drive_routes, gpu_route

_PATHS = {
    "gds": "the gds path: DMA from the drive to VRAM, proven by cuFile's counters",
    "direct": "the direct path: O_DIRECT reads into pinned RAM, then a copy to VRAM. That is not GDS",
    "buffered": "the buffered path: reads through the page cache, then a copy to VRAM. That is not GDS",
}


@dataclass(frozen=True)
class Route:
    name: str
    proven: bool
    blockers: list[str]  # check ids, in the order to fix them
    doubts: list[str]  # checks that warn or are unknown


@dataclass(frozen=True)
class Diagnosis:
    io_path: str
    findings: dict[str, Finding]  # by check id
    headline: str
    generation_blockers: list[str]
    routes: list[Route]
    gain: str


def diagnose(facts: Facts) -> Diagnosis:
    proven = proven_routes(facts)
    findings = {check.id: _given_proof(check, check.judge(facts), proven) for check in CHECKS}

    def ids(statuses: tuple[str, ...], *scopes: str) -> list[str]:
        return [check.id for check in CHECKS if check.blocks in scopes and findings[check.id].status in statuses]

    routes = [
        Route(name, name in proven, ids(("fail",), BOTH, name), ids(("warn", "unknown"), BOTH, name))
        for name in (NVIDIA_FS, P2PDMA)
    ]
    return Diagnosis(facts.io_path, findings, _headline(facts), ids(("fail",), GENERATION), routes, _gain(facts))


def _given_proof(check: Check, finding: Finding, proven: list[str]) -> Finding:
    """Once DMA is measured, the other route is not needed, and a rule that forbids it was wrong."""
    if not proven or check.blocks in (GENERATION, NOTHING) or finding.status == "pass":
        return finding
    if check.blocks not in (BOTH, *proven):
        return Finding("skip", f"Not needed, as {proven[0]} works. {finding.detail}")
    if finding.status == "fail":
        return replace(finding, status="warn", detail=f"{finding.detail} Yet the live read proved DMA.", fix="")
    return finding


def _headline(facts: Facts) -> str:
    if facts.io_path in _PATHS:
        return f"`generate` will take {_PATHS[facts.io_path]}."
    if facts.probe is None:
        return "Which path `generate` will take is unknown: there was no file to read."
    return "`generate` cannot run on a GPU here" + ("." if facts.probe.error else ": every read failed.")


def _gain(facts: Facts) -> str:
    if not facts.probe:
        return "Unknown without a live read."
    rates = {name: route.gb_s for name, route in facts.probe.routes.items() if route.works and route.gb_s}
    rate = rates.get(facts.io_path)
    if not rate:
        return "Unknown until a read into VRAM works."
    if facts.io_path == "gds":
        direct = f", {rate / rates['direct']:.2f} times the direct path" if "direct" in rates else ""
        return f"Nothing is left to fix. DMA measured {rate:.2f} GB/s{direct}."
    parts = (_copy_share(rate, facts.probe.ram_gb_s), _link_bound(facts, rate))
    projection = " ".join(filter(None, parts)) or "Nothing else was measured to compare that with."
    scope = "Only weights that fit in neither VRAM nor RAM are read from disk again."
    return f"Measured: {rate:.2f} GB/s from disk to GPU. Projection, not measured: {projection} {scope}"


def _copy_share(rate: float, ram_rate: float | None) -> str | None:
    if not ram_rate:
        return None
    if rate > 0.8 * ram_rate:
        return f"Little: the GPU's link ({ram_rate:.1f} GB/s from RAM) is the limit, and DMA crosses it too."
    return (
        f"DMA drops the copy from RAM ({ram_rate:.1f} GB/s), which saves at most {rate / ram_rate:.0%} of the read"
        " time, and some CPU time. It does not make the drive faster."
    )


def _link_bound(facts: Facts, rate: float) -> str | None:
    drives, gpu = drive_routes(facts), gpu_route(facts)
    ceilings = [ceiling for route in drives if (ceiling := ceiling_gb_s(route))]
    if not ceilings or len(ceilings) < len(facts.storage.drives):
        return None
    bound = min(sum(ceilings), (gpu and ceiling_gb_s(gpu)) or sum(ceilings))
    return f"The PCIe links cap any path at {bound:.1f} GB/s, {bound / rate:.1f} times this." if bound >= rate else None
