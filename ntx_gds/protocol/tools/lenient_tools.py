"""This module fits the schemas of tools that are not strict to what a grammar can enforce."""

import json
from dataclasses import replace
from functools import lru_cache

from ntx_gds.errors import NtxError
from ntx_gds.protocol.request import MAX_TOOLS, Function
from ntx_gds.protocol.tools.formats import ArgumentTags
from ntx_gds.protocol.tools.parameter_grammar import ParameterRules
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
        functions = [self._loosen_function(each, tools.format.tags) for each in tools.functions]
        return replace(tools, functions=functions)

    def _loosen_function(self, function: Function, tags: ArgumentTags | None) -> Function:
        if function.strict:
            return function
        text = json.dumps(arguments_of(function.parameters))
        return replace(function, parameters=self._loosen_cached(text, tags))

    def _loosen_schema(self, text: str, tags: ArgumentTags | None) -> Schema:
        for schema in looser_schemas(json.loads(text), self._can_enforce):
            if self._can_enforce(schema, tags):
                return schema
        return {"type": "object"}

    def _can_enforce(self, schema: Schema, tags: ArgumentTags | None = None) -> bool:
        yield_point()
        try:
            if tags is None:
                rules = {"start": json_rule(schema, lenient=True)}
            else:
                parameter_rules = ParameterRules(self._grammars, tags)
                arguments = parameter_rules.add_function(schema, lenient=True)
                rules = {"start": arguments} | parameter_rules.rules
            self._grammars.check_lark(lark_text(rules))
        except NtxError:
            return False
        return True
