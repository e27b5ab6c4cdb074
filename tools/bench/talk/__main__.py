"""Parses the command line of `python -m tools.bench.talk`, and runs the scenarios."""

import argparse
import os
import shutil
import signal
import sys
from pathlib import Path

from ntx_gds.errors import NtxError
from tools.bench.process import vram_gauge
from tools.bench.talk.peer_setting import PEER, SETTINGS, is_peer, parse_setting
from tools.bench.talk.sides import OUR_SIDES
from tools.bench.talk.suite import Suite
from tools.bench.talk.table import DEFAULT_SCENARIOS, MODELS, SCENARIOS

_DESCRIPTION = (
    "Holds the same conversation with `ntx-gds serve` and with llama-server, on the same synthetic "
    "model and the same memory. talk-235b-disk, talk-235b-start and talk-flash-next-disk cap RAM "
    "with a cgroup, which needs root."
)


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.talk", description=_DESCRIPTION)
    parser.add_argument(
        "folder", type=Path, help="for the models and the compiled kernels, which are reused"
    )
    parser.add_argument(
        "names",
        nargs="*",
        metavar="scenario",
        help=f"{' '.join(SCENARIOS)}; default: the first {len(DEFAULT_SCENARIOS)}",
    )
    parser.add_argument("--llama-server", type=Path, help="a CUDA build; without it, only we run")
    sides = "; ".join(f"{name}: {meaning}" for name, meaning in OUR_SIDES.items())
    settings = "; ".join(f"{name}: {meaning}" for name, meaning in SETTINGS.items())
    parser.add_argument(
        "--sides",
        type=lambda text: text.split(","),
        metavar="SIDE,SIDE",
        help=f"{sides}; the folder of another checkout of ntx-gds; peer: llama-server. Default: "
        f"ours,peer. A peer takes settings, as in peer:share=0.6:t=15. They are {settings}",
    )
    parser.add_argument(
        "--trial-layers",
        type=int,
        metavar="N",
        help="first tries the peer's sides on N of the model's layers, and keeps only the fastest",
    )
    parser.add_argument(
        "--cores",
        type=int,
        metavar="N",
        help="holds the servers to N CPUs, each on its own physical core if there are so many",
    )
    parser.add_argument(
        "--busy-cores",
        type=int,
        default=0,
        metavar="N",
        help="runs N busy processes on the servers' CPUs during the conversation",
    )
    parser.add_argument(
        "--log",
        type=Path,
        help="appends a line of JSON as each step ends. Ratios use its earlier lines",
    )
    parser.add_argument(
        "--ram-folder",
        type=Path,
        metavar="FOLDER",
        help="such as /dev/shm, for the models of the scenarios without a RAM cap",
    )
    parser.add_argument(
        "--delete",
        action="store_true",
        help="removes each model that it wrote, after its last scenario",
    )
    parser.add_argument("--model", type=Path, help="a GGUF file, in place of the synthetic model")
    parser.add_argument(
        "--clients", type=int, metavar="N", help="who ask at once after the turns; 0 for none"
    )
    parser.add_argument(
        "--timeout", type=float, default=300, metavar="SECONDS", help="for each side; default: 300"
    )
    parser.add_argument(
        "--our-flags",
        default="",
        metavar="FLAGS",
        help="more flags for ntx-gds, as in --our-flags='--max-seqs 1'",
    )
    parser.add_argument(
        "--peer-placement",
        metavar="FLAGS",
        help="in place of the computed one, as in --peer-placement='-ngl 999 -ncmoe 22'",
    )
    parser.add_argument(
        "--peer-extra-mib",
        type=int,
        default=0,
        metavar="N",
        help="corrects the estimate of llama.cpp's VRAM",
    )
    parser.add_argument(
        "--peer-decode-s",
        type=float,
        metavar="SECONDS",
        help="under a RAM cap, llama-server skips the turns, and decodes so long after 4 tokens",
    )
    parser.add_argument(
        "--pcie-gb-s", type=float, metavar="RATE", help="a known rate; only the drive is measured"
    )
    parser.add_argument("--backend", choices=("cuda", "cpu"), default="cuda")
    return parser


def _parse_options() -> argparse.Namespace:
    parser = _make_parser()
    options = parser.parse_intermixed_args()
    for name in options.names:
        if name not in SCENARIOS:
            parser.error(f"unknown scenario {name}; choose from {', '.join(SCENARIOS)}")
    options.names = options.names or list(DEFAULT_SCENARIOS)
    if options.sides is None:
        options.sides = ["ours", PEER] if options.llama_server else ["ours"]
    for side in options.sides:
        _check_side(parser, options, side)
    if options.trial_layers is not None:
        _check_trial(parser, options)
    _check_cores(parser, options)
    if options.clients is not None and options.clients < 0:
        parser.error("--clients must be 0 or more")
    if options.peer_decode_s is not None and not options.peer_decode_s > 0:
        parser.error("--peer-decode-s must be more than 0")
    if options.log:
        try:
            options.log.open("a").close()
        except OSError as error:
            parser.error(f"cannot write {options.log}: {error.strerror}")
    return options


def _check_side(parser: argparse.ArgumentParser, options: argparse.Namespace, side: str) -> None:
    if not is_peer(side):
        if side not in OUR_SIDES and not Path(side, "ntx_gds").is_dir():
            names = ", ".join([*OUR_SIDES, PEER, f"{PEER}:share=0.5"])
            parser.error(f"unknown side {side}; name a checkout, or a side such as {names}")
        return
    try:
        setting = parse_setting(side)
    except ValueError as error:
        parser.error(f"in the side {side}, {error}")
    if not options.llama_server:
        parser.error(f"the side {side} needs --llama-server")
    if setting.placement and options.peer_placement:
        parser.error(f"the side {side} has its own placement; leave out --peer-placement")


def _check_trial(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    if options.model or options.peer_placement:
        parser.error("--trial-layers cannot shorten --model or --peer-placement; leave one out")
    for name in options.names:
        scenario = SCENARIOS[name]
        num_layers = MODELS[scenario.model].layers
        if scenario.ram_cap:
            parser.error(f"a shortened model would fit the RAM of {name}; leave out --trial-layers")
        if scenario.peer_placement:
            parser.error(f"{name} has a fixed placement for the peer; leave out --trial-layers")
        if not 0 < options.trial_layers < num_layers:
            parser.error(f"--trial-layers must be from 1 to {num_layers - 1} for {name}")


def _check_cores(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    num_allowed = len(os.sched_getaffinity(0))
    if options.cores is not None and not 0 < options.cores <= num_allowed:
        parser.error(f"--cores must be from 1 to {num_allowed}, the CPUs that this process has")
    if options.busy_cores < 0:
        parser.error("--busy-cores must be 0 or more")
    if not shutil.which("taskset"):
        parser.error("the servers are started with taskset, which is missing; install util-linux")


def main() -> None:
    options = _parse_options()
    suite = Suite(options, vram_gauge(options.backend))
    suite.run_all(options.names)
    sys.exit(1 if suite.failed else 0)


if __name__ == "__main__":
    # A server has its own process group, so it ends only if this process gets to clean up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("Interrupted.")
    except NtxError as error:
        sys.exit(f"error: {error}")
