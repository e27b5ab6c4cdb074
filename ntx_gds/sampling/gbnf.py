"""This module rewrites a GBNF grammar, which is llama.cpp's format, in llguidance's Lark syntax.

llguidance parses the GBNF, but its own conversion does not keep the language. It turns rules into
lexemes, and its lexer is greedy and never backtracks. So in `root ::= word "s"`, with
`word ::= [a-z]+`, the word would swallow every `s`, and the text could never end.

Two kinds of lexeme are safe from that. A grammar without recursion becomes a single one, which is
also the fastest. In any other grammar, each character is a lexeme of its own.
"""

import re
from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from llguidance import gbnf_to_lark as gbnf

from ntx_gds.errors import NtxError
from ntx_gds.sizes import KIB

MAX_GRAMMAR_CHARS = 256 * KIB

_ROOT = "root"
_UNICODE_ESCAPE = re.compile(r"\\\\|\\u([0-9a-fA-F]{4})|\\U([0-9a-fA-F]{8})")
_CHARACTER = r"(?:\\x..|\\.|.)"
_CHARACTERS = re.compile(_CHARACTER, re.DOTALL)
_RANGES = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPED_LETTERS = {r"\n": "\n", r"\r": "\r", r"\t": "\t"}
_LAST_BYTE = 0xFF


def gbnf_rules(grammar: str) -> dict[str, str]:
    """Returns a grammar's Lark rules, by name. The rule `value` matches what `root` does."""
    if len(grammar) > MAX_GRAMMAR_CHARS:
        raise NtxError(
            f"The grammar has {len(grammar):,} characters, and the limit is "
            f"{MAX_GRAMMAR_CHARS:,}. Make it smaller."
        )
    try:
        rules = gbnf.GrammarParser().parse(_UNICODE_ESCAPE.sub(_respell_escape, grammar))
        return _LarkWriter(rules).write_rules()
    except (gbnf.GbnfToLarkError, IndexError, ValueError, OverflowError) as error:
        raise NtxError(f"The grammar is not valid GBNF: {error!s:.200}. Correct it.") from None
    except RecursionError:
        raise NtxError("The grammar nests its parentheses too deeply. Flatten it.") from None


def _respell_escape(match: re.Match[str]) -> str:
    """Replaces a Unicode escape, since the parser strips its zeros and so loses where it ends."""
    digits = match[1] or match[2]
    if not digits:
        return match[0]
    code = int(digits, 16)
    return f"\\x{code:02x}" if code <= _LAST_BYTE else chr(code)


class _LarkWriter:
    """Writes the rules that `root` reaches. Lark takes a name in capitals for part of a lexeme."""

    def __init__(self, rules: Mapping[str, gbnf.RuleNode]) -> None:
        self._rules = rules
        references = _references_from_root(rules)
        prefix = "gbnf" if _is_recursive(references) else "GBNF"
        self._names = {name: f"{prefix}_{index}" for index, name in enumerate(references)}

    def write_rules(self) -> dict[str, str]:
        lark_rules = {"value": self._names[_ROOT]}
        for name, lark_name in self._names.items():
            lark_rules[lark_name] = self._write(self._rules[name].alternatives)
        return lark_rules

    def _write(self, node: gbnf.ASTNode) -> str:
        if isinstance(node, gbnf.RuleRefNode):
            return self._names[node.name]
        if isinstance(node, gbnf.LiteralNode):
            characters = _CHARACTERS.findall(node.value)
            return _group([f"/{_regex_character(text)}/" for text in characters])
        if isinstance(node, gbnf.RegexNode):
            return "/(?s:.)/" if node.rx == "." else _character_class(node.rx)
        if isinstance(node, gbnf.RepetitionNode):
            maximum = "" if node.max_times is None else node.max_times
            return f"({self._write(node.node)}{{{node.min_times},{maximum}}})"
        parts = [self._write(child) for child in node.children()]
        return _group(parts, " | " if isinstance(node, gbnf.AlternativeNode) else " ")


def _references_from_root(rules: Mapping[str, gbnf.RuleNode]) -> dict[str, list[str]]:
    """Maps each rule that `root` reaches to the rules that it names."""
    references: dict[str, list[str]] = {}
    unvisited = [_ROOT]
    while unvisited:
        name = unvisited.pop()
        if name not in rules:
            raise ValueError(f"the rule {name} is not defined")
        if name not in references:
            references[name] = list(_named_rules(rules[name]))
            unvisited += references[name]
    return references


def _named_rules(node: gbnf.ASTNode) -> Iterator[str]:
    if isinstance(node, gbnf.RuleRefNode):
        yield node.name
    for child in node.children():
        yield from _named_rules(child)


def _is_recursive(references: Mapping[str, list[str]]) -> bool:
    try:
        TopologicalSorter(references).prepare()
    except CycleError:
        return True
    return False


def _group(parts: list[str], separator: str = " ") -> str:
    if len(parts) == 1:
        return parts[0]
    return f"({separator.join(parts)})" if parts else '""'


def _character_class(text: str) -> str:
    """Rewrites a class such as `[^a-z]`, in which `&&` or `--` must not become an operator."""
    is_negated = text.startswith("[^")
    ranges = ""
    for first, last in _RANGES.findall(text[2:-1] if is_negated else text[1:-1]):
        ranges += _regex_character(first)
        if last:
            ranges += f"-{_regex_character(last)}"
    return f"/[^{ranges}]/" if is_negated else f"/[{ranges}]/"


def _regex_character(text: str) -> str:
    """Takes one character as GBNF spells it. Returns it as a regular expression spells it."""
    if text.startswith("\\x"):
        character = chr(int(text[2:], 16))
    else:
        character = _ESCAPED_LETTERS.get(text, text[-1])
    if character.isascii() and character.isalnum():
        return character
    return f"\\x{{{ord(character):x}}}"
