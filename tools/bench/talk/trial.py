"""Scales a scenario down to a model with fewer layers, on which llama-server starts sooner."""

from dataclasses import replace
from pathlib import Path

from tools.bench.talk.peer_setting import PeerSetting
from tools.bench.talk.sides import peer_memory
from tools.bench.talk.table import Scenario


def trial_scenario(
    scenario: Scenario, model: Path, num_layers: int, setting: PeerSetting, extra_vram_bytes: int
) -> Scenario:
    """Returns the scenario in which each of `num_layers` layers has as much VRAM as in `model`."""
    memory = peer_memory(scenario, model, extra_vram_bytes)
    layer_bytes = memory.layer_budget
    if memory.has_experts and setting.placement is None:
        # The cache has as many slots that hold no expert, however few the layers.
        layer_bytes -= memory.spare_slot_bytes(has_cpu_share=bool(setting.cpu_share))
    share_cut = 1 - num_layers / memory.num_layers
    return replace(scenario, vram_bytes=scenario.vram_bytes - round(share_cut * layer_bytes))


def can_rank_clients(trial: Scenario, trial_model: Path, extra_vram_bytes: int) -> bool:
    """Tells whether the trial's expert cache is large enough to serve all clients in a pass.

    llama.cpp bypasses a smaller one, and then every share would run alike.
    """
    memory = peer_memory(trial, trial_model, extra_vram_bytes)
    return not memory.has_experts or memory.max_cached_rows() >= trial.clients
