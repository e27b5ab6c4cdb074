"""Prints doctor's report for people: the table of checks, the PCIe tree and the verdict."""

from collections.abc import Iterator

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text
from rich.tree import Tree

from ntx_gds.cli.output import console, printable
from ntx_gds.system.doctor.facts import Facts, PciDevice, PciRoute
from ntx_gds.system.doctor.topology import link_name, redirects
from ntx_gds.system.doctor.verdict import Diagnosis, Route

_STYLES = {
    "pass": "green",
    "warn": "yellow",
    "fail": "bold red",
    "unknown": "magenta",
    "skip": "dim",
}
_MAX_BRIDGES = 12
_CHECKS_OF_THE_GPU_ITSELF = ("gpu-class", "cuda-rdma")  # Only another GPU fixes these.

# Maps the labels on the path from the tree's top to the node at its end.
_Nodes = dict[tuple[str, ...], Tree]


def show(facts: Facts, diagnosis: Diagnosis) -> None:
    """Prints the whole report to stdout."""
    terminal = console()
    terminal.print(_table(diagnosis))
    terminal.print("")
    terminal.print(_tree(facts))
    terminal.print("")
    for part in _verdict(diagnosis):
        terminal.print(part)


def _line(text: str, style: str = "") -> Text:
    """Puts text on one line, so that a record cannot forge a row or a verdict."""
    words = printable(text).split()
    return Text(" ".join(words), style)


def _advice(detail: str, fix: str) -> Text:
    if not fix:
        return _line(detail)
    return Text("\n").join([_line(detail), _line(f"Fix: {fix}")])


def _table(diagnosis: Diagnosis) -> Table:
    """Lists every check. It leaves out the fixes of the blockers, which the verdict gives."""
    blockers = set(diagnosis.generation_blockers)
    for route in diagnosis.routes:
        blockers.update(route.blockers)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("Check", no_wrap=True)
    table.add_column("Status", no_wrap=True)
    table.add_column("Detail", overflow="fold")
    for check_id, finding in diagnosis.findings.items():
        status = _line(finding.status, _STYLES[finding.status])
        fix = "" if check_id in blockers else finding.fix
        table.add_row(check_id, status, _advice(finding.detail, fix))
    return table


def _tree(facts: Facts) -> Tree:
    """Draws the routes from the CPU to the drives and the GPU, joined where they share bridges."""
    cpu = facts.host.cpu_model or "the CPU"
    tree = Tree(_line(f"PCIe route from drive to GPU, under {cpu}", "bold"))
    nodes: _Nodes = {}
    for drive in facts.storage.drives:
        _add_device(tree, nodes, f"drive {drive.name}", drive.route)
    if not facts.storage.drives:
        _add_device(tree, nodes, "drive", route=None)
    if facts.gpu:
        _add_device(tree, nodes, f"GPU {facts.gpu.name or ''}", facts.gpu.route)
    else:
        _add_device(tree, nodes, "GPU", route=None)
    return tree


def _add_device(tree: Tree, nodes: _Nodes, label: str, route: PciRoute | None) -> None:
    """Adds a device below its bridges, and first those of the bridges that `nodes` lacks."""
    if route is None:
        tree.add(_line(f"{label}: not found on the bus", "dim"))
        return
    hop_labels = [f"{route.root} host bridge {route.host_bridge or ''}"]
    for bridge in route.bridges[:_MAX_BRIDGES]:
        hop_labels.append(f"{bridge.address} bridge {_notes(bridge)}")
    parent = tree
    for depth, hop_label in enumerate(hop_labels, start=1):
        key = tuple(hop_labels[:depth])
        if key not in nodes:
            nodes[key] = parent.add(_line(hop_label))
        parent = nodes[key]
    parent.add(_line(f"{route.endpoint.address} {label} {_notes(route.endpoint)}"))


def _notes(device: PciDevice) -> str:
    notes = []
    link = link_name(device)
    if link:
        notes.append(link)
    if redirects(device):
        notes.append("ACS redirects")
    return f"({', '.join(notes)})" if notes else ""


def _verdict(diagnosis: Diagnosis) -> Iterator[RenderableType]:
    """Yields the lines and lists of the verdict. An empty string is a blank line."""
    yield _line(f"Verdict: {diagnosis.headline}", "bold")
    explained: set[str] = set()
    if diagnosis.generation_blockers:
        yield ""
        yield _line("Fix first:", "bold")
        yield _steps(diagnosis, diagnosis.generation_blockers, explained)
    for route in diagnosis.routes:
        yield ""
        yield _line(f"{route.name} route: {_route_state(diagnosis, route)}", "bold")
        if route.blockers:
            yield _steps(diagnosis, route.blockers, explained)
        if route.doubts and diagnosis.io_path != "gds":
            yield _line(f"Also in doubt: {', '.join(route.doubts)}.")
    yield ""
    yield _line(f"Gain from GDS. {diagnosis.gain}")


def _route_state(diagnosis: Diagnosis, route: Route) -> str:
    if diagnosis.io_path == "gds":
        return "DMA is proven." if route.proven else "not needed."
    if any(check_id in route.blockers for check_id in _CHECKS_OF_THE_GPU_ITSELF):
        return "blocked by the GPU itself, so on this GPU the later steps would be in vain:"
    if route.blockers:
        return "blocked. Fix in this order:"
    if not diagnosis.is_cufile_tested:
        return "untested, since no read through cuFile ran to its end. See cuda and read-gds."
    return "no blocker of its own was found, but DMA is not proven. See read-gds."


def _steps(diagnosis: Diagnosis, check_ids: list[str], explained: set[str]) -> Table:
    """Numbers the checks to fix. It explains those not in `explained`, and adds them to it."""
    grid = Table.grid(padding=(0, 1))
    grid.add_column(justify="right", no_wrap=True, min_width=3)
    grid.add_column(overflow="fold")
    for number, check_id in enumerate(check_ids, start=1):
        if check_id in explained:
            text = _line(f"{check_id}: as above.")
        else:
            finding = diagnosis.findings[check_id]
            text = _advice(f"{check_id}: {finding.detail}", finding.fix)
            explained.add(check_id)
        grid.add_row(f"{number}.", text)
    return grid
