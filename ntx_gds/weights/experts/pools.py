"""The slots that hold experts in VRAM and in RAM, a pool for each size. An expert is a number across all layers."""

from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np

from ntx_gds.arrays import Array
from ntx_gds.backend.base import Backend
from ntx_gds.backend.ops.moe import HOST_SLOT, LOCATION_WORDS, OFFSETS, SLOT, ExpertTable
from ntx_gds.backend.tensor import Tensor
from ntx_gds.io.host_memory import host_array
from ntx_gds.io.reader import Reader
from ntx_gds.report import Reporter
from ntx_gds.weights.experts.eviction import Slots
from ntx_gds.weights.experts.layer import ExpertStack
from ntx_gds.weights.experts.placement import ExpertPlacement, Pool
from ntx_gds.weights.units import Unit


class SlotPool:
    def __init__(self, sizes: Pool, experts: int, device: Tensor, host: Array) -> None:
        self.sizes, self.vram, self.ram = (
            sizes,
            Slots(sizes.vram, experts),
            Slots(sizes.ram, experts),
        )
        self.device = device.view(0, (sizes.vram, sizes.slot_bytes))
        self.host = host.reshape(sizes.ram, sizes.slot_bytes)
        self.homes: Tensor | None = None  # `host`, for kernels

    def slot(self, number: int) -> Tensor:
        return self.device.view(number * self.sizes.slot_bytes, (self.sizes.slot_bytes,))


class ExpertPools:
    """`places` is the device's table of them."""

    def __init__(
        self,
        backend: Backend,
        stacks: Sequence[ExpertStack],
        placement: ExpertPlacement,
        places: Tensor,
    ) -> None:
        self._backend, self.stacks, self.places, self.width = (
            backend,
            stacks,
            places,
            stacks[0].experts,
        )
        self.device = backend.alloc(sum(pool.vram * pool.slot_bytes for pool in placement.pools))
        self._host = host_array(placement.ram_bytes)
        by_size, device_at, host_at = dict[int, SlotPool](), 0, 0
        for sizes in placement.pools:
            device_bytes, host_bytes = sizes.vram * sizes.slot_bytes, sizes.ram * sizes.slot_bytes
            memory = (
                self.device.rows(device_at, device_bytes),
                self._host[host_at : host_at + host_bytes],
            )
            by_size[sizes.slot_bytes] = SlotPool(sizes, places.shape[0], *memory)
            device_at, host_at = device_at + device_bytes, host_at + host_bytes
        self.all, self.of_layer = (
            list(by_size.values()),
            [by_size[stack.slot_bytes] for stack in stacks],
        )
        self._layers = [places.rows(layer * self.width, self.width) for layer in range(len(stacks))]
        self._table = np.zeros((places.shape[0], LOCATION_WORDS), np.int32)
        self._table[:, OFFSETS:] = [
            [m.address for m in stack.matrices(n)] for stack in stacks for n in range(self.width)
        ]
        self.have_homes = (
            False  # whatever VRAM may lack has a slot in RAM for good, which kernels can read
        )

    def unit(self, expert: int) -> Unit:
        layer, number = divmod(expert, self.width)
        return self.stacks[layer].unit(number)

    def shelf(self, layer: int) -> ExpertTable:
        pool = self.of_layer[layer]
        return ExpertTable(self._layers[layer], pool.device, pool.homes)

    def send_places(self) -> None:
        """Blocks."""
        self._table[:, SLOT] = np.max([pool.vram.of for pool in self.all], axis=0)
        self._table[:, HOST_SLOT] = np.max([pool.ram.of for pool in self.all], axis=0)
        self._backend.from_host(self._table, self.places)

    def load(
        self,
        counts: Array,
        reader: Reader[Tensor],
        host_reader: Reader[Array],
        advance: Callable[[float], None],
        reporter: Reporter,
    ) -> None:
        """Blocks until VRAM has the experts with the highest counts[layer, expert], and RAM the next, or else all."""
        reader.register(self.device)
        across_layers = (
            np.arange(counts.size).reshape(counts.shape).T.ravel()
        )  # so that ties favour no layer
        ranked = across_layers[np.argsort(-counts.ravel()[across_layers], kind="stable")].tolist()
        to_vram, to_ram = list[tuple[Unit, Tensor]](), list[tuple[Unit, Array]]()
        from_ram = list[tuple[Array, Tensor]]()
        for pool in self.all:
            own, sizes = (
                [expert for expert in ranked if self.of_layer[expert // self.width] is pool],
                pool.sizes,
            )
            for slot, expert in enumerate(
                own if sizes.ram == sizes.experts else own[sizes.vram :][: sizes.ram]
            ):
                pool.ram.put(slot, expert)
                to_ram.append((self.unit(expert), pool.host[slot]))
            for slot, expert in enumerate(own[: sizes.vram]):
                pool.vram.put(slot, expert)
                if expert in pool.ram:
                    from_ram.append((pool.host[pool.ram.of[expert]], pool.slot(slot)))
                else:
                    to_vram.append((self.unit(expert), pool.slot(slot)))
        in_vram = sorted(
            chain.from_iterable(unit.device_ranges(to) for unit, to in to_vram), key=lambda r: r[:2]
        )
        in_ram = sorted(
            chain.from_iterable(unit.host_ranges(to) for unit, to in to_ram), key=lambda r: r[:2]
        )
        for nbytes in chain(reader.read_all(in_vram), host_reader.read_all(in_ram)):
            advance(nbytes)
        self._pin(from_ram[0][1] if from_ram else None, reporter)
        for source, out in from_ram:
            self._backend.compute.upload(source, out)
        self.send_places()

    def _pin(self, unfilled: Tensor | None, reporter: Reporter) -> None:
        if self._host.nbytes and not self._backend.pin(self._host):
            reporter.warn(
                "The driver refused to pin the experts in RAM, so they move more slowly. Lower --ram."
            )
        elif unfilled and all(
            pool.sizes.experts in (pool.sizes.vram, pool.sizes.ram) for pool in self.all
        ):
            if (address := self._backend.map_for_kernels(self._host, unfilled)) is None:
                reporter.note(
                    "Kernels read RAM slowly on this machine, so the host fetches experts, layer by layer."
                )
                return
            for pool in self.all:
                pool.homes = Tensor(address, pool.host.shape)
                address += pool.host.nbytes
            self.have_homes = True
