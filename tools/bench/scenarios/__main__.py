"""python -m tools.bench.scenarios"""

import argparse
import shlex
import sys
import time
from collections.abc import Callable
from pathlib import Path

from ntx_gds.sizes import MIB
from tools.bench import scenarios
from tools.bench.scenarios.process import ram_cap, vram_gauge, watch
from tools.bench.scenarios.results import Results
from tools.bench.scenarios.runs import Run
from tools.bench.scenarios.show import say, show_ratios, show_run
from tools.bench.scenarios.table import DENSE, SCENARIOS, Sizing
from tools.synthetic.catalogue import SHAPES
from tools.synthetic.write import write_synthetic


class Session:
    def __init__(self, options: argparse.Namespace, used_vram: Callable[[], int]) -> None:
        self._options, self._used_vram, self._results = options, used_vram, Results(options.log)
        self._written: set[Path] = set()
        self.failed = False

    def run_all(self, names: list[str]) -> None:
        for number, name in enumerate(names):
            started = time.monotonic()
            say(name)
            try:
                self._scenario(name)
            except OSError as error:
                say(f"  It failed: {error}")
                self.failed = True
            if self._options.delete:
                for path in self._written - set(map(self._path, names[number + 1 :])):
                    path.unlink(missing_ok=True)
            say(f"  {name} took {time.monotonic() - started:.0f} s")

    def _scenario(self, name: str) -> None:
        scenario, options = SCENARIOS[name], self._options
        model = self._model(self._path(name), scenario.shape, scenario.quant)
        for run in scenario.runs(Sizing(model, options.tokens, options.peer_extra_mib * MIB)):
            wanted = (
                options.llama_bench and options.only != "ours"
                if run.is_peer
                else options.only != "peer"
            )
            if wanted and not {run.name, f"{name}:{run.name}"} & set(options.skip.split(",")):
                self._run(name, run, model)
        show_ratios(name, self._results)
        self._results.conclude(name)

    def _run(self, name: str, run: Run, model: Path) -> None:
        scenario, options, draft = SCENARIOS[name], self._options, None
        if run.draft:
            draft = self._model(
                model.with_name("llama-3.2-1b-Q4_K_M.gguf"), "llama-3.2-1b", "Q4_K_M"
            )
        command = run.command(model, draft, options.backend, options.llama_bench)
        with ram_cap(scenario.ram_cap, model) as prefix:
            outcome = watch([*prefix, *command], options.timeout, self._used_vram)
        rows, report = run.read(outcome.output, outcome.errors)
        failure = outcome.failure or (None if rows or report else "printed no result")
        record = {
            "scenario": name,
            "run": run.name,
            "peer": run.is_peer,
            "draft": run.draft,
            "flags": " ".join([*run.environment.split(), *run.flags.split()]),
            "command": shlex.join(command),
            "seconds": outcome.seconds,
            "vram": outcome.vram,
            "rows": rows,
            "report": report,
            "failure": failure,
            "errors": outcome.errors[-1000:] if failure else "",
        }
        self._results.add(record)
        self.failed |= bool(failure)
        show_run(record, self._results.get(scenario.baseline, "ours"))

    def _path(self, name: str) -> Path:
        scenario, options = SCENARIOS[name], self._options
        folder: Path = options.folder if scenario.ram_cap else options.ram_folder or options.folder
        return folder / f"{scenario.shape}-{scenario.quant}.gguf"

    def _model(self, path: Path, shape: str, quant: str) -> Path:
        if not path.exists():
            started = time.monotonic()
            path.parent.mkdir(parents=True, exist_ok=True)
            self._written.add(write_synthetic(SHAPES[shape], path, quant))
            say(
                f"  wrote {path}, {path.stat().st_size / 1e9:.1f} GB | {time.monotonic() - started:.0f} s"
            )
        return path


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tools.bench.scenarios", description=scenarios.__doc__
    )
    add = parser.add_argument
    add(
        "folder",
        type=Path,
        help="for the models, which are reused. The default scenarios' take 57 GB",
    )
    add(
        "names",
        nargs="*",
        metavar="scenario",
        help=f"{' '.join(SCENARIOS)}; default: the first {len(DENSE)}",
    )
    add(
        "--llama-bench",
        type=Path,
        help="a CUDA build, with llama-batched-bench beside it; without it, only we run",
    )
    add(
        "--log",
        type=Path,
        help="appends a line of JSON for each run and each scenario. Ratios use its earlier runs",
    )
    add("--only", choices=("ours", "peer"))
    add(
        "--skip",
        default="",
        metavar="RUN,SCENARIO:RUN",
        help="runs to leave out, such as ncmoe,moe-disk:cache",
    )
    add("--timeout", type=float, default=300, metavar="SECONDS", help="for each run; default: 300")
    add("--tokens", type=int, help="to decode from a mixture; default: 512, or 32 from disk")
    add(
        "--peer-extra-mib",
        type=int,
        default=0,
        metavar="N",
        help="corrects the estimate of llama.cpp's VRAM",
    )
    add(
        "--ram-folder",
        type=Path,
        metavar="FOLDER",
        help="such as /dev/shm, for the scenarios without a RAM cap",
    )
    add(
        "--delete",
        action="store_true",
        help="removes each model that it wrote, after its last scenario",
    )
    add("--backend", choices=("cuda", "cpu"), default="cuda")
    options = parser.parse_intermixed_args()
    if unknown := set(options.names) - set(SCENARIOS):
        parser.error(f"unknown scenario {unknown.pop()}; choose from {', '.join(SCENARIOS)}")
    if options.only == "peer" and not options.llama_bench:
        parser.error("--only peer needs --llama-bench")
    session = Session(options, vram_gauge() if options.backend == "cuda" else lambda: 0)
    session.run_all(options.names or list(DENSE))
    sys.exit(session.failed)


if __name__ == "__main__":
    main()
