"""How each error reaches a client: a status, and a `detail` that names the cause."""

import logging
from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.routing import compile_path

from llamamem.errors import ErasedError, InputError, LlamaMemError, ModelError
from llamamem.server.gate import problem
from llamamem.server.views import ProblemView

log = logging.getLogger("llamamem")

MOST_PROBLEMS = 3


def error_responses(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """These errors for OpenAPI. They are JSON also on a route whose answer is a stream."""
    content = {"application/json": {"schema": ProblemView.model_json_schema()}}
    return {status: {"content": content} for status in statuses}


def describe_error(error: LlamaMemError) -> tuple[int, str]:
    """The status and the detail for one of our errors. The server's own faults are logged."""
    if isinstance(error, InputError | ErasedError):
        return 400 if isinstance(error, InputError) else 409, str(error)
    # A provider's own words may quote the prompt, or part of the key.
    status, detail = (502, error.summary) if isinstance(error, ModelError) else (503, str(error))
    log.warning("a request failed: %s", detail)
    return status, detail


async def answer_error(request: Request, error: Exception) -> Response:
    """The exception handler for our errors, FastAPI's refusals and invalid requests."""
    match error:
        case LlamaMemError():
            return problem(*describe_error(error))
        case HTTPException(status_code=405) if allowed := _allowed_methods(request):
            return problem(405, f"this path takes {allowed}", {"allow": allowed})
        case HTTPException():
            return problem(error.status_code, error.detail, error.headers)
        case RequestValidationError():  # FastAPI's own answer would repeat the whole input.
            causes = [
                f"{'.'.join(map(str, it['loc']))[:200]}: {it['msg']}"
                for it in error.errors()[:MOST_PROBLEMS]
            ]
            if isinstance(error.body, bytes):
                causes = ["send the body with `Content-Type: application/json`"]
            return problem(422, "; ".join(causes))
    raise error


def _allowed_methods(request: Request) -> str:
    """FastAPI would name only those of the first route that has this path."""
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    paths = request.app.openapi()["paths"]
    methods = [name for it in paths if compile_path(it)[0].match(path) for name in paths[it]]
    return ", ".join(methods).upper()
