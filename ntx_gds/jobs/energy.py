"""A GPU's energy, from NVML's counter."""


class EnergyMeter:
    """Counts the whole card, other programs' work included, from when it is made."""

    def __init__(self, pci_bus_id: str | None) -> None:
        self._pci_bus_id = pci_bus_id
        self._start_mj = self._read_mj()

    def joules(self) -> float | None:
        """None where there is no GPU, no NVML, or no counter, as before Volta."""
        if self._start_mj is None or (now_mj := self._read_mj()) is None or now_mj < self._start_mj:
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
