"""Checks of the bus between the drive and the GPU."""

from ntx_gds.system.doctor.facts import Facts, PciRoute
from ntx_gds.system.doctor.finding import NO_GPU, Finding
from ntx_gds.system.doctor.topology import (
    bridges_between,
    ceiling_gb_s,
    drive_routes,
    gpu_route,
    redirects,
    shared_bridges,
)

_ZEN_FAMILY = 0x17
_ANY_HOST_BRIDGE = {f"8086:{device}" for device in ("2020", "2030", "2031", "2032", "2033", "09a2")}
_SAME_HOST_BRIDGE = {f"8086:{device}" for device in ("3c00", "3c01", "2f00", "2f01")}
_NO_ROUTE = Finding("unknown", "sysfs does not show a PCIe route for both the GPU and the drive.")


def _without_route(facts: Facts) -> Finding:
    if not facts.gpu:
        return NO_GPU
    if facts.storage.fs_type not in (None, "ext4", "xfs") and not facts.storage.drives:
        return Finding("skip", "The file system has no local drive.")
    return _NO_ROUTE


def _named_routes(facts: Facts) -> dict[str, PciRoute]:
    routes = {"the GPU": gpu_route(facts), **{drive.name: drive.route for drive in facts.storage.drives}}
    return {name: route for name, route in routes.items() if route}


def iommu(facts: Facts) -> Finding:
    if not facts.gpu:
        return NO_GPU
    modes = {name: route.endpoint.iommu for name, route in _named_routes(facts).items()}
    if translated := [name for name, mode in modes.items() if mode not in (None, "off", "identity")]:
        fix = "Boot with iommu=pt, or turn the IOMMU off. Either gives up protection from stray DMA."
        return Finding("fail", f"The IOMMU translates addresses for {', '.join(translated)}.", fix)
    if not gpu_route(facts) or None in modes.values():
        return Finding("unknown", "The IOMMU's mode is unreadable.")
    return Finding("pass", f"The IOMMU is {'in passthrough' if 'identity' in modes.values() else 'off'}.")


def acs(facts: Facts) -> Finding:
    gpu, drives = gpu_route(facts), drive_routes(facts)
    if not gpu or not drives:
        return _without_route(facts)
    bridges = {bridge.address: bridge for drive in drives for bridge in bridges_between(drive, gpu)}
    if not bridges:
        return Finding("skip", "No PCIe bridge is visible between the drive and the GPU.")
    if redirecting := [address for address, bridge in bridges.items() if redirects(bridge)]:
        fix = "Turn ACS off in the firmware, unless virtual machines rely on it for isolation."
        return Finding("warn", f"ACS sends peer traffic up to the CPU at {', '.join(redirecting)}.", fix)
    if any(bridge.acs_control is None for bridge in bridges.values()):
        return Finding("unknown", "Only root can read the bridges' ACS settings.", "Run doctor as root to see them.")
    return Finding("pass", "No bridge on the route redirects peer traffic.")


def p2pdma_route(facts: Facts) -> Finding:
    gpu, drives = gpu_route(facts), drive_routes(facts)
    if not gpu or not drives:
        return _without_route(facts)
    worst_first = ("fail", "unknown", "warn", "pass")
    return min((_accepts(facts, drive, gpu) for drive in drives), key=lambda finding: worst_first.index(finding.status))


def _accepts(facts: Facts, drive: PciRoute, gpu: PciRoute) -> Finding:
    """Follows the kernel's rule: a clean switch, or else a CPU known to forward peer traffic."""
    host, bridges = facts.host, bridges_between(drive, gpu)
    behind_switch = shared_bridges(drive, gpu) > 0 and not any(map(redirects, bridges))
    if behind_switch and all(bridge.acs_control is not None for bridge in bridges):
        return Finding("pass", "The drive and the GPU share a PCIe switch without ACS redirection.")
    if host.cpu_vendor == "AuthenticAMD" and (host.cpu_family or 0) >= _ZEN_FAMILY:
        return Finding("pass", "Linux allows peer traffic through any AMD Zen CPU.")
    allowed = _ANY_HOST_BRIDGE | (_SAME_HOST_BRIDGE if drive.root == gpu.root else set())
    if {drive.host_bridge, gpu.host_bridge} <= allowed:
        return Finding("pass", f"Linux allows peer traffic through host bridge {gpu.host_bridge}.")
    if behind_switch:
        return Finding("unknown", "The shared PCIe switch serves unless ACS redirects.", "Run doctor as root.")
    if not drive.host_bridge or not gpu.host_bridge or not host.cpu_vendor:
        return Finding("unknown", "The CPU or its host bridge could not be identified.")
    unlisted = drive.host_bridge if gpu.host_bridge in allowed else gpu.host_bridge
    fix = "Put the drive and the GPU behind one PCIe switch with ACS off, or use the nvidia-fs route."
    if "Xeon" in (host.cpu_model or "") and unlisted not in _SAME_HOST_BRIDGE:
        return Finding("warn", f"Host bridge {unlisted} is unknown to doctor; newer kernels allow more Xeons.", fix)
    return Finding("fail", f"Linux refuses peer traffic on this route through host bridge {unlisted}.", fix)


def links(facts: Facts) -> Finding:
    routes = _named_routes(facts)
    ceilings = {name: rate for name, route in routes.items() if (rate := ceiling_gb_s(route))}
    if not ceilings:
        return Finding("unknown", "sysfs shows no link speeds.") if facts.gpu else NO_GPU
    detail = "Links carry at most " + ", ".join(f"{rate:.1f} GB/s for {name}" for name, rate in ceilings.items())
    if faults := [f"{name} {fault}" for name, route in routes.items() if (fault := _link_fault(route))]:
        return Finding("warn", f"{detail}; {', '.join(faults)}.", "Try a slot with more or faster lanes to the CPU.")
    return Finding("pass", f"{detail}.")


def _link_fault(route: PciRoute) -> str | None:
    device = route.endpoint
    if device.link_width and device.max_link_width and device.link_width < device.max_link_width:
        return f"has {device.link_width} of its {device.max_link_width} lanes"
    own, whole = ceiling_gb_s(PciRoute(endpoint=device)), ceiling_gb_s(route)
    return "is behind a link slower than its own" if own and whole and whole < own else None


def numa(facts: Facts) -> Finding:
    gpu, drives = gpu_route(facts), drive_routes(facts)
    if not gpu or not drives:
        return _without_route(facts)
    nodes = {route.endpoint.numa_node for route in (gpu, *drives)}
    if None in nodes:
        return Finding("skip", "The firmware gives these devices no NUMA node.")
    if len(nodes) > 1:
        return Finding("warn", "The drive and the GPU are on different NUMA nodes.", "Use a drive on the GPU's node.")
    return Finding("pass", f"The drive and the GPU are on NUMA node {gpu.endpoint.numa_node}.")
