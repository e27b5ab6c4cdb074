"""tools.bench.scenarios, with tiny models on the CPU."""

import json
import os
import sys
from dataclasses import replace

import pytest

from ntx_gds.modelfile.gguf_write import write_header
from ntx_gds.sizes import GIB
from tests.support.oracles import llama_cpp
from tools.bench.scenarios.__main__ import main
from tools.bench.scenarios.peer_memory import PeerMemory
from tools.bench.scenarios.process import watch
from tools.bench.scenarios.runs import Run
from tools.bench.scenarios.show import show_run
from tools.bench.scenarios.table import SCENARIOS, Scenario
from tools.synthetic.catalogue import SHAPES
from tools.synthetic.write import tensor_specs

TINY = replace(
    SHAPES["qwen3-30b-a3b"],
    layers=2,
    n_embd=256,
    heads=2,
    kv_heads=1,
    n_ff=256,
    vocab=600,
    experts=16,
)
RUNS = [
    Run("ours", "bench", "-p 16 -n 4 -r 1 -c 64"),
    Run("waves", "bench_batch", "2 -p 4 -n 3 -c 64"),
    Run("theirs", "llama-bench", "-p 16 -n 4 -r 1"),
    Run("broken", "llama-bench", "--no-such-flag"),
]


def test_runs_are_logged_and_compared_across_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(SHAPES, "tiny", TINY)
    monkeypatch.setitem(SCENARIOS, "tiny", Scenario("tiny", lambda _: iter(RUNS)))

    def scenarios(*flags):
        common = tmp_path, "tiny", "--backend", "cpu", "--log", tmp_path / "log", "--delete"
        monkeypatch.setattr(sys, "argv", list(map(str, ["scenarios", *common, *flags])))
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, capsys.readouterr().out

    failed, shown = scenarios("--only", "peer", "--llama-bench", llama_cpp("llama-bench"))
    assert failed and "It ended with 1" in shown and "ntx-gds -" not in shown
    failed, shown = scenarios()
    assert not failed and "decode, 2 sequences" in shown and shown.count("from the log") == 2
    whole = json.loads((tmp_path / "log").read_text().splitlines()[-1])
    assert (
        f"= decode 4: {whole['ours']['results'][1]['tok_s'] / whole['theirs']['decode 4']:.2f}x"
        in shown
    )
    assert not list(tmp_path.glob("*.gguf"))


def test_a_run_that_hangs_is_stopped():
    outcome = watch([sys.executable, "-c", "import signal; signal.pause()"], 0.2, lambda: 0)
    assert outcome.failure == "was stopped after 0.2 s"


def test_llama_cpps_waves_are_credited_with_the_first_token():
    waves = [
        {"pp": 1, "tg": 64, "pl": 1, "speed_tg": 200.0, "t": 0.4},
        {"pp": 8, "tg": 7, "pl": 4, "speed_tg": 9, "t": 4},
    ]
    log = "llama_moe_cache: ubatch <= 8: hits = 3, misses = 1 (0 on the CPU), hit rate = 75.00%, uploaded = 1.00 MiB"
    one, many = Run("", "llama-batched-bench", "").read(
        "\n".join(["", *map(json.dumps, waves), '{"pp']), log
    )[0]
    assert one == {"work": "decode 64", "tok_s": 200, "expert_hit_rate": 0.75}
    assert (many["work"], many["tok_s"]) == ("answers of 8 to 8", 8)


def test_links_are_judged_while_experts_wait_for_them(capsys):
    def row(test, pass_s, ram, disk, **more):
        figures = {
            "pass_s": pass_s,
            "bytes_per_pass": {"ram": ram, "disk": disk},
            "expert_hit_rate": 0.5,
        }
        return {"work": test, "test": test, **figures, **more}

    report = {
        "ceiling_gb_s": {"pcie": 50, "disk": 2},
        "device": "",
        "load_gb_s": 1,
        "peak_rss_bytes": 0,
    }
    rows = [row("prefill", 3, 1e9, 4e9, disk_wait_s=2.5), row("decode", 0.007, 1e8, 0)]
    record = {"run": "", "peer": False, "flags": "", "seconds": 0, "vram": 0, "failure": None}
    show_run(record | {"report": report, "rows": rows}, {"rows": [row("decode", 0.003, 0, 0)]})
    shown = capsys.readouterr().out
    assert "1.50x the time" in shown and "disk at 80%" in shown and "pcie at 50%" in shown


@pytest.mark.parametrize(
    ("name", "peak_gib", "tokens", "rows", "flag", "value"),
    [
        ("llama-3.1-70b", 24.17, 2048, 2048, PeerMemory.gpu_layers, 45),
        ("llama-3.1-70b", 22.47, 256, 9, PeerMemory.gpu_layers, 45),
        ("qwen3-30b-a3b", 8.6, 2048, 2048, PeerMemory.cpu_expert_layers, 32),
    ],
)
def test_llama_cpps_measured_peaks_give_back_its_flags(
    tmp_path, name, peak_gib, tokens, rows, flag, value
):
    tensors, path = tensor_specs(SHAPES[name], "Q4_K_M"), tmp_path / "sparse.gguf"
    os.truncate(path, write_header(path, SHAPES[name].metadata(), tensors)[-1] + tensors[-1].nbytes)
    assert flag(PeerMemory(path, int(peak_gib * GIB), tokens, rows)) == value
