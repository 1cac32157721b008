"""Language and embedding models: built from the config, and called without leaking secrets."""

from llamamem.models.model import Model
from llamamem.models.reply import ModelReply, TokenUsage

__all__ = ["Model", "ModelReply", "TokenUsage"]
