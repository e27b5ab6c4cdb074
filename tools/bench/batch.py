"""Times many sequences of random tokens through the scheduler, as llama-batched-bench runs them."""

import argparse
import json
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ntx_gds.cli.output import TerminalReporter
from ntx_gds.config import Settings
from ntx_gds.planner.workload import Job
from ntx_gds.runner.stats import Meter, Stopwatch
from ntx_gds.runtime import Runtime
from ntx_gds.sampling.request import Generation
from ntx_gds.sampling.sampler import Sampling
from ntx_gds.scheduler.loop import Scheduler

_WARM_UP = 3  # tokens: the prompt's pass, one that compiles, and one that captures a graph


class ModelTime:
    """The seconds inside the model's own calls. The rest of a pass is scheduling and sampling."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.seconds, engine = 0.0, scheduler.engine
        for owner, name in (engine, "forward"), (engine, "logits"), (engine.ops, "candidates"):
            setattr(owner, name, self._timed(getattr(owner, name)))

    def _timed(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = call(*arguments)
            self.seconds += time.perf_counter() - started
            return result

        return timed


def run_wave(scheduler: Scheduler, runtime: Runtime, sampling: Sampling, count: int, prompt: int, answer: int) -> float:
    """Returns its seconds."""
    tokenizer, rng = runtime.tokenizer, np.random.default_rng([sampling.seed or 0, count])
    for tokens in rng.integers(tokenizer.vocab_size, size=(count, prompt)):
        generation = Generation(tokens.tolist(), tokenizer, sampling, runtime.settings.context, answer)
        generation.stop_ids = frozenset()
        scheduler.add(generation)
    scheduler.prefill, scheduler.decode, started = Meter(), Meter(), time.perf_counter()
    while scheduler.busy:
        scheduler.step()
    return time.perf_counter() - started


def measure(
    scheduler: Scheduler, runtime: Runtime, model_time: ModelTime, options: argparse.Namespace, count: int
) -> dict[str, Any]:
    if not options.cold:  # its prompts fit one pass, so that all of its sequences decode together
        prompt = min(options.p, max(scheduler.engine.plan.capacity.rows // count, 1))
        run_wave(scheduler, runtime, Sampling(options.temperature, seed=0), count, prompt, min(options.n, _WARM_UP))
    model_time.seconds, watch = 0.0, Stopwatch(scheduler.engine.backend)
    seconds = run_wave(scheduler, runtime, Sampling(options.temperature, seed=1), count, options.p, options.n)
    prefill, decode, host_s = scheduler.prefill, scheduler.decode, seconds - model_time.seconds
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
        "bytes_per_pass": {tier: nbytes // max(decode.passes, 1) for tier, nbytes in decode.streamed_bytes.items()},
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
    parser.add_argument("sequences", type=int, nargs="*", help="default: the planner's choice for a long job")
    parser.add_argument("-p", type=int, default=16, help="tokens of each prompt")
    parser.add_argument("-n", type=int, default=4, help="tokens of each answer")
    parser.add_argument("-t", "--temperature", type=float, default=Sampling.temperature)
    parser.add_argument("-c", "--context", type=int, default=512)
    parser.add_argument("--cold", action="store_true", help="skip the untimed first wave, which compiles")
    parser.add_argument("--draft", default="none")
    parser.add_argument("--vram")
    parser.add_argument("--ram")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--json", action="store_true", help="a line for each number of sequences")
    options = parser.parse_args()
    memory = options.vram, options.ram, None, options.backend
    runtime = Runtime(Settings(options.model, options.context, *memory, draft=options.draft), TerminalReporter())
    with runtime.scheduler(Job(1 << 20, options.p, options.n, max(options.sequences, default=None))) as scheduler:
        model_time = ModelTime(scheduler)
        for count in options.sequences or [scheduler.max_seqs]:
            wave = measure(scheduler, runtime, model_time, options, count)
            print(json.dumps(wave) if options.json else _describe(wave), flush=True)


if __name__ == "__main__":
    main()
