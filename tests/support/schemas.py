"""These schemas and tools are shared by the tests of grammars."""

from jsonschema import validate

from tests.support.chat_models import calls_of, tool


def closed_object(**properties):
    """Returns the schema of an object that has exactly these properties."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


SIZE = {"type": "integer", "minimum": 3, "maximum": 40}
# PET and CODE define `size` differently, so a reference must resolve within its own tool.
PET = closed_object(
    name={"type": "string", "maxLength": 6},
    kind={"enum": ["猫", "dog", "<|im_end|>", "</tool_call>", "</think>"]},
    sizes={"type": "array", "items": {"$ref": "#/$defs/size"}, "minItems": 1, "maxItems": 3},
)
PET["$defs"] = {"size": SIZE}
CODE = closed_object(code={"$ref": "#/$defs/size"})
CODE["$defs"] = {"size": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]$"}}
SCHEMAS = {"pet": PET, "code": CODE, "ping": closed_object()}
TOOLS = [tool("pet", PET), tool("code", CODE), tool("ping")]
STRICT = [tool(name, schema, strict=True) for name, schema in SCHEMAS.items()]


def valid_calls(choice):
    """Checks each call's arguments against its schema. Returns the names that were called."""
    names = []
    for name, arguments in calls_of(choice):
        validate(arguments, SCHEMAS[name])
        names.append(name)
    return names


def random_answers(model, count=25, **body):
    """Returns a choice from random logits for each of `count` seeds. All must end by themselves."""
    choices = [model.answer_randomly(seed, **body) for seed in range(count)]
    for choice in choices:
        assert choice["finish_reason"] != "length", choice
    return choices
