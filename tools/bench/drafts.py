"""Measures speculative decoding: its speed-up, and whether it changes any token."""

import argparse
from collections.abc import Sequence
from typing import NamedTuple

from ntx_gds.cli.output import TerminalReporter
from ntx_gds.config import Settings
from ntx_gds.report import Reporter
from ntx_gds.runner.stats import PhaseStats
from ntx_gds.runtime import Runtime
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.sampling.sampler_config import SamplerConfig
from ntx_gds.scheduler.loop import EngineLoop

_DESCRIPTION = (
    "Answers fixed prompts with each drafter, "
    "and compares tokens a pass, speed and text with plain decoding."
)

_CODE = """def total_price(items, tax):
    result = 0
    for item in items:
        if item.quantity > 0:
            result += item.price * item.quantity
    discount = 0.1 if result > 100 else 0
    result = result * (1 - discount)
    return round(result * (1 + tax), 2)
"""
_LETTER = (
    "Dear team, the meeting on Tuesday will start at nine in the small room on the second floor. "
    "Please bring your notes from last week, and send me any points for the agenda before the "
    "weekend. If you cannot come on Tuesday, let me know as soon as you can, so that we can find "
    "another time."
)
TASKS = {
    "chat": (
        "Explain why the sky is blue.",
        "Write a Python function that checks whether a number is prime.",
        "Give me some tips for a job interview.",
        "Tell me a short story about a lighthouse keeper.",
        "What are the differences between a virus and a bacterium?",
        "How do I cook rice on a stove?",
    ),
    "edit": (
        "Rename the variable result to subtotal in this function, and print the whole function."
        f"\n\n{_CODE}",
        f"Repeat this letter word for word, but change Tuesday to Thursday.\n\n{_LETTER}",
    ),
}


class TaskResult(NamedTuple):
    """Holds a task's finished requests, and the statistics of their decode passes."""

    requests: list[GenerationRequest]
    decode: PhaseStats


def run_task(options: argparse.Namespace, draft: str) -> TaskResult:
    """Loads the model with the drafter that `draft` names, and answers the task's prompts."""
    settings = Settings(
        model=options.model,
        context=options.context,
        vram=options.vram,
        ram=options.ram,
        backend=options.backend,
        draft=draft,
        tree_nodes=None if draft == "none" else options.tree_nodes,
    )
    runtime = Runtime(settings, TerminalReporter())
    prompts = [_encode_prompt(runtime, text) for text in TASKS[options.task]]

    num_rounds = 2 if options.warm_up else 1
    with runtime.runner() as (runner, drafter):
        for _ in range(num_rounds):
            requests = []
            for seed, prompt in enumerate(prompts):
                sampling = SamplerConfig(options.temperature, seed=seed)
                request = GenerationRequest(
                    prompt, runtime.tokenizer, sampling, options.context, max_tokens=options.n
                )
                requests.append(request)
            speculator = runtime.speculative.speculator(runner, drafter)
            engine = EngineLoop(runner, speculator, Reporter())
            engine.complete(requests)
    return TaskResult(requests, engine.decode)


def _encode_prompt(runtime: Runtime, text: str) -> list[int]:
    if runtime.template:
        return runtime.template.encode([{"role": "user", "content": text}])
    return runtime.tokenizer.encode(text)


def find_divergences(
    speculative: Sequence[GenerationRequest], baseline: Sequence[GenerationRequest]
) -> tuple[int, list[float]]:
    """Compares each pair of answers up to the first token at which they differ.

    Returns the number of tokens compared, and for each pair that differs, the gap between the two
    tokens' logprobs. A small gap means that rounding broke a near tie.
    """
    num_compared = 0
    logprob_gaps = []
    for actual, expected in zip(speculative, baseline, strict=True):
        common_length = min(len(actual.output_ids), len(expected.output_ids))
        for position in range(common_length):
            num_compared += 1
            if actual.output_ids[position] != expected.output_ids[position]:
                logprob_gaps.append(abs(actual.logprobs[position] - expected.logprobs[position]))
                break
    return num_compared, logprob_gaps


def _describe(draft: str, result: TaskResult, baseline: TaskResult) -> str:
    decode = result.decode
    speedup = decode.tok_s / baseline.decode.tok_s
    num_compared, logprob_gaps = find_divergences(result.requests, baseline.requests)
    line = (
        f"{draft}: {decode.tokens_per_pass:.2f} tokens a pass, "
        f"{decode.tok_s:.2f} tok/s ({speedup:.2f}x); "
        f"{len(logprob_gaps)} partings in {num_compared} tokens"
    )
    for gap in logprob_gaps:
        line += f" {gap:.4f}"
    return line


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.drafts", description=_DESCRIPTION)
    parser.add_argument("model")
    parser.add_argument("drafts", nargs="+", metavar="draft", help="as for --draft")
    parser.add_argument("--task", choices=TASKS, default="chat")
    parser.add_argument("-n", type=int, default=64, help="tokens for each answer")
    parser.add_argument("-t", "--temperature", type=float, default=0.0)
    parser.add_argument("-c", "--context", type=int, default=512)
    parser.add_argument("--tree-nodes", type=int)
    parser.add_argument("--warm-up", action="store_true", help="answer twice, and time the second")
    parser.add_argument("--vram")
    parser.add_argument("--ram")
    parser.add_argument("--backend", default="auto")
    return parser.parse_args()


def main() -> None:
    options = _parse_options()
    baseline = run_task(options, draft="none")
    print(f"none: {baseline.decode.tok_s:.2f} tok/s", flush=True)
    for draft in options.drafts:
        result = run_task(options, draft)
        print(_describe(draft, result, baseline), flush=True)


if __name__ == "__main__":
    main()
