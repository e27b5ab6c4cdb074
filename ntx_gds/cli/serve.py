"""`ntx-gds serve` checks its options, and starts the HTTP server."""

import re
from importlib.util import find_spec
from typing import Annotated

from typer import Option

from ntx_gds.backend.select import start_driver_early
from ntx_gds.cli.output import TerminalReporter
from ntx_gds.cli.shared_options import with_shared_options
from ntx_gds.config import Settings
from ntx_gds.errors import NtxError
from ntx_gds.kvcache.disk_cache import DiskCacheConfig
from ntx_gds.planner.workload import InteractiveWorkload

_SERVE_EXTRA_MODULES = ("starlette", "uvicorn", "prometheus_client")
_VISIBLE_ASCII = re.compile("[!-~]+")


@with_shared_options(list_first=["model", "host", "port", "api_key", "context"])
def command(
    *,
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, Option(metavar="N", min=0, max=65535, help="0 takes any free port.")
    ] = 8080,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="NTX_API_KEY", help="Require this key.")
    ] = None,
    cors_origin: Annotated[
        list[str] | None,
        Option(metavar="ORIGIN", help="Let this origin's web pages call the server. Repeatable."),
    ] = None,
    max_seqs: Annotated[int, Option(metavar="N", help="The most answers that share a pass.")] = 16,
    prompt_cache: DiskCacheConfig | None,
    settings: Settings,
) -> None:
    """Answer OpenAI's, Anthropic's and llama-server's APIs over HTTP."""
    if api_key is not None and not _VISIBLE_ASCII.fullmatch(api_key):
        raise NtxError(
            "The API key is empty, or cannot go in a header. Use printable ASCII without spaces."
        )
    workload = InteractiveWorkload(max_seqs)

    _check_extra_installed()
    start_driver_early(settings.backend)
    from ntx_gds.server.cors import parse_origin
    from ntx_gds.server.server import serve
    from ntx_gds.server.service import Service

    origins = [parse_origin(origin) for origin in cors_origin or []]
    service = Service(settings, workload, prompt_cache, TerminalReporter())
    serve(service, host, port, api_key, origins)


def _check_extra_installed() -> None:
    missing = [name for name in _SERVE_EXTRA_MODULES if not find_spec(name)]
    if missing:
        raise NtxError(
            f"serve needs {', '.join(missing)}. "
            "Install the extra: pip install '.[serve]' in the checkout."
        )
