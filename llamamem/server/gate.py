"""What every request passes before it is routed, or its body is read."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from llamamem.server.bearer_tokens import TokenTable

# These hold no data, and a browser asks for them before it has the token.
PUBLIC_PATHS = ("", "/", "/openapi.json")
PAGE_FILES = "/page"

_RESPONSE_HEADERS = {
    "cache-control": "no-store",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    # The browser then loads nothing from other hosts, and refuses to read any string as HTML.
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
}


class AsciiJSONResponse(JSONResponse):
    """JSON with escapes, which unlike UTF-8 can hold an id with a lone surrogate."""

    def render(self, content: Any) -> bytes:
        """The body."""
        return json.dumps(content, allow_nan=False, separators=(",", ":")).encode()


def problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    """The one form of every error."""
    return AsciiJSONResponse({"detail": detail}, status, headers)


class Gate:
    """ASGI middleware that checks the token and the declared size, and sets the safety headers."""

    def __init__(self, app: ASGIApp, tokens: TokenTable, max_bytes: int) -> None:
        self._app, self._tokens, self._max_bytes = app, tokens, max_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Check the request's token and size, and add our headers to its response."""
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_RESPONSE_HEADERS)
            await send(message)

        # Routes match the path as it was sent, so that "%2F" in an id does not split it.
        scope = {**scope, "path": scope["raw_path"].decode(errors="surrogateescape")}
        return await (self._refusal(scope) or self._app)(scope, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> JSONResponse | None:
        path, headers = scope["path"].removeprefix(scope.get("root_path", "")), Headers(scope=scope)
        if path in PUBLIC_PATHS or path.startswith(f"{PAGE_FILES}/"):
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        grant = self._tokens.find(token.strip()) if scheme.lower() == "bearer" else None
        if grant is None:
            detail = "the token is not valid" if token else "send `Authorization: Bearer TOKEN`"
            return problem(401, detail, {"www-authenticate": "Bearer"})
        if int(headers.get("content-length", 0)) > self._max_bytes:
            detail = f"the request is over {self._max_bytes:,} bytes (`server.max_request_bytes`)"
            return problem(413, detail)
        scope["auth"] = grant
        return None
