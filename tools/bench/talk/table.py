"""Defines the conversations, each with its model and its memory."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ntx_gds.sizes import GIB
from tools.synthetic.catalogue import SHAPES
from tools.synthetic.routers import GRANITE_SHARE
from tools.synthetic.shapes import Shape
from tools.synthetic.write import IQ2_MOE

MODELS: dict[str, Shape] = {
    "qwen3-30b-a3b": SHAPES["qwen3-30b-a3b"],
    "llama-3.1-70b": SHAPES["llama-3.1-70b"],
    # A quarter of the layers in a quarter of the memory stands for the whole on a 24 GiB card.
    "qwen3-235b-24-layers": replace(SHAPES["qwen3-235b-a22b"], layers=24),
    "qwen3-235b-24-layers-flat": replace(
        SHAPES["qwen3-235b-a22b"], layers=24, top_quarter_share=GRANITE_SHARE
    ),
}


class Turn(NamedTuple):
    """Describes one request, whose prompt is the previous turn's with more tokens added."""

    new_tokens: int
    answer_tokens: int = 1


@dataclass(frozen=True)
class Scenario:
    """Describes a conversation with the model that `model` names in `MODELS`."""

    model: str
    context: int
    vram_bytes: int
    turns: tuple[Turn, ...]
    quant: str = "Q4_K_M"
    clients: int = 0  # After the conversation, so many clients ask at once.
    client_turn: Turn = Turn(new_tokens=16, answer_tokens=48)
    ram_bytes: int | None = None  # This is our --ram.
    ram_cap: int | None = None  # A cgroup limits either server's RAM to this, with its page cache.
    has_peer: bool = True
    in_ram: str | None = None  # This scenario has the same model and VRAM, and reads no disk.
    times_start: bool = False  # The figure is the time from the process's start to the first token.

    @property
    def reads_disk(self) -> bool:
        return bool(self.ram_bytes or self.ram_cap)


_TALK_30B = Scenario(
    model="qwen3-30b-a3b",
    context=16_384,
    vram_bytes=8 * GIB,
    turns=(Turn(8192), Turn(24), Turn(100), Turn(400), Turn(4096, answer_tokens=256)),
    clients=4,
)
_TALK_235B = replace(_TALK_30B, model="qwen3-235b-24-layers", vram_bytes=7 * GIB)
_TALK_235B_DISK = replace(
    _TALK_235B,
    turns=(Turn(2048), Turn(400, answer_tokens=64)),
    clients=0,
    ram_cap=16 * GIB,
    in_ram="talk-235b",
)
_TALK_70B = Scenario(
    model="llama-3.1-70b",
    context=17_000,
    vram_bytes=24 * GIB,
    turns=(Turn(100), Turn(100, answer_tokens=9), Turn(16_384, answer_tokens=13)),
)

DEFAULT_SCENARIOS = {
    "talk-30b": _TALK_30B,
    "talk-235b": _TALK_235B,
    "talk-235b-flat": replace(_TALK_235B, model="qwen3-235b-24-layers-flat"),
    "talk-70b": _TALK_70B,
}
SCENARIOS = {
    **DEFAULT_SCENARIOS,
    "talk-235b-iq2": replace(_TALK_235B, quant=IQ2_MOE),
    "talk-70b-short": replace(_TALK_70B, turns=(Turn(200, answer_tokens=48),)),
    "talk-235b-disk": _TALK_235B_DISK,
    "talk-235b-start": replace(_TALK_235B_DISK, turns=(Turn(4),), has_peer=False, times_start=True),
    # A file in a RAM folder stands for a fast drive. The peer would simply map it.
    "talk-235b-fast-disk": replace(
        _TALK_235B, ram_bytes=14 * GIB, has_peer=False, in_ram="talk-235b"
    ),
    "talk-70b-128k": replace(
        _TALK_70B, context=131_072, turns=(Turn(100_000, answer_tokens=4),), has_peer=False
    ),
}
