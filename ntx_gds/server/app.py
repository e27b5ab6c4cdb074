"""The routes."""

import time
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException

from ntx_gds.protocol.errors import RequestError
from ntx_gds.protocol.openai.responder import CHAT_URL, COMPLETIONS_URL
from ntx_gds.server.access import Access
from ntx_gds.server.completion import Completion
from ntx_gds.server.metrics import Metrics
from ntx_gds.server.reply import error_response
from ntx_gds.server.service import Service

_COMPLETIONS = (CHAT_URL, COMPLETIONS_URL)


class _Routes:
    """All are coroutines, since FastAPI would run plain functions in other threads."""

    def __init__(self, service: Service, access: Access) -> None:
        self._service, self._access, self._created = service, access, int(time.time())
        self._metrics = Metrics(lambda: service.reading, lambda: service.status == "ok")

    async def check_access(self, request: Request) -> None:
        self._access.check(request.method, request.headers)

    async def complete(self, request: Request) -> Response:
        return Completion(request.scope["path"], self._service, self._metrics)

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": [await self._model()]})

    async def model(self, name: str) -> Response:
        if (model := await self._model())["id"] != name:
            message = f"This server has no model {name!r:.100}. It has {model['id']!r}."
            raise RequestError(message, status=404, param="model", code="model_not_found")
        return JSONResponse(model)

    async def health(self) -> Response:
        status, stage = self._service.status, self._service.reporter.stage
        loading = {"stage": stage.label, "progress": stage.fraction} if status == "loading" else {}
        return JSONResponse({"status": status, **loading}, 200 if status == "ok" else 503)

    async def metrics(self, request: Request) -> Response:
        encode, kind = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(self._metrics.registry), media_type=kind)

    async def _model(self) -> dict[str, Any]:
        name = (await self._service.responder()).model_name
        return {"id": name, "object": "model", "created": self._created, "owned_by": "ntx-gds"}


def make_app(service: Service, access: Access) -> FastAPI:
    routes = _Routes(service, access)
    guarded = APIRouter(dependencies=[Depends(routes.check_access)])
    for url in _COMPLETIONS:
        guarded.post(url)(routes.complete)
    guarded.get("/v1/models")(routes.models)
    guarded.get("/v1/models/{name:path}")(routes.model)
    guarded.get("/metrics")(routes.metrics)
    handlers: dict[Any, Any] = {RequestError: _refuse, HTTPException: _refuse_route}
    app = FastAPI(openapi_url=None, redirect_slashes=False, exception_handlers=handlers)
    app.api_route("/health", methods=["GET", "HEAD"])(routes.health)
    app.include_router(guarded)
    return app


async def _refuse(request: Request, error: RequestError) -> Response:
    return error_response(error)


async def _refuse_route(request: Request, error: HTTPException) -> Response:
    message = (
        f"There is no route {request.method} {request.scope['path']:.100}. "
        f"POST to {' or '.join(_COMPLETIONS)}, or GET /v1/models, /health or /metrics."
    )
    response = error_response(RequestError(message, status=error.status_code))
    response.headers.update(error.headers or {})
    return response
