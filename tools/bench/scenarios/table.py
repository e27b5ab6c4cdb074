"""The scenarios: a model, its memory, and each program's runs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ntx_gds.sizes import GIB, MIB
from tools.bench.scenarios.peer_memory import PeerMemory
from tools.bench.scenarios.runs import Run

CHAIN = 8  # tokens that llama.cpp drafts for a pass
_PROMPT = 2048
_FEW_ROWS = 16  # a micro-batch for decode alone, which leaves llama.cpp the most for experts
_ALL_LAYERS = "-ngl 999"


class Sizing(NamedTuple):
    model: Path
    tokens: int | None  # to decode from a mixture, instead of the scenario's own number
    peer_extra: int  # VRAM that llama.cpp gets beyond the estimate

    def peer(self, vram: int, tokens: int, rows: int) -> PeerMemory:
        return PeerMemory(self.model, vram + self.peer_extra, tokens, rows)


@dataclass(frozen=True)
class Scenario:
    shape: str
    runs: Callable[[Sizing], Iterator[Run]]
    quant: str = "Q4_K_M"
    ram_cap: int | None = None
    baseline: str | None = None  # the scenario with the same model resident


def _dense(
    _: Sizing, tests: str, ours: str = "", theirs: str = "", cycles: int = 0
) -> Iterator[Run]:
    yield Run("plan", "plan", ours)
    yield Run("ours", "bench", f"{ours} {tests}")
    if cycles:
        yield Run("drafted", "bench", f"{ours} -p 0 -n 0 -r {cycles} --tree-nodes 256", draft=True)
    yield Run(
        "theirs",
        "llama-bench",
        f"-ub {_PROMPT} {tests} {theirs}" + f" -p {CHAIN + 1}" * bool(cycles),
    )
    if cycles:
        yield Run("their-draft", "llama-bench", f"-ub {_PROMPT} -p 0 -n 64 -r 2", draft=True)


def _resident(sizing: Sizing) -> Iterator[Run]:
    tests = f"-p {_PROMPT} -n {sizing.tokens or 512} -r 2"
    yield Run("ours", "bench", tests)
    yield Run("theirs", "llama-bench", f"-ub {_PROMPT} {tests}")


def _experts(
    sizing: Sizing, prompt: int = 0, on_disk: bool = False, vram: int = 8 * GIB
) -> Iterator[Run]:
    """One stream of tokens, from cold use counts. Only mapping the file lets llama.cpp exceed its RAM."""
    tokens, mode = sizing.tokens or (32 if on_disk else 512), "-lm mmap" if on_disk else "-lm none"
    context = tokens + _FEW_ROWS
    yield Run("ours", "bench", f"--vram {vram // MIB}MiB -c {context} -p 0 -n {tokens} -r 1")
    if prompt:  # apart, since it would warm the counts
        yield Run(
            "our-prompt", "bench", f"--vram {vram // MIB}MiB -c {prompt} -p {prompt} -n 0 -r 1"
        )
    cache_mib = sizing.peer(vram, context, _FEW_ROWS).cache_mib()
    stream = f"-ub {_FEW_ROWS} -c {context} -npp 1 -ntg {tokens} -npl 1"
    cached = f"{_ALL_LAYERS} -cmoe --moe-cache-mib {cache_mib} {mode} {stream}"
    yield Run("cache", "llama-batched-bench", cached)
    yield Run("cpu-share", "llama-batched-bench", f"{cached} --moe-cache-cpu-share 0.5")
    prompt = 0 if on_disk else prompt
    rows = prompt or _FEW_ROWS
    layers = sizing.peer(vram, max(prompt, tokens), rows).cpu_expert_layers()
    yield Run(
        "ncmoe",
        "llama-bench",
        f"{_ALL_LAYERS} -ncmoe {layers} {mode} -ub {rows} -p {prompt} -n {tokens} -r 1",
    )


def _their_waves(sizing: Sizing, count: int, prompt: int, answer: int, rows: int) -> str:
    """Without -kvu, each sequence would take 256 entries of the KV cache."""
    tokens = count * (prompt + answer)
    layers = sizing.peer(24 * GIB, tokens, rows).gpu_layers()
    waves = f"-npp {prompt} -ntg {answer - 1} -npl {count}"
    return f"-ngl {layers} -lm none -kvu -c {tokens} -ub {rows} {waves}"


def _batch_ram(sizing: Sizing) -> Iterator[Run]:
    for count in (
        8,
        128,
    ):  # apart, so that each program sizes its KV cache for just these sequences
        waves = _their_waves(sizing, count, 16, 4, min(16 * count, 512))
        yield Run(f"our-{count}", "bench_batch", f"{count} -p 16 -n 4 -c 128 --vram 24GiB")
        yield Run(f"offload-{count}", "llama-batched-bench", waves, "GGML_OP_OFFLOAD_MIN_BATCH=1")
    yield Run(
        "no-offload", "llama-batched-bench", _their_waves(sizing, 8, 16, 4, 128)
    )  # 32 rows always offload
    yield Run("our-best", "bench_batch", "-p 32 -n 32 -c 128 --vram 24GiB")
    yield Run(
        "their-best", "llama-batched-bench", _their_waves(sizing, 256, 32, 32, _PROMPT)
    )  # the most it takes


def _batch_disk(_: Sizing) -> Iterator[Run]:
    """A lone sequence has a run of its own, where no other's KV cache displaces its weights."""
    yield Run("ours", "bench_batch", "128 -p 16 -n 4 -c 128 --vram 24GiB --cold")
    yield Run("one", "bench", "--vram 24GiB -c 128 -p 0 -n 1 -r 1")


def _serve(_: Sizing) -> Iterator[Run]:
    yield Run(
        "ours",
        "bench_serve",
        "--clients 16 --tokens 16 --long-prompt 8000 -c 8192 --vram 24GiB --draft none",
    )


def _mixture(name: str, shape: str, quant: str = "Q4_K_M", prompt: int = 0) -> dict[str, Scenario]:
    return {
        name: Scenario(shape, _resident, quant),
        f"{name}-ram": Scenario(shape, partial(_experts, prompt=prompt), quant, baseline=name),
    }


_8B, _70B, _MOE, _QWEN35 = "llama-3.1-8b", "llama-3.1-70b", "qwen3-30b-a3b", "qwen3.5-35b-a3b"
_rows = partial(_dense, tests="-p 4,16,64,256,2048 -n 128 -r 3")
_streamed = partial(_dense, ours="--vram 24GiB")

DENSE = {
    "8b-q8": Scenario(_8B, _rows, "Q8_0"),
    "8b-q4": Scenario(_8B, _rows),
    "8b-q4-deep": Scenario(_8B, partial(_dense, tests="-p 0 -n 64 -d 16384 -r 2")),
    "70b": Scenario(_70B, partial(_dense, tests="-p 2048 -n 32 -r 2")),
    "dense-ram": Scenario(
        _70B, partial(_streamed, tests="-p 2048 -n 4 -r 2", theirs="-ngl 45 -lm none", cycles=6)
    ),
    "dense-disk": Scenario(
        _70B,
        partial(_streamed, tests="-p 0 -n 2 -r 1", theirs="-ngl 45 --no-warmup", cycles=2),
        ram_cap=8 * GIB,
    ),
}
SCENARIOS = {
    **DENSE,
    "batch-ram": Scenario(_70B, _batch_ram),
    "serve-ram": Scenario(_70B, _serve),
    "batch-disk": Scenario(_70B, _batch_disk, ram_cap=8 * GIB),
    **_mixture("moe", _MOE, prompt=_PROMPT),
    "moe-disk": Scenario(_MOE, partial(_experts, prompt=_PROMPT, on_disk=True), ram_cap=6 * GIB),
    **_mixture("qwen35", _QWEN35),
    "qwen35-disk": Scenario(_QWEN35, partial(_experts, on_disk=True), ram_cap=6 * GIB),
    **_mixture("gpt-oss", "gpt-oss-20b", "MXFP4_MOE"),
}
