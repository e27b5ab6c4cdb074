"""A batch job's progress bar and summary."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from rich.progress import BarColumn, Progress, TextColumn

from ntx_gds.cli.output import console, tell
from ntx_gds.jobs.job import BatchJob

_LOG_INTERVAL_S = 10


@contextmanager
def watching(job: BatchJob) -> Iterator[None]:
    """The bar appears at the job's first report, when loading is over."""
    with ExitStack() as cleanup:

        def begin() -> None:
            job.on_progress = (
                cleanup.enter_context(_bar(job)) if sys.stderr.isatty() else _log_lines(job)
            )
            job.on_progress()

        job.on_progress = begin
        yield


def summary_fields(job: BatchJob) -> dict[str, Any]:
    tally = job.tally
    return {
        "rows": job.output.rows,
        "failed": job.output.failed,
        "new_rows": tally.finished,
        "prompt_tokens": tally.prompt_tokens,
        "completion_tokens": tally.completion_tokens,
        "seconds": tally.seconds,
        "tok_s": tally.tok_s,
        "passes": tally.passes,
        "pass_s": tally.pass_s / tally.passes if tally.passes else 0.0,
        "energy_wh": None if tally.joules is None else tally.joules / 3600,
    }


def summarise(job: BatchJob) -> None:
    tally, output = job.tally, job.output
    tell(
        f"rows    {output.rows - output.failed:,} answered and {output.failed:,} failed, in {output.path}"
    )
    if tally.passes:
        tell(f"tokens  {tally.prompt_tokens:,} of prompts, {tally.completion_tokens:,} generated")
        tell(f"time    {_clock(tally.seconds)}, {tally.tok_s:,.2f} tok/s, {tally.passes:,} passes")
    if tally.joules is not None and (rate := tally.wh_per_1000_tokens) is not None:
        tell(f"energy  {tally.joules / 3600:,.2f} Wh, {rate:,.3f} Wh per 1,000 generated tokens")
    if output.failed:
        tell('Each failed row has an "error" with its line and the reason.')


@contextmanager
def _bar(job: BatchJob) -> Iterator[Callable[[], None]]:
    columns = (BarColumn(), TextColumn("{task.description}", markup=False))
    with Progress(
        *columns, console=console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=job.lines)
        yield lambda: bar.update(task, completed=job.output.rows, description=_status(job))


def _log_lines(job: BatchJob) -> Callable[[], None]:
    said_at = float("-inf")

    def show() -> None:
        nonlocal said_at
        if time.monotonic() - said_at > _LOG_INTERVAL_S:
            said_at = time.monotonic()
            tell(_status(job))

    return show


def _status(job: BatchJob) -> str:
    tally, output = job.tally, job.output
    failed = f" ({output.failed:,} failed)" if output.failed else ""
    pace = (
        ""
        if (left_s := tally.left_s) is None
        else f", {tally.tok_s:,.1f} tok/s, {_clock(left_s)} left"
    )
    return f"{output.rows:,}/{job.lines:,} rows{failed}{pace}"


def _clock(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}"
