"""These pydantic models validate what chat and completion requests share."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ntx_gds.protocol.request import MAX_CHOICES, AnswerOptions
from ntx_gds.protocol.validation.fields import Fields, JsonSchema
from ntx_gds.protocol.validation.sampling_fields import SamplingFields


class StreamOptions(Fields):
    """Holds `stream_options`."""

    include_usage: bool = False


class NamedSchema(Fields):
    """Holds `response_format.json_schema`, of which only the schema matters."""

    definition: JsonSchema = Field({"type": "object"}, alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _check_schema_is_not_misplaced(cls, given: Any) -> Any:
        """The schema is optional, but one that stands in this object's place must not be lost."""
        has_no_schema = isinstance(given, dict) and "schema" not in given
        if has_no_schema and given.keys() - {"name", "description", "strict"}:
            raise ValueError('the schema must be inside it, as {"name": ..., "schema": ...}')
        return given


class ResponseFormat(Fields):
    """Holds `response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    # llama.cpp's clients put the schema here, beside `type`.
    beside: JsonSchema | None = Field(None, alias="schema")

    @model_validator(mode="after")
    def _check_has_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None and self.beside is None:
            raise ValueError('the type json_schema needs "json_schema": {"schema": ...}')
        return self

    def answer_schema(self) -> dict[str, Any] | None:
        """Returns the JSON schema that the answer must follow, or None for free text."""
        if self.type == "text":
            return None
        if self.json_schema:
            return self.json_schema.definition
        if self.beside is not None:
            return self.beside
        return {"type": "object"}


class ChoicesBody(SamplingFields):
    """Holds the fields that chat and completion requests share."""

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None

    def answer_options(self) -> AnswerOptions:
        options = replace(super().answer_options(), n=self.n)
        if self.response_format and self.response_format.type != "text":
            return replace(options, json_schema=self.response_format.answer_schema())
        return options
