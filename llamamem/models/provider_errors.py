"""Turns what any provider's client raises into a `ModelError`."""

import math
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from llamamem.errors import ModelError

_HINTS = {
    401: "; check the key: llm.api_key, or a variable such as OPENAI_API_KEY",
    404: "; check llm.model and llm.base_url",
}


def to_model_error(error: Exception, model_name: str, secrets: Sequence[str]) -> ModelError:
    """`error` is kept as the cause only if its text holds no secret."""
    status, headers = _http_response(error)
    chain: list[BaseException] = [error]
    while (inner := chain[-1].__cause__ or chain[-1].__context__) and inner not in chain:
        chain.append(inner)
    # OpenAI's client calls a refused or lost connection a time-out. aiohttp's own error is exact.
    exact = next((it for it in chain if type(it).__module__.startswith("aiohttp")), error)
    cause = f"HTTP {status}" if status else type(exact).__name__
    summary = f"the call to {model_name} failed ({cause}{_HINTS.get(status or 0, '')})"
    detail = "" if status == 401 else str(exact)  # Servers echo a key that they refuse.
    for secret in secrets:
        detail = detail.replace(secret, "***")
    failure = ModelError(summary, detail[:500], status, "Timeout" in cause, _retry_after(headers))
    is_clean = status != 401 and not any(secret in str(it) for it in chain for secret in secrets)
    failure.__cause__ = error if is_clean else None
    return failure


def _http_response(error: Exception) -> tuple[int | None, Any]:
    """The status and headers, from wherever the client keeps them."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # Bedrock
        sent = response.get("ResponseMetadata", {})
        return sent.get("HTTPStatusCode"), sent.get("HTTPHeaders", {})
    status = getattr(error, "status_code", None) or getattr(error, "code", None)  # Gemini: `code`
    headers = getattr(response, "headers", None) or getattr(error, "headers", None) or {}
    return status if status in range(300, 600) else None, headers


def _retry_after(headers: Any) -> float | None:
    """The header gives seconds or a date."""
    with suppress(TypeError, ValueError):  # OpenAI and Azure
        return max(0, int(headers.get("retry-after-ms"))) / 1000
    value = headers.get("retry-after")
    with suppress(TypeError, ValueError):
        return max(0.0, seconds) if math.isfinite(seconds := float(value)) else None
    with suppress(TypeError, ValueError):
        return max(0.0, (parsedate_to_datetime(value) - datetime.now(UTC)).total_seconds())
    return None
