"""Implements gated attention, sinks and sliding windows, as variants of the attention kernels."""

from collections.abc import Iterator

from ntx_gds.backend.cuda.launch.base import Limits
from ntx_gds.backend.cuda.ops.core import CudaOps
from ntx_gds.backend.cuda.ops.gemm import gemm_needs
from ntx_gds.backend.cuda.ops.workspace import WorkspaceSizes
from ntx_gds.backend.ops.attention import GateDims, GatedOps, SinkOps
from ntx_gds.backend.ops.core import Dims, Linear, Rows
from ntx_gds.backend.tensor import Tensor


class CudaAttentionOps(CudaOps, GatedOps, SinkOps):
    """These ops take no more launches than plain attention does."""

    @staticmethod
    def needs(limits: Limits, dims: Dims, max_rows: int) -> Iterator[WorkspaceSizes]:
        gate_dims = dims.extra(GateDims)
        if gate_dims:
            qkv_dim = (dims.n_head + 2 * dims.n_head_kv) * dims.head_dim
            yield gemm_needs(max_rows, dims.n_embd, gate_dims.q_dim + qkv_dim)

    def project_gated_qkv(
        self,
        x: Tensor,
        norm: Tensor | None,
        qkv: tuple[Linear, Linear, Linear],
        head_norms: tuple[Tensor, Tensor] | None,
        angles: Tensor,
        rows: Rows,
        cache: Tensor,
        out: Tensor,
        gates: Tensor,
    ) -> None:
        self._project_qkv(x, norm, qkv, head_norms, angles, rows, cache, out, gates=gates)

    def gated_attention(
        self, q: Tensor, rows: Rows, cache: Tensor, gates: Tensor, out: Tensor
    ) -> None:
        self._attention(q, rows, cache, out, gates=gates)

    def sink_attention(
        self, q: Tensor, rows: Rows, cache: Tensor, sinks: Tensor, window: int, out: Tensor
    ) -> None:
        self._attention(q, rows, cache, out, sinks=sinks, window=window)
