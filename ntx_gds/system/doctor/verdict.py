"""Draws the checks together: the path taken, what blocks each GDS route, and what DMA may gain."""

from dataclasses import dataclass, replace

from ntx_gds.system.doctor.check_live import cufile_error, proven_routes
from ntx_gds.system.doctor.checks import BOTH, CHECKS, GENERATION, NOTHING, NVIDIA_FS, P2PDMA, Check
from ntx_gds.system.doctor.facts import Facts
from ntx_gds.system.doctor.finding import Finding, Status
from ntx_gds.system.doctor.topology import ceiling_gb_s, drive_routes, gpu_route

_PATH_DESCRIPTIONS = {
    "gds": "the gds path: DMA from the drive to VRAM, proven by cuFile's counters",
    "direct": (
        "the direct path: O_DIRECT reads into pinned RAM, then a copy to VRAM. That is not GDS"
    ),
    "buffered": (
        "the buffered path: reads through the page cache, then a copy to VRAM. That is not GDS"
    ),
}
# A read that reaches more than this share of the rate from RAM is bound by the GPU's link.
_LINK_BOUND_SHARE = 0.8


@dataclass(frozen=True)
class Route:
    """Summarises one of the two routes to DMA: nvidia-fs or P2PDMA."""

    name: str
    proven: bool
    blockers: list[str]  # the ids of the failed checks, in the order to fix them
    doubts: list[str]  # the ids of the checks that warn or are unknown


@dataclass(frozen=True)
class Diagnosis:
    """Holds everything that doctor concludes from the facts."""

    io_path: str
    findings: dict[str, Finding]  # by check id
    headline: str
    generation_blockers: list[str]  # the ids of the failed checks that stop any use of the GPU
    routes: list[Route]
    is_cufile_tested: bool  # whether the read through cuFile ran to its end
    gain: str


def diagnose(facts: Facts) -> Diagnosis:
    """Runs every check. It reads nothing but the facts, so a record gives the same result."""
    proven = proven_routes(facts)
    findings = {}
    for check in CHECKS:
        findings[check.id] = _soften_if_proven(check, check.judge(facts), proven)

    routes = []
    for name in (NVIDIA_FS, P2PDMA):
        blockers = _check_ids(findings, scopes=(BOTH, name), statuses=("fail",))
        if not blockers and cufile_error(facts) and findings["read-gds"].status == "fail":
            blockers = ["read-gds"]  # It hung, crashed or failed, for a cause that no check sees.
        doubts = _check_ids(findings, scopes=(BOTH, name), statuses=("warn", "unknown"))
        routes.append(Route(name, proven=name in proven, blockers=blockers, doubts=doubts))
    return Diagnosis(
        io_path=facts.io_path,
        findings=findings,
        headline=_headline(facts),
        generation_blockers=_check_ids(findings, scopes=(GENERATION,), statuses=("fail",)),
        routes=routes,
        is_cufile_tested=_is_cufile_tested(facts),
        gain=_gain(facts),
    )


def _is_cufile_tested(facts: Facts) -> bool:
    if not facts.probe or "gds" not in facts.probe.routes:
        return False
    return cufile_error(facts) is None


def _check_ids(
    findings: dict[str, Finding], scopes: tuple[str, ...], statuses: tuple[Status, ...]
) -> list[str]:
    """Lists the checks that can block one of `scopes` and ended with one of `statuses`."""
    ids = []
    for check in CHECKS:
        if check.blocks in scopes and findings[check.id].status in statuses:
            ids.append(check.id)
    return ids


def _soften_if_proven(check: Check, finding: Finding, proven: list[str]) -> Finding:
    """Softens a finding once DMA is measured.

    The other route is then not needed, and a rule that forbids the working route is wrong.
    """
    if not proven or check.blocks in (GENERATION, NOTHING) or finding.status == "pass":
        return finding
    if check.blocks != BOTH and check.blocks not in proven:
        return Finding("skip", f"Not needed, as {proven[0]} works. {finding.detail}")
    if finding.status == "fail":
        detail = f"{finding.detail} Yet the live read proved DMA."
        return replace(finding, status="warn", detail=detail, fix="")
    return finding


def _headline(facts: Facts) -> str:
    if facts.io_path in _PATH_DESCRIPTIONS:
        return f"`generate` will take {_PATH_DESCRIPTIONS[facts.io_path]}."
    if facts.probe is None:
        return "Which path `generate` will take is unknown: there was no file to read."
    if facts.probe.error:
        return "`generate` cannot run on a GPU here."
    return "`generate` cannot run on a GPU here: every read failed."


def _gain(facts: Facts) -> str:
    """Says what DMA gains: as measured if it works, or else as projected from the other rates."""
    if not facts.probe:
        return "Unknown without a live read."
    gb_s_by_path = {}
    for io_path, result in facts.probe.routes.items():
        if result.works and result.gb_s:
            gb_s_by_path[io_path] = result.gb_s
    disk_gb_s = gb_s_by_path.get(facts.io_path)
    if not disk_gb_s:
        return "Unknown until a read into VRAM works."

    if facts.io_path == "gds":
        comparison = ""
        if "direct" in gb_s_by_path:
            speedup = disk_gb_s / gb_s_by_path["direct"]
            comparison = f", {speedup:.2f} times the direct path"
        return f"Nothing is left to fix. DMA measured {disk_gb_s:.2f} GB/s{comparison}."

    sentences = [_copy_saving(disk_gb_s, facts.probe.ram_gb_s), _link_cap(facts, disk_gb_s)]
    projection = " ".join(sentence for sentence in sentences if sentence)
    if not projection:
        projection = "Nothing else was measured to compare that with."
    return (
        f"Measured: {disk_gb_s:.2f} GB/s from disk to GPU. Projection, not measured: {projection} "
        "Only weights that fit in neither VRAM nor RAM are read from disk again."
    )


def _copy_saving(disk_gb_s: float, ram_gb_s: float | None) -> str | None:
    """Says how much of the read time DMA could save by dropping the copy from RAM."""
    if not ram_gb_s:
        return None
    if disk_gb_s > _LINK_BOUND_SHARE * ram_gb_s:
        return (
            f"Little: the GPU's link ({ram_gb_s:.1f} GB/s from RAM) is the limit, "
            "and DMA crosses it too."
        )
    copy_share = disk_gb_s / ram_gb_s
    return (
        f"DMA drops the copy from RAM ({ram_gb_s:.1f} GB/s), which saves at most {copy_share:.0%} "
        "of the read time, and some CPU time. It does not make the drive faster."
    )


def _link_cap(facts: Facts, disk_gb_s: float) -> str | None:
    """Says what the PCIe links allow at most, if the rate of every drive's link is known."""
    drive_ceilings = []
    for route in drive_routes(facts):
        ceiling = ceiling_gb_s(route)
        if ceiling:
            drive_ceilings.append(ceiling)
    if not drive_ceilings or len(drive_ceilings) < len(facts.storage.drives):
        return None
    cap_gb_s = sum(drive_ceilings)
    gpu = gpu_route(facts)
    gpu_ceiling = ceiling_gb_s(gpu) if gpu else None
    if gpu_ceiling:
        cap_gb_s = min(cap_gb_s, gpu_ceiling)
    if cap_gb_s < disk_gb_s:
        return None
    headroom = cap_gb_s / disk_gb_s
    return f"The PCIe links cap any path at {cap_gb_s:.1f} GB/s, {headroom:.1f} times this."
