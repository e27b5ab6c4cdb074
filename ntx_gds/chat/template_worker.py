"""This worker process renders a chat template. It is a script, and imports nothing of ntx_gds.

Jinja's sandbox keeps a template away from Python's internals, but not from using up time and
memory: a single `'a'.ljust(n)` or `9 ** n` is beyond any check made from Python. So the operating
system enforces those limits, on this process.

The first line on stdin is the template. Each further line holds its variables, and gets one line in
reply: `{"text": ...}`, `{"refused": ...}` from `raise_exception`, or `{"failed": ...}`.
"""

import json
import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from jinja2 import Template

CPU_LIMIT_S = 3  # for each request
MEMORY_LIMIT_BYTES = 1 << 30

# The output may be as long as a few copies of the request, plus the template's own text.
_MAX_REQUEST_COPIES = 4
_MAX_OWN_CHARS = 1 << 20
_MAX_ERROR_CHARS = 300
_DICT_ATTRIBUTES = frozenset(dir(dict))


class _Refusal(Exception):
    """The template has called `raise_exception`."""


def encode_line(value: Any) -> bytes:
    """Encodes a value as a line of JSON. Lone surrogates survive the trip."""
    # ASCII escapes would not do: the decoder joins neighbouring surrogates into one character.
    text = json.dumps(value, ensure_ascii=False)
    return text.encode("utf-8", "surrogatepass") + b"\n"


def decode_line(line: bytes) -> Any:
    """Returns the value that `encode_line` encoded."""
    return json.loads(line.decode("utf-8", "surrogatepass"))


def _raise_exception(message: object) -> NoReturn:
    raise _Refusal(message)


def _strftime_now(format: str) -> str:
    return datetime.now().strftime(format)


def _listed(value: Any) -> list[Any]:
    """Lets `tojson` take the result of `map` or `select`, as it does in llama.cpp."""
    if not isinstance(value, Iterator):
        raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
    return list(value)


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Writes JSON as models saw it in training. Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(
        value,
        ensure_ascii=ensure_ascii,
        indent=indent,
        separators=separators,
        sort_keys=sort_keys,
        default=_listed,
    )


def _add(left: Any, right: Any) -> Any:
    """Adds as Jinja does, except that any value may be joined to a string.

    Templates join a description that may be missing, or a default that may be a number.
    """
    if isinstance(left, str) == isinstance(right, str):
        return left + right
    return _as_text(left) + _as_text(right)


def _as_text(value: Any) -> str:
    if isinstance(value, dict | list | int | float | None):
        return _tojson(value)
    return str(value)  # An undefined value gives the empty string.


@cache
def _compile(source: str) -> "Template":
    """Compiles the template, with the tags, filters and functions that transformers offers."""
    # The parent process imports this module too, and has no use for Jinja.
    from jinja2 import ext, nodes, parser, sandbox

    class GenerationTag(ext.Extension):
        """Renders the body of `{% generation %}`, which marks the assistant's text for training."""

        tags = {"generation"}

        def parse(self, parser: parser.Parser) -> nodes.Node:
            tag = next(parser.stream)
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            return nodes.Scope(body, lineno=tag.lineno)

    class Sandbox(sandbox.SandboxedEnvironment):
        """Reads `message.role` as an item at once. Jinja would first fail to find an attribute."""

        def getattr(self, obj: Any, attribute: str) -> Any:
            if type(obj) is not dict or attribute in _DICT_ATTRIBUTES:
                return super().getattr(obj, attribute)
            if attribute in obj:
                return obj[attribute]
            return self.undefined(obj=obj, name=attribute)

    # The immutable sandbox would break some of Kimi's templates, which append to lists.
    # Mutation does no harm, as each request has its own copy of the variables.
    environment = Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, ext.loopcontrols]
    )
    environment.intercepted_binops = frozenset({"+"})
    environment.binop_table["+"] = _add
    environment.filters["tojson"] = _tojson
    environment.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    return environment.from_string(source)


def _render(source: str, request: bytes) -> dict[str, str]:
    """Renders the template with the variables in a request line. Returns the reply."""
    try:
        text = _compile(source).render(decode_line(request))
    except _Refusal as refusal:
        return {"refused": str(refusal)[:_MAX_ERROR_CHARS]}
    except MemoryError:
        return {"failed": f"it needs more than {MEMORY_LIMIT_BYTES >> 30} GiB of memory"}
    except RecursionError:
        return {"failed": "it nests or recurses too deeply"}
    except Exception as error:
        location = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
        message = str(error)[:_MAX_ERROR_CHARS].rstrip(".")
        return {"failed": f"{type(error).__name__}{location}: {message}"}

    max_chars = _MAX_OWN_CHARS + _MAX_REQUEST_COPIES * len(request)
    if len(text) > max_chars:
        problem = (
            f"it wrote {len(text):,} characters, and the limit for these messages is {max_chars:,}"
        )
        return {"failed": problem}
    return {"text": text}


def _serve() -> None:
    with suppress(ValueError, OSError):  # This fails if the limit is already lower.
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    # The default action for the timer's signal ends the process, even inside a C loop.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])

    source = decode_line(sys.stdin.buffer.readline())
    for request in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, CPU_LIMIT_S)
        sys.stdout.buffer.write(encode_line(_render(source, request)))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
