"""The model cache records downloads and keeps conversions, so a second start needs neither."""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from ntx_gds.paths import cache_dir
from ntx_gds.report import Reporter


def hub_conversion_path(repo: str, quant: str) -> Path:
    """Returns where the GGUF that is converted from a hub repository belongs."""
    return _repo_dir(repo) / f"{_quant_file_name(quant)}.gguf"


def local_conversions_root() -> Path:
    return _root() / "local"


def local_conversion_dir(source: Path) -> Path:
    """Returns the folder for the GGUFs that are converted from a local folder."""
    return local_conversions_root() / digest(source.resolve())


@contextmanager
def conversion_lock(out: Path, reporter: Reporter) -> Iterator[bool]:
    """Blocks until no other process is making `out`. Yields whether it is still to be made.

    It also deletes the quant's other files in that folder, which are what killed conversions have
    left and what an earlier state of the source was converted to.
    """
    out.parent.mkdir(parents=True, exist_ok=True)
    quant = out.stem.partition("-")[0]
    with out.with_name(f".{quant}.lock").open("w") as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            reporter.note(f"Waiting for another process to finish {out}")
            fcntl.flock(lock_file, fcntl.LOCK_EX)

        stale_files = set(out.parent.glob(f"{quant}[.-]*")) - {out}
        for stale_file in stale_files:
            stale_file.unlink()
        yield not out.exists()


def record_download(repo: str, quant: str | None, shards: list[Path]) -> None:
    """Notes the paths and sizes of downloaded shards, for `find_download`."""
    sizes = {str(shard.absolute()): shard.stat().st_size for shard in shards}
    record = _record_path(repo, quant)
    record.parent.mkdir(parents=True, exist_ok=True)
    record.write_text(json.dumps(sizes))


def find_download(repo: str, quant: str | None) -> Path | None:
    """Returns the first shard of an earlier download, if all its shards still have their sizes.

    A record that is cut short does not parse, and counts as none.
    """
    try:
        sizes = json.loads(_record_path(repo, quant).read_text())
        if sizes and all(os.stat(shard).st_size == size for shard, size in sizes.items()):
            first_shard = next(iter(sizes))
            return Path(first_shard)
    except (OSError, ValueError, AttributeError):
        pass
    return None


def _record_path(repo: str, quant: str | None) -> Path:
    return _repo_dir(repo) / f"download-{_quant_file_name(quant or '')}.json"


def _root() -> Path:
    return cache_dir() / "models" / "v1"


def _repo_dir(repo: str) -> Path:
    # These names cannot collide: the hub ignores case, and forbids `--` in names.
    return _root() / repo.lower().replace("/", "--")


def _quant_file_name(quant: str) -> str:
    """Escapes what the user wrote after the colon, which may be a path in the repository."""
    return quote(quant.upper(), safe="")


def digest(value: object) -> str:
    """Returns a short name for a value. Stored files bear these, so it must never change."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
