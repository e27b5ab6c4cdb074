"""`ntx-gds tokenize`"""

from typing import Annotated

import typer

from ntx_gds.cli import options
from ntx_gds.cli.output import TerminalReporter, print_json, printable
from ntx_gds.cli.text_input import read_text
from ntx_gds.hub.resolve import resolve_model
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.tokenizer.tokenizer import Tokenizer, load_tokenizer


def command(
    model: options.Model = options.DEFAULT_MODEL,
    prompt: options.Prompt = None,
    file: options.TextFile = None,
    no_bos: Annotated[
        bool, typer.Option("--no-bos", help="Add no BOS token, even if the model asks for one.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Show the tokens of a text. Special tokens in it are parsed, and no chat template is applied."""
    text = read_text(prompt, file)
    tokenizer = load_tokenizer(open_gguf(resolve_model(model, TerminalReporter())))
    tokens = tokenizer.encode(text, add_bos=False if no_bos else None)
    if as_json:
        print_json({"tokens": tokens})
    else:
        lines = {token: _line(tokenizer, token) for token in set(tokens)}
        print("".join(lines[token] for token in tokens), end="", flush=True)


def _line(tokenizer: Tokenizer, token: int) -> str:
    piece = tokenizer.piece(token)
    try:
        shown = repr(piece.decode()) if piece else tokenizer.vocabulary.texts[token]
    except UnicodeDecodeError:
        shown = repr(piece)
    return f"{token:>7}  {printable(shown)}\n"
