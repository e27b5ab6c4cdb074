"""Measures batched throughput, and the share of it that goes to scheduling and sampling.

A wave is a number of requests that start together, with prompts of random tokens.
"""

import argparse
import json
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ntx_gds.cli.output import TerminalReporter
from ntx_gds.config import Settings
from ntx_gds.planner.workload import BatchWorkload
from ntx_gds.runner.model_runner import ModelRunner
from ntx_gds.runner.stats import PhaseStats, Stopwatch
from ntx_gds.runtime import Runtime
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.sampling.sampler_config import SamplerConfig
from ntx_gds.scheduler.loop import EngineLoop

_DESCRIPTION = (
    "Times many sequences of random tokens through the scheduler, as llama-batched-bench runs them."
)

# A warm-up needs three passes: the prefill, one that compiles, and one that captures a CUDA graph.
_WARM_UP_TOKENS = 3
_LONG_JOB_REQUESTS = 1 << 20


class ModelTimer:
    """Adds up the seconds inside the model's calls. The rest of a pass is scheduling and sampling.

    It wraps the runner's methods in place, for as long as the runner lives.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self.seconds = 0.0
        self._wrap(runner, "forward")
        self._wrap(runner, "logits")
        self._wrap(runner.ops, "top_logits")

    def _wrap(self, owner: object, method_name: str) -> None:
        method: Callable[..., Any] = getattr(owner, method_name)

        def timed(*args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter()
            result = method(*args, **kwargs)
            self.seconds += time.perf_counter() - started
            return result

        setattr(owner, method_name, timed)


class BatchBenchmark:
    """Runs waves of requests through one loaded model."""

    def __init__(self, runtime: Runtime, engine: EngineLoop, options: argparse.Namespace) -> None:
        self._runtime = runtime
        self._engine = engine
        self._prompt_tokens: int = options.p
        self._answer_tokens: int = options.n
        self._temperature: float = options.temperature
        self._model_timer = ModelTimer(engine.runner)

    def warm_up(self, num_seqs: int) -> None:
        """Runs a short wave, which compiles the kernels for this many sequences."""
        # The prompts fit one pass, so that all of the sequences decode together.
        rows_per_seq = max(self._engine.runner.plan.capacity.rows // num_seqs, 1)
        prompt_tokens = min(self._prompt_tokens, rows_per_seq)
        answer_tokens = min(self._answer_tokens, _WARM_UP_TOKENS)
        self._run_wave(num_seqs, prompt_tokens, answer_tokens, seed=0)

    def measure(self, num_seqs: int) -> dict[str, Any]:
        """Times one wave. Returns the result as `--json` prints it."""
        self._model_timer.seconds = 0.0
        stopwatch = Stopwatch(self._engine.runner.backend)
        seconds = self._run_wave(num_seqs, self._prompt_tokens, self._answer_tokens, seed=1)

        prefill = self._engine.prefill
        decode = self._engine.decode
        host_s = seconds - self._model_timer.seconds
        decode_passes = max(decode.passes, 1)
        bytes_per_pass = {
            tier: nbytes // decode_passes for tier, nbytes in decode.streamed_bytes.items()
        }
        return {
            "sequences": num_seqs,
            "prompt_tokens": self._prompt_tokens,
            "answer_tokens": self._answer_tokens,
            "seconds": seconds,
            "setup_s": stopwatch.setup_s(),
            "prompt_tok_s": prefill.tok_s,
            "decode_tok_s": decode.tok_s,
            "answer_tok_s": num_seqs * self._answer_tokens / seconds,
            "host_pass_s": host_s / (prefill.passes + decode.passes),
            "host_share": host_s / seconds,
            "bytes_per_pass": bytes_per_pass,
            **decode.hit_rates(),
        }

    def _run_wave(self, num_seqs: int, prompt_tokens: int, answer_tokens: int, seed: int) -> float:
        """Runs a wave to its end, with the engine's statistics reset. Returns its seconds."""
        engine = self._engine
        tokenizer = self._runtime.tokenizer
        context = self._runtime.max_context
        sampling = SamplerConfig(self._temperature, seed=seed)
        rng = np.random.default_rng([seed, num_seqs])
        prompts = rng.integers(tokenizer.vocab_size, size=(num_seqs, prompt_tokens))
        for prompt in prompts.tolist():
            request = GenerationRequest(prompt, tokenizer, sampling, context, answer_tokens)
            request.stop_ids = frozenset()  # Ignore EOS, so that every answer has its full length.
            engine.add(request)

        engine.prefill = PhaseStats()
        engine.decode = PhaseStats()
        started = time.perf_counter()
        engine.run(lambda: engine.busy, after_pass=lambda requests: None)
        return time.perf_counter() - started


def _describe(result: dict[str, Any]) -> str:
    host_pass_ms = 1e3 * result["host_pass_s"]
    return (
        f"{result['sequences']} sequences: "
        f"prompts {result['prompt_tok_s']:.2f} tok/s, "
        f"decode {result['decode_tok_s']:.2f}, "
        f"answers overall {result['answer_tok_s']:.2f}; "
        f"outside the model {host_pass_ms:.2f} ms a pass ({result['host_share']:.1%})"
    )


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.batch", description=_DESCRIPTION)
    parser.add_argument("model")
    parser.add_argument(
        "sequences", type=int, nargs="*", help="default: the planner's choice for a long job"
    )
    parser.add_argument("-p", type=int, default=16, help="tokens of each prompt")
    parser.add_argument("-n", type=int, default=4, help="tokens of each answer")
    parser.add_argument("-t", "--temperature", type=float, default=SamplerConfig.temperature)
    parser.add_argument("-c", "--context", type=int, default=512)
    parser.add_argument(
        "--cold", action="store_true", help="skip the untimed first wave, which compiles"
    )
    parser.add_argument("--draft", default="none")
    parser.add_argument("--vram")
    parser.add_argument("--ram")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--json", action="store_true", help="a line for each number of sequences")
    return parser.parse_args()


def main() -> None:
    options = _parse_options()
    settings = Settings(
        model=options.model,
        context=options.context,
        vram=options.vram,
        ram=options.ram,
        backend=options.backend,
        draft=options.draft,
    )
    workload = BatchWorkload(
        requests=_LONG_JOB_REQUESTS,
        prompt_tokens=options.p,
        answer_tokens=options.n,
        max_seqs=max(options.sequences, default=None),
    )
    runtime = Runtime(settings, TerminalReporter())
    with runtime.engine(workload) as engine:
        benchmark = BatchBenchmark(runtime, engine, options)
        for num_seqs in options.sequences or [engine.max_seqs]:
            if not options.cold:
                benchmark.warm_up(num_seqs)
            result = benchmark.measure(num_seqs)
            line = json.dumps(result) if options.json else _describe(result)
            print(line, flush=True)


if __name__ == "__main__":
    main()
