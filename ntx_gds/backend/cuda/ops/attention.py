"""Gates, sinks, windows and partial rope: variants of the kernels of plain attention, with no launch of their own."""

from collections.abc import Iterator

from ntx_gds.backend.cuda.launch.core import Limits
from ntx_gds.backend.cuda.ops.core import CudaOps, Space, product_space
from ntx_gds.backend.ops.attention import GateDims, GatedOps, SinkOps
from ntx_gds.backend.ops.core import Dims, Linear, Rows
from ntx_gds.backend.tensor import Tensor


class CudaAttentionOps(CudaOps, GatedOps, SinkOps):
    @staticmethod
    def needs(limits: Limits, dims: Dims, rows: int) -> Iterator[Space]:
        if gates := dims.extra(GateDims):
            yield product_space(
                rows, dims.n_embd, gates.q_dim + (dims.heads + 2 * dims.kv_heads) * dims.head_dim
            )

    def project_gated_qkv(
        self,
        x: Tensor,
        norm: Tensor,
        qkv: tuple[Linear, Linear, Linear],
        head_norms: tuple[Tensor, Tensor] | None,
        angles: Tensor,
        rows: Rows,
        cache: Tensor,
        out: Tensor,
        gates: Tensor,
    ) -> None:
        self._project_heads(x, norm, qkv, head_norms, angles, rows, cache, out, gates)

    def gated_attention(
        self, q: Tensor, rows: Rows, cache: Tensor, gates: Tensor, out: Tensor
    ) -> None:
        self._attend_heads(q, rows, cache, out, gates=gates)

    def sink_attention(
        self, q: Tensor, rows: Rows, cache: Tensor, sinks: Tensor, window: int, out: Tensor
    ) -> None:
        self._attend_heads(q, rows, cache, out, sinks=sinks, window=window)
