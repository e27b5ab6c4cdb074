"""This module holds the pydantic base of every object in a request, and words its errors."""

import re
import threading
from collections.abc import Iterable
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.request import MAX_TOP_LOGPROBS

_MAX_KEY_CHARS = 64  # An error message quotes no more than this of a client's key.
_BUILD_LOCK = threading.RLock()


def must_match(pattern: str, message: str) -> AfterValidator:
    """Returns a validator that refuses, with `message`, a string that does not match in full."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(message)
        return text

    return AfterValidator(check)


def _true_to_empty(schema: Any) -> Any:
    """Turns the schema `true` into `{}`, which allows any value too."""
    return {} if schema is True else schema


_Item = TypeVar("_Item")
# This list stops at its first bad item. Otherwise a million bad items make a million errors.
Items = Annotated[list[_Item], Field(fail_fast=True)]
Count = Annotated[int, Field(ge=1)]
NumTopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
JsonSchema = Annotated[dict[str, Any], BeforeValidator(_true_to_empty)]
FunctionName = Annotated[
    str,
    must_match(
        "[A-Za-z0-9_.:/-]{1,128}", "it must be 1 to 128 letters, digits or any of _ . : / -"
    ),
]


class Fields(BaseModel):
    """Validates a JSON object strictly. A null counts as absent, and unknown fields are ignored."""

    # A model's validator is built at its first use, so an API that nobody calls delays no start.
    model_config = ConfigDict(strict=True, defer_build=True)

    @classmethod
    def model_rebuild(cls, **options: Any) -> bool | None:
        """Builds the validator. Pydantic calls this, and its older releases take no lock."""
        with _BUILD_LOCK:
            return super().model_rebuild(**options)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("it must be a JSON object")
        return {key: value for key, value in given.items() if value is not None}

    @classmethod
    def parse(cls, body: object) -> Self:
        """Validates a request's body. Raises a RequestError that names the first bad field."""
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            raise _to_request_error(error) from None


def _to_request_error(error: ValidationError) -> RequestError:
    first_error = error.errors(include_url=False, include_input=False)[0]
    param = _field_path(first_error["loc"])
    if first_error["type"] == "missing":
        message = f"{param} is missing. Add it."
        return RequestError(message, param=param, code="missing_required_parameter")

    cause = first_error["msg"].removeprefix("Value error, ")
    cause = cause.replace("Input should", "it should")
    cause = cause.replace(" after validation", "")
    cause = cause.replace("valid dictionary", "JSON object")
    cause = cause[0].lower() + cause[1:]
    subject = param or "The request"
    return RequestError(f"{subject} is invalid: {cause}.", param=param)


def _field_path(location: Iterable[int | str]) -> str | None:
    """Writes a pydantic location as a path such as `messages[0].role`. The root gives None."""
    path = ""
    for step in location:
        if isinstance(step, int):
            path += f"[{step}]"
        elif step != "[key]":  # Pydantic adds this step when a dict's key is at fault.
            path += f".{step[:_MAX_KEY_CHARS]}"
    return path.lstrip(".") or None
