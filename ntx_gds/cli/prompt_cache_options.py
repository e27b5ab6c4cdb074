"""--prompt-cache, for `chat` and `serve`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ntx_gds.errors import NtxError
from ntx_gds.kvcache.disk_cache import DiskCacheConfig
from ntx_gds.sizes import parse_size

_DEFAULT_SIZE = "16GiB"

Folder = Annotated[
    Path | None,
    Option(
        "--prompt-cache", metavar="DIR", help="Keep what the model has read there, across restarts."
    ),
]
Size = Annotated[
    str | None,
    Option(
        "--prompt-cache-size",
        metavar="SIZE",
        help=f"The most that it may hold. Default: {_DEFAULT_SIZE}.",
    ),
]


def prompt_cache_from(folder: Path | None, size: str | None) -> DiskCacheConfig | None:
    if folder is not None:
        return DiskCacheConfig(
            folder, parse_size(_DEFAULT_SIZE if size is None else size, "--prompt-cache-size")
        )
    if size is not None:
        raise NtxError(
            "--prompt-cache-size sizes a prompt cache, but there is none. Add --prompt-cache DIR."
        )
    return None
