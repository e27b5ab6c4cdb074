"""Puts kernels, cuBLAS calls and graphs of them on a stream."""

import ctypes
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from cuda.bindings import driver as cu

from ntx_gds.backend.cuda import nvrtc
from ntx_gds.backend.cuda.cublas import Cublas
from ntx_gds.backend.cuda.driver import CudaStream, check
from ntx_gds.backend.cuda.launch.core import Limits
from ntx_gds.backend.cuda.source import Kernel
from ntx_gds.backend.cuda.tuning import Choices
from ntx_gds.backend.tensor import Tensor
from ntx_gds.report import Reporter

_MAX_GRAPHS = 48
_TIMED_RUNS = 3


class CudaLauncher:
    def __init__(
        self,
        stream: CudaStream,
        limits: Limits,
        target: str,
        device: str,
        blas_space: Tensor,
        reporter: Reporter,
    ) -> None:
        self.limits = limits
        self.setup_s = 0.0
        self._stream, self._target, self._blas_space, self._reporter = (
            stream,
            target,
            blas_space,
            reporter,
        )
        self._cleanup = ExitStack()
        self._loaded: dict[Kernel, tuple[Any, Any]] = {}
        self._graphs: OrderedDict[Hashable, Any] = OrderedDict()  # None after the first, direct run
        self._pieces: OrderedDict[Hashable, Any] = OrderedDict()
        self._choices = Choices(nvrtc.kernel_cache() / "choices", f"{device} {target}")
        self._cublas: Cublas | None = None
        self._gemm_shapes: set[Hashable] = set()
        self._cache_works = True
        self._args = ctypes.create_string_buffer(1024)
        self._arg_list = (ctypes.c_void_p * 1)(ctypes.addressof(self._args))

    def close(self) -> None:
        for graphs in (self._graphs, self._pieces):
            while graphs:
                _drop_oldest(graphs)
        self._cleanup.close()

    def launch(self, kernel: Kernel, grid: tuple[int, int, int], args: bytes) -> None:
        if (loaded := self._loaded.get(kernel)) is None:
            with self._setting_up():
                loaded = self._load(kernel)
        function, config = loaded
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        self._args.raw = args
        check(cu.cuLaunchKernelEx(config, function, ctypes.addressof(self._arg_list), 0))

    def gemm(self, x: Tensor, weight: Tensor, out: int, out_stride: int) -> None:
        first = (shape := (x.shape, weight.shape)) not in self._gemm_shapes
        self._gemm_shapes.add(shape)
        with (
            self._setting_up() if first else nullcontext()
        ):  # cuBLAS loads its kernels as it needs them
            if self._cublas is None:
                self._cublas = Cublas(int(self._stream.handle), self._blas_space)
                self._cleanup.callback(self._cublas.close)
            self._cublas.gemm(x, weight, out, out_stride)

    def fastest(self, key: str, ways: Sequence[Callable[[], object]]) -> int:
        def measure() -> int:
            with self._setting_up():
                return min(range(len(ways)), key=lambda i: self.seconds(ways[i]))

        return self._choices.get(key, len(ways), measure)

    def seconds(self, work: Callable[[], object]) -> float:
        """The device's time for repeatable work, at best. Blocks."""
        work()
        with ExitStack() as cleanup:
            graph = self._capture(work)
            cleanup.callback(cu.cuGraphExecDestroy, graph)
            marks = [check(cu.cuEventCreate(0)) for _ in range(_TIMED_RUNS + 1)]
            for mark in marks:
                cleanup.callback(cu.cuEventDestroy, mark)
                check(cu.cuGraphLaunch(graph, self._stream.handle))
                check(cu.cuEventRecord(mark, self._stream.handle))
            self._stream.sync()
            return (
                min(
                    float(check(cu.cuEventElapsedTime(a, b)))
                    for a, b in zip(marks, marks[1:], strict=False)
                )
                / 1e3
            )

    def run_graph(self, key: Hashable, work: Callable[[], None], piece: bool) -> None:
        """The first time, work runs directly, which compiles and tunes it. The second time it is captured."""
        graphs = self._pieces if piece else self._graphs
        if (graph := graphs.get(key)) is None:
            with self._setting_up():
                if key in graphs:
                    graph = graphs[key] = self._capture(work)
                else:
                    work()
                    graphs[key] = None
            if len(self._graphs) > _MAX_GRAPHS:
                _drop_oldest(self._graphs)
        if not piece:
            graphs.move_to_end(key)
        if graph is not None:
            check(cu.cuGraphLaunch(graph, self._stream.handle))

    @contextmanager
    def _setting_up(self) -> Iterator[None]:
        before = self.setup_s - time.perf_counter()
        yield
        self.setup_s = before + time.perf_counter()

    def _capture(self, work: Callable[[], object]) -> Any:
        # Thread-local, because reader threads call CUDA meanwhile.
        check(
            cu.cuStreamBeginCapture(
                self._stream.handle, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
            )
        )
        try:
            work()
        finally:
            ended = cu.cuStreamEndCapture(self._stream.handle)
        graph = check(ended)
        try:
            return check(cu.cuGraphInstantiate(graph, 0))
        finally:
            cu.cuGraphDestroy(graph)

    def _load(self, kernel: Kernel) -> tuple[Any, Any]:
        module = check(
            cu.cuModuleLoadData(nvrtc.cached(kernel, self._target) or self._compile(kernel))
        )
        self._cleanup.callback(cu.cuModuleUnload, module)
        function = check(cu.cuModuleGetFunction(module, kernel.name.encode()))
        attribute = cu.CUfunction_attribute
        check(
            cu.cuFuncSetAttribute(
                function,
                attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                kernel.shared_bytes,
            )
        )
        config = cu.CUlaunchConfig()
        config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
        config.sharedMemBytes, config.hStream = kernel.shared_bytes, self._stream.handle
        if self.limits.overlaps_kernels:
            # Kernels can share a multiprocessor only if they agree on how its memory is divided.
            check(
                cu.cuFuncSetAttribute(
                    function, attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100
                )
            )
            overlap = cu.CUlaunchAttribute()
            overlap.id = (
                cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            )
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1
        self._loaded[kernel] = function, config
        return function, config

    def _compile(self, kernel: Kernel) -> bytes:
        with self._reporter.progress(
            " ".join(["Compiling", kernel.name, *(kind.name for kind in kernel.formats)]), None
        ):
            image = nvrtc.compile_kernel(kernel, self._target)
        try:
            if self._cache_works:
                nvrtc.store(kernel, self._target, image)
        except OSError as error:
            self._cache_works = False
            self._reporter.warn(
                f"Cannot write to {nvrtc.kernel_cache()} ({error.strerror}), so every run will compile its kernels. "
                "Set XDG_CACHE_HOME to a writable folder."
            )
        return image


def _drop_oldest(graphs: OrderedDict[Hashable, Any]) -> None:
    if (graph := graphs.popitem(last=False)[1]) is not None:
        cu.cuGraphExecDestroy(graph)
