"""These schemas and tools are shared by the tests of grammars."""

from jsonschema import validate

from tests.support.chat_models import calls_of, tool


def closed(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SIZE = {"type": "integer", "minimum": 3, "maximum": 40}
PET = closed(
    name={"type": "string", "maxLength": 6},
    kind={"enum": ["猫", "dog", "<|im_end|>", "</tool_call>", "</think>"]},
    sizes={"type": "array", "items": {"$ref": "#/$defs/size"}, "minItems": 1, "maxItems": 3},
) | {"$defs": {"size": SIZE}}
CODE = closed(code={"$ref": "#/$defs/size"}) | {
    "$defs": {"size": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]$"}}
}
SCHEMAS = {"pet": PET, "code": CODE, "ping": closed()}
TOOLS = [tool("pet", PET), tool("code", CODE), tool("ping")]
STRICT = [tool(name, schema, strict=True) for name, schema in SCHEMAS.items()]


def valid_calls(choice):
    for name, arguments in calls_of(choice):
        validate(arguments, SCHEMAS[name])
    return [name for name, _ in calls_of(choice)]


def babbling(model, count=25, **body):
    """The answers that ended by themselves."""
    ended = [
        each
        for seed in range(count)
        if (each := model.babbles(seed, **body))["finish_reason"] != "length"
    ]
    assert len(ended) > count // 2
    return ended
