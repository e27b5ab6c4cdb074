"""This module builds the Starlette app with the server's routes."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.responder import CHAT_URL, COMPLETIONS_URL, ENDPOINTS
from ntx_gds.server.access import AccessGuard
from ntx_gds.server.completion import CompletionResponse
from ntx_gds.server.metrics import Metrics
from ntx_gds.server.response_writer import error_response
from ntx_gds.server.service import Service

_Handler = Callable[[Request], Awaitable[Response]]


def make_app(service: Service, guard: AccessGuard) -> Starlette:
    """Returns the app. Every route but /health is behind the guard."""

    def guarded(method: str, path: str, handler: _Handler) -> Route:
        async def check_and_handle(request: Request) -> Response:
            guard.check(request.method, request.headers)
            return await handler(request)

        return Route(path, check_and_handle, methods=[method])

    handlers = _Handlers(service)
    routes = [
        Route("/health", handlers.health, methods=["GET"]),
        *[guarded("POST", url, handlers.complete) for url in ENDPOINTS],
        guarded("GET", "/v1/models", handlers.list_models),
        guarded("GET", "/v1/models/{name:path}", handlers.get_model),
        guarded("GET", "/metrics", handlers.metrics),
    ]
    on_errors: dict[Any, Any] = {RequestError: _on_request_error, HTTPException: _on_unknown_route}
    app = Starlette(routes=routes, exception_handlers=on_errors)
    app.router.redirect_slashes = False
    return app


class _Handlers:
    """Holds the handlers. All are coroutines, since Starlette runs plain functions in threads."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._created = int(time.time())
        self._metrics = Metrics(
            get_snapshot=lambda: service.snapshot, is_ready=lambda: service.status == "ok"
        )

    async def complete(self, request: Request) -> Response:
        return CompletionResponse(request.scope["path"], self._service, self._metrics)

    async def list_models(self, request: Request) -> Response:
        model = await self._describe_model()
        return JSONResponse({"object": "list", "data": [model]})

    async def get_model(self, request: Request) -> Response:
        name = request.path_params["name"]
        model = await self._describe_model()
        if model["id"] != name:
            message = f"This server has no model {name!r:.100}. It has {model['id']!r}."
            raise RequestError(message, status=404, param="model", code="model_not_found")
        return JSONResponse(model)

    async def health(self, request: Request) -> Response:
        status = self._service.status
        body: dict[str, Any] = {"status": status}
        if status == "loading":
            stage = self._service.reporter.stage
            body["stage"] = stage.label
            body["progress"] = stage.fraction
        return JSONResponse(body, status_code=200 if status == "ok" else 503)

    async def metrics(self, request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self._metrics.registry), media_type=media_type)

    async def _describe_model(self) -> dict[str, Any]:
        responder = await self._service.responder()
        limit = responder.model.limit
        return {
            "id": responder.model.name,
            "object": "model",
            "created": self._created,
            "owned_by": "ntx-gds",
            "max_model_len": limit.context,  # Clients of vLLM read this.
            "meta": {"n_ctx": limit.context, "n_ctx_train": limit.trained},  # As llama-server has.
            "context_source": limit.source,
        }


async def _on_request_error(request: Request, error: RequestError) -> Response:
    return error_response(request.scope["path"], error)


async def _on_unknown_route(request: Request, error: HTTPException) -> Response:
    message = (
        f"There is no route {request.method} {request.scope['path']:.100}. "
        f"POST to {CHAT_URL} or {COMPLETIONS_URL}, or GET /v1/models, /health or /metrics."
    )
    response = error_response(
        request.scope["path"], RequestError(message, status=error.status_code)
    )
    response.headers.update(error.headers or {})
    return response
