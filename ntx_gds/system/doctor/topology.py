"""Reasoning about PCIe routes: what two devices share, and how fast a route can be."""

from itertools import takewhile

from ntx_gds.system.doctor.facts import Facts, PciDevice, PciRoute

_ACS_REDIRECT = 0x2C  # request redirect, completion redirect, egress control
_GENERATIONS = {2.5: 1, 5.0: 2, 8.0: 3, 16.0: 4, 32.0: 5, 64.0: 6}


def gpu_route(facts: Facts) -> PciRoute | None:
    return facts.gpu.route if facts.gpu else None


def drive_routes(facts: Facts) -> list[PciRoute]:
    return [drive.route for drive in facts.storage.drives if drive.route]


def shared_bridges(one: PciRoute, other: PciRoute) -> int:
    pairs = zip(one.bridges, other.bridges, strict=False)
    return len(list(takewhile(lambda pair: pair[0].address == pair[1].address, pairs)))


def bridges_between(one: PciRoute, other: PciRoute) -> list[PciDevice]:
    """Up from one device to the lowest bridge they share, or to the CPU, and down to the other."""
    shared = shared_bridges(one, other)
    return [*reversed(one.bridges[max(shared - 1, 0) :]), *other.bridges[shared:]]


def redirects(bridge: PciDevice) -> bool:
    return bool((bridge.acs_control or 0) & _ACS_REDIRECT)


def ceiling_gb_s(route: PciRoute) -> float | None:
    """The slowest link's signalling rate. Idle links drop their speed, so this takes the highest on offer."""
    rates = [
        hop.max_link_gt_s * hop.link_width / 8 * (0.8 if hop.max_link_gt_s < 8 else 128 / 130)
        for hop in (*route.bridges, route.endpoint)
        if hop.max_link_gt_s and hop.link_width
    ]
    return min(rates, default=None)


def link_name(device: PciDevice) -> str | None:
    if not device.max_link_gt_s or not device.link_width:
        return None
    return f"PCIe {_GENERATIONS.get(device.max_link_gt_s, '?')} x{device.link_width}"
