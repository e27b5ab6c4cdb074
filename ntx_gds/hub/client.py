"""Talks to the Hugging Face hub with huggingface_hub, which keeps a file only once it is whole."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import huggingface_hub
from huggingface_hub import constants, errors

from ntx_gds.errors import NtxError
from ntx_gds.hub.disk_space import SpaceNeed, require_space
from ntx_gds.report import Reporter

# This applies only to the first request. A mirror may need longer to answer for a file, which
# HF_HUB_ETAG_TIMEOUT allows.
_LISTING_TIMEOUT_S = 10


@dataclass(frozen=True)
class Repository:
    """Lists a hub repository's files at one commit, and downloads them from that commit."""

    name: str
    commit: str
    files: list[str]

    def download(
        self, files: Sequence[str], reporter: Reporter, extra_space: Sequence[SpaceNeed] = ()
    ) -> list[Path]:
        """Downloads the files that are not cached yet. Returns the local paths of them all.

        It first checks that they fit on the disk, along with `extra_space` for what will be made
        from them.
        """
        with _translate_errors(self.name):
            total_bytes = sum(self._bytes_to_fetch(file) for file in files)
            download_space = SpaceNeed(Path(constants.HF_HUB_CACHE), total_bytes)
            require_space([download_space, *extra_space])

            if total_bytes == 0:
                reporter = Reporter()  # This one shows nothing.
            title = f"Downloading {self.name}"
            with reporter.progress(title, total_bytes, in_bytes=True) as advance:
                tqdm_class = _tqdm_class(advance)
                return [self._download_file(file, tqdm_class) for file in files]

    def _bytes_to_fetch(self, file: str) -> int:
        cached = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.commit)
        if isinstance(cached, str):
            return 0
        url = huggingface_hub.hf_hub_url(self.name, file, revision=self.commit)
        metadata = huggingface_hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return metadata.size or 0

    def _download_file(self, file: str, tqdm_class: Any) -> Path:
        path = huggingface_hub.hf_hub_download(
            self.name, file, revision=self.commit, tqdm_class=tqdm_class
        )
        return Path(path)


def open_repository(name: str) -> Repository:
    """Asks the hub for a repository's latest commit and its files."""
    with _translate_errors(name):
        info = huggingface_hub.model_info(name, timeout=_LISTING_TIMEOUT_S)
    files = [sibling.rfilename for sibling in info.siblings or []]
    return Repository(name, commit=info.sha or "main", files=files)


@contextmanager
def _translate_errors(repo: str) -> Iterator[None]:
    """Turns any exception into an `NtxError` that names the cause and the remedy.

    It cannot list the types: the HTTP library differs between releases of huggingface_hub, and Xet
    has errors of its own.
    """
    try:
        yield
    except NtxError:
        raise
    except Exception as error:
        raise NtxError(_error_message(repo, error)) from error


def _error_message(repo: str, error: Exception) -> str:
    if isinstance(error.__cause__, errors.HfHubHTTPError):
        error = error.__cause__

    if isinstance(error, errors.GatedRepoError):
        return (
            f"{repo} is gated. Request access at {constants.ENDPOINT}/{repo}, "
            "then set HF_TOKEN to your token."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return (
            f"{repo} is not in the cache, and HF_HUB_OFFLINE forbids downloading it. "
            "Unset that, or give -m a file."
        )
    if isinstance(error, errors.HfHubHTTPError):
        return _http_error_message(repo, error.response.status_code)

    is_network_error = isinstance(error, ConnectionError | TimeoutError)
    if isinstance(error, OSError) and error.errno and not is_network_error:
        return (
            f"Cannot store {repo} in {constants.HF_HUB_CACHE}: {error.strerror}. "
            "Set HF_HOME to another folder."
        )
    first_line = str(error).partition("\n")[0]
    return (
        f"Cannot get {repo} from {constants.ENDPOINT}: {first_line or type(error).__name__}. "
        "Check the connection, or give -m a local file."
    )


def _http_error_message(repo: str, status: int) -> str:
    if status in (401, 403, 404):
        return (
            f"{repo} is neither a local path nor a model that {constants.ENDPOINT} will serve "
            f"(HTTP {status}). Check the spelling; for a private repository, set HF_TOKEN."
        )
    return (
        f"{constants.ENDPOINT} answered HTTP {status} for {repo}. "
        "Try again later, or give -m a local file."
    )


def _tqdm_class(advance: Callable[[float], None]) -> Any:
    """Returns a stand-in for tqdm that calls `advance`, so that one bar spans all the files."""

    class Progress:
        n = 0
        total = 0

        def __init__(self, *args: object, initial: int = 0, **kwargs: object) -> None:
            advance(initial)

        def update(self, amount: float = 1) -> None:
            advance(amount)

        def update_transfer(self, amount: float = 1) -> None:
            """Does nothing. Without it, Xet opens a second bar and the bytes count twice."""

        def __enter__(self) -> Self:
            return self

        def __exit__(self, *exception: object) -> None:
            pass

        def __getattr__(self, name: str) -> Callable[..., None]:
            """Makes every other method of tqdm do nothing."""
            return lambda *args, **kwargs: None

    return Progress
