"""Loopback servers that speak each provider's API, and refuse what that provider refuses."""

from tests.providers.stand_ins.base import Reply
from tests.providers.stand_ins.chat import Azure, DeepSeek, GeminiChat, MistralTemplate, OpenAIChat
from tests.providers.stand_ins.claude import Anthropic, Bedrock
from tests.providers.stand_ins.others import Gemini, Ollama, Responses

ALL = [
    *(OpenAIChat, Responses, Azure, Anthropic, Gemini, GeminiChat),
    *(DeepSeek, MistralTemplate, Bedrock, Ollama),
]

__all__ = ["ALL", "Reply"]
