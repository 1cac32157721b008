"""Assembles the HTTP service around an engine."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from mcp.server.mcpserver import Context
from mcp.server.transport_security import TransportSecuritySettings
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from llamamem.engine import Engine
from llamamem.errors import ConfigError, LlamaMemError
from llamamem.server import chat_routes, memory_routes, privacy_routes
from llamamem.server.access import Caller
from llamamem.server.bearer_tokens import TOKEN_VARIABLE, TokenTable
from llamamem.server.gate import PAGE_FILES, AsciiJSONResponse, Gate, problem
from llamamem.server.mcp_tools import MemoryHolder, create_mcp_server
from llamamem.server.problems import answer_error, error_responses
from llamamem.server.user_listing import UserListing

PAGE_FOLDER = Path(__file__).with_name("page")


def create_app(engine: Engine, *, closes_engine: bool = False) -> FastAPI:
    """The service on `engine`, with the tokens of its config and `LLAMAMEM_TOKEN`.

    With `closes_engine`, the engine is closed when the app shuts down.
    """
    config = engine.config.server
    if not (tokens := TokenTable(config)):
        raise ConfigError(f"the service needs a token: set {TOKEN_VARIABLE} or `server.tokens`")
    mcp = create_mcp_server(_holder_of)
    mcp_app = mcp.streamable_http_app(
        # Without sessions, any worker can take any request.
        stateless_http=True,
        json_response=True,
        max_request_body_size=config.max_request_bytes,
        # A page that rebinds its name to this host still lacks the token.
        transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False),
    )

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with mcp.session_manager.run():
            yield
        if closes_engine:
            await engine.aclose()

    app = FastAPI(
        title="llamamem",
        summary="Memory for any client.",
        version=version("llamamem"),
        lifespan=lifespan,
        default_response_class=AsciiJSONResponse,
        generate_unique_id_function=lambda route: route.name,
        # A path whose last id is missing must not be taken for the shorter one.
        redirect_slashes=False,
        # These two pages load scripts from other hosts.
        docs_url=None,
        redoc_url=None,
        # FastAPI's spans and logs would hold ids and the text of invalid requests.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.engine, app.state.user_listing = engine, UserListing()
    # This one is for a body that does not state its length. The gate comes before it.
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=config.max_request_bytes)
    app.add_middleware(Gate, tokens=tokens, max_bytes=config.max_request_bytes)
    for kind in (LlamaMemError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, answer_error)
    for module in (memory_routes, chat_routes, privacy_routes):
        app.include_router(
            module.router,
            prefix="/v1",
            # The gate has checked the token. This puts it in the OpenAPI description.
            dependencies=[Depends(HTTPBearer())],
            responses=error_responses(400, 401, 403, 404, 409, 413, 422, 503),
        )
    app.add_route("/mcp", _ForUserTokens(mcp_app), include_in_schema=False)  # type: ignore[arg-type]
    app.add_route("/", _page, include_in_schema=False)
    app.mount(PAGE_FILES, StaticFiles(directory=PAGE_FOLDER))
    return app


class _ForUserTokens:
    """Lets a request through to the MCP server only if its token names a user."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        caller = Caller.of(Request(scope))
        if (user_id := caller.grant.user) is None:
            detail = "MCP needs a token that is limited to one user: see `server.tokens`"
            return await problem(403, detail)(scope, receive, send)
        holder = MemoryHolder(caller.engine, user_id, caller.grant.name, caller.grant.read_only)
        return await self._app({**scope, "user": holder}, receive, send)


def _holder_of(context: Context[Any, Any]) -> MemoryHolder:
    request = context.request_context.request
    assert request is not None and isinstance(request.user, MemoryHolder)
    return request.user


async def _page(_: Request) -> FileResponse:
    return FileResponse(PAGE_FOLDER / "index.html")
