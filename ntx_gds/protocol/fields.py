"""The base of every object in a request, and the wording of its faults."""

from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ntx_gds.protocol.errors import RequestError

_Item = TypeVar("_Item")
Items = Annotated[
    list[_Item], Field(fail_fast=True)
]  # or a million bad items make a million errors


class Fields(BaseModel):
    """A null is as good as a field left out. Unknown fields are ignored."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("it must be a JSON object")
        return {key: value for key, value in given.items() if value is not None}

    @classmethod
    def parse(cls, body: object) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            raise _explain(error) from None


def _explain(error: ValidationError) -> RequestError:
    fault = error.errors(include_url=False, include_input=False)[0]
    steps = (
        f"[{step}]" if isinstance(step, int) else f".{step[:64]}"
        for step in fault["loc"]
        if step != "[key]"
    )
    param = "".join(steps).lstrip(".") or None
    if fault["type"] == "missing":
        return RequestError(
            f"{param} is missing. Add it.", param=param, code="missing_required_parameter"
        )
    cause = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    cause = cause.replace(" after validation", "").replace("valid dictionary", "JSON object")
    return RequestError(
        f"{param or 'The request'} is invalid: {cause[0].lower()}{cause[1:]}.", param=param
    )
