"""The routes, who may call them, and the process that serves them."""

import asyncio
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.authentication import AuthenticationBackend, AuthenticationError
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.authentication import AuthenticationMiddleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import HTTPConnection

from logitkit.engine import Engine
from logitkit.server import tokens
from logitkit.server.errors import ApiError, blamed
from logitkit.server.exchange import Exchanges, as_response, read_body
from logitkit.server.formats import Json
from logitkit.server.models import Models

MAX_BODY_BYTES = 2**23
_SECONDS_TO_LEAVE = 3  # For a client that has stopped reading.


class Access(NamedTuple):
    api_key: str | None
    hosts: Sequence[str]
    origins: Sequence[str]


class _KeyCheck(AuthenticationBackend):
    """As middleware, it runs before any of the body is read."""

    def __init__(self, key: str) -> None:
        self._key = key.encode()

    async def authenticate(self, conn: HTTPConnection) -> None:
        scheme, _, given = conn.headers.get("authorization", "").encode("latin-1").partition(b" ")
        is_known = scheme.lower() == b"bearer" and secrets.compare_digest(given, self._key)
        if not is_known and conn.scope["path"] != "/health":
            raise AuthenticationError


def make_app(models: Models, exchanges: Exchanges, access: Access) -> FastAPI:
    app = FastAPI(openapi_url=None, middleware=_middleware(access))
    app.add_exception_handler(ApiError, _error_response)
    app.add_exception_handler(HTTPException, _error_response)
    started = int(time.time())

    def describe(name: str) -> Json:
        return {"id": name, "object": "model", "created": started, "owned_by": "logitkit"}

    async def with_engine(request: Request, answer: Callable[[Json, Engine], Json]) -> Response:
        body = await read_body(request)
        async with models.use(models.name_for(body.get("model"))) as worker:
            try:
                return as_response(await asyncio.to_thread(answer, body, worker.engine))
            except Exception as error:
                raise blamed(error, {name: name for name in body}) from None

    @app.get("/health")
    async def health() -> Response:
        return as_response({"status": "ok", "choices_in_progress": exchanges.load})

    @app.get("/v1/models")
    async def list_models() -> Response:
        return as_response({"object": "list", "data": list(map(describe, models.names))})

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Response:
        return as_response(describe(models.name_for(name)))

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await exchanges.respond(request, is_chat=False)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await exchanges.respond(request, is_chat=True)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await with_engine(request, tokens.tokenize)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await with_engine(request, tokens.detokenize)

    return app


def serve(models: Models, access: Access, max_queue: int, listener: socket.socket) -> None:
    """Run until a signal comes. Each request in progress then ends with an error."""
    exchanges = Exchanges(models, max_queue)

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            exchanges.close()
            await super().shutdown(sockets)

    app = make_app(models, exchanges, access)
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_SECONDS_TO_LEAVE)
    Server(config).run([listener])


def _middleware(access: Access) -> list[Middleware]:
    """Outermost first. A browser asks about its origin without the key."""
    wrong_key = ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")
    anything = {"allow_methods": ["*"], "allow_headers": ["*"]}
    layers = [
        Middleware(TrustedHostMiddleware, list(access.hosts), www_redirect=False),
        Middleware(CORSMiddleware, access.origins, **anything),  # type: ignore[arg-type]
    ]
    if access.api_key:
        refusal = lambda connection, _: _error_response(connection, wrong_key)  # noqa: E731
        layers.append(Middleware(AuthenticationMiddleware, _KeyCheck(access.api_key), refusal))
    return [*layers, Middleware(RequestBodyLimitMiddleware, MAX_BODY_BYTES)]


def _error_response(_: HTTPConnection, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.detail, status=error.status_code)
    known = blamed(error, {})
    return as_response(known.body(), known.status)
