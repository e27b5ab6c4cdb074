"""This module fits the schemas of tools that are not strict to what a grammar can enforce."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from ntx_gds.errors import NtxError
from ntx_gds.protocol.request import MAX_TOOLS, Function
from ntx_gds.protocol.tools.formats import ToolCallFormat
from ntx_gds.protocol.tools.parameter_grammar import make_argument_rules
from ntx_gds.protocol.tools.tool_choice import ToolConfig
from ntx_gds.sampling.grammar import GrammarCompiler, json_rule, lark_text
from ntx_gds.sampling.schemas.keywords import Schema
from ntx_gds.sampling.schemas.loosening import looser_schemas
from ntx_gds.sampling.schemas.wrappers import arguments_of
from ntx_gds.yield_points import yield_point

_MAX_CACHED_SCHEMAS = 2 * MAX_TOOLS


class LenientTools:
    """Loosens tools for one tokenizer, and caches the results. Threads may share one.

    Only the grammar and the parser get the looser schemas. The model sees the client's.
    """

    def __init__(self, grammars: GrammarCompiler) -> None:
        self._grammars = grammars
        self._loosen_cached = lru_cache(_MAX_CACHED_SCHEMAS)(self._loosen_schema)

    def loosen(self, tools: ToolConfig) -> ToolConfig:
        """Returns the tools with schemas that can be enforced. Blocks while it tries new ones."""
        if not tools.constrained:
            return tools
        functions = [self._loosen_function(each, tools.format) for each in tools.functions]
        return replace(tools, functions=functions)

    def _loosen_function(self, function: Function, tool_format: ToolCallFormat) -> Function:
        if function.strict:
            return function
        text = json.dumps(arguments_of(function.parameters))
        return replace(function, parameters=self._loosen_cached(text, tool_format))

    def _loosen_schema(self, text: str, tool_format: ToolCallFormat) -> Schema:
        for schema in looser_schemas(json.loads(text), self._can_enforce_value):
            if self._can_enforce_arguments(schema, tool_format):
                return schema
        return {"type": "object"}

    def _can_enforce_value(self, schema: Schema) -> bool:
        return self._compiles(lambda: {"start": json_rule(schema, lenient=True)})

    def _can_enforce_arguments(self, schema: Schema, tool_format: ToolCallFormat) -> bool:
        def write_rules() -> dict[str, str]:
            argument_rules = make_argument_rules(self._grammars, tool_format)
            start = argument_rules.add_function(schema, lenient=True)
            return {"start": start} | argument_rules.rules

        return self._compiles(write_rules)

    def _compiles(self, write_rules: Callable[[], dict[str, str]]) -> bool:
        yield_point()
        try:
            self._grammars.check_lark(lark_text(write_rules()))
        except NtxError:
            return False
        return True
