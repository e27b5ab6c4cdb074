"""`ntx-gds generate`"""

from typing import Annotated, Any

from typer import Option

from ntx_gds.chat.format import ChatFormat, TextPrompt
from ntx_gds.cli import options
from ntx_gds.cli.output import TerminalReporter, print_json, print_text, tell
from ntx_gds.cli.text_input import read_schema, read_text
from ntx_gds.config import Settings
from ntx_gds.errors import NtxError
from ntx_gds.runner.model_runner import ModelRunner
from ntx_gds.runtime import Runtime
from ntx_gds.sampling.grammar import Grammars
from ntx_gds.sampling.request import GenerationRequest, check_prompt
from ntx_gds.sampling.sampler import SamplerConfig
from ntx_gds.scheduler.loop import EngineLoop
from ntx_gds.sizes import format_size
from ntx_gds.weights.placement import STREAMED, TIERS

_PATH_NAMES = {
    "gds": "GPUDirect Storage",
    "direct": "O_DIRECT",
    "buffered": "through the page cache",
}


def command(
    model: options.Model = options.DEFAULT_MODEL,
    prompt: options.Prompt = None,
    file: options.TextFile = None,
    max_tokens: options.MaxTokens = None,
    context: options.Context = 4096,
    temperature: options.Temperature = SamplerConfig.temperature,
    top_k: options.TopK = SamplerConfig.top_k,
    top_p: options.TopP = SamplerConfig.top_p,
    min_p: options.MinP = SamplerConfig.min_p,
    repeat_penalty: options.RepeatPenalty = SamplerConfig.repeat_penalty,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    stop: options.Stop = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    reasoning_effort: options.Effort = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    json_schema: Annotated[
        str | None, Option(metavar="JSON|FILE", help="Answer with JSON that fits this schema.")
    ] = None,
    vram: options.Vram = None,
    ram: options.Ram = None,
    device: options.Device = None,
    backend: options.Backend = "auto",
    io: options.Io = "auto",
    mirror: options.Mirror = None,
    kv_type: options.KVType = "f16",
    draft: options.Draft = "auto",
    tree_nodes: options.TreeNodes = None,
    skip_layers: options.SkipLayers = None,
    as_json: options.Json = False,
) -> None:
    """Answer a prompt from -p, -f or stdin."""
    sampling = SamplerConfig(temperature, top_k, top_p, min_p, repeat_penalty, seed)
    if max_tokens is not None and max_tokens < 0:
        raise NtxError(
            f"-n {max_tokens} is negative. Leave it out to generate until the answer ends."
        )
    options.check_text_options(stop, system, raw, reasoning_effort)
    schema = None if json_schema is None else read_schema(json_schema)
    if not (text := read_text(prompt, file)) and not raw:
        check_prompt([], context)
    settings = Settings(
        model=model,
        context=context,
        vram=vram,
        ram=ram,
        device=device,
        backend=backend,
        io=io,
        kv_type=kv_type,
        skip_layers=skip_layers,
        draft=draft,
        tree_nodes=tree_nodes,
        mirrors=mirror,
    )
    runtime = Runtime(settings, TerminalReporter())
    if raw:
        tokens, tokenizer, stream = TextPrompt.raw(runtime.tokenizer, text)
    else:
        tokens, tokenizer, stream = _chat_prompt(
            runtime, text, system, reasoning_effort, direct=schema is not None
        )
    constraint = None if schema is None else Grammars(tokenizer).json_schema(schema)
    answer = GenerationRequest(
        tokens,
        tokenizer,
        sampling,
        context,
        max_tokens,
        stop or (),
        constraint=constraint,
        stream=stream,
    )

    pieces = []

    def take_text() -> None:
        pieces.append(answer.read())
        if not as_json:
            print_text(pieces[-1])

    with runtime.engine() as engine:
        engine.complete([answer], on_pass=take_text)
        runner = engine.runner
        stats = _stats(runner, engine)
    if as_json:
        fields = {
            "tokens": answer.output_ids,
            "logprobs": answer.logprobs,
            "finish_reason": answer.finish_reason,
        }
        print_json({"text": "".join(pieces), **fields, "stats": stats})
    else:
        print_text("\n")
    if len(tokens) + len(answer.output_ids) == context and answer.finish_reason == "length":
        runtime.reporter.warn(
            f"The answer was cut off, because the context of {context} is full. Raise -c."
        )
    elif constraint and answer.finish_reason == "length":
        runtime.reporter.warn(
            "The JSON may be unfinished, because the answer was cut off. Raise -n."
        )
    _summarise(runner, engine, len(answer.output_ids), stats["peak_vram_bytes"])


def _chat_prompt(
    runtime: Runtime, text: str, system: str | None, effort: str | None, *, direct: bool
) -> TextPrompt:
    if template := runtime.template:
        messages = [] if system is None else [{"role": "system", "content": system}]
        chat_format = ChatFormat(template, runtime.tokenizer)
        variables = chat_format.effort_variables(effort, options.EFFORT)
        return chat_format.text_prompt(
            [*messages, {"role": "user", "content": text}], variables, direct=direct
        )
    if effort is not None:
        raise NtxError(
            f"{options.EFFORT} needs a chat template, and {runtime.model.file.path} has none. Drop it."
        )
    if system is not None:
        raise NtxError(
            f"--system needs a chat template, and {runtime.model.file.path} has none. Put it in the prompt."
        )
    runtime.reporter.note(
        "The model has no chat template, so it continues the text, as with --raw."
    )
    return TextPrompt.raw(runtime.tokenizer, text)


def _stats(runner: ModelRunner, engine: EngineLoop) -> dict[str, Any]:
    return {
        "backend": runner.backend.name,
        "io_path": runner.io_path,
        "load_s": runner.load_s,
        "prompt_tokens": engine.prefill.tokens,
        "prefill_tok_s": engine.prefill.tok_s,
        "decode_tok_s": engine.decode.tok_s,
        "decode_passes": engine.decode.passes,
        "tokens_per_pass": engine.decode.tokens_per_pass,
        "ram_bytes": runner.weights.traffic.streamed_bytes["ram"],
        "disk_bytes": runner.weights.traffic.streamed_bytes["disk"],
        **engine.decode.hit_rates(),
        "peak_vram_bytes": runner.backend.used_bytes(),  # nothing is freed during a run, so this is the peak
    }


def _summarise(runner: ModelRunner, engine: EngineLoop, tokens: int, peak_bytes: int) -> None:
    prefill, decode, held = engine.prefill, engine.decode, runner.plan.weight_bytes
    tell(f"prompt  {prefill.tokens} tokens, {prefill.tok_s:.2f} tok/s")
    tell(
        f"answer  {tokens} tokens, {decode.tok_s:.2f} tok/s, {decode.tokens_per_pass:.2f} tokens a pass"
    )
    tell(
        f"vram    {format_size(held['vram'])} resident, peak {format_size(peak_bytes)} on {runner.backend.description}"
    )
    for tier in STREAMED:
        nbytes, seconds = (
            runner.weights.traffic.streamed_bytes[tier],
            prefill.seconds + decode.seconds,
        )
        each = format_size(nbytes // max(prefill.passes + decode.passes, 1))
        rate = f" at {nbytes / seconds / 1e9:.2f} GB/s, {each} a pass" if nbytes else ""
        tell(f"{tier:<8}{format_size(nbytes)} streamed{rate}")
    if uses := decode.expert_uses:
        tell(
            "experts " + ", ".join(f"{uses[tier] / uses.total():.0%} from {tier}" for tier in TIERS)
        )
    tell(
        f"reads   {runner.io_path} ({_PATH_NAMES[runner.io_path]}), loaded in {runner.load_s:.1f} s"
    )
