"""Times many sequences of random tokens through the scheduler, as llama-batched-bench runs them."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ntx_gds.cli.output import TerminalReporter
from ntx_gds.engine.demand import Job
from ntx_gds.engine.generation import Generation
from ntx_gds.engine.meter import Meter
from ntx_gds.engine.sampler import Sampling
from ntx_gds.engine.scheduler import Scheduler
from ntx_gds.runtime import Runtime, Settings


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


def run_wave(scheduler: Scheduler, runtime: Runtime, options: argparse.Namespace, count: int, seed: int) -> float:
    """Returns its seconds."""
    tokenizer, sampling = runtime.tokenizer, Sampling(options.temperature, seed=seed)
    for prompt in np.random.default_rng([seed, count]).integers(tokenizer.vocab_size, size=(count, options.p)):
        generation = Generation(prompt.tolist(), tokenizer, sampling, options.context, options.n)
        generation.stop_ids = frozenset()
        scheduler.add(generation)
    scheduler.prefill, scheduler.decode, started = Meter(), Meter(), time.perf_counter()
    while scheduler.busy:
        scheduler.step()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench_batch", description=__doc__)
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
    options = parser.parse_args()
    memory = options.vram, options.ram, None, options.backend
    runtime = Runtime(Settings(options.model, options.context, *memory, draft=options.draft), TerminalReporter())
    with runtime.scheduler(Job(1 << 20, options.p, options.n, max(options.sequences, default=None))) as scheduler:
        model_time = ModelTime(scheduler)
        for count in options.sequences or [scheduler.max_seqs]:
            if not options.cold:
                run_wave(scheduler, runtime, options, count, seed=0)
            model_time.seconds = 0.0
            seconds = run_wave(scheduler, runtime, options, count, seed=1)
            host_s, passes = seconds - model_time.seconds, scheduler.prefill.passes + scheduler.decode.passes
            print(
                f"{count} sequences: prompts {scheduler.prefill.tok_s:.2f} tok/s, decode {scheduler.decode.tok_s:.2f}, "
                f"answers overall {count * options.n / seconds:.2f}; "
                f"outside the model {1e3 * host_s / passes:.2f} ms a pass ({host_s / seconds:.1%})",
                flush=True,
            )


if __name__ == "__main__":
    main()
