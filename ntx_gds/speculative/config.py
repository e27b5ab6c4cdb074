"""The speculative config turns a choice of drafter into a plan, loaded models and a speculator."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Literal

from ntx_gds.backend.base import Backend
from ntx_gds.errors import NtxError
from ntx_gds.io.reader import IOChoice
from ntx_gds.models.decoder import Decoder
from ntx_gds.planner.capacity import Capacity
from ntx_gds.planner.fit import make_plan
from ntx_gds.planner.plan import Plan
from ntx_gds.planner.tree_shape import DEFAULT_TREE_NODES
from ntx_gds.report import Reporter
from ntx_gds.runner.model_runner import ModelRunner
from ntx_gds.sizes import format_size
from ntx_gds.speculative.draft_model import ModelDrafter, SelfDrafter
from ntx_gds.speculative.mtp import MtpDrafter
from ntx_gds.speculative.separate_draft import SeparateDrafter
from ntx_gds.speculative.speculator import Speculator

MAX_NODES = 1024
_DEFAULT_NGRAM_NODES = 128
_DEFAULT_MTP_NODES = 16
_MAX_DEFAULT_RECURRENT_NODES = 64  # In a recurrent model, each node's records take megabytes.

DraftMethod = Literal["auto", "none", "lookup", "self", "mtp"]


@dataclass(frozen=True)
class SpeculativeConfig:
    """Names a drafter, which is a method or a separate draft model.

    N-gram lookup runs beside every drafter. `auto` means lookup alone while the model is streamed,
    and no drafting while it is resident. `Planning` turns it into `mtp` where that fits.
    """

    drafter: DraftMethod | Decoder = "none"
    # This fixes the size of every tree, root included. With None, each pass chooses its size.
    tree_nodes: int | None = None
    lookup_nodes: int = 0  # Whatever the drafter, there is room for so many nodes of lookup.

    def plan(
        self,
        model: Decoder,
        backend: Backend,
        capacity: Capacity,
        vram: int | None,
        ram: int | None,
        reporter: Reporter,
    ) -> Plan:
        """Plans the memory of the target, of its drafter and of their trees."""
        drafter = self.drafter
        has_only_roots = self.tree_nodes is not None and self.tree_nodes <= 1
        if drafter == "none" or has_only_roots:
            return make_plan(model, backend, capacity, vram, ram)

        with_trees = replace(capacity, tree_nodes=self._max_nodes(model))
        if drafter == "self" or isinstance(drafter, Decoder):
            plan = make_plan(model, backend, with_trees, vram, ram, drafter)
            if drafter == "self":
                reporter.note(_self_draft_note(plan))
            return plan
        if drafter != "auto" or self.tree_nodes:
            return make_plan(model, backend, with_trees, vram, ram)

        plain_plan = make_plan(model, backend, capacity, vram, ram)
        if not plain_plan.streams_units_at(plain_plan.max_floor):
            return plain_plan
        with suppress(NtxError):
            plan = make_plan(model, backend, with_trees, vram, ram)
            if plan.streams_no_worse_than(plain_plan):
                return plan
        reporter.note("There is no VRAM to spare for prompt lookup, so it is off.")
        return replace(plain_plan, lacks_lookup=True)

    @contextmanager
    def load(
        self, model: Decoder, backend: Backend, plan: Plan, io: IOChoice, reporter: Reporter
    ) -> Iterator[tuple[ModelRunner, ModelDrafter | None]]:
        """Loads the weights. Yields the target's runner, and the drafter if that runs a model."""
        max_nodes = plan.capacity.tree_nodes
        with ExitStack() as cleanup:
            draft_runner = None
            # The draft model loads first, so that its reads end before the target starts to stream.
            if plan.draft and isinstance(self.drafter, Decoder):
                # DMA is proven only for the target's file.
                draft_io = "auto" if io == "gds" else io
                draft_runner = ModelRunner(self.drafter, backend, plan.draft, draft_io, reporter)
                cleanup.callback(draft_runner.close)
            target = cleanup.enter_context(closing(ModelRunner(model, backend, plan, io, reporter)))

            drafter: ModelDrafter | None = None
            if draft_runner:
                drafter = SeparateDrafter(draft_runner, target)
            elif max_nodes and self.drafter == "self":
                drafter = SelfDrafter(target)
            elif max_nodes and self.drafter == "mtp":
                drafter = MtpDrafter(target)
            yield target, drafter

    def speculator(self, runner: ModelRunner, drafter: ModelDrafter | None) -> Speculator | None:
        """Makes the speculator for a loaded target. Returns None if its plan has no trees."""
        if not runner.plan.capacity.tree_nodes:
            return None
        is_fixed = self.tree_nodes is not None
        is_auto = self.drafter == "auto" and not is_fixed
        return Speculator(runner, drafter, fixed_size=is_fixed, only_while_streaming=is_auto)

    def _max_nodes(self, model: Decoder) -> int:
        if self.tree_nodes:
            return self.tree_nodes
        if self.drafter == "self" or isinstance(self.drafter, Decoder):
            default_nodes = DEFAULT_TREE_NODES
        elif self.drafter == "mtp":
            default_nodes = max(_DEFAULT_MTP_NODES, self.lookup_nodes)
        else:
            default_nodes = _DEFAULT_NGRAM_NODES
        if model.recurrent_blocks:
            return min(default_nodes, _MAX_DEFAULT_RECURRENT_NODES)
        return default_nodes


def _self_draft_note(plan: Plan) -> str:
    """Tells the user what the self-draft consists of under this plan."""
    placement = plan.placement
    if placement.self_draft_bytes:
        size = format_size(placement.self_draft_bytes)
        return f"Drafting with {size} of 4-bit copies of the streamed layers."
    if plan.streams_units_at(plan.max_floor):
        return (
            "4-bit copies of the streamed layers do not fit, or would save little, "
            "so the resident layers draft alone. "
            "They guess poorly; a small model as --draft does far better."
        )
    return "The whole model is resident, so --draft self is no quicker than the model itself."
