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
from ntx_gds.protocol.formatting.sse import encode_json
from ntx_gds.protocol.request import Json
from ntx_gds.protocol.responder import ENDPOINTS
from ntx_gds.protocol.responses.stored import delete_response, get_response
from ntx_gds.server.access import AccessGuard
from ntx_gds.server.completion import CompletionResponse
from ntx_gds.server.metrics import Metrics
from ntx_gds.server.model_info import describe_model, describe_server
from ntx_gds.server.response_writer import error_response
from ntx_gds.server.service import Service

_Handler = Callable[[Request], Awaitable[Response]]

_EMBEDDING_PATHS = ("/embeddings", "/embedding", "/rerank", "/reranking")


def make_app(service: Service, guard: AccessGuard) -> Starlette:
    """Returns the app. Each route works with and without `/v1`. All but /health are guarded."""

    def guarded(method: str, path: str, handler: _Handler) -> list[Route]:
        async def check_and_handle(request: Request) -> Response:
            guard.check(request.method, request.headers)
            return await handler(request)

        return _routes(method, path, check_and_handle)

    handlers = _Handlers(service)
    routes = _routes("GET", "/health", handlers.health)
    for url in ENDPOINTS:
        routes += guarded("POST", url, handlers.complete)
    routes += guarded("GET", "/responses/{id}", handlers.stored_response)
    routes += guarded("DELETE", "/responses/{id}", handlers.stored_response)
    routes += guarded("GET", "/models", handlers.list_models)
    routes += guarded("GET", "/models/{name:path}", handlers.get_model)
    routes += guarded("GET", "/props", handlers.props)
    routes += guarded("GET", "/metrics", handlers.metrics)
    for path in _EMBEDDING_PATHS:
        routes += guarded("POST", path, _refuse_embeddings)

    on_errors: dict[Any, Any] = {RequestError: _on_request_error, HTTPException: _on_unknown_route}
    app = Starlette(routes=routes, exception_handlers=on_errors)
    app.router.redirect_slashes = False
    return app


def _routes(method: str, path: str, handler: _Handler) -> list[Route]:
    bare_path = path.removeprefix("/v1")
    return [Route(prefix + bare_path, handler, methods=[method]) for prefix in ("/v1", "")]


def _endpoint_url(request: Request) -> str:
    """Returns a request's path as `ENDPOINTS` spells it, or as it came if it is not there."""
    path: str = request.scope["path"]
    bare_path = path.removeprefix("/v1")
    return next((url for url in (f"/v1{bare_path}", bare_path) if url in ENDPOINTS), path)


class _Handlers:
    """Holds the handlers. All are coroutines, since Starlette runs plain functions in threads."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._created = int(time.time())
        self._metrics = Metrics(
            get_snapshot=lambda: service.snapshot, is_ready=lambda: service.status == "ok"
        )

    async def complete(self, request: Request) -> Response:
        return CompletionResponse(_endpoint_url(request), self._service, self._metrics)

    async def stored_response(self, request: Request) -> Response:
        responder = await self._service.responder()
        act = delete_response if request.method == "DELETE" else get_response
        body = act(responder.model.response_store, request.path_params["id"])
        return Response(encode_json(body), media_type="application/json")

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

    async def props(self, request: Request) -> Response:
        responder = await self._service.responder()
        service = self._service
        props = describe_server(
            responder.model, service.workload.max_seqs, service.request_defaults
        )
        return Response(encode_json(props), media_type="application/json")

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

    async def _describe_model(self) -> Json:
        responder = await self._service.responder()
        return describe_model(responder.model, self._created)


async def _refuse_embeddings(request: Request) -> Response:
    raise RequestError(
        "ntx-gds only generates text, and has no embeddings or reranking. "
        "Point this feature of your client at another server.",
        code="unsupported_route",
    )


async def _on_request_error(request: Request, error: RequestError) -> Response:
    return error_response(_endpoint_url(request), error)


async def _on_unknown_route(request: Request, error: HTTPException) -> Response:
    message = (
        f"There is no route {request.method} {request.scope['path']:.100}. "
        f"POST to {', '.join(ENDPOINTS)}, or GET /v1/models, /props, /health or /metrics."
    )
    response = await _on_request_error(request, RequestError(message, status=error.status_code))
    response.headers.update(error.headers or {})
    return response
