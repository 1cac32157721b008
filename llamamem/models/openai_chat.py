"""LlamaIndex's OpenAI model, mended so that it works with any compatible server and model name."""

import base64
import json
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from functools import cache, lru_cache
from typing import Any, Self
from urllib.parse import parse_qsl, unquote, urlsplit

import msgspec
import openai
from llama_index.core.base.llms.types import (
    ChatMessage,
    ChatResponse,
    ChatResponseAsyncGen,
    ChatResponseGen,
    LLMMetadata,
)
from llama_index.llms.openai import OpenAI
from llama_index.llms.openai.utils import ALL_AVAILABLE_MODELS
from pydantic import PrivateAttr

from llamamem.config.schema import LLMConfig
from llamamem.models.calling import STREAM_TO
from llamamem.models.chat_reader import CompletionReader
from llamamem.models.chat_request import ChatEndpoint
from llamamem.models.connections import on_shared_connections, shared_http_client, timeout_of
from llamamem.models.outcome import ProviderError
from llamamem.runtime.forking import restart_after_fork
from llamamem.runtime.loops import HOME

UNKNOWN_CONTEXT_WINDOW = 128_000
# The client's own arguments. All others go in the body as they are, known to it or not.
_CLIENT_ARGUMENTS = ("extra_headers", "extra_query", "timeout")

_endpoint = lru_cache(maxsize=256)(ChatEndpoint)


class MendedOpenAI(OpenAI):
    """Replaces the four methods in which LlamaIndex writes a request and reads its response.

    Those drop reasoning and signatures, lose streamed calls, and are tied to one event loop.
    """

    @property
    def endpoint(self) -> ChatEndpoint:
        """The server and model that this object calls."""
        url = self._get_aclient().base_url
        return _endpoint(url.host, url.port, self.model)

    @property
    def metadata(self) -> LLMMetadata:
        """As LlamaIndex's, but also for a model that it does not list."""
        try:
            return super().metadata
        except ValueError:
            return self._chat_metadata(calls_functions=True)

    def _chat_metadata(self, calls_functions: bool) -> LLMMetadata:
        return LLMMetadata(
            context_window=ALL_AVAILABLE_MODELS.get(self.model, UNKNOWN_CONTEXT_WINDOW),
            num_output=self.max_tokens or -1,
            is_chat_model=True,
            is_function_calling_model=calls_functions,
            model_name=self.model,
        )

    async def _achat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        on_delta, reader = STREAM_TO.get(), CompletionReader(self.endpoint.origin)

        async def read_all() -> ChatResponse:
            async with aclosing(self._exchange(messages, kwargs, bool(on_delta))) as bodies:
                async for body in bodies:
                    if (delta := reader.read(body)) and on_delta:
                        on_delta(delta)
            return reader.finish()

        return await HOME.run(read_all())

    def _chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        return HOME.wait_for(self._achat(messages, **kwargs))

    async def _astream_chat(
        self, messages: Sequence[ChatMessage], **kwargs: Any
    ) -> ChatResponseAsyncGen:
        async def from_home(chunks: AsyncGenerator[ChatResponse]) -> ChatResponseAsyncGen:
            # If the reader leaves early, `HOME` closes `chunks` once nothing refers to it.
            while chunk := await HOME.run(_next_chunk(chunks)):
                yield chunk

        return from_home(self._chunks(messages, kwargs))

    def _stream_chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponseGen:
        chunks = self._chunks(messages, kwargs)
        while chunk := HOME.wait_for(_next_chunk(chunks)):
            yield chunk

    async def _chunks(
        self, messages: Sequence[ChatMessage], options: dict[str, Any]
    ) -> AsyncGenerator[ChatResponse]:
        reader = CompletionReader(self.endpoint.origin)
        async with aclosing(self._exchange(messages, options, stream=True)) as bodies:
            async for body in bodies:
                yield reader.so_far(reader.read(body))
        yield reader.finish().model_copy(update={"delta": ""})

    async def _exchange(
        self, messages: Sequence[ChatMessage], options: dict[str, Any], stream: bool
    ) -> AsyncGenerator[Any]:
        """The response's JSON: its one body, or each chunk of its stream."""
        endpoint, client = self.endpoint, on_shared_connections(self._get_aclient(), "openai")
        parameters = self._get_model_kwargs(**options)
        arguments = {key: parameters.pop(key) for key in _CLIENT_ARGUMENTS if key in parameters}
        parameters |= parameters.pop("extra_body", None) or {}
        body = endpoint.body(messages, parameters, stream)
        while True:
            # As `extra_body`, the messages skip the client's slow walk through its own types.
            request = client.chat.completions.with_streaming_response.create(
                model=body["model"], messages=[], stream=stream, extra_body=body, **arguments
            )
            try:
                async with request as response:
                    if stream and "json" not in response.headers.get("content-type", ""):
                        async for event in _events(response.iter_bytes()):
                            yield event
                    else:
                        yield _parsed(await response.read())
                return
            except (openai.BadRequestError, openai.UnprocessableEntityError) as refusal:
                endpoint.learn(str(refusal.body))
                refused, body = body, endpoint.body(messages, parameters, stream)
                if body == refused:
                    raise


class OpenAIChat(MendedOpenAI):
    """The model that the config's `llm` section gives when it names no class."""

    # The URL and key are private, so that no dump or trace of the model holds them.
    _connection: dict[str, Any] = PrivateAttr()
    _config: LLMConfig = PrivateAttr()

    @classmethod
    def from_config(cls, config: LLMConfig, base_url: str, api_key: str) -> Self:
        """A model for the server at `base_url`, which may have a query."""
        llm = cls(api_key="***", api_base="***", max_retries=0, max_tokens=config.max_tokens)
        llm.model, llm.additional_kwargs, llm._config = config.model, dict(config.options), config
        url = urlsplit(base_url)
        llm._connection = {
            "base_url": url._replace(netloc=url.netloc.rpartition("@")[2], query="").geturl(),
            "default_query": dict(parse_qsl(url.query, keep_blank_values=True)),
            "api_key": api_key or "none",
            "timeout": timeout_of(config.timeout),
            "max_retries": config.max_retries,
        }
        if url.username:  # aiohttp refuses a password in the URL beside the client's own header.
            login = f"{unquote(url.username)}:{unquote(url.password or '')}".encode()
            basic = f"Basic {base64.b64encode(login).decode()}"
            llm._connection["default_headers"] = {"Authorization": basic}
        llm._get_aclient().chat.completions  # noqa: B018  It imports much, so not on a loop.
        restart_after_fork(llm)
        return llm

    def after_fork(self) -> None:
        """Forget the parent's client. On a shared socket, replies would cross."""
        self._client = self._aclient = None

    @property
    def metadata(self) -> LLMMetadata:
        """A chat model, whatever LlamaIndex makes of its name."""
        return self._chat_metadata(self._config.function_calling)

    def _get_credential_kwargs(self, is_async: bool = False) -> dict[str, Any]:
        return {
            **self._connection,
            "http_client": (is_async and shared_http_client("openai")) or None,
        }

    def _get_model_kwargs(self, **kwargs: Any) -> dict[str, Any]:
        # Some models refuse any temperature, so none is sent unless the config gives one.
        return super()._get_model_kwargs(**{"temperature": self._config.temperature, **kwargs})


@cache
def mended(kind: type[Any]) -> type[Any]:
    """A subclass of LlamaIndex's `OpenAI`, `AzureOpenAI` or the like, with `MendedOpenAI` in it."""
    if issubclass(kind, MendedOpenAI):
        return kind
    bases = (MendedOpenAI,) if kind is OpenAI else (kind, MendedOpenAI)
    return type(kind.__name__, bases, {"__module__": __name__})


async def _next_chunk(chunks: AsyncGenerator[ChatResponse]) -> ChatResponse | None:
    return await anext(chunks, None)


async def _events(received: AsyncIterator[bytes]) -> AsyncGenerator[Any]:
    """The JSON of each server-sent event."""
    rest = b""
    async for data in received:
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (event := line[5:].strip()) not in (b"", b"[DONE]"):
                yield _parsed(event)


def _parsed(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body)
    except msgspec.DecodeError, UnicodeDecodeError:
        pass  # It is quicker than `json`, but refuses half of a surrogate pair, and NaN.
    try:
        return json.loads(body.decode())
    except ValueError:
        raise ProviderError("the response is not JSON; check llm.base_url") from None
