"""This module turns the text of a past call's arguments into the dict that templates want."""

from ntx_gds.protocol.body import parse_json
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.request import Json


def read_arguments(text: str) -> Json:
    """Returns the arguments that a text holds. It never fails, whatever the model once wrote."""
    try:
        arguments = parse_json(text)
    except RequestError:
        return {}
    return arguments if isinstance(arguments, dict) else {}
