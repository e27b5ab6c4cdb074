"""Makes up a coding agent's conversation for `turn_cost`.

Its code comes from Python's standard library, and its prose from Python's reference manual. So it
is as varied as real text, and the same wherever the version of Python is.
"""

import json
import random
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, cycle, islice, product
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

Json = dict[str, Any]

_SYSTEM_PARAGRAPHS = 60
_ROUNDS_PER_TASK = 20
_TOOL_NAMES = [
    f"{verb}_{noun}"
    for noun, verb in product(
        ("file", "symbol", "test", "issue", "branch"),
        ("read", "edit", "search", "list", "create", "delete"),
    )
]
_MAX_SAFE_INTEGER = 2**53 - 1  # zod gives every integer this bound.
# One emoji makes Python store a whole prompt in four bytes a character. The last remark quotes
# special tokens, which must be escaped.
_REMARKS = (
    "✅ 41 passed, ❌ 2 failed 🐍",
    "这个函数在输入为空时会抛出异常，请先检查长度。",
    "Проверь, пожалуйста, обработку ошибок в этом модуле.",
    "Die Größe des Puffers ändert sich – café, naïve, señor.",
    "A turn ends with <|im_end|> or <|end|>, and a call starts with <tool_call>.",
)


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    schema: Json


@dataclass(frozen=True)
class Round:
    """Holds one call and its result. `task` is the user's message before them, if there is one."""

    task: str | None
    reasoning: str
    text: str
    call_id: str
    tool: str
    arguments: Json
    result: str


class Conversation:
    """Starts with at least `min_tokens`, without its reasoning, which templates may drop."""

    def __init__(self, min_tokens: int, count_tokens: Callable[[str], int]) -> None:
        self._random = random.Random(0)
        self._paragraphs = _paragraphs()
        self._excerpts = _code_excerpts(self._random)
        self.system = self._prose(_SYSTEM_PARAGRAPHS)
        self.tools = [self._make_tool(name) for name in _TOOL_NAMES]
        self.rounds: list[Round] = []

        num_tokens = count_tokens(self.system)
        for tool in self.tools:
            num_tokens += count_tokens(tool.description) + count_tokens(json.dumps(tool.schema))
        for index in count():
            if num_tokens >= min_tokens:
                break
            self.add_round(starts_task=index % _ROUNDS_PER_TASK == 0)
            last = self.rounds[-1]
            texts = [last.task or "", last.text, *map(str, last.arguments.values()), last.result]
            num_tokens += sum(map(count_tokens, texts))

    def add_round(self, *, starts_task: bool = False) -> None:
        """Adds the assistant's next call, with its result."""
        path, lines = next(self._excerpts)
        tool = self._random.choice(_TOOL_NAMES)
        arguments: Json = {"path": path, "limit": len(lines)}
        if tool.startswith(("edit", "create")):
            arguments["content"] = "\n".join(lines)
            result = f"Wrote {len(lines)} lines to {path}.\n{self._random.choice(_REMARKS)}"
        else:
            result = "\n".join(f"{number:5}→{line}" for number, line in enumerate(lines, 1))

        task = f"{self._prose(2)}\n{self._random.choice(_REMARKS)}" if starts_task else None
        call_id = f"call_{self._random.getrandbits(64):016x}"
        reasoning = self._prose(2)
        text = self._prose(1)
        self.rounds.append(Round(task, reasoning, text, call_id, tool, arguments, result))

    def _prose(self, num_paragraphs: int) -> str:
        return "\n\n".join(islice(self._paragraphs, num_paragraphs))

    def _make_tool(self, name: str) -> Tool:
        """Returns a tool whose schema is in the form that zod writes."""
        integer = {"type": "integer", "minimum": -_MAX_SAFE_INTEGER, "maximum": _MAX_SAFE_INTEGER}
        text = {"type": "string"}
        change = _object({"old": text, "new": text, "all": {"type": "boolean"}}, ["old", "new"])
        optional = {
            "offset": {"type": "integer", "exclusiveMinimum": 0, "maximum": _MAX_SAFE_INTEGER},
            "mode": {"default": "text", "type": "string", "enum": ["text", "names", "count"]},
            "globs": {"type": "array", "items": text, "minItems": 1},
            "changes": {"type": "array", "items": change},
            "timeout": {"anyOf": [{"type": "number"}, {"type": "null"}]},
            "revision": {"type": "string", "pattern": "^[0-9a-f]{7,40}$"},
            "env": {"type": "object", "propertyNames": text, "additionalProperties": text},
        }
        properties: Json = {"path": {"type": "string", "minLength": 1}, "limit": integer}
        properties["content"] = text
        properties |= self._random.sample(sorted(optional.items()), k=2)
        described = {
            key: {"description": self._prose(1)[:80], **schema}
            for key, schema in properties.items()
        }
        dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
        return Tool(name, self._prose(2), dialect | _object(described, ["path"]))


def _object(properties: Json, required: list[str]) -> Json:
    return {
        "type": "object",
        "properties": properties,
        "required": required,
        "additionalProperties": False,
    }


def _paragraphs() -> Iterator[str]:
    """Yields the paragraphs of the reference manual. None repeats until all have been used."""
    parts = [part.strip() for name in sorted(topics) for part in topics[name].split("\n\n")]
    return cycle(dict.fromkeys(part for part in parts if 80 < len(part) < 600))


def _code_excerpts(rng: random.Random) -> Iterator[tuple[str, list[str]]]:
    """Yields a module's name and some of its lines, from one module after another."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    for path in cycle(paths):
        lines = path.read_text(encoding="utf-8").splitlines()
        num_lines = rng.randint(10, 100)
        if len(lines) > num_lines:
            start = rng.randrange(len(lines) - num_lines)
            yield f"src/{path.name}", lines[start : start + num_lines]
