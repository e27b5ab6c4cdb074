"""Turns what the user gave as `-m` into a GGUF on disk, downloading and converting it if need be."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from ntx_gds.errors import NtxError
from ntx_gds.hub import cache as model_cache
from ntx_gds.hub.choose_quant import choose, gguf_models
from ntx_gds.hub.convert.convert import DEFAULT_QUANT, check_quant, convert, converted_bytes
from ntx_gds.hub.convert.hf_files import CONFIG, DESCRIPTIONS, WEIGHTS, WEIGHTS_INDEX, weight_files
from ntx_gds.report import Reporter

if TYPE_CHECKING:
    from ntx_gds.hub.client import Repository

_NAME = r"\w(?:[\w.-]{0,94}\w)?"
_REPO = re.compile(rf"(?!.*(?:--|\.\.)){_NAME}/{_NAME}", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".bin")


def resolve_model(spec: str, reporter: Reporter) -> Path:
    """A GGUF file, or the folder of a split one. What is on disk comes before a hub name that is spelt alike."""
    if path := _existing(spec):
        return _from_disk(path, None, reporter)
    name, quant = spec.rsplit(":", 1) if ":" in spec else (spec, "")
    if path := _existing(name):
        return _from_disk(path, quant or None, reporter)
    if not _REPO.fullmatch(name) or (name.lower().endswith(_FILE_SUFFIXES) and not quant):
        raise NtxError(
            f"The model {spec!r} does not exist. Give -m a GGUF file, a model's folder or a hub's owner/repo[:quant]."
        )
    return _from_cache(name, quant or None) or _from_hub(name, quant or None, reporter)


def _existing(text: str) -> Path | None:
    path = os.path.expanduser(text)
    return Path(path) if os.path.exists(path) else None


def _from_disk(path: Path, quant: str | None, reporter: Reporter) -> Path:
    has_safetensors = path.is_dir() and any(path.glob("*.safetensors"))
    if not has_safetensors and quant:
        raise NtxError(
            f"{path} is not a folder of safetensors, so it cannot be converted to {quant}. Drop :{quant}."
        )
    if not has_safetensors or (not quant and any(path.glob("*.gguf"))):
        return path
    quant = check_quant(quant or DEFAULT_QUANT, str(path))
    out = model_cache.local_conversion(path, quant)
    if not out.exists():
        with model_cache.making(out, reporter) as needed:
            if needed:
                convert(path, out, quant, reporter)
    return out


def _from_cache(name: str, quant: str | None) -> Path | None:
    converted = model_cache.hub_conversion(name, quant or DEFAULT_QUANT)
    return converted if converted.exists() else model_cache.recall_download(name, quant)


def _from_hub(name: str, quant: str | None, reporter: Reporter) -> Path:
    from ntx_gds.hub.client import (
        open_repository,
    )  # slow to import, and a cached model does without it

    reporter.note(f"{name} is not on disk; looking for it on the Hugging Face hub.")
    repository = open_repository(name)
    if gguf_models(repository.files):
        shards = repository.download(choose(name, repository.files, quant).files, reporter)
        model_cache.remember_download(name, quant, shards)
        return shards[0]
    if CONFIG not in repository.files or not {WEIGHTS, WEIGHTS_INDEX} & set(repository.files):
        raise NtxError(
            f"{name} has neither a GGUF model nor {CONFIG} with {WEIGHTS}. Name a repository that has."
        )
    return _convert_repository(repository, check_quant(quant or DEFAULT_QUANT, name), reporter)


def _convert_repository(repository: "Repository", quant: str, reporter: Reporter) -> Path:
    out = model_cache.hub_conversion(repository.name, quant)
    with model_cache.making(out, reporter) as needed:
        if needed:
            source = repository.download(
                [file for file in DESCRIPTIONS if file in repository.files], Reporter()
            )[0].parent
            repository.download(
                weight_files(source), reporter, also=[(out, converted_bytes(source, quant))]
            )
            convert(source, out, quant, reporter, repository.name)
    return out
