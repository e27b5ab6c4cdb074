"""Answers fixed prompts with each drafter, and compares tokens a pass, speed and text with plain decoding."""

import argparse
from collections.abc import Sequence
from typing import NamedTuple

from ntx_gds.cli.output import TerminalReporter
from ntx_gds.config import Settings
from ntx_gds.report import Reporter
from ntx_gds.runner.stats import PhaseStats
from ntx_gds.runtime import Runtime
from ntx_gds.sampling.request import GenerationRequest
from ntx_gds.sampling.sampler import SamplerConfig
from ntx_gds.scheduler.loop import EngineLoop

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
    "Dear team, the meeting on Tuesday will start at nine in the small room on the second floor. Please bring your "
    "notes from last week, and send me any points for the agenda before the weekend. If you cannot come on Tuesday, "
    "let me know as soon as you can, so that we can find another time."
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
        f"Rename the variable result to subtotal in this function, and print the whole function.\n\n{_CODE}",
        f"Repeat this letter word for word, but change Tuesday to Thursday.\n\n{_LETTER}",
    ),
}


class Run(NamedTuple):
    answers: list[GenerationRequest]
    meter: PhaseStats


def answer_all(options: argparse.Namespace, draft: str) -> Run:
    nodes = None if draft == "none" else options.tree_nodes
    runtime = Runtime(
        Settings(
            model=options.model,
            context=options.context,
            vram=options.vram,
            ram=options.ram,
            backend=options.backend,
            draft=draft,
            tree_nodes=nodes,
        ),
        TerminalReporter(),
    )
    tokenizer, template = runtime.tokenizer, runtime.template
    prompts = [
        template.encode([{"role": "user", "content": text}]) if template else tokenizer.encode(text)
        for text in TASKS[options.task]
    ]
    with runtime.runner() as (runner, model_draft):
        for _ in range(1 + options.warm_up):
            answers = [
                GenerationRequest(
                    prompt,
                    tokenizer,
                    SamplerConfig(options.temperature, seed=seed),
                    options.context,
                    options.n,
                )
                for seed, prompt in enumerate(prompts)
            ]
            engine = EngineLoop(
                runner, runtime.speculative.speculator(runner, model_draft), Reporter()
            )
            engine.complete(answers)
    return Run(answers, engine.decode)


def partings(
    ours: Sequence[GenerationRequest], plain: Sequence[GenerationRequest]
) -> tuple[int, list[float]]:
    """The tokens compared, and where an answer first differs, how far apart the two tokens' log-probabilities are."""
    compared, gaps = 0, []
    for one, other in zip(ours, plain, strict=True):
        for place, pair in enumerate(zip(one.output_ids, other.output_ids, strict=False)):
            compared += 1
            if pair[0] != pair[1]:
                gaps.append(abs(one.logprobs[place] - other.logprobs[place]))
                break
    return compared, gaps


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.drafts", description=__doc__)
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
    options = parser.parse_args()
    plain = answer_all(options, "none")
    print(f"none: {plain.meter.tok_s:.2f} tok/s", flush=True)
    for draft in options.drafts:
        answers, meter = answer_all(options, draft)
        compared, gaps = partings(answers, plain.answers)
        print(
            f"{draft}: {meter.tokens_per_pass:.2f} tokens a pass, {meter.tok_s:.2f} tok/s "
            f"({meter.tok_s / plain.meter.tok_s:.2f}x); {len(gaps)} partings in {compared} tokens",
            *(f"{gap:.4f}" for gap in gaps),
            flush=True,
        )


if __name__ == "__main__":
    main()
