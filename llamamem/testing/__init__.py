"""For testing agents with no network: a scripted model, an offline embedder, pytest fixtures."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llamamem.testing.keyword_embedding import KeywordEmbedding
    from llamamem.testing.llm import ScriptedLLM, SentPrompt
    from llamamem.testing.script import Billed, Call, Cut, call
    from llamamem.testing.server import HttpError, ScriptedServer

__all__ = [
    "Billed",
    "Call",
    "Cut",
    "HttpError",
    "KeywordEmbedding",
    "ScriptedLLM",
    "ScriptedServer",
    "SentPrompt",
    "call",
]

# pytest imports this package in every run, also in those that never use it.
_LAZY = {
    "Billed": "script",
    "Call": "script",
    "Cut": "script",
    "HttpError": "server",
    "KeywordEmbedding": "keyword_embedding",
    "ScriptedLLM": "llm",
    "ScriptedServer": "server",
    "SentPrompt": "llm",
    "call": "script",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'llamamem.testing' has no attribute {name!r}")
    return getattr(import_module(f"llamamem.testing.{_LAZY[name]}"), name)
