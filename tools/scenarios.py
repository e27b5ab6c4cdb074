"""Writes the synthetic models and runs each benchmark scenario beside llama.cpp, on the same memory.

dense-disk caps both programs' RAM with a cgroup, which needs root.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pynvml

from ntx_gds.sizes import GIB
from tools.catalogue import SHAPES
from tools.synthetic import write_synthetic


@dataclass(frozen=True)
class Scenario:
    shape: str
    quant: str
    tests: str  # flags that both programs take
    ours: str = ""
    theirs: str = ""
    ram_cap: int | None = None
    cycles: int = 0  # speculative cycles to time, with a 1B draft


_CHAIN = 8  # tokens that llama.cpp drafts for a pass
_ROWS = "-p 4,16,64,256,2048 -n 128 -r 3"
SCENARIOS = {
    "8b-q8": Scenario("llama-3.1-8b", "Q8_0", _ROWS),
    "8b-q4": Scenario("llama-3.1-8b", "Q4_K_M", _ROWS),
    "8b-q4-deep": Scenario("llama-3.1-8b", "Q4_K_M", "-p 0 -n 64 -d 16384 -r 2"),
    "70b": Scenario("llama-3.1-70b", "Q4_K_M", "-p 2048 -n 32 -r 2"),
    "dense-ram": Scenario("llama-3.1-70b", "Q4_K_M", "-p 2048 -n 4 -r 2", "--vram 24GiB", "-ngl 45 -lm none", cycles=6),
    "dense-disk": Scenario(
        "llama-3.1-70b", "Q4_K_M", "-p 0 -n 2 -r 1", "--vram 24GiB", "-ngl 45 --no-warmup", ram_cap=8 * GIB, cycles=2
    ),
}


@contextmanager
def _ram_cap(nbytes: int | None, model: Path) -> Iterator[list[str]]:
    """Yields a command prefix. Cached pages would be charged to someone else, so the model is evicted first."""
    if nbytes is None:
        yield []
        return
    with model.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    root, limit = Path("/sys/fs/cgroup"), "memory.max"
    if (root / "memory").is_dir():
        root, limit = root / "memory", "memory.limit_in_bytes"
    else:
        (root / "cgroup.subtree_control").write_text("+memory")
    (group := root / f"ntx-gds-{os.getpid()}").mkdir()
    try:
        (group / limit).write_text(str(nbytes))
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(group / "cgroup.procs")]
    finally:
        group.rmdir()


def _run(command: Sequence[str | Path], scenario: Scenario, model: Path) -> tuple[Any, int]:
    """The JSON that it prints, and the most VRAM that NVML saw it take."""
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    idle = peak = pynvml.nvmlDeviceGetMemoryInfo(gpu).used
    with _ram_cap(scenario.ram_cap, model) as prefix:
        process = subprocess.Popen([*prefix, *command], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        while True:
            try:
                output, errors = process.communicate(timeout=0.25)
                break
            except subprocess.TimeoutExpired:
                peak = max(peak, pynvml.nvmlDeviceGetMemoryInfo(gpu).used)
    if process.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} ended with {process.returncode}:\n{errors[-1500:]}")
    return json.loads(output), peak - idle


def _model(shape: str, quant: str, folder: Path) -> Path:
    path = folder / f"{shape}-{quant}.gguf"
    return path if path.exists() else write_synthetic(SHAPES[shape], path, quant)


def run_scenario(scenario: Scenario, folder: Path, llama_bench: Path | None) -> dict[str, Any]:
    model, draft = _model(scenario.shape, scenario.quant, folder), _model("llama-3.2-1b", "Q4_K_M", folder)

    def ours(command: str, *flags: str | Path) -> tuple[Any, int]:
        common = ["-m", str(model), "--backend", "cuda", "--json", *scenario.ours.split()]
        return _run([sys.executable, "-m", "ntx_gds", command, *common, *flags], scenario, model)

    def theirs(program: Path, path: Path, flags: str) -> tuple[dict[str, float], int]:
        common = f"-fa 1 -b 2048 -ub 2048 -t {os.cpu_count()} -o json {flags}".split()
        rows, vram = _run([program, "-m", path, *common], scenario, path)
        names = (f"decode {row['n_gen']}" if row["n_gen"] else f"prefill {row['n_prompt']}" for row in rows)
        return {name: row["avg_ts"] for name, row in zip(names, rows, strict=True)}, vram

    result = {"plan": ours("plan")[0]}
    result["ours"], result["our_vram"] = ours("bench", *scenario.tests.split())
    if scenario.cycles:
        flags = f"-p 0 -n 0 -r {scenario.cycles} --tree-nodes 256".split()
        result["drafted"], result["drafted_vram"] = ours("bench", "--draft", draft, *flags)
    if llama_bench:
        chain = f"-p {_CHAIN + 1}" if scenario.cycles else ""
        result["theirs"], result["their_vram"] = theirs(
            llama_bench, model, f"{scenario.tests} {scenario.theirs} {chain}"
        )
        if scenario.cycles:
            draft_tok_s = theirs(llama_bench, draft, "-p 0 -n 64 -r 2")[0]["decode 64"]
            result["their_cycle_s"] = _CHAIN / draft_tok_s + (_CHAIN + 1) / result["theirs"][f"prefill {_CHAIN + 1}"]
    return result


def _print(name: str, result: dict[str, Any]) -> None:
    ours = result["ours"]
    ceilings = ", ".join(f"{link} {rate:.2f}" for link, rate in ours["ceiling_gb_s"].items())
    print(f"{name} on {ours['device']}. Ceilings in GB/s: {ceilings}. Loaded at {ours['load_gb_s']:.2f} GB/s.")
    peaks = result["our_vram"], result.get("their_vram", 0), ours["peak_rss_bytes"], result["plan"]["ram_budget_bytes"]
    print("  GiB: VRAM {:.2f} (llama.cpp {:.2f}), RAM {:.2f} (budget {:.2f})".format(*(n / GIB for n in peaks)))
    print(f"  plan expects {result['plan']['decode_tok_s']:.4g} tok/s")
    for row in ours["results"]:
        line = f"  {row['test']:<8}{row['tokens']:>5}{row['tok_s']:>12.3f} tok/s"
        if theirs := result.get("theirs", {}).get(f"{row['test']} {row['tokens']}"):
            line += f"  llama.cpp {theirs:>10.3f}  {row['tok_s'] / theirs:.2f}x"
        shares = " ".join(f"{link} {share:.0%}" for link, share in row["share"].items())
        streamed = sum(row["bytes_per_pass"].values()) / 1e9
        print(f"{line}  {shares}  {streamed:.2f} GB streamed a pass  {row['logits_hash']}", flush=True)
    if drafted := result.get("drafted"):
        cycle_s, plain_s = drafted["results"][0]["pass_s"], ours["results"][-1]["pass_s"]
        line = (
            f"  cycle {cycle_s:.3f} s, {cycle_s / plain_s:.3f}x a plain pass, in {result['drafted_vram'] / GIB:.2f} GiB"
        )
        chain_s = result.get("their_cycle_s")
        print(line + (f"; llama.cpp with a chain of {_CHAIN}: {chain_s:.3f} s" if chain_s else ""), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.scenarios", description=__doc__)
    parser.add_argument("folder", type=Path, help="for the models, 57 GB in all; they are reused")
    parser.add_argument("names", nargs="*", metavar="scenario", help=f"default: {' '.join(SCENARIOS)}")
    parser.add_argument("--llama-bench", type=Path, help="a CUDA build; without it, only we run")
    parser.add_argument("--log", type=Path, help="appends each scenario's full results, as a line of JSON")
    options = parser.parse_intermixed_args()
    if unknown := set(options.names) - set(SCENARIOS):
        parser.error(f"unknown scenario {unknown.pop()}; choose from {', '.join(SCENARIOS)}")
    pynvml.nvmlInit()
    options.folder.mkdir(parents=True, exist_ok=True)
    failed = False
    for name in options.names or SCENARIOS:
        started = time.monotonic()
        try:
            result = run_scenario(SCENARIOS[name], options.folder, options.llama_bench)
        except (RuntimeError, OSError) as error:
            print(f"{name} failed: {error}", flush=True)
            failed = True
            continue
        _print(f"{name} ({time.monotonic() - started:.0f} s)", result)
        if options.log:
            with options.log.open("a") as log:
                print(json.dumps({"scenario": name, **result}), file=log)
    sys.exit(failed)


if __name__ == "__main__":
    main()
