"""From the options that choose memory and devices to a plan, a loaded engine or a scheduler."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import cast, get_args

from ntx_gds.backend.base import Backend
from ntx_gds.backend.select import open_backend
from ntx_gds.chat.template import ChatTemplate, load_chat_template
from ntx_gds.config import Settings
from ntx_gds.errors import NtxError
from ntx_gds.evaluate.layer_skip import (
    SAMPLE,
    SAMPLE_TOKENS,
    cached_similarities,
    layers_to_skip,
    measure_similarities,
)
from ntx_gds.hub.resolve import resolve_model
from ntx_gds.io.host_memory import available_ram
from ntx_gds.io.reader import IOChoice
from ntx_gds.kvcache.disk_cache import DiskCache, DiskCacheConfig
from ntx_gds.kvcache.prefix_cache import PrefixCache
from ntx_gds.kvcache.state_checkpoints import CheckpointPolicy
from ntx_gds.modelfile.gguf_file import open_gguf
from ntx_gds.models.decoder import Decoder
from ntx_gds.planner.capacity import Capacity
from ntx_gds.planner.plan import MIN_CHECKPOINTS, Plan, make_plan
from ntx_gds.planner.workload import BatchWorkload, InteractiveWorkload, Planner
from ntx_gds.report import Reporter
from ntx_gds.runner.model_runner import ModelRunner
from ntx_gds.scheduler.loop import EngineLoop
from ntx_gds.sizes import format_size, parse_size
from ntx_gds.speculative.config import DraftMethod, SpeculativeConfig
from ntx_gds.speculative.draft_model import ModelDrafter
from ntx_gds.speculative.vocab_check import check_same_tokens
from ntx_gds.system.probe import choose_io
from ntx_gds.tokenizer.tokenizer import Tokenizer, load_tokenizer
from ntx_gds.weights.mirrors import checked_copies, open_mirrors

_MAX_SPILL = 4  # prefixes in RAM, as a multiple of the KV cache
_MAX_CHECKPOINTS = 64


class Runtime:
    """Making one checks the settings and the model's header. Nothing large happens until `engine` or `scheduler`."""

    def __init__(self, settings: Settings, reporter: Reporter) -> None:
        self.settings, self.reporter = settings, reporter
        self._vram = None if settings.vram is None else parse_size(settings.vram, "--vram")
        self._ram = None if settings.ram is None else parse_size(settings.ram, "--ram")
        file, with_mtp = open_gguf(resolve_model(settings.model, reporter)), settings.draft == "mtp"
        self.model = Decoder(file, settings.kv_type, with_mtp=with_mtp)
        self._mirrors = open_mirrors(self.model.file, settings.mirrors or ())
        self.speculative = SpeculativeConfig(self._drafter(settings.draft), settings.tree_nodes)
        self._layers_to_drop = settings.skip_layers is not None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.model.file)

    @cached_property
    def template(self) -> ChatTemplate | None:
        return load_chat_template(self.model.file, self.tokenizer)

    @contextmanager
    def planned(
        self, workload: InteractiveWorkload | BatchWorkload | None = None
    ) -> Iterator[tuple[Backend, Plan, IOChoice]]:
        """For one sequence, unless there is a demand. Layers are skipped from here on."""
        if self._layers_to_drop:
            self._skip()
        with open_backend(self.settings.backend, self.settings.device, self.reporter) as backend:
            mirrors = tuple(checked_copies(self.model.file, self._mirrors, self.reporter))

            def plan_for(capacity: Capacity, reporter: Reporter | None = None) -> Plan:
                plan = self.speculative.plan(
                    self.model, backend, capacity, self._vram, self._ram, reporter or Reporter()
                )
                return replace(plan, mirrors=mirrors)

            capacity, io = Capacity(self.settings.context), self._choose_io(backend)
            if workload:
                state_bytes = sum(
                    m.state_bytes
                    for m in (self.model, self.speculative.drafter)
                    if isinstance(m, Decoder)
                )
                capacity = workload.capacity(
                    Planner(self.model, backend, io, capacity.context, plan_for, state_bytes)
                )
            self._warn(plan := plan_for(capacity, self.reporter))
            yield backend, plan, io

    @contextmanager
    def runner(
        self, workload: InteractiveWorkload | BatchWorkload | None = None
    ) -> Iterator[tuple[ModelRunner, ModelDrafter | None]]:
        with (
            self.planned(workload) as (backend, plan, io),
            self.speculative.load(
                self.model, backend, replace(plan, warm_start=True), io, self.reporter
            ) as loaded,
        ):
            yield loaded

    @contextmanager
    def engine(
        self,
        workload: InteractiveWorkload | BatchWorkload,
        prompt_cache: DiskCacheConfig | None = None,
    ) -> Iterator[EngineLoop]:
        """Only a lone sequence's prompt gets a progress bar."""
        with ExitStack() as cleanup:
            store = (
                cleanup.enter_context(closing(DiskCache(prompt_cache, self.reporter)))
                if prompt_cache
                else None
            )
            runner, draft = cleanup.enter_context(self.runner(workload))
            interactive = isinstance(workload, InteractiveWorkload)
            pages, states = _room_in_ram(runner)
            prefixes = PrefixCache(
                runner.pages,
                runner.kv,
                pages * interactive,
                store,
                CheckpointPolicy(states, interactive),
            )
            reporter = self.reporter if interactive and workload.max_seqs == 1 else Reporter()
            yield EngineLoop(runner, self.speculative.speculator(runner, draft), reporter, prefixes)

    def _drafter(self, name: str) -> DraftMethod | Decoder:
        if name in get_args(DraftMethod):
            return cast(DraftMethod, name)
        try:
            draft = Decoder(open_gguf(resolve_model(name, self.reporter)))
        except NtxError as error:
            raise NtxError(f"--draft takes a model, self, mtp, lookup or none. {error}") from error
        check_same_tokens(self.model.file, draft.file)
        return draft

    def _choose_io(self, backend: Backend) -> IOChoice:
        io = self.settings.io
        if not backend.pci_bus_id:
            return io
        files = [shard for file in (self.model.file, *self._mirrors) for shard in file.shards]
        return choose_io(io, files, self.settings.device or 0, backend.pci_bus_id, self.reporter)

    def _skip(self) -> None:
        model, threshold, self._layers_to_drop = self.model, self.settings.skip_layers or 0.0, False
        skipped = layers_to_skip(
            cached_similarities(model.file, model.layers, self._measure_layers), threshold
        )
        self.model = Decoder(model.file, model.dims.kv_type, skipped, with_mtp=bool(model.mtp))
        if skipped:
            names = ", ".join(map(str, sorted(skipped)))
            self.reporter.warn(
                f"--skip-layers drops {len(skipped)} of {model.layers} layers ({names}). "
                "That makes the model worse, and changes its text."
            )
        else:
            self.reporter.warn(
                f"No middle layer has a similarity above {threshold}, so --skip-layers drops none."
            )

    def _measure_layers(self) -> list[float]:
        """One pass, so nothing is worth keeping in RAM."""
        tokens = self.tokenizer.encode(SAMPLE)[:SAMPLE_TOKENS]
        with open_backend(self.settings.backend, self.settings.device, Reporter()) as backend:
            plan = make_plan(self.model, backend, Capacity(len(tokens)), self._vram, 0)
            with closing(
                ModelRunner(self.model, backend, plan, self._choose_io(backend), self.reporter)
            ) as runner:
                return measure_similarities(runner, tokens, self.reporter)

    def _warn(self, plan: Plan) -> None:
        if (context := self.settings.context) > (trained := self.model.trained_context):
            self.reporter.warn(
                f"The context of {context} is longer than the {trained} that the model was trained on."
            )
        if self.model.dims.kv_type != "f16":
            self.reporter.note(
                "The KV cache is quantised to 8 bits, which changes the output slightly."
            )
        if plan.kv_ram_bytes:
            self.reporter.note(
                f"The KV cache of {plan.capacity.sequences} sequences takes {format_size(plan.kv_ram_bytes)} of RAM, "
                "and is streamed by layer."
            )
        if plan.placement.slots == 1:
            self.reporter.warn(
                "There is VRAM for only one slot, so loading cannot overlap compute. Raise --vram."
            )


def _room_in_ram(runner: ModelRunner) -> tuple[int, int]:
    """For pages, and for recurrent states, which get half."""
    plan, model = runner.plan, runner.model
    spare = plan.ram_budget - plan.ram_bytes - plan.embedding_in_ram * model.embedding.nbytes
    spare, states = min(spare, available_ram() // 2), 0
    if model.state_bytes:
        states = min(max(spare // 2 // model.state_bytes, MIN_CHECKPOINTS), _MAX_CHECKPOINTS)
    pages = max(spare - states * model.state_bytes, 0) // runner.kv.page_bytes
    return min(pages, _MAX_SPILL * plan.capacity.pages), states
