"""`ntx-gds batch`"""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from ntx_gds.cli import options
from ntx_gds.cli.batch_view import summarise, summary_fields, watching
from ntx_gds.cli.output import TerminalReporter, print_json, tell
from ntx_gds.config import Settings
from ntx_gds.errors import NtxError
from ntx_gds.jobs.defaults import Defaults
from ntx_gds.jobs.job import BatchJob, open_job, run_here
from ntx_gds.planner.workload import MAX_SEQS, BatchWorkload
from ntx_gds.runtime import Runtime
from ntx_gds.sampling.sampler import SamplerConfig

SOME_FAILED = 3


def command(
    source: Annotated[
        Path, Argument(metavar="IN", help="JSON Lines of requests, or text with a prompt a line.")
    ],
    output: Annotated[
        Path, Option("-o", "--output", metavar="OUT", help="Gets a row for each line of IN.")
    ],
    model: options.Model = options.DEFAULT_MODEL,
    max_tokens: options.MaxTokens = None,
    context: options.Context = 4096,
    temperature: options.Temperature = SamplerConfig.temperature,
    top_k: options.TopK = SamplerConfig.top_k,
    top_p: options.TopP = SamplerConfig.top_p,
    min_p: options.MinP = SamplerConfig.min_p,
    repeat_penalty: options.RepeatPenalty = SamplerConfig.repeat_penalty,
    seed: Annotated[
        int | None, Option(help="The job's seed, from which each line gets its own.")
    ] = None,
    stop: options.Stop = None,
    system: Annotated[str | None, Option(help="A system message for chats that have none.")] = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue a text file's lines, with no chat template.")
    ] = False,
    max_seqs: Annotated[
        int | None,
        Option(
            metavar="N",
            min=1,
            max=MAX_SEQS,
            help="The most answers at once. Default: as many as pay.",
        ),
    ] = None,
    ray: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Use each GPU of the Ray cluster at HOST:PORT, or auto."),
    ] = None,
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
    as_json: options.Json = False,
) -> None:
    """Answer a file of requests, many to a pass. The same command resumes a job that was stopped."""
    sampling = SamplerConfig(temperature, top_k, top_p, min_p, repeat_penalty, seed)
    defaults = Defaults(sampling, max_tokens, tuple(stop or ()), system, raw)
    options.check_text_options(stop, system, raw)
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
    run = run_here if ray is None else _ray_runner(ray, device)
    with open_job(Runtime(settings, TerminalReporter()), source, output, defaults) as job:
        if job.output.rows:
            tell(f"{output} already has {job.output.rows:,} of {job.lines:,} rows.")
        if job.tally.lines:
            _run(job, run, max_seqs)
    summarise(job)
    if as_json:
        print_json(summary_fields(job))
    if job.output.failed:
        raise Exit(SOME_FAILED)


def _run(
    job: BatchJob, run: Callable[[BatchJob, BatchWorkload], None], max_seqs: int | None
) -> None:
    try:
        with watching(job):
            run(job, job.workload(max_seqs))
    except KeyboardInterrupt:
        tell(
            f"Stopped with {job.output.rows:,} of {job.lines:,} rows written. Run the same command to resume."
        )
        raise


def _ray_runner(address: str, device: int | None) -> Callable[[BatchJob, BatchWorkload], None]:
    if device is not None:
        raise NtxError(
            "--ray uses every GPU of the cluster, so --device cannot choose one. Drop one of them."
        )
    if not find_spec("ray"):
        raise NtxError("--ray needs the ray package. Install ntx-gds with its ray extra.")
    from ntx_gds.jobs.dispatch import run_on_ray

    return partial(run_on_ray, address=address)
