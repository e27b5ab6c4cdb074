"""Implements `StreamOps` as kernel launches.

A few rows are projected by kernels that keep the weights in registers, and more rows by a GEMM.
"""

from collections.abc import Iterator, Sequence

from gguf import GGMLQuantizationType as Type

from ntx_gds.backend.cuda.launch.base import RUN_VALUES, Limits
from ntx_gds.backend.cuda.launch.streams import (
    GATED_READ_COLUMNS,
    MAX_GATE_RANK,
    MAX_STREAM_WIDTH,
    STREAMS,
    WriteKind,
    gate_inputs_kernel,
    gated_read_kernel,
    mhc_read_kernel,
    stream_mean_kernel,
    stream_norm_kernel,
    stream_project_kernel,
    stream_write_kernel,
)
from ntx_gds.backend.cuda.ops.core import THREAD_VALUES, CudaOps, check_size
from ntx_gds.backend.cuda.ops.gemm import (
    GemmResults,
    formats_of,
    gemm_needs,
    output_stride,
    pack_matrices,
)
from ntx_gds.backend.cuda.ops.workspace import WorkspaceSizes
from ntx_gds.backend.cuda.source import Kernel, NestedStruct
from ntx_gds.backend.ops.core import LOGIT_ROWS, Dims, Linear
from ntx_gds.backend.ops.streams import (
    GatedStreamWeights,
    MhcWeights,
    StreamDims,
    StreamOps,
    StreamRead,
)
from ntx_gds.backend.tensor import Tensor
from ntx_gds.sizes import ceil_div

_MAX_ROWS_WITHOUT_GEMM = 8

_STREAM_READ = NestedStruct("streams/streams.cuh", "StreamRead")


class CudaStreamOps(CudaOps, StreamOps):
    """Adds the reads and writes of a residual with four streams."""

    @staticmethod
    def needs(limits: Limits, dims: Dims, max_rows: int) -> Iterator[WorkspaceSizes]:
        for streams in dims.all_extras(StreamDims):
            rank = streams.gate_rank
            width = STREAMS * dims.n_embd
            check_size("number of streams", streams.n_streams, multiple_of=STREAMS, at_most=STREAMS)
            check_size("width of a stream", dims.n_embd, at_most=MAX_STREAM_WIDTH)
            check_size("rank of the gates", rank, multiple_of=RUN_VALUES, at_most=MAX_GATE_RANK)
            if not rank:
                yield gemm_needs(max_rows, width, streams.mixing_floats)
                continue
            yield gemm_needs(max_rows, width, rank + STREAMS)
            yield gemm_needs(max_rows, rank, width)
            yield WorkspaceSizes(stream_gates=max(max_rows, LOGIT_ROWS) * (STREAMS + rank))

    def repeat_streams(self, values: Tensor, x: Tensor) -> None:
        self._write_streams(WriteKind.REPEAT, values, None, x)

    def mean_of_streams(self, x: Tensor, out: Tensor) -> None:
        self._launch_elementwise(
            stream_mean_kernel(self._dims.n_embd, gated=False),
            x,
            read=_STREAM_READ.pack(input=out, output=None, mixing=None),
            gate_logits=None,
            norm_weight=None,
            inv_rms=None,
        )

    def mhc_read(self, x: Tensor, weights: MhcWeights, out: StreamRead) -> None:
        num_rows = x.shape[0]
        layers = [Linear(weights.fn)]
        if num_rows <= _MAX_ROWS_WITHOUT_GEMM:
            results = self._project_few_rows(x, layers)
        else:
            self._gemm.load(x, None)
            results = self._gemm.multiply(layers, num_rows)
        self._launcher.launch(
            mhc_read_kernel(self._dims.n_embd),
            (num_rows, 1, 1),
            results=results,
            read=_pack_read(out),
            x=x,
            scale=weights.scale,
            base=weights.base,
            norm_eps=self._dims.eps,
            eps=weights.eps,
        )

    def mhc_write(self, read: StreamRead, iterations: int, eps: float, x: Tensor) -> None:
        self._write_streams(WriteKind.MHC, read.output, read.mixing, x, iterations, eps)

    def gated_read(self, x: Tensor, weights: GatedStreamWeights, out: StreamRead) -> None:
        num_rows = x.shape[0]
        n_embd = self._dims.n_embd
        rank = weights.down.weight.shape[0]
        layers = [weights.down, weights.inject] if weights.inject else [weights.down]
        inv_rms = self._workspace.stream_gates.view(0, (num_rows, STREAMS), Type.F32)
        shared_fields = {"read": _pack_read(out), "norm_weight": weights.norm, "inv_rms": inv_rms}

        if num_rows <= _MAX_ROWS_WITHOUT_GEMM:
            results = self._project_few_rows(x, layers, weights.norm, inv_rms, weights.up.weight)
            (up,) = pack_matrices(weights.up)
            kernel = gated_read_kernel(weights.up.weight.type, n_embd, rank)
            grid = (n_embd // GATED_READ_COLUMNS, 1, 1)
            self._launcher.launch(kernel, grid, results=results, up=up, x=x, **shared_fields)
            return

        self._load_normed_streams(x, weights.norm, inv_rms)
        gate_inputs = inv_rms.view(inv_rms.nbytes, (num_rows, rank), Type.F32)
        self._launcher.launch(
            gate_inputs_kernel(n_embd, rank),
            (num_rows, 1, 1),
            results=self._gemm.multiply(layers, num_rows),
            read=_pack_read(out),
            out=gate_inputs,
        )
        self._gemm.load(gate_inputs, None)
        gate_logits = self._gemm.multiply([weights.up], num_rows)
        kernel = stream_mean_kernel(n_embd, gated=True)
        self._launch_elementwise(kernel, x, gate_logits=gate_logits, **shared_fields)

    def gated_write(self, read: StreamRead, x: Tensor) -> None:
        self._write_streams(WriteKind.GATED, read.output, read.mixing, x)

    def _project_few_rows(
        self,
        x: Tensor,
        layers: Sequence[Linear],
        norm: Tensor | None = None,
        inv_rms: Tensor | None = None,
        next_weights: Tensor | None = None,
    ) -> GemmResults:
        """With `norm`, it norms each stream first, and leaves its 1 / RMS in `inv_rms`.

        It also starts to read `next_weights` into L2, for the kernel that follows.
        """
        outputs = sum([layer.weight.shape[0] for layer in layers])
        kernel, blocks = stream_project_kernel(
            self._limits, formats_of(layers), self._dims.n_embd, outputs, norm=norm is not None
        )
        results = self._gemm.raw_results(layers, x.shape[0], output_stride(layers), splits=STREAMS)
        self._launcher.launch(
            kernel,
            (blocks, STREAMS, 1),
            results=results,
            x=x,
            norm_weight=norm,
            accumulators=self._workspace.accumulators,
            token_scales=self._workspace.token_scales,
            inv_rms=inv_rms,
            next_weights=next_weights,
            next_bytes=next_weights.nbytes if next_weights else 0,
            eps=self._dims.eps,
        )
        return results

    def _load_normed_streams(self, x: Tensor, norm: Tensor, inv_rms: Tensor) -> None:
        """Makes the streams, each normed on its own, the input of the next GEMM."""
        self._launcher.launch(
            stream_norm_kernel(self._dims.n_embd),
            (STREAMS, x.shape[0], 1),
            x=x,
            norm_weight=norm,
            out=self._workspace.f16_inputs,
            token_scales=self._workspace.token_scales,
            inv_rms=inv_rms,
            eps=self._dims.eps,
        )

    def _write_streams(
        self,
        kind: WriteKind,
        output: Tensor,
        mixing: Tensor | None,
        x: Tensor,
        iterations: int = 0,
        eps: float = 0,
    ) -> None:
        kernel = stream_write_kernel(self._dims.n_embd, kind)
        self._launch_elementwise(
            kernel, x, output=output, mixing=mixing, iterations=iterations, eps=eps
        )

    def _launch_elementwise(self, kernel: Kernel, x: Tensor, **fields: object) -> None:
        """Launches a kernel whose threads each take four columns of all streams of a row."""
        blocks = ceil_div(self._dims.n_embd, THREAD_VALUES * kernel.threads)
        self._launcher.launch(kernel, (blocks, x.shape[0], 1), x=x, **fields)


def _pack_read(read: StreamRead) -> bytes:
    return _STREAM_READ.pack(**read._asdict())
