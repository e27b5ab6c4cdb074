"""`ntx-gds chat`"""

import signal
import sys
from typing import Annotated

from typer import Option

from ntx_gds.chat.format import ChatFormat
from ntx_gds.chat.template import ChatTemplate, TemplateError
from ntx_gds.cli import options, prompt_cache_options
from ntx_gds.cli.chat.input import piped_messages, typed_messages, valid_text
from ntx_gds.cli.chat.session import HELP, Answering, Session
from ntx_gds.cli.chat.view import make_view
from ntx_gds.cli.output import tell
from ntx_gds.config import Settings
from ntx_gds.errors import NtxError
from ntx_gds.planner.workload import InteractiveWorkload
from ntx_gds.runtime import Runtime
from ntx_gds.sampling.sampler import SamplerConfig


def command(
    model: options.Model = options.DEFAULT_MODEL,
    max_tokens: Annotated[
        int | None,
        Option("-n", "--max-tokens", min=1, help="The most for an answer. Default: until it ends."),
    ] = None,
    context: options.Context = 4096,
    temperature: options.Temperature = SamplerConfig.temperature,
    top_k: options.TopK = SamplerConfig.top_k,
    top_p: options.TopP = SamplerConfig.top_p,
    min_p: options.MinP = SamplerConfig.min_p,
    repeat_penalty: options.RepeatPenalty = SamplerConfig.repeat_penalty,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    stop: options.Stop = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    reasoning_effort: options.Effort = None,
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
    """Talk to a model in the terminal."""
    sampling = SamplerConfig(temperature, top_k, top_p, min_p, repeat_penalty, seed)
    options.check_text_options(stop, system)
    cache = prompt_cache_options.prompt_cache_from(prompt_cache, prompt_cache_size)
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
    runtime = Runtime(settings, view := make_view())
    chat_format = ChatFormat(_template(runtime), runtime.tokenizer)
    variables = chat_format.effort_variables(reasoning_effort, options.EFFORT)
    how = Answering(chat_format, variables, sampling, context, max_tokens, stop or ())
    with runtime.engine(InteractiveWorkload(), cache) as engine:
        session = Session(engine, how, view, system and valid_text(system))
        _converse(session) if sys.stdin and sys.stdin.isatty() else _follow_script(session)


def _template(runtime: Runtime) -> ChatTemplate:
    try:
        if runtime.template:
            return runtime.template
        cause = "has no chat template"
    except TemplateError as error:
        cause = f"has a chat template that {error.cause}"
    raise NtxError(
        f"{runtime.model.file.path} {cause}. Use an instruct model, or `ntx-gds generate --raw`."
    )


def _converse(session: Session) -> None:
    tell("/help lists the commands. Alt-Enter starts a new line, and Ctrl-D ends the chat.")
    before = signal.signal(signal.SIGINT, lambda *_: session.interrupt())
    try:
        for line in typed_messages(HELP):
            session.take(line, lambda error: tell(f"error: {error}"))
            if session.ended:
                return
    finally:
        signal.signal(signal.SIGINT, before)


def _follow_script(session: Session) -> None:
    """Nobody is there to correct a mistake, and the later lines depend on the earlier."""

    def refuse(error: NtxError) -> None:
        raise error

    for line in piped_messages():
        session.take(line, refuse)
        if session.ended:
            return
