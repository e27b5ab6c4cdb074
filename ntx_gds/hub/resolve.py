"""Turns the value of `-m` into a GGUF on disk, and downloads and converts it if need be."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from ntx_gds.errors import NtxError
from ntx_gds.hub import cache
from ntx_gds.hub.choose_quant import choose_model, choose_table, find_part, gguf_models
from ntx_gds.hub.convert.convert import DEFAULT_QUANT, check_quant, convert, converted_bytes
from ntx_gds.hub.convert.hf_files import (
    CONFIG,
    METADATA_FILES,
    WEIGHTS,
    WEIGHTS_INDEX,
    weight_files,
)
from ntx_gds.hub.disk_space import SpaceNeed
from ntx_gds.hub.local_conversion import local_conversion
from ntx_gds.report import Reporter

if TYPE_CHECKING:
    from ntx_gds.hub.client import Repository

_NAME = r"\w(?:[\w.-]{0,94}\w)?"
_REPO_ID = re.compile(rf"(?!.*(?:--|\.\.)){_NAME}/{_NAME}", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin")


def resolve_model(
    spec: str, reporter: Reporter, *, with_table: bool = True, flag: str = "-m"
) -> Path:
    """Returns the path of a GGUF file, or of the folder that holds one model.

    `spec` is a path or a hub's `owner/repo`, either with an optional `:quant`. A path that exists
    comes before a hub name that is spelt alike. With `with_table`, a download includes the model's
    n-gram table, if that is a file of its own. `flag` is the option that gave `spec`.
    """
    path = _existing_path(spec)
    if path:
        return _resolve_local(path, None, reporter)

    name, quant = _split_quant(spec)
    path = _existing_path(name)
    if path:
        return _resolve_local(path, quant, reporter)

    looks_like_file = name.lower().endswith(_FILE_SUFFIXES) and not quant
    if looks_like_file or not _REPO_ID.fullmatch(name):
        raise NtxError(
            f"The model {spec!r} does not exist. "
            f"Give {flag} a GGUF file, a model's folder or a hub's owner/repo[:quant]."
        )
    return _find_cached(name, quant) or _fetch_from_hub(name, quant, reporter, with_table)


def _split_quant(spec: str) -> tuple[str, str | None]:
    if ":" not in spec:
        return spec, None
    name, quant = spec.rsplit(":", 1)
    return name, quant or None


def _existing_path(text: str) -> Path | None:
    # Unlike pathlib's, these functions raise nothing for an unknown user or an overlong name.
    path = os.path.expanduser(text)
    return Path(path) if os.path.exists(path) else None


def _resolve_local(path: Path, quant: str | None, reporter: Reporter) -> Path:
    """Converts a folder of safetensors, unless it has a GGUF too and no quant is asked for."""
    has_safetensors = path.is_dir() and any(path.glob("*.safetensors"))
    if not has_safetensors:
        if quant:
            raise NtxError(
                f"{path} is not a folder of safetensors, so it cannot be converted to {quant}. "
                f"Drop :{quant}."
            )
        return path
    if not quant and any(path.glob("*.gguf")):
        return path

    quant = check_quant(quant or DEFAULT_QUANT, str(path))
    return local_conversion(path, quant, reporter)


def _find_cached(repo: str, quant: str | None) -> Path | None:
    converted = cache.hub_conversion_path(repo, quant or DEFAULT_QUANT)
    if converted.exists():
        return converted
    return cache.find_download(repo, quant)


def _fetch_from_hub(repo: str, quant: str | None, reporter: Reporter, with_table: bool) -> Path:
    # huggingface_hub is slow to import, and a cached model does without it.
    from ntx_gds.hub.client import open_repository

    reporter.note(f"{repo} is not on disk; looking for it on the Hugging Face hub.")
    repository = open_repository(repo)
    if gguf_models(repository.files) or find_part(repository.files, quant):
        model = choose_model(repo, repository.files, quant)
        table = choose_table(repository.files, model) if with_table else None
        shards = repository.download(model.files + (table.files if table else []), reporter)
        cache.record_download(repo, quant, shards)
        return shards[0]

    has_weights = WEIGHTS in repository.files or WEIGHTS_INDEX in repository.files
    if CONFIG not in repository.files or not has_weights:
        raise NtxError(
            f"{repo} has neither a GGUF model nor {CONFIG} with {WEIGHTS}. "
            "Name a repository that has."
        )
    quant = check_quant(quant or DEFAULT_QUANT, repo)
    out = cache.hub_conversion_path(repo, quant)
    with cache.conversion_lock(out, reporter) as is_missing:
        if is_missing:
            _download_and_convert(repository, out, quant, reporter)
    return out


def _download_and_convert(
    repository: "Repository", out: Path, quant: str, reporter: Reporter
) -> None:
    """Fetches the small files first, so that a model is refused before its weights download."""
    metadata_files = [file for file in METADATA_FILES if file in repository.files]
    metadata_paths = repository.download(metadata_files, Reporter())  # They need no progress bar.
    source = metadata_paths[0].parent

    shards = weight_files(source)
    output_space = SpaceNeed(out, converted_bytes(source, quant))
    repository.download(shards, reporter, extra_space=[output_space])
    convert(source, out, quant, reporter, repository.name)
