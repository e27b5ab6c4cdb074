"""`ntx-gds perplexity`"""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from ntx_gds.cli import options
from ntx_gds.cli.output import TerminalReporter, print_json
from ntx_gds.cli.text_input import read_text
from ntx_gds.config import Settings
from ntx_gds.evaluate.perplexity import measure_perplexity, split_windows
from ntx_gds.runtime import Runtime


def command(
    model: options.Model = options.DEFAULT_MODEL,
    file: options.TextFile = None,
    context: options.Context = 512,
    chunks: Annotated[
        int | None, Option(min=1, help="Score only the first so many contexts.")
    ] = None,
    vram: options.Vram = None,
    ram: options.Ram = None,
    device: options.Device = None,
    backend: options.Backend = "auto",
    io: options.Io = "auto",
    mirror: options.Mirror = None,
    kv_type: options.KVType = "f16",
    skip_layers: options.SkipLayers = None,
    as_json: options.Json = False,
) -> None:
    """Measure perplexity on a text from -f or stdin, as llama-perplexity does."""
    text = read_text(None, file).removesuffix("\n")  # llama.cpp drops a file's last newline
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
        mirrors=mirror,
    )
    runtime = Runtime(settings, TerminalReporter())
    tokenizer = runtime.tokenizer
    tokens = tokenizer.encode(text, parse_special=False)
    windows = split_windows(tokens, context, tokenizer.bos_id if tokenizer.adds_bos else None)[
        :chunks
    ]
    with runtime.runner() as (runner, _):
        result = measure_perplexity(runner, windows, runtime.reporter)
    if as_json:
        print_json(asdict(result))
    else:
        print(
            f"perplexity {result.perplexity:.4f} +/- {result.standard_error:.4f} over {result.scored_tokens} tokens"
        )
