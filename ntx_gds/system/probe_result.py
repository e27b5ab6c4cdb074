"""What the live read reports. It is plain data, so that a record of it can be judged on any machine."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class RouteResult:
    """One way of reading a file into VRAM."""

    error: str | None = None  # why it gave no result: an exception, a crash or a timeout
    bytes_match: bool = False
    gb_s: float | None = None
    counters: dict[str, int] = field(default_factory=dict)  # cuFile's n_p2p_reads, n_nvfs_reads, n_posix_reads

    @property
    def works(self) -> bool:
        return self.error is None and self.bytes_match

    @property
    def proves_dma(self) -> bool:
        direct = self.counters.get("n_p2p_reads", 0) + self.counters.get("n_nvfs_reads", 0)
        return self.works and direct > 0 and self.counters.get("n_posix_reads") == 0


@dataclass(frozen=True)
class ProbeResult:
    error: str | None = None  # why CUDA did not start
    attributes: dict[str, int] = field(default_factory=dict)  # CUDA's gpu_direct_rdma and dma_buf: 0 or 1
    pci_bus_id: str | None = None  # of the GPU that was used, as 0000:01:00.0
    p2pmem_bytes: int | None = None  # the GPU's p2pmem/size in sysfs while a context exists
    ram_gb_s: float | None = None  # pinned RAM to VRAM
    routes: dict[str, RouteResult] = field(default_factory=dict)  # gds, direct, buffered; absent if not tried

    @property
    def io_path(self) -> str:
        """The path that `--io auto` takes: gds, direct, buffered or none."""
        if "gds" in self.routes and self.routes["gds"].proves_dma:
            return "gds"
        return next(
            (name for name in ("direct", "buffered") if name in self.routes and self.routes[name].works), "none"
        )
