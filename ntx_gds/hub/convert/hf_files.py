"""Names and reads the files in the folder of a transformers checkpoint."""

import json
from pathlib import Path
from typing import Any

from ntx_gds.errors import NtxError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
# These are all the files that conversion reads, apart from the weights.
METADATA_FILES = (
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
    """Reads a file that holds a JSON object. An absent file counts as an empty object."""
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
    """Returns the names of the checkpoint's shards, whether or not they are there yet.

    Any other safetensors file in the folder is not part of the checkpoint.
    """
    index_path = folder / WEIGHTS_INDEX
    if not index_path.exists():
        return [WEIGHTS]
    weight_map = read_json(index_path).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(_is_plain_file_name(name) for name in names):
        raise damaged(index_path, "its weight_map does not name files in the same folder")
    return sorted(set(names))


def damaged(path: Path, problem: str) -> NtxError:
    """Returns the error for a checkpoint's file whose contents make no sense."""
    return NtxError(f"{path} is damaged: {problem}. Download it again.")


def unsupported_tokenizer(folder: Path, reason: str) -> NtxError:
    """Returns the error for a valid tokenizer that a GGUF cannot describe."""
    return NtxError(
        f"The tokenizer in {folder} cannot be converted: {reason}. "
        "Use a GGUF of this model instead."
    )


def _is_plain_file_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and Path(name).name == name
