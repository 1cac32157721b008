"""What one call to a language model gives back."""

from collections.abc import Callable
from dataclasses import dataclass, field

from llama_index.core.base.llms.types import ChatMessage

from llamamem.records.message import Message

# Gets each piece of a streamed answer, on any thread. It must not block.
OnDelta = Callable[[str], None]


@dataclass(frozen=True)
class TokenUsage:
    """Tokens that model calls took. `cached_tokens` is the part of the prompt read from a cache."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0

    def __add__(self, other: TokenUsage) -> TokenUsage:
        return TokenUsage(
            self.prompt_tokens + other.prompt_tokens,
            self.completion_tokens + other.completion_tokens,
            self.cached_tokens + other.cached_tokens,
        )


@dataclass
class ModelReply:
    """The model's message, which is an answer or tool calls, and what it cost."""

    message: Message
    usage: TokenUsage = TokenUsage()
    # A ReAct step could not be read: send these messages too, and ask again.
    retry: list[ChatMessage] = field(default_factory=list)
    # The model declined, or the provider's filter stopped it.
    refused: bool = False
