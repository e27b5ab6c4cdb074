"""Loads the CPUs with ordinary processes, which stand for a user's other programs."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

# The loop ends once its input does. So it cannot outlive the benchmark, even if that is killed.
_BUSY_LOOP = """
import select, sys
print(flush=True)
while not select.select([sys.stdin], [], [], 0)[0]:
    sum(range(1_000_000))
"""


@contextmanager
def busy_processes(count: int, prefix: list[str]) -> Iterator[list[int]]:
    """Runs `count` processes that never sleep, and yields their ids once all of them have started.

    `prefix` goes before each command. They have the usual priority, and are gone when the block
    ends.
    """
    command = [*prefix, sys.executable, "-I", "-S", "-c", _BUSY_LOOP]
    with ExitStack() as cleanup:
        processes = []
        for _ in range(count):
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0
            )
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            processes.append(process)
        for process in processes:
            assert process.stdout
            if not process.stdout.readline():
                raise OSError(f"a busy process ended with {process.wait()} as it started")
        yield [process.pid for process in processes]
