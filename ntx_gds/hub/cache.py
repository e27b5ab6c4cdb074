"""Remembers downloads and keeps conversions, so that a model's second start needs neither network nor work."""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from ntx_gds.hub.convert.convert import FORMAT_VERSION
from ntx_gds.hub.convert.hf_files import DESCRIPTIONS, weight_files
from ntx_gds.paths import cache_dir
from ntx_gds.report import Reporter


def hub_conversion(repo: str, quant: str) -> Path:
    return _root() / _folder_name(repo) / f"{quote(quant.upper(), safe='')}.gguf"


def local_conversion(source: Path, quant: str) -> Path:
    """The name changes when any of the source's files does."""
    source = source.resolve()
    files = [source / name for name in (*DESCRIPTIONS, *weight_files(source))]
    state = [
        (file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.exists()
    ]
    return _root() / "local" / _digest(source) / f"{quant}-{_digest(state)}.gguf"


@contextmanager
def making(out: Path, reporter: Reporter) -> Iterator[bool]:
    """Yields whether `out` is still to be made, to one process at a time. Clears what earlier attempts left."""
    out.parent.mkdir(parents=True, exist_ok=True)
    quant = out.stem.partition("-")[0]
    with out.with_name(f".{quant}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            reporter.note(f"Waiting for another process to finish {out}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        for stale in set(out.parent.glob(f"{quant}[.-]*")) - {out}:
            stale.unlink()
        yield not out.exists()


def remember_download(repo: str, quant: str | None, shards: list[Path]) -> None:
    record = _record(repo, quant)
    record.parent.mkdir(parents=True, exist_ok=True)
    record.write_text(json.dumps({str(shard.absolute()): shard.stat().st_size for shard in shards}))


def recall_download(repo: str, quant: str | None) -> Path | None:
    """The first shard, if all are as they were. A record that is cut short does not parse, and counts as none."""
    try:
        sizes = json.loads(_record(repo, quant).read_text())
        if sizes and all(os.stat(shard).st_size == size for shard, size in sizes.items()):
            return Path(next(iter(sizes)))
    except (OSError, ValueError, AttributeError):
        pass
    return None


def _record(repo: str, quant: str | None) -> Path:
    return _root() / _folder_name(repo) / f"download-{quote((quant or '').upper(), safe='')}.json"


def _root() -> Path:
    return cache_dir() / "models" / f"v{FORMAT_VERSION}"


def _folder_name(repo: str) -> str:
    return repo.lower().replace("/", "--")  # the hub ignores case, and forbids `--` in names


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
