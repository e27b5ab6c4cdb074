"""An endpoint is the adapter for one route."""

from abc import ABC, abstractmethod

from ntx_gds.protocol.defaults import RequestDefaults
from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.request import Json
from ntx_gds.protocol.response import ResponseBuilder
from ntx_gds.protocol.served_model import ServedModel


class Endpoint(ABC):
    """Turns the bodies that one route gets into response builders. Threads may share one."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model

    @abstractmethod
    def accept(self, body: object, defaults: RequestDefaults) -> ResponseBuilder:
        """Validates a sanitized body, or raises a RequestError.

        It blocks while it renders the prompt, tokenizes it and compiles any grammar.
        """

    @staticmethod
    def error_body(error: RequestError) -> Json:
        """Returns the body of an error, in the shape of this route's API."""
        return error.body()
