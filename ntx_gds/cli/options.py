"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from ntx_gds.errors import NtxError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EFFORT = "--reasoning-effort"

Model = Annotated[
    str,
    typer.Option(
        "-m",
        "--model",
        help="A GGUF file, a shard or folder of a split one, or owner/repo[:quant].",
    ),
]
Prompt = Annotated[str | None, typer.Option("-p", "--prompt", help="The text.", show_default=False)]
TextFile = Annotated[
    Path | None, typer.Option("-f", "--file", help="Read the text from a file.", show_default=False)
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Context = Annotated[
    int, typer.Option("-c", "--context", help="Tokens of context for each sequence.")
]
MaxTokens = Annotated[
    int | None,
    typer.Option("-n", "--max-tokens", help="The most for an answer. Default: until it ends."),
]
Temperature = Annotated[float, typer.Option("-t", "--temperature", help="0 is greedy.")]
TopK = Annotated[int, typer.Option("--top-k", help="Keep the likeliest K tokens; 0 keeps all.")]
TopP = Annotated[float, typer.Option("--top-p", help="Keep the likeliest tokens that add up to P.")]
MinP = Annotated[float, typer.Option("--min-p", help="Drop tokens under P times the likeliest.")]
RepeatPenalty = Annotated[
    float, typer.Option("--repeat-penalty", help="On the last 64 tokens; 1 is none.")
]
Stop = Annotated[
    list[str] | None, typer.Option("--stop", help="End an answer at this text. Repeatable.")
]
Effort = Annotated[
    str | None,
    typer.Option(
        EFFORT,
        metavar="none|low|medium|high",
        help="How much the model reasons. Default: as its template has it.",
    ),
]
Vram = Annotated[
    str | None,
    typer.Option(
        "--vram", metavar="SIZE", help="Bound on all our device memory. Default: what is free."
    ),
]
Ram = Annotated[
    str | None,
    typer.Option(
        "--ram", metavar="SIZE", help="RAM for weights; 0 streams from disk. Default: what is free."
    ),
]
Device = Annotated[
    int | None, typer.Option("--device", metavar="N", min=0, max=1023, help="The GPU. Default: 0.")
]
Backend = Annotated[
    Literal["auto", "cuda", "cpu"], typer.Option("--backend", help="Where to compute.")
]
Io = Annotated[
    Literal["auto", "gds", "direct", "buffered"],
    typer.Option("--io", help="How to read the disk. gds fails unless DMA is proven."),
]
Mirror = Annotated[
    list[Path] | None,
    typer.Option(
        "--mirror",
        metavar="PATH",
        help="A copy of the model on another drive, to share reads. Repeatable.",
    ),
]
KVType = Annotated[
    Literal["f16", "q8_0"],
    typer.Option("--kv-type", help="q8_0 halves the KV cache, and is slightly lossy."),
]
Draft = Annotated[
    str,
    typer.Option(
        "--draft",
        metavar="MODEL|self|mtp|lookup|none",
        help="What guesses tokens ahead; the text stays the same. auto is lookup if the model is streamed.",
    ),
]
TreeNodes = Annotated[
    int | None,
    typer.Option(
        "--tree-nodes", metavar="N", help="Check N tokens a pass. Default: as many as pay."
    ),
]
SkipLayers = Annotated[
    float | None,
    typer.Option(
        "--skip-layers",
        metavar="THRESHOLD",
        help="Lossy: drop middle layers whose input and output have a higher cosine similarity, such as 0.98.",
    ),
]


def check_text_options(
    stop: list[str] | None, system: str | None, raw: bool = False, effort: str | None = None
) -> None:
    if "" in (stop or ()):
        raise NtxError("--stop is empty, so every answer would be. Give it some text.")
    for option, value in (("--system", system), (EFFORT, effort)):
        if raw and value is not None:
            raise NtxError(
                f"{option} needs the chat template, which --raw turns off. Drop one of them."
            )
