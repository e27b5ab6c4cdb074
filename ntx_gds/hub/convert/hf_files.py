"""The files of a transformers model folder."""

import json
from pathlib import Path
from typing import Any

from ntx_gds.errors import NtxError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
# Everything that conversion reads, apart from weights.
DESCRIPTIONS = (
    CONFIG,
    WEIGHTS_INDEX,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)


def read_json(path: Path) -> dict[str, Any]:
    """An absent file counts as an empty object."""
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not JSON ({error})") from None
    if not isinstance(value, dict):
        raise damaged(path, "it is not a JSON object")
    return value


def weight_files(folder: Path) -> list[str]:
    """The names that hold the weights, whether or not they are there yet. Other safetensors files are not ours."""
    index = folder / WEIGHTS_INDEX
    if not index.exists():
        return [WEIGHTS]
    match read_json(index):
        case {"weight_map": dict(files)} if files and all(
            _is_file_name(name) for name in files.values()
        ):
            return sorted(set(files.values()))
    raise damaged(index, "its weight_map does not name files in the same folder")


def _is_file_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and Path(name).name == name


def damaged(path: Path, why: str) -> NtxError:
    return NtxError(f"{path} is damaged: {why}. Download it again.")
