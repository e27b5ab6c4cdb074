"""The process that renders one chat template. Run as a script, it imports nothing from the package.

Jinja's sandbox keeps a template away from Python's internals, but not from using up time and memory: one call of
`'a'.ljust(n)` or `9 ** n` is beyond any check made from Python. So the kernel enforces those limits, on this process.

The first line on stdin is the template. Each further line holds its variables, and gets one line in reply:
`{"text": ...}`, `{"refused": ...}` from `raise_exception`, or `{"failed": ...}`.
"""

import json
import resource
import signal
import sys
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import IO, TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from jinja2 import Template

CPU_LIMIT_S = 3
MEMORY_LIMIT_BYTES = 1 << 30
_OWN_TEXT_CHARS = 1 << 20  # what a template may write beyond copies of the messages
_COPIES = 4
_MESSAGE_CHARS = 300


class _Refusal(Exception):
    pass


def send(pipe: IO[bytes], value: Any) -> None:
    # Not as \u escapes, which would join neighbouring surrogates into one character.
    pipe.write(json.dumps(value, ensure_ascii=False).encode("utf-8", "surrogatepass") + b"\n")
    pipe.flush()


def parse(line: bytes) -> Any:
    return json.loads(line.decode("utf-8", "surrogatepass"))


def _raise_exception(message: object) -> NoReturn:
    raise _Refusal(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which is not what models were trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@cache
def _compile(source: str) -> "Template":
    # Imported here because the parent imports this module too, and has no use for Jinja.
    from jinja2 import ext, nodes, parser, sandbox

    class GenerationTag(ext.Extension):
        """Marks the assistant's text for training. Here it only renders its body."""

        tags = {"generation"}

        def parse(self, parser: parser.Parser) -> nodes.Node:
            line = next(parser.stream).lineno
            return nodes.Scope(
                parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line
            )

    # Not the immutable one, as some of Kimi's templates append to lists. Each call has its own copy of the variables.
    environment = sandbox.SandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    return environment.from_string(source)


def _render(source: str, request: bytes) -> dict[str, str]:
    most_chars = _OWN_TEXT_CHARS + _COPIES * len(request)
    try:
        text = _compile(source).render(parse(request))
    except _Refusal as refusal:
        return {"refused": str(refusal)[:_MESSAGE_CHARS]}
    except MemoryError:
        return {"failed": f"it needs more than {MEMORY_LIMIT_BYTES >> 30} GiB of memory"}
    except RecursionError:
        return {"failed": "it nests or recurses too deeply"}
    except Exception as error:
        line = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
        return {
            "failed": f"{type(error).__name__}{line}: {str(error)[:_MESSAGE_CHARS].rstrip('.')}"
        }
    if len(text) > most_chars:
        return {
            "failed": f"it wrote {len(text):,} characters, and the limit for these messages is {most_chars:,}"
        }
    return {"text": text}


def _serve() -> None:
    with suppress(ValueError, OSError):  # the limit is already lower
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # which ends the process, even inside a C loop
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    source = parse(sys.stdin.buffer.readline())
    for request in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, CPU_LIMIT_S)
        send(sys.stdout.buffer, _render(source, request))


if __name__ == "__main__":
    _serve()
