"""Reads a command's JSON schema from --json-schema."""

from pathlib import Path
from typing import Any

from ntx_gds.cli.text_input import read_file
from ntx_gds.errors import NtxError
from ntx_gds.protocol.validation.body import parse_json
from ntx_gds.sampling.grammar import check_schema
from ntx_gds.text_files import checked_text


def read_schema(argument: str) -> dict[str, Any]:
    """Parses and checks the argument, which is the JSON itself or a file that holds it."""
    if argument.lstrip().startswith(("{", "\ufeff")):
        text = checked_text(argument, "--json-schema")
    else:
        text = read_file(Path(argument), "--json-schema")
    try:
        return check_schema(parse_json(text))
    except NtxError as error:
        raise NtxError(f"--json-schema: {error}") from None
