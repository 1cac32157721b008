"""What each provider's LlamaIndex integration needs, beyond a prompt that alternates."""

import base64
import os
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, cast

from llama_index.core.base.llms.types import (
    ChatMessage,
    ThinkingBlock,
    ToolCallBlock,
)
from llama_index.core.tools import BaseTool

from llamamem.models.connections import on_shared_connections
from llamamem.models.outcome import Outcome
from llamamem.models.structured import Schema, json_schema, strict_format
from llamamem.records.convert import SIGNATURES

# Gemini's documented stand-in for the signature of a call that another model made.
NO_SIGNATURE = "skip_thought_signature_validator"

Options = dict[str, Any]


class Provider:
    """How to make one call to one model. This base is for a class that we know nothing about."""

    # The model's async methods would block, or would go round a client that the caller gave it.
    sync_only = False
    # `achat` passes a stream's text to `STREAM_TO`.
    streams_in_achat = False
    # Tool steps may be in the prompt of a call that offers no tools.
    takes_steps_without_tools = True
    # The provider fetches an attachment's URL. Otherwise the integration does, and blocks.
    fetches_urls = True

    def __init__(self, llm: Any, min_output_tokens: int) -> None:
        """`self.llm` may be a copy of `llm`. This may block, so it runs on a thread."""
        self.llm = llm
        self.calls_functions: bool = llm.metadata.is_function_calling_model

    def shape(
        self, messages: list[ChatMessage], tools: Sequence[BaseTool], options: Options
    ) -> list[ChatMessage]:
        """The messages as this provider takes them. It may add to `options`."""
        return messages

    def schema_options(self, schema: Schema, has_tools: bool) -> Options:
        """The arguments that make the provider enforce `schema`. Empty if it has none."""
        return {}

    def finish(self, reply: ChatMessage, outcome: Outcome) -> None:
        """Add to `reply` what sending it back will need, and to `outcome` what it lacks."""

    def is_ending(self, error: Exception, outcome: Outcome) -> bool:
        """Whether `error` only says that the reply was cut. If so, `outcome` gets the reason."""
        return False

    def _use_copy(self, cap: str, min_output_tokens: int) -> None:
        """Make `self.llm` a copy of our own, whose output limit `cap` is high enough."""
        limit = getattr(self.llm, cap)
        self.llm = self.llm.model_copy(update={cap: limit and max(limit, min_output_tokens)})


class ChatCompletions(Provider):
    """`OpenAI` and the classes built on it: Azure, DeepSeek, `OpenAILike` and others."""

    def __init__(self, llm: Any, min_output_tokens: int) -> None:
        from llamamem.models.openai_chat import MendedOpenAI, mended

        is_mended = isinstance(llm, MendedOpenAI)
        self.sync_only = not is_mended and _has_only_sync_client(llm)
        self.llm = llm
        if is_mended or not (self.sync_only or has_own_chat(type(llm))):
            llm._get_aclient()  # The copy then shares it.
            if min_output_tokens or not is_mended:
                self._use_copy("max_tokens", min_output_tokens)
                object.__setattr__(self.llm, "__class__", mended(cast("Any", type(llm))))
            self.streams_in_achat = self.llm.metadata.is_chat_model
        super().__init__(self.llm, min_output_tokens)

    def schema_options(self, schema: Schema, has_tools: bool) -> Options:
        """Other servers apply the schema to every token, so that no tool could be called."""
        if has_tools and not (self.streams_in_achat and self.llm.endpoint.is_openai):
            return {}
        return {"response_format": {"type": "json_schema", "json_schema": strict_format(schema)}}


class Responses(Provider):
    """OpenAI's Responses API."""

    def __init__(self, llm: Any, min_output_tokens: int) -> None:
        super().__init__(llm, min_output_tokens)
        self.sync_only = _has_only_sync_client(llm)
        if not has_own_chat(type(llm)):
            self._use_copy("max_output_tokens", min_output_tokens)
            self.llm._aclient = on_shared_connections(llm._aclient, "openai")
            # A chain of responses on the server would carry one user's turn into the next one's.
            self.llm._previous_response_id = None

    def shape(
        self, messages: list[ChatMessage], tools: Sequence[BaseTool], options: Options
    ) -> list[ChatMessage]:
        """Reasoning is valid only beside item ids, which the integration does not keep."""
        return without_thinking(messages)

    def schema_options(self, schema: Schema, has_tools: bool) -> Options:
        """The `text.format` argument."""
        return {"text": {"format": {"type": "json_schema", **strict_format(schema)}}}


class Gemini(Provider):
    """Google's own API, through `GoogleGenAI`."""

    fetches_urls = False

    def __init__(self, llm: Any, min_output_tokens: int) -> None:
        super().__init__(llm, min_output_tokens)
        limit = llm._generation_config.get("max_output_tokens")
        self._cap = {"max_output_tokens": max(limit, min_output_tokens)} if limit else {}

    def shape(
        self, messages: list[ChatMessage], tools: Sequence[BaseTool], options: Options
    ) -> list[ChatMessage]:
        """The first call of each step needs a signature. Thoughts need not go back."""
        options["generation_config"] = options.get("generation_config", {}) | self._cap
        return [self._signed(message) for message in messages]

    def schema_options(self, schema: Schema, has_tools: bool) -> Options:
        """Part of the generation config."""
        asked = {"response_mime_type": "application/json"}
        return {"generation_config": asked | {"response_json_schema": json_schema(schema)}}

    def is_ending(self, error: Exception, outcome: Outcome) -> bool:
        """The integration raises for every reason but STOP, and for a prompt that was blocked."""
        if found := re.match(r"Response was terminated early: (\w+)", str(error)):
            outcome.reason = found[1].lower()
        elif str(error) == "Response has no candidates":
            outcome.reason = "safety"
        else:
            return False
        return True

    @staticmethod
    def _signed(message: ChatMessage) -> ChatMessage:
        if message.role != "assistant":
            return message
        given = dict(enumerate(message.additional_kwargs.get(SIGNATURES, ())))
        kept = [i for i, block in enumerate(message.blocks) if not isinstance(block, ThinkingBlock)]
        calls = [i for i in kept if isinstance(message.blocks[i], ToolCallBlock)]
        if calls and not given.get(calls[0]):
            # The client encodes bytes in base64, and the API wants to see this very text.
            given[calls[0]] = base64.urlsafe_b64decode(NO_SIGNATURE)
        blocks, signatures = [message.blocks[i] for i in kept], [given.get(i) for i in kept]
        extras = {SIGNATURES: signatures}
        return ChatMessage(role="assistant", blocks=blocks, additional_kwargs=extras)


class Ollama(Provider):
    """Ollama's own API."""

    fetches_urls = False

    def __init__(self, llm: Any, min_output_tokens: int) -> None:
        super().__init__(llm, min_output_tokens)
        ours = _ollama_client(
            llm.base_url, llm.request_timeout, *(llm.headers or {}).items(), process_id=os.getpid()
        )
        # The object may hold a client that the caller gave it, or that another loop has used.
        given = llm._client and llm._client._client
        is_other = given and (given.base_url, given.headers) != (
            ours._client.base_url,
            ours._client.headers,
        )
        self.sync_only = bool(is_other or llm._async_client)
        if not (self.sync_only or has_own_chat(type(llm))):
            self.llm = llm.model_copy()
            self.llm._async_client = ours

    def schema_options(self, schema: Schema, has_tools: bool) -> Options:
        """Ollama applies the schema to every token, so that no tool could be called."""
        return {} if has_tools else {"format": json_schema(schema)}


def without_thinking(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """`messages` without their thinking blocks."""
    return [
        with_chat_blocks(m, [b for b in m.blocks if not isinstance(b, ThinkingBlock)])
        for m in messages
    ]


def with_chat_blocks(message: ChatMessage, blocks: list[Any]) -> ChatMessage:
    """A copy of `message` with these blocks, or `message` itself if it has them."""
    return message if blocks == message.blocks else message.model_copy(update={"blocks": blocks})


def has_own_chat(kind: type[Any]) -> bool:
    """Whether a caller's subclass changes how a call is made. It is then called as it is."""
    methods = ("chat", "achat", "astream_chat", "_achat", "_astream_chat")
    own = [
        base
        for base in kind.__mro__
        if not base.__module__.startswith(("llama_index.", "llamamem."))
    ]
    return any(method in vars(base) for base in own for method in methods)


@lru_cache
def _ollama_client(host: str, timeout: float, *headers: tuple[str, str], process_id: int) -> Any:
    from ollama import AsyncClient

    return AsyncClient(host, timeout=timeout, headers=dict(headers))


def _has_only_sync_client(llm: Any) -> bool:
    """Whether the caller gave a client for sync calls alone, perhaps for a proxy or a server."""
    if llm._async_http_client is not None:
        return False
    if llm._http_client is not None:
        return True
    given = llm._client
    other = given and (llm._get_aclient() if hasattr(llm, "_get_aclient") else llm._aclient)
    return bool(given) and (given.base_url, given.api_key) != (other.base_url, other.api_key)
