"""Memory for LlamaIndex agents. Start with `create_engine`."""

from importlib import import_module
from typing import TYPE_CHECKING

from llamamem.errors import (
    ConfigError,
    ErasedError,
    InputError,
    LlamaMemError,
    ModelError,
    RecallError,
    StoreError,
)

if TYPE_CHECKING:
    from llamamem.agent.decisions import Decision, PendingCall
    from llamamem.agent.marks import CallId, tool
    from llamamem.config import Config
    from llamamem.engine import Engine
    from llamamem.factory import create_engine, encrypt_store
    from llamamem.privacy.keyring import new_key
    from llamamem.session import Session
    from llamamem.transcripts.replay import replay
    from llamamem.transcripts.rerun import rerun

__all__ = [
    "CallId",
    "Config",
    "ConfigError",
    "Decision",
    "Engine",
    "ErasedError",
    "InputError",
    "LlamaMemError",
    "ModelError",
    "PendingCall",
    "RecallError",
    "Session",
    "StoreError",
    "create_engine",
    "encrypt_store",
    "new_key",
    "replay",
    "rerun",
    "tool",
]

# LlamaIndex takes a second to import, so these load on first use.
_LAZY = {
    "CallId": "agent.marks",
    "Config": "config",
    "Decision": "agent.decisions",
    "PendingCall": "agent.decisions",
    "Engine": "engine",
    "Session": "session",
    "create_engine": "factory",
    "encrypt_store": "factory",
    "new_key": "privacy.keyring",
    "replay": "transcripts.replay",
    "rerun": "transcripts.rerun",
    "tool": "agent.marks",
}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module 'llamamem' has no attribute {name!r}")
    return getattr(import_module(f"llamamem.{_LAZY[name]}"), name)
