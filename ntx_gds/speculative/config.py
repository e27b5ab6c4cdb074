"""From a choice of drafter to the plan that has room for it, and to the running speculator."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Literal

from ntx_gds.backend.base import Backend
from ntx_gds.errors import NtxError
from ntx_gds.io.reader import IOChoice
from ntx_gds.models.decoder import Decoder
from ntx_gds.planner.capacity import Capacity
from ntx_gds.planner.plan import Plan, make_plan
from ntx_gds.planner.tree_shape import MODEL_NODES
from ntx_gds.report import Reporter
from ntx_gds.runner.model_runner import ModelRunner
from ntx_gds.sizes import format_size
from ntx_gds.speculative.draft_model import ModelDrafter
from ntx_gds.speculative.mtp import MtpDrafter
from ntx_gds.speculative.speculator import Speculator

MAX_NODES = 1024
_LOOKUP_NODES = 128
_MTP_NODES = 16
_RECURRENT_NODES = 64  # there each node's records take megabytes

DraftMethod = Literal["auto", "none", "lookup", "self", "mtp"]


@dataclass(frozen=True)
class SpeculativeConfig:
    """Lookup goes with every drafter. `auto` is lookup alone for a streamed model, and none for a resident one."""

    drafter: DraftMethod | Decoder = "none"
    nodes: int | None = None  # of every tree, with its root. None sizes them as it goes

    def plan(
        self,
        model: Decoder,
        backend: Backend,
        capacity: Capacity,
        vram: int | None,
        ram: int | None,
        reporter: Reporter,
    ) -> Plan:
        drafter = self.drafter
        if drafter == "none" or (self.nodes is not None and self.nodes <= 1):
            return make_plan(model, backend, capacity, vram, ram)
        if drafter == "self" or isinstance(drafter, Decoder):
            plan = make_plan(
                model, backend, self._with_trees(capacity, model, MODEL_NODES), vram, ram, drafter
            )
            if drafter == "self":
                reporter.note(_self_draft_note(plan))
            return plan
        roomier = self._with_trees(
            capacity, model, _MTP_NODES if drafter == "mtp" else _LOOKUP_NODES
        )
        if drafter != "auto" or self.nodes:
            return make_plan(model, backend, roomier, vram, ram)
        plain = make_plan(model, backend, capacity, vram, ram)
        if plain.placement.slots:
            with suppress(NtxError):
                plan = make_plan(model, backend, roomier, vram, ram)
                if plan.placement.slots >= min(plain.placement.slots, 2):
                    return plan
            reporter.note("There is no VRAM to spare for prompt lookup, so it is off.")
        return plain

    @contextmanager
    def load(
        self, model: Decoder, backend: Backend, plan: Plan, io: IOChoice, reporter: Reporter
    ) -> Iterator[tuple[ModelRunner, ModelDrafter | None]]:
        nodes, draft = plan.capacity.tree_nodes, None
        with ExitStack() as cleanup:
            if plan.draft and isinstance(
                self.drafter, Decoder
            ):  # first, so that its reads end before streaming starts
                draft_io = "auto" if io == "gds" else io  # DMA was proven only for the model's file
                draft = cleanup.enter_context(
                    closing(ModelRunner(self.drafter, backend, plan.draft, draft_io, reporter))
                )
            runner = cleanup.enter_context(closing(ModelRunner(model, backend, plan, io, reporter)))
            if nodes and self.drafter == "self":
                draft = runner
            if nodes and self.drafter == "mtp":
                yield runner, MtpDrafter(runner, nodes)
            else:
                yield runner, ModelDrafter(draft, runner, nodes) if draft else None

    def speculator(self, runner: ModelRunner, draft: ModelDrafter | None) -> Speculator | None:
        return (
            Speculator(runner, draft, fixed=self.nodes is not None)
            if runner.plan.capacity.tree_nodes
            else None
        )

    def _with_trees(self, capacity: Capacity, model: Decoder, usual: int) -> Capacity:
        return replace(
            capacity,
            tree_nodes=self.nodes or (min(usual, _RECURRENT_NODES) if model.recurrent else usual),
        )


def _self_draft_note(plan: Plan) -> str:
    placement = plan.placement
    if placement.copy_bytes:
        return f"Drafting with {format_size(placement.copy_bytes)} of 4-bit copies of the streamed layers."
    if placement.slots:
        return (
            "4-bit copies of the streamed layers do not fit, or would save little, so the resident layers draft alone. "
            "They guess poorly; a small model as --draft does far better."
        )
    return "The whole model is resident, so --draft self is no quicker than the model itself."
