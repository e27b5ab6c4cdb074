"""Picks one model, of one or more files, from a repository of GGUFs."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from ntx_gds.errors import NtxError

DEFAULT_GGUF_QUANT = "Q4_K_M"

_FILE = re.compile(r"(?P<stem>.+?)(?:-\d{5}-of-(?P<count>\d{5}))?\.gguf")
_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|BF16|FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)(?![A-Z0-9])"
)


@dataclass(frozen=True, order=True)
class HubModel:
    stem: str  # the path, without shard numbers and suffix
    shards: int  # 0 if it is not split

    @property
    def quant(self) -> str | None:
        found: list[str] = _QUANT.findall(self.stem.upper())
        return found[-1].replace("FP16", "F16").replace("FP32", "F32") if found else None

    @property
    def files(self) -> list[str]:
        numbered = [
            f"{self.stem}-{number:05}-of-{self.shards:05}.gguf"
            for number in range(1, self.shards + 1)
        ]
        return numbered or [f"{self.stem}.gguf"]


def gguf_models(files: Iterable[str]) -> list[HubModel]:
    """A model that is there both whole and split counts once, as the whole file."""
    found = {
        HubModel(match["stem"], int(match["count"] or 0))
        for match in map(_FILE.fullmatch, files)
        if match
    }
    by_stem = {model.stem: model for model in sorted(found, reverse=True) if _is_model(model)}
    return sorted(by_stem.values())


def choose(repo: str, files: list[str], wanted: str | None) -> HubModel:
    """`wanted` is a quant or a file's name. Without it: Q4_K_M, or the only model there is."""
    models = gguf_models(files)
    matches = (
        models
        if wanted is None and len(models) == 1
        else _matching(models, wanted or DEFAULT_GGUF_QUANT)
    )
    if not matches:
        offers = ", ".join(sorted({model.quant or model.files[0] for model in models}))
        raise NtxError(
            f"{repo} has no {wanted or DEFAULT_GGUF_QUANT}. Write {repo}:QUANT with one of: {offers}."
        )
    if len(matches) > 1:
        offers = ", ".join(model.files[0] for model in matches)
        raise NtxError(
            f"{repo} has several {wanted or DEFAULT_GGUF_QUANT}. Write {repo}:FILE with one of: {offers}."
        )
    if missing := [file for file in matches[0].files if file not in files]:
        raise NtxError(f"{repo} lacks the shard {missing[0]}. Choose another quant or repository.")
    return matches[0]


def _is_model(model: HubModel) -> bool:
    """Beside models lie vision projectors, draft heads and importance matrices."""
    name = model.stem.lower().rpartition("/")[2]
    return not (
        "mmproj" in name or name.startswith("mtp-") or ("imatrix" in name and model.quant is None)
    )


def _matching(models: list[HubModel], wanted: str) -> list[HubModel]:
    name = wanted.upper().replace("FP16", "F16").replace("FP32", "F32")
    return (
        [model for model in models if wanted.lower() in map(str.lower, model.files)]
        or [model for model in models if model.quant == name]
        or [model for model in models if model.quant == f"UD-{name}"]
    )
