"""A run is one process, and so one load of a model. This file has its command line, and reads what it prints."""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Row = dict[
    str, Any
]  # a result. Its "work" is the same text for both programs, and its rate is "tok_s"
Program = Literal[
    "plan", "bench", "bench_batch", "bench_serve", "llama-bench", "llama-batched-bench"
]


@dataclass(frozen=True)
class Run:
    name: str
    program: Program
    flags: str
    environment: str = ""
    draft: bool = False  # we load the draft beside the model, and llama.cpp loads it alone

    @property
    def is_peer(self) -> bool:
        return self.program.startswith("llama-")

    def command(
        self, model: Path, draft: Path | None, backend: str, llama_bench: Path | None
    ) -> list[str]:
        setting, path = ["env", self.environment] if self.environment else [], str(model)
        if self.is_peer:
            assert llama_bench
            # Only from verbosity 4 does it log the expert cache's hits.
            output = "-o jsonl" if self.program == "llama-bench" else "--output-format jsonl -lv 4"
            flags = f"-fa 1 -b 2048 -t {os.cpu_count()} {output} {self.flags}".split()
            return [
                *setting,
                str(llama_bench.with_name(self.program)),
                "-m",
                str(draft or model),
                *flags,
            ]
        module = (
            ["ntx_gds", self.program]
            if self.program in ("plan", "bench")
            else [f"tools.{self.program}"]
        )
        flags = [
            *self.flags.split(),
            *(["--draft", str(draft)] if draft else []),
            "--backend",
            backend,
            "--json",
        ]
        named = [path] if self.program == "bench_batch" else ["-m", path]
        return [*setting, sys.executable, "-m", *module, *named, *flags]

    def read(self, output: str, errors: str) -> tuple[list[Row], Row]:
        """Its results, and what it says of the whole run."""
        lines = list(_json_lines(output))
        match self.program:
            case "plan":
                return [], lines[0] if lines else {}
            case "bench":
                report = lines[0] if lines else {}
                return [
                    {"work": f"{row['test']} {row['tokens']}", **row}
                    for row in report.get("results", ())
                ], report
            case "bench_batch":
                return list(map(_our_wave, lines)), {}
            case "bench_serve":
                return lines, {}
            case "llama-bench":
                return list(map(_their_test, lines)), {}
            case "llama-batched-bench":
                hits = re.search(r"llama_moe_cache: ubatch <= 8: .*hit rate = ([\d.]+)%", errors)
                rate = {"expert_hit_rate": float(hits[1]) / 100} if hits else {}
                return [_their_wave(line) | rate for line in lines], {}


def _json_lines(output: str) -> Iterator[Row]:
    for line in output.splitlines():
        with suppress(ValueError):  # a killed program may leave half a line
            if isinstance(value := json.loads(line), dict):
                yield value


def _wave(sequences: int, prompt: int, answer: int, decode_tok_s: float, seconds: float) -> Row:
    """Long answers are judged whole, prompts included, and at whichever batch size is best."""
    overall = sequences * answer / seconds
    rates = {"sequences": sequences, "decode_tok_s": decode_tok_s, "answer_tok_s": overall}
    if answer < prompt:
        return {"work": f"decode, {sequences} sequences", "tok_s": decode_tok_s, **rates}
    return {"work": f"answers of {answer} to {prompt}", "tok_s": overall, **rates}


def _our_wave(line: Row) -> Row:
    sizes = line["sequences"], line["prompt_tokens"], line["answer_tokens"]
    return line | _wave(*sizes, line["decode_tok_s"], line["seconds"])


def _their_wave(line: Row) -> Row:
    if line["pl"] == 1:
        return {"work": f"decode {line['tg']}", "tok_s": line["speed_tg"]}
    return _wave(
        line["pl"], line["pp"], line["tg"] + 1, line["speed_tg"], line["t"]
    )  # the prompt's pass gives a token


def _their_test(line: Row) -> Row:
    work = f"decode {line['n_gen']}" if line["n_gen"] else f"prefill {line['n_prompt']}"
    return {"work": work, "tok_s": line["avg_ts"]}
