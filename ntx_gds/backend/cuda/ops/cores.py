"""Queues the kernels that hand rows of dense matrices to the CPU's cores."""

from collections.abc import Sequence

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cuda.launch.base import Launcher
from ntx_gds.backend.cuda.launch.cores import END_PASS, POST_ROWS, split_kernels
from ntx_gds.backend.cuda.ops.gemm import columns_of, output_stride, pack_matrices
from ntx_gds.backend.cuda.source import Kernel, NestedStruct
from ntx_gds.backend.ops.core import Linear
from ntx_gds.backend.ops.cores import CoreLink
from ntx_gds.backend.tensor import Tensor
from ntx_gds.sizes import ceil_div

MATVEC = NestedStruct("gemm/matvec_epilogue.cuh", "Matvec")
_CORE_LINK = NestedStruct("cores/handoff.cuh", "CoreLink")


class CoreHandoff:
    """Launches kernels that use one link to the cores.

    Attributes:
        packed_link: The link as a `struct CoreLink`.
    """

    def __init__(self, launcher: Launcher, link: CoreLink) -> None:
        self._launcher = launcher
        self.packed_link = _CORE_LINK.pack(
            mailbox=link.mailbox,
            handoff=link.handoff,
            input_floats=link.input_floats,
            result_floats=link.result_floats,
            patience_ns=int(link.patience_s * 1e9),
        )

    def split_matvec(
        self,
        whole: Kernel,
        whole_args: bytes,
        layers: Sequence[Linear],
        *,
        x: Tensor,
        norm: Tensor | None,
        eps: float,
        scratch: Tensor,
    ) -> None:
        """Stands in for a launch of the matvec `whole`, some of whose layers have `core_rows`."""
        launcher = self._launcher
        kernels = split_kernels(launcher.limits, whole)
        results = scratch.view(0, (output_stride(layers),), Type.F32)
        assert results.nbytes <= scratch.nbytes
        splits = [layer.core_rows for layer in layers]
        row_counts = [split.host.shape[0] if split else 0 for split in splits]

        launcher.launch(
            POST_ROWS,
            (1, 1, 1),
            link=self.packed_link,
            host_rows=[split.host if split else None for split in splits],
            x=x,
            norm_weight=norm,
            types=[layer.weight.type for layer in layers],
            rows=row_counts,
            columns=columns_of(layers),
        )
        storing_args = MATVEC.pack(
            matrices=pack_matrices(*layers), rope=None, x=x, norm_weight=norm, out=results, eps=eps
        )
        launcher.launch(
            kernels.matvec,
            (launcher.limits.multiprocessors, 1, 1),
            link=self.packed_link,
            matvec=storing_args,
            mapped_rows=[split.mapped if split else None for split in splits],
            core_rows=row_counts,
        )
        max_row_pairs = results.shape[0] // 2
        launcher.launch(
            kernels.finish,
            (ceil_div(max_row_pairs, kernels.finish.threads), 1, 1),
            matvec=whole_args,
            results=results,
        )

    def end_pass(self, passes_begun: int, host_totals: Tensor) -> None:
        self._launcher.launch(
            END_PASS,
            (1, 1, 1),
            link=self.packed_link,
            host_totals=host_totals,
            passes_begun=passes_begun,
        )
