"""The sandbox compiles a grammar in a process of its own, to see that compiling it is safe.

llguidance has no limit on a chain of `$ref`, which can overflow its stack, and it takes quadratic
time on some schemas. That process runs this file as a script, so it imports nothing of ours.
"""

import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress

CPU_LIMIT_S = 2
_MEMORY_LIMIT_BYTES = 1 << 30
_STACK_BYTES = 1 << 20  # This is half of the least that glibc gives a thread by default.


def is_safe_to_compile(grammar: str) -> bool:
    """Tells whether compiling stays within the limits. Blocks. A merely wrong grammar is safe."""
    process = subprocess.run(
        [sys.executable, "-P", __file__],
        input=grammar.encode(),
        capture_output=True,
        start_new_session=True,
    )
    return process.returncode == 0


def _compile_stdin() -> None:
    """Compiles the grammar on stdin. The process dies if that exceeds any limit."""
    from llguidance import LLMatcher

    grammar = LLMatcher.grammar_from_lark(sys.stdin.read())
    _lower_limit(resource.RLIMIT_AS, _MEMORY_LIMIT_BYTES)
    _lower_limit(resource.RLIMIT_CORE, 0)

    # The timer's signal must kill the process, even if the parent ignores or blocks that signal.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.setitimer(signal.ITIMER_PROF, CPU_LIMIT_S)

    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=LLMatcher.validate_grammar, args=[grammar]).start()


def _lower_limit(resource_id: int, limit: int) -> None:
    with suppress(ValueError, OSError):  # It fails if the limit is already lower.
        resource.setrlimit(resource_id, (limit, limit))


if __name__ == "__main__":
    _compile_stdin()
