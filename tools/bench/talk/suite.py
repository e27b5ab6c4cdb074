"""Runs each scenario on each side, one server at a time."""

import argparse
import shlex
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ntx_gds.errors import NtxError
from ntx_gds.sizes import MIB
from tools.bench.model_files import ModelFiles, model_file_name
from tools.bench.peer_memory import logged_hit_rate
from tools.bench.process import ram_cap
from tools.bench.run_log import Record, RunLog, say
from tools.bench.talk.busy import busy_processes
from tools.bench.talk.ceiling import Ceiling, measure_ceiling
from tools.bench.talk.client import Client
from tools.bench.talk.conversation import Conversation, Step, Vocabulary, read_vocabulary
from tools.bench.talk.cores import divide_cores
from tools.bench.talk.figures import trial_winners
from tools.bench.talk.offloaded import Offloaded, read_offloaded
from tools.bench.talk.peer_setting import PEER, is_peer, parse_setting
from tools.bench.talk.server import Server, SideFailed
from tools.bench.talk.show import show_comparison, show_end, show_start, show_step
from tools.bench.talk.sides import OurSide, PeerSide, Setup
from tools.bench.talk.table import MODELS, SCENARIOS, Scenario
from tools.bench.talk.trial import can_rank_clients, trial_scenario

_MAX_LOGGED_CHARS = 30_000
_MIN_VRAM_BYTES = 64 * MIB  # A CUDA context alone takes more.


class _Round(NamedTuple):
    """Holds what the sides of one comparison share."""

    title: str  # The log compares only the records that have the same title.
    scenario: Scenario
    model: Path
    vocabulary: Vocabulary
    ceiling: Ceiling


class Suite:
    """Runs scenarios with the command line's options. A failure sets `failed` and stops nothing."""

    def __init__(self, options: argparse.Namespace, used_vram: Callable[[], int]) -> None:
        self._options = options
        self._used_vram = used_vram
        self._log = RunLog(options.log)
        self._models = ModelFiles()
        self._caches: Path = options.folder.resolve() / "talk-caches"
        self._cores = divide_cores(options.cores)
        self.failed = False

    def run_all(self, names: list[str]) -> None:
        """Runs the scenarios with those names, and prints the results as they come."""
        say(self._cores.describe())
        for index, name in enumerate(names):
            say(self._title(name))
            try:
                self._run_scenario(name)
            except (OSError, NtxError) as error:
                self._report_failure(name, error)
            if self._options.delete:
                remaining = [SCENARIOS[later] for later in names[index + 1 :]]
                self._models.delete_all_but(map(self._model_path, remaining))

    def _run_scenario(self, name: str) -> None:
        options = self._options
        scenario = SCENARIOS[name]
        if options.clients is not None:
            scenario = replace(scenario, clients=options.clients)
        model = self._model_path(scenario)
        if not options.model:
            self._models.ensure(model, MODELS[scenario.model], scenario.quant)
        title = self._title(name)
        offloaded = read_offloaded(model)
        ceiling = self._measure_ceiling(title, offloaded)
        whole = _Round(title, scenario, model, read_vocabulary(model), ceiling)

        sides = [side for side in options.sides if _suits(side, scenario, offloaded)]
        peers = [side for side in sides if is_peer(side)]
        if options.trial_layers and len(peers) > 1:
            winners = self._run_trial(whole, peers)
            sides = [side for side in sides if side not in peers or side in winners]
        for side in sides:
            self._try_side(side, whole)
        show_comparison(self._log.runs(title))

    def _title(self, name: str) -> str:
        """Returns a scenario's name, with the options that make its figures another comparison."""
        parts = [name]
        if self._options.cores:
            parts.append(f"--cores {self._options.cores}")
        if self._options.busy_cores:
            parts.append(f"--busy-cores {self._options.busy_cores}")
        return " ".join(parts)

    def _measure_ceiling(self, title: str, offloaded: Offloaded) -> Ceiling:
        options = self._options
        if options.pcie_gb_s is not None:
            return Ceiling(link_gb_s=options.pcie_gb_s)
        if options.backend != "cuda":
            return Ceiling()
        ceiling = measure_ceiling(
            offloaded.nbytes_by_type, self._cores.prefix(), self._caches / "probe", self._used_vram
        )
        self._log.note({"scenario": title, "ceiling": ceiling._asdict()})
        return ceiling

    def _run_trial(self, whole: _Round, peers: list[str]) -> list[str]:
        """Runs the peer's sides on a model with fewer layers. Returns those with a best rate."""
        num_layers = self._options.trial_layers
        extra_vram_bytes = self._options.peer_extra_mib * MIB
        scenario = whole.scenario
        title = f"{whole.title} --trial-layers {num_layers}"
        say(f"  The trial, on {num_layers} layers")
        file_name = model_file_name(f"{scenario.model}-cut-to-{num_layers}", scenario.quant)
        model = whole.model.with_name(file_name)
        shape = replace(MODELS[scenario.model], layers=num_layers)
        self._models.ensure(model, shape, scenario.quant)

        def scaled_for(side: str) -> Scenario:
            setting = parse_setting(side)
            return trial_scenario(scenario, whole.model, num_layers, setting, extra_vram_bytes)

        num_clients = scenario.clients
        if not can_rank_clients(scaled_for(f"{PEER}:share=1"), model, extra_vram_bytes):
            say("  It has no clients: with so few layers, their passes would bypass the cache")
            num_clients = 0
        for side in peers:
            trial = replace(scaled_for(side), clients=num_clients)
            self._try_side(side, whole._replace(title=title, scenario=trial, model=model))

        records = [record for record in self._log.runs(title) if record["run"] in peers]
        show_comparison(records)
        winners = trial_winners(records) or peers[:1]  # The list is empty if every side failed.
        say(f"  The whole model runs with {' and '.join(winners)}")
        return winners

    def _try_side(self, side_name: str, round_: _Round) -> None:
        scenario = round_.scenario
        side = self._side(side_name)
        try:
            with (
                side.prepared(scenario, round_.model, round_.vocabulary.eos_id) as setup,
                ram_cap(scenario.ram_cap, round_.model) as prefix,
                self._cores.client_held(),
            ):
                say(f"  {side_name}: {shlex.join(setup.flags)}")
                record = self._run_side(side_name, round_, setup, prefix)
                show_end(record)
                self.failed |= bool(record["failure"])
        except OSError as error:
            self._report_failure(side_name, error)

    def _side(self, name: str) -> OurSide | PeerSide:
        options = self._options
        if not is_peer(name):
            return OurSide(name, options.backend, options.our_flags, self._caches)
        return PeerSide(
            name,
            options.llama_server,
            placement=options.peer_placement,
            extra_vram_bytes=options.peer_extra_mib * MIB,
            num_cpus=len(self._cores.server_cpus),
        )

    def _run_side(self, side_name: str, round_: _Round, setup: Setup, prefix: list[str]) -> Record:
        """Starts a server, talks to it and stops it. Its record is logged anew after each step."""
        options = self._options
        command = [*prefix, *self._cores.prefix(), *setup.launch.command]
        record: Record = {
            "scenario": round_.title,
            "run": side_name,
            "command": shlex.join(command),
            "ceiling": round_.ceiling._asdict(),
            "ready_s": None,
            "steps": [],
            "ram": None,
            "failure": "it did not finish",
        }

        server = Server(setup.launch._replace(command=command), options.timeout, self._used_vram)
        try:
            port = server.wait_until_ready()
            record["ready_s"] = time.monotonic() - server.started_at
            show_start(record["ready_s"], "" if is_peer(side_name) else server.log)
            if options.backend == "cuda" and server.peak_vram_bytes < _MIN_VRAM_BYTES:
                raise SideFailed("it took no VRAM, so it has fallen back to the CPU")
            client = Client(port, setup.request_fields, options.timeout)
            scenario = round_.scenario
            conversation = Conversation(client, scenario, round_.vocabulary, setup.kernel_cache)
            with busy_processes(options.busy_cores, self._cores.prefix()):
                for step in _steps(conversation, scenario.clients, is_cold=side_name == "cold"):
                    record["steps"].append(step)
                    self._log.add(record | {"vram": server.peak_vram_bytes})
                    show_step(step, round_.ceiling)
            record["ram"] = server.peak_ram_bytes()
            record["failure"] = None
        except SideFailed as error:
            stopped = f"it was stopped after {options.timeout:g} s"
            record["failure"] = stopped if server.timed_out else str(error)
        finally:
            server.close(setup.grace_s)

        record |= {
            "seconds": time.monotonic() - server.started_at,
            "vram": server.peak_vram_bytes,
            "expert_hit_rate": logged_hit_rate(server.log),
            "log": server.log[-_MAX_LOGGED_CHARS:],
        }
        self._log.add(record)
        return record

    def _model_path(self, scenario: Scenario) -> Path:
        options = self._options
        folder: Path = options.folder
        if options.ram_folder and not scenario.ram_cap:
            folder = options.ram_folder
        path: Path = options.model or folder / model_file_name(scenario.model, scenario.quant)
        return path.absolute()  # Our server runs in its checkout's folder.

    def _report_failure(self, name: str, error: Exception) -> None:
        say(f"  {name} FAILED: {error}")
        self.failed = True


def _suits(side_name: str, scenario: Scenario, offloaded: Offloaded) -> bool:
    """Tells whether a side can run a scenario, so that one list of sides serves them all."""
    if not is_peer(side_name):
        return True
    if not scenario.has_peer:
        return False
    if parse_setting(side_name).suits(has_experts=offloaded.has_experts):
        return True
    kind = "a MoE" if offloaded.has_experts else "dense"
    say(f"  {side_name} is left out, since this model is {kind}")
    return False


def _steps(conversation: Conversation, num_clients: int, *, is_cold: bool) -> Iterator[Step]:
    """Yields the turns, and then the clients. The cold side is there to show any stall."""
    yield from conversation.turns(repeat_stalled=not is_cold)
    if num_clients:
        yield conversation.clients(f"{num_clients} clients")
        if is_cold:
            yield conversation.clients(f"the next {num_clients}")
