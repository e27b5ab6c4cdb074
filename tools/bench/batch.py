"""Times many sequences of random tokens through the scheduler, as llama-batched-bench runs them."""

import argparse
import json
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ntx_gds.cli.output import TerminalReporter
from ntx_gds.config import Settings
from ntx_gds.planner.workload import BatchWorkload
from ntx_gds.runner.stats import PhaseStats, Stopwatch
from ntx_gds.runtime import Runtime
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.sampling.sampler import SamplerConfig
from ntx_gds.scheduler.loop import EngineLoop

_WARM_UP = 3  # tokens: the prompt's pass, one that compiles, and one that captures a graph


class ModelTime:
    """The seconds inside the model's own calls. The rest of a pass is scheduling and sampling."""

    def __init__(self, engine: EngineLoop) -> None:
        self.seconds, runner = 0.0, engine.runner
        for owner, name in (runner, "forward"), (runner, "logits"), (runner.ops, "top_logits"):
            setattr(owner, name, self._timed(getattr(owner, name)))

    def _timed(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = call(*arguments)
            self.seconds += time.perf_counter() - started
            return result

        return timed


def run_wave(
    engine: EngineLoop,
    runtime: Runtime,
    sampling: SamplerConfig,
    count: int,
    prompt: int,
    answer: int,
) -> float:
    """Returns its seconds."""
    tokenizer, rng = runtime.tokenizer, np.random.default_rng([sampling.seed or 0, count])
    for tokens in rng.integers(tokenizer.vocab_size, size=(count, prompt)):
        generation = GenerationRequest(
            tokens.tolist(), tokenizer, sampling, runtime.settings.context, answer
        )
        generation.stop_ids = frozenset()
        engine.add(generation)
    engine.prefill, engine.decode, started = PhaseStats(), PhaseStats(), time.perf_counter()
    engine.run(lambda: engine.busy, after_pass=lambda requests: None)
    return time.perf_counter() - started


def measure(
    engine: EngineLoop,
    runtime: Runtime,
    model_time: ModelTime,
    options: argparse.Namespace,
    count: int,
) -> dict[str, Any]:
    if not options.cold:  # its prompts fit one pass, so that all of its sequences decode together
        prompt = min(options.p, max(engine.runner.plan.capacity.rows // count, 1))
        run_wave(
            engine,
            runtime,
            SamplerConfig(options.temperature, seed=0),
            count,
            prompt,
            min(options.n, _WARM_UP),
        )
    model_time.seconds, watch = 0.0, Stopwatch(engine.runner.backend)
    seconds = run_wave(
        engine, runtime, SamplerConfig(options.temperature, seed=1), count, options.p, options.n
    )
    prefill, decode, host_s = engine.prefill, engine.decode, seconds - model_time.seconds
    return {
        "sequences": count,
        "prompt_tokens": options.p,
        "answer_tokens": options.n,
        "seconds": seconds,
        "setup_s": watch.setup_s(),
        "prompt_tok_s": prefill.tok_s,
        "decode_tok_s": decode.tok_s,
        "answer_tok_s": count * options.n / seconds,
        "host_pass_s": host_s / (prefill.passes + decode.passes),
        "host_share": host_s / seconds,
        "bytes_per_pass": {
            tier: nbytes // max(decode.passes, 1) for tier, nbytes in decode.streamed_bytes.items()
        },
        **decode.hit_rates(),
    }


def _describe(wave: dict[str, Any]) -> str:
    return (
        f"{wave['sequences']} sequences: prompts {wave['prompt_tok_s']:.2f} tok/s, decode {wave['decode_tok_s']:.2f}, "
        f"answers overall {wave['answer_tok_s']:.2f}; "
        f"outside the model {1e3 * wave['host_pass_s']:.2f} ms a pass ({wave['host_share']:.1%})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.batch", description=__doc__)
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
    options = parser.parse_args()
    runtime = Runtime(
        Settings(
            model=options.model,
            context=options.context,
            vram=options.vram,
            ram=options.ram,
            backend=options.backend,
            draft=options.draft,
        ),
        TerminalReporter(),
    )
    with runtime.engine(
        BatchWorkload(1 << 20, options.p, options.n, max(options.sequences, default=None))
    ) as engine:
        model_time = ModelTime(engine)
        for count in options.sequences or [engine.max_seqs]:
            wave = measure(engine, runtime, model_time, options, count)
            print(json.dumps(wave) if options.json else _describe(wave), flush=True)


if __name__ == "__main__":
    main()
