"""Measures a GPU's energy with NVML's counter."""


class EnergyMeter:
    """Counts from when it is made. It covers the whole card, with other programs' work."""

    def __init__(self, pci_bus_id: str | None) -> None:
        self._pci_bus_id = pci_bus_id
        self._start_mj = self._read_mj()

    def joules(self) -> float | None:
        """Returns the energy so far, or None without a GPU, NVML or a counter (before Volta)."""
        if self._start_mj is None:
            return None
        now_mj = self._read_mj()
        if now_mj is None or now_mj < self._start_mj:
            return None
        return (now_mj - self._start_mj) / 1000

    def _read_mj(self) -> int | None:
        if not self._pci_bus_id:
            return None
        try:
            import pynvml
        except ImportError:
            return None
        try:
            pynvml.nvmlInit()
            handle = pynvml.nvmlDeviceGetHandleByPciBusId(self._pci_bus_id)
            return int(pynvml.nvmlDeviceGetTotalEnergyConsumption(handle))
        except pynvml.NVMLError:
            return None
