"""Kernels post only the reads that they need, and a guess keeps its slot until its read ends."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from ntx_gds.native.read_queue import CommandKind as Kind
from tests.support.disk_tier import BACKENDS, N_EXPERT, check_caches, read_queue
from tests.support.read_faults import ReadFaults
from tests.support.scripted_routing import load_scripted
from tests.support.server import wait_until

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


@pytest.fixture
def faults(monkeypatch):
    return ReadFaults(monkeypatch)


@pytest.fixture
def routing(disk_moe, backend, faults):
    with load_scripted(disk_moe, backend, slots=15, ram_slots=0) as routing:
        try:
            yield routing
        finally:
            faults.release()
        check_caches(routing.runner)


def post_guess(routing):
    """Has layer 0 guess one expert of layer 1 that is on disk. Returns that, and the command."""
    guessed = routing.only_on_disk(1)[0]
    routing.run({0: [routing.in_vram(0)[:2]]}, guesses={1: [[guessed]]})
    (command,) = routing.commands()
    assert (command.kind, command.expert) == (Kind.GUESS_TO_RAM, N_EXPERT + guessed)
    return guessed, command


def uses(routing):
    return dict(+routing.runner.weights.traffic.expert_uses)


def test_a_layer_with_no_disk_miss_posts_nothing_and_never_waits(routing, faults):
    faults.stall()
    for layer in range(3):
        routing.run({layer: [[routing.in_vram(layer)[0], routing.only_in_ram(layer)[0]]]})
    assert uses(routing) == {"vram": 3, "ram": 3}
    assert not routing.commands()
    assert not faults.calls


def test_a_layers_misses_are_all_in_flight_together(routing, faults):
    missing = routing.only_on_disk(0)[:2]
    faults.stall()

    def release_once_both_have_begun():
        try:
            wait_until(lambda: len(faults.calls) >= 2 * 3)  # An expert has three matrices.
        finally:
            faults.release()

    with ThreadPoolExecutor(1) as drive:
        released = drive.submit(release_once_both_have_begun)
        routing.run({0: [missing, missing[::-1]]})
        released.result()
    assert [command.expert for command in routing.commands()] == missing


def test_guesses_of_cached_experts_and_repeated_guesses_are_not_read(routing):
    on_disk = routing.only_on_disk(1)[0]
    guesses = [[routing.in_vram(1)[0], on_disk], [on_disk, routing.only_in_ram(1)[0]]]
    routing.run({0: [routing.in_vram(0)[:2]] * 2}, guesses={1: guesses})
    assert [command.expert for command in routing.commands()] == [N_EXPERT + on_disk]


@pytest.mark.parametrize("is_picked", [True, False])
def test_a_guess_that_has_landed_joins_the_cache(routing, is_picked):
    guessed, command = post_guess(routing)
    wait_until(lambda: read_queue(routing.runner).ended[command.ticket])
    hits = routing.in_vram(1)
    routing.run({1: [[hits[0], guessed if is_picked else hits[1]]]})
    assert uses(routing) == ({"vram": 3, "disk": 1} if is_picked else {"vram": 4})
    assert guessed in routing.tiers(1)[1]
    assert len(routing.commands()) == 1


def test_a_picked_guess_is_hurried_and_not_read_again(routing, faults):
    faults.stall()
    guessed, command = post_guess(routing)

    def release_once_the_kernel_has_given_up():
        try:
            wait_until(lambda: read_queue(routing.runner).stalled)
        finally:
            faults.release()

    with ThreadPoolExecutor(1) as drive:
        released = drive.submit(release_once_the_kernel_has_given_up)
        routing.run({1: [[routing.in_vram(1)[0], guessed]]})
        released.result()
    later_commands = [(later.kind, later.ticket) for later in routing.commands()[1:]]
    assert later_commands == [(Kind.HURRY, command.ticket)]
    assert uses(routing) == {"vram": 3, "disk": 1}


def test_a_dropped_guess_keeps_its_slot_and_its_ticket_until_its_read_ends(routing, faults):
    faults.stall()
    guessed, guess = post_guess(routing)
    faults.wait_until_stalled()
    slot_bytes = routing.runner.model.expert_layers[1].slot_bytes
    faults.stall(lambda call: 0 <= call.address - guess.target < slot_bytes)

    # The layer goes on without it, and even reads the same expert into another slot.
    routing.run({1: [routing.in_vram(1)[:2]]})
    assert [command.ticket for command in routing.commands(Kind.DROP)] == [guess.ticket]
    assert guessed in routing.only_on_disk(1)
    for _ in range(3):
        picks = {0: [routing.in_vram(0)[:2]], 1: [routing.only_on_disk(1)[:2]]}
        routing.run(picks, guesses={1: [routing.only_on_disk(1)[-1:]]})
    later_reads = routing.commands(Kind.READ_TO_RAM, Kind.GUESS_TO_RAM)[1:]
    assert N_EXPERT + guessed in [read.expert for read in later_reads]
    assert Kind.GUESS_TO_RAM in [read.kind for read in later_reads]
    assert guess.target not in [read.target for read in later_reads]
    assert guess.ticket not in [read.ticket for read in later_reads]

    # Afterwards its slot is empty, and so the first to be taken.
    faults.release()
    queue = read_queue(routing.runner)
    wait_until(lambda: all(queue.ended[read.ticket] for read in [guess, *later_reads]))
    routing.run({1: [routing.only_on_disk(1)[:2]]})
    assert guess.target in [read.target for read in routing.commands(Kind.READ_TO_RAM)]


def test_the_host_takes_the_cache_back_only_once_a_guess_has_ended(routing, faults):
    faults.stall()
    guessed, _ = post_guess(routing)
    faults.wait_until_stalled()
    with ThreadPoolExecutor(1) as host:
        taken_back = host.submit(routing.runner._experts.counts)
        assert wait([taken_back], timeout=0.2).not_done
        faults.release()
        taken_back.result()
    assert guessed in routing.only_on_disk(1)
