"""The HTTP service, its staff page and the MCP server. They need the `server` extra."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llamamem.server.app import create_app

__all__ = ["create_app"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'llamamem.server' has no attribute {name!r}")
    return getattr(import_module("llamamem.server.app"), name)  # `llamamem mcp` needs no FastAPI.
