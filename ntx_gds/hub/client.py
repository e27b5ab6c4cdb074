"""Talks to the Hugging Face hub through huggingface_hub, which stores a file only once it is whole."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import huggingface_hub as hub
from huggingface_hub import constants, errors

from ntx_gds.errors import NtxError
from ntx_gds.hub.disk_space import require_space
from ntx_gds.report import Reporter

# For the first request only. A mirror may need longer to answer for a file, which HF_HUB_ETAG_TIMEOUT allows.
_LISTING_TIMEOUT_S = 10


@dataclass(frozen=True)
class Repository:
    name: str
    commit: str  # every file comes from this one
    files: list[str]

    def download(
        self, files: Sequence[str], reporter: Reporter, also: Sequence[tuple[Path, int]] = ()
    ) -> list[Path]:
        """First checks that there is room for the files, and `also` for what will be made from them."""
        with _explained(self.name):
            total = sum(self._bytes_to_fetch(file) for file in files)
            require_space([(Path(constants.HF_HUB_CACHE), total), *also])
            with (reporter if total else Reporter()).progress(
                f"Downloading {self.name}", total, in_bytes=True
            ) as advance:
                bar = _bar_class(advance)
                return [
                    Path(hub.hf_hub_download(self.name, file, revision=self.commit, tqdm_class=bar))
                    for file in files
                ]

    def _bytes_to_fetch(self, file: str) -> int:
        if isinstance(hub.try_to_load_from_cache(self.name, file, revision=self.commit), str):
            return 0
        url = hub.hf_hub_url(self.name, file, revision=self.commit)
        return hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).size or 0


def open_repository(name: str) -> Repository:
    with _explained(name):
        info = hub.model_info(name, timeout=_LISTING_TIMEOUT_S)
    return Repository(name, info.sha or "main", [file.rfilename for file in info.siblings or []])


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except NtxError:
        raise
    except Exception as error:  # the HTTP library differs between releases of huggingface_hub, and Xet has its own errors
        raise NtxError(_explain(repo, error)) from error


def _explain(repo: str, error: Exception) -> str:
    cause = error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error
    if isinstance(cause, errors.GatedRepoError):
        return f"{repo} is gated. Request access at {constants.ENDPOINT}/{repo}, then set HF_TOKEN to your token."
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return f"{repo} is not in the cache, and HF_HUB_OFFLINE forbids downloading it. Unset that, or give -m a file."
    if isinstance(cause, errors.HfHubHTTPError):
        status = cause.response.status_code
        if status in (401, 403, 404):
            return (
                f"{repo} is neither a local path nor a model that {constants.ENDPOINT} will serve (HTTP {status}). "
                "Check the spelling; for a private repository, set HF_TOKEN."
            )
        return f"{constants.ENDPOINT} answered HTTP {status} for {repo}. Try again later, or give -m a local file."
    if (
        isinstance(cause, OSError)
        and cause.errno
        and not isinstance(cause, ConnectionError | TimeoutError)
    ):
        return f"Cannot store {repo} in {constants.HF_HUB_CACHE}: {cause.strerror}. Set HF_HOME to another folder."
    reason = str(cause).partition("\n")[0] or type(cause).__name__
    return f"Cannot get {repo} from {constants.ENDPOINT}: {reason}. Check the connection, or give -m a local file."


def _bar_class(advance: Callable[[float], None]) -> Any:
    class Bar:
        """Takes tqdm's place, so that one bar of ours spans all the files."""

        n = total = 0

        def __init__(self, *args: object, initial: int = 0, **kwargs: object) -> None:
            advance(initial)

        def update(self, amount: float = 1) -> None:
            advance(amount)

        def update_transfer(self, amount: float = 1) -> None:
            """Without this method, a Xet download opens a second bar and its bytes count twice."""

        def __enter__(self) -> Self:
            return self

        def __exit__(self, *exception: object) -> None:
            pass

        def __getattr__(self, name: str) -> Callable[..., None]:
            return lambda *args, **kwargs: None

    return Bar
