"""Doctor's report for people: the table of checks, the PCIe tree and the verdict."""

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

_STYLES = {"pass": "green", "warn": "yellow", "fail": "bold red", "unknown": "magenta", "skip": "dim"}
_MAX_BRIDGES = 12


def show(facts: Facts, diagnosis: Diagnosis) -> None:
    terminal = console()
    for part in (_table(diagnosis), "", _tree(facts), "", *_verdict(diagnosis)):
        terminal.print(part)


def _text(value: str, style: str = "") -> Text:
    """On one line, so that a record cannot forge a row or a verdict."""
    return Text(" ".join(printable(value).split()), style)


def _advice(detail: str, fix: str) -> Text:
    return Text("\n").join([_text(detail), _text(f"Fix: {fix}")]) if fix else _text(detail)


def _table(diagnosis: Diagnosis) -> Table:
    in_verdict = set(diagnosis.generation_blockers).union(*(route.blockers for route in diagnosis.routes))
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column("Check", no_wrap=True)
    table.add_column("Status", no_wrap=True)
    table.add_column("Detail", overflow="fold")
    for name, finding in diagnosis.findings.items():
        advice = _advice(finding.detail, "" if name in in_verdict else finding.fix)
        table.add_row(name, _text(finding.status, _STYLES[finding.status]), advice)
    return table


def _tree(facts: Facts) -> Tree:
    tree = Tree(_text(f"PCIe route from drive to GPU, under {facts.host.cpu_model or 'the CPU'}", "bold"))
    nodes: dict[tuple[str, ...], Tree] = {}
    ends = [(f"drive {drive.name}", drive.route) for drive in facts.storage.drives] or [("drive", None)]
    ends.append((f"GPU {facts.gpu.name or ''}", facts.gpu.route) if facts.gpu else ("GPU", None))
    for label, route in ends:
        if route:
            _branch(tree, nodes, route).add(_text(f"{route.endpoint.address} {label} {_notes(route.endpoint)}"))
        else:
            tree.add(_text(f"{label}: not found on the bus", "dim"))
    return tree


def _branch(tree: Tree, nodes: dict[tuple[str, ...], Tree], route: PciRoute) -> Tree:
    """Adds the hops that `nodes` lacks, and returns the last one."""
    labels = [f"{route.root} host bridge {route.host_bridge or ''}"]
    labels += [f"{bridge.address} bridge {_notes(bridge)}" for bridge in route.bridges[:_MAX_BRIDGES]]
    for depth, label in enumerate(labels, 1):
        key = tuple(labels[:depth])
        if key not in nodes:
            nodes[key] = tree.add(_text(label))
        tree = nodes[key]
    return tree


def _notes(device: PciDevice) -> str:
    notes = ", ".join(filter(None, (link_name(device), "ACS redirects" if redirects(device) else None)))
    return f"({notes})" if notes else ""


def _verdict(diagnosis: Diagnosis) -> Iterator[RenderableType]:
    yield _text(f"Verdict: {diagnosis.headline}", "bold")
    explained: set[str] = set()
    if diagnosis.generation_blockers:
        yield from ("", _text("Fix first:", "bold"), _steps(diagnosis, diagnosis.generation_blockers, explained))
    for route in diagnosis.routes:
        yield from ("", _text(f"{route.name} route: {_state(diagnosis, route)}", "bold"))
        if route.blockers:
            yield _steps(diagnosis, route.blockers, explained)
        if route.doubts and diagnosis.io_path != "gds":
            yield _text(f"Also in doubt: {', '.join(route.doubts)}.")
    yield from ("", _text(f"Gain from GDS. {diagnosis.gain}"))


def _state(diagnosis: Diagnosis, route: Route) -> str:
    if diagnosis.io_path == "gds":
        return "DMA is proven." if route.proven else "not needed."
    if {"gpu-class", "cuda-rdma"} & set(route.blockers):
        return "blocked by the GPU itself, so on this GPU the later steps would be in vain:"
    if route.blockers:
        return "blocked. Fix in this order:"
    return "no blocker of its own was found, but DMA is not proven. See read-gds."


def _steps(diagnosis: Diagnosis, names: list[str], explained: set[str]) -> Table:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(justify="right", no_wrap=True, min_width=3)
    grid.add_column(overflow="fold")
    for number, name in enumerate(names, 1):
        finding = diagnosis.findings[name]
        text = _text(f"{name}: as above.") if name in explained else _advice(f"{name}: {finding.detail}", finding.fix)
        grid.add_row(f"{number}.", text)
        explained.add(name)
    return grid
