"""Compiles a grammar in a process of its own, to see that compiling it is safe. As a script it needs no package.

llguidance has no limit on a chain of `$ref`, which overflows its stack, and takes quadratic time on some schemas.
"""

import resource
import signal
import subprocess
import sys
import threading
from contextlib import suppress

CPU_LIMIT_S = 2
_MEMORY_LIMIT_BYTES = 1 << 30
_STACK_BYTES = 1 << 20  # half of the least that glibc gives a thread by default


def survives(grammar: str) -> bool:
    """Blocks. A grammar that is merely wrong survives."""
    run = subprocess.run(
        [sys.executable, "-P", __file__],
        input=grammar.encode(),
        capture_output=True,
        start_new_session=True,
    )
    return run.returncode == 0


def _compile() -> None:
    from llguidance import LLMatcher

    grammar = LLMatcher.grammar_from_lark(sys.stdin.read())
    for kind, limit in ((resource.RLIMIT_AS, _MEMORY_LIMIT_BYTES), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError, OSError):  # the limit is already lower
            resource.setrlimit(kind, (limit, limit))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    signal.setitimer(signal.ITIMER_PROF, CPU_LIMIT_S)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=LLMatcher.validate_grammar, args=[grammar]).start()


if __name__ == "__main__":
    _compile()
