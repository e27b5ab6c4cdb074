"""Parses the setting that a llama-server side carries in its name, as in peer:share=0.6:t=15."""

from contextlib import suppress
from dataclasses import dataclass, replace

from tools.bench.peer_memory import PeerMemory

PEER = "peer"
SETTINGS = {
    "share=F": "the CPU computes that share of the expert cache's misses",
    "ncmoe": "whole layers' experts are on the CPU, with no cache",
    "ncffn": "dense feed-forward blocks are on the CPU",
    "ngl": "whole layers are on the CPU",
    "t=N": "N threads",
    "mmap": "starts sooner, but its uploads are slower",
    "no-host": "repacks the weights in RAM for the CPU, which then prefills them too",
}

_PLACEMENTS = ("ncmoe", "ncffn", "ngl")
_ALL_LAYERS_ON_GPU = "-ngl 999"


@dataclass(frozen=True)
class PeerSetting:
    """Holds one way to run llama-server."""

    placement: str | None = None  # The default is the expert cache, or -ngl for a dense model.
    cpu_share: float | None = None
    threads: int | None = None
    mmap: bool = False
    no_host: bool = False

    def suits(self, *, has_experts: bool) -> bool:
        """Tells whether the setting applies to a MoE, or to a dense model."""
        if has_experts:
            return self.placement != "ncffn"
        return self.placement != "ncmoe" and self.cpu_share is None

    def placement_flags(self, memory: PeerMemory) -> str:
        """Returns the flags with which its placement fills that memory."""
        if self.placement == "ncmoe":
            return f"{_ALL_LAYERS_ON_GPU} -ncmoe {memory.cpu_expert_layers()}"
        if self.placement == "ncffn":
            return f"{_ALL_LAYERS_ON_GPU} -ncffn {memory.cpu_ffn_layers()}"
        if self.placement == "ngl" or not memory.has_experts:
            return f"-ngl {memory.gpu_layers()}"
        return f"{_ALL_LAYERS_ON_GPU} -cmoe --moe-cache-mib {memory.cache_mib()}"


def is_peer(side: str) -> bool:
    return side.split(":")[0] == PEER


def parse_setting(side: str) -> PeerSetting:
    """Returns the setting in a peer side's name. A ValueError says what is wrong with it."""
    words = side.split(":")[1:]
    placements = [word for word in words if word in _PLACEMENTS or word.startswith("share=")]
    if len(placements) > 1:
        raise ValueError(f"{' and '.join(placements)} exclude each other; give each its own side")

    setting = PeerSetting()
    for word in words:
        key, _, value = word.partition("=")
        if word in _PLACEMENTS:
            setting = replace(setting, placement=word)
        elif word == "mmap":
            setting = replace(setting, mmap=True)
        elif word == "no-host":
            setting = replace(setting, no_host=True)
        elif key == "share":
            setting = replace(setting, cpu_share=_parse_share(value))
        elif key == "t":
            setting = replace(setting, threads=_parse_threads(value))
        else:
            raise ValueError(f"unknown setting '{word}'; choose from {', '.join(SETTINGS)}")
    return setting


def _parse_share(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise ValueError("the share must be from 0 to 1, as in share=0.6")


def _parse_threads(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError("the threads must be 1 or more, as in t=8")
    return int(text)
