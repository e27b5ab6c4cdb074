"""`ntx-gds serve`"""

import re
from importlib.util import find_spec
from typing import Annotated

from typer import Option

from ntx_gds.cli import options, prompt_cache_options
from ntx_gds.cli.output import TerminalReporter
from ntx_gds.config import Settings
from ntx_gds.errors import NtxError
from ntx_gds.planner.workload import InteractiveWorkload

_EXTRA_MODULES = ("fastapi", "uvicorn", "prometheus_client")


def command(
    model: options.Model = options.DEFAULT_MODEL,
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, Option(metavar="N", min=0, max=65535, help="0 takes any free port.")
    ] = 8080,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="NTX_API_KEY", help="Require this bearer token.")
    ] = None,
    context: options.Context = 4096,
    max_seqs: Annotated[int, Option(metavar="N", help="The most answers that share a pass.")] = 16,
    prompt_cache: prompt_cache_options.Folder = None,
    prompt_cache_size: prompt_cache_options.Size = None,
    vram: options.Vram = None,
    ram: options.Ram = None,
    device: options.Device = None,
    backend: options.Backend = "auto",
    io: options.Io = "auto",
    mirror: options.Mirror = None,
    kv_type: options.KVType = "f16",
    draft: options.Draft = "auto",
    tree_nodes: options.TreeNodes = None,
    skip_layers: options.SkipLayers = None,
) -> None:
    """Answer OpenAI's API over HTTP."""
    if api_key is not None and not re.fullmatch("[!-~]+", api_key):
        raise NtxError(
            "The API key is empty, or cannot go in a header. Use printable ASCII without spaces."
        )
    settings = Settings(
        model=model,
        context=context,
        vram=vram,
        ram=ram,
        device=device,
        backend=backend,
        io=io,
        kv_type=kv_type,
        skip_layers=skip_layers,
        draft=draft,
        tree_nodes=tree_nodes,
        mirrors=mirror,
    )
    workload, cache = (
        InteractiveWorkload(max_seqs),
        prompt_cache_options.prompt_cache_from(prompt_cache, prompt_cache_size),
    )
    if missing := [name for name in _EXTRA_MODULES if not find_spec(name)]:
        raise NtxError(
            f"serve needs {', '.join(missing)}. Install the extra: pip install '.[serve]' in the checkout."
        )
    from ntx_gds.server.server import serve
    from ntx_gds.server.service import Service

    serve(Service(settings, workload, cache, TerminalReporter()), host, port, api_key)
