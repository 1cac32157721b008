"""One call to any LlamaIndex model, whole or streamed, made where it blocks no event loop."""

import dis
import inspect
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from llama_index.core.base.llms.types import ChatMessage, ChatResponse, TextBlock
from llama_index.core.llms import LLM, CustomLLM, callbacks
from llama_index.core.tools import BaseTool

from llamamem.models.outcome import Outcome, ProviderError
from llamamem.models.providers import Provider
from llamamem.models.reply import OnDelta
from llamamem.runtime.loops import HOME
from llamamem.runtime.pools import SLOW

# Where our own OpenAI model sends a stream's text from within `achat`. That spares each token
# the response object and the tracing event that `astream_chat` would build for it.
STREAM_TO: ContextVar[OnDelta | None] = ContextVar("stream_to", default=None)


class ModelCall:
    """Sends one prompt and gathers the response. `outcome` then says how it ended."""

    def __init__(
        self,
        provider: Provider,
        messages: list[ChatMessage],
        tools: Sequence[BaseTool],
        options: dict[str, Any],
        on_delta: OnDelta | None,
    ) -> None:
        self._provider, self._llm = provider, provider.llm
        self._messages, self._tools = messages, tools
        self._options, self._on_delta = options, on_delta
        self._last: ChatResponse | None = None
        self._deltas: list[str] = []
        self._is_abandoned = False
        self.outcome = Outcome()

    async def send(self) -> ChatResponse:
        """The whole response. Cancelling closes the request, or ends a sync model's stream."""
        *ways, last_way = self._ways()
        try:
            for way in ways:
                with suppress(NotImplementedError):  # A model need not have all four methods.
                    return await way()
            return await last_way()
        except Exception as error:
            if not self._provider.is_ending(error, self.outcome):
                raise
            return ChatResponse(message=ChatMessage("".join(self._deltas), role="assistant"))
        finally:
            self._is_abandoned = True

    def _ways(self) -> list[Callable[[], Awaitable[ChatResponse]]]:
        """The ways to call this model, the best first."""
        if self._provider.streams_in_achat:
            return [self._ask_with_deltas]
        kind: Any = type(self._llm)
        is_async = not (self._provider.sync_only or _only_wraps_sync(kind))

        def on_its_loop(way: Callable[[], Coroutine[Any, Any, ChatResponse]]) -> Any:
            return (lambda: HOME.run(way())) if _is_integration(kind) else way

        ways = []
        if self._on_delta:
            if is_async and not _streams_by_blocking(kind):
                ways.append(on_its_loop(self._stream_async))
            ways.append(partial(SLOW.run, self._stream_sync))
        if is_async:
            ways.append(on_its_loop(self._ask_async))
        return [*ways, partial(SLOW.run, self._ask_sync)]

    async def _ask_with_deltas(self) -> ChatResponse:
        token = STREAM_TO.set(self._on_delta and self._pass_on)
        try:
            response: ChatResponse = await self._call("achat")
        finally:
            STREAM_TO.reset(token)
        self.outcome.read(response, is_chunk=False)
        return response

    async def _ask_async(self) -> ChatResponse:
        return self._whole(await self._call("achat"))

    def _ask_sync(self) -> ChatResponse:
        return self._whole(self._call("chat"))

    async def _stream_async(self) -> ChatResponse:
        stream = await self._call("astream_chat")
        try:
            async for chunk in stream:
                self._read_chunk(chunk)
        finally:
            if isinstance(stream, AsyncGenerator):
                await stream.aclose()
        return self._streamed()

    def _stream_sync(self) -> ChatResponse:
        stream = self._call("stream_chat")
        for chunk in stream:
            if self._is_abandoned:
                break
            self._read_chunk(chunk)
        if isinstance(stream, Generator):
            stream.close()
        return self._streamed()

    def _call(self, method: str) -> Any:
        if not self._tools:
            return getattr(self._llm, method)(list(self._messages), **self._options)
        return getattr(self._llm, f"{method}_with_tools")(
            tools=self._tools,
            chat_history=list(self._messages),
            allow_parallel_tool_calls=True,
            **self._options,
        )

    def _read_chunk(self, chunk: ChatResponse) -> None:
        self._last = chunk
        refused = len(self.outcome.refusal)
        self.outcome.read(chunk, is_chunk=True)
        self._pass_on(chunk.delta or self.outcome.refusal[refused:])

    def _pass_on(self, delta: str) -> None:
        if delta and self._on_delta and not self._is_abandoned:
            self._deltas.append(delta)
            self._on_delta(delta)

    def _streamed(self) -> ChatResponse:
        if self._last is None:
            raise ProviderError("the stream was empty")
        if self._deltas:  # Not every model's last chunk holds the whole text.
            _set_text(self._last.message, "".join(self._deltas))
        else:
            self._pass_on(self._last.message.content or "")
        return self._last

    def _whole(self, response: ChatResponse) -> ChatResponse:
        self.outcome.read(response, is_chunk=False)
        if self.outcome.refusal:
            _set_text(response.message, self.outcome.refusal)
        self._pass_on(response.message.content or "")
        return response


@cache
def _only_wraps_sync(kind: type[LLM]) -> bool:
    """Whether `achat` calls `chat` and awaits nothing, as `CustomLLM`'s does. It would block."""
    method = inspect.unwrap(kind.achat)
    # LlamaIndex's `llm_chat_callback` keeps the method that it wraps only in its closure.
    while method.__code__.co_filename == callbacks.__file__:
        method = inspect.getclosurevars(method).nonlocals["f"]
    code = method.__code__
    awaits = any(step.opname == "GET_AWAITABLE" for step in dis.get_instructions(code))
    return "chat" in code.co_names and not awaits


@cache
def _streams_by_blocking(kind: type[LLM]) -> bool:
    """Whether `astream_chat` is still `CustomLLM`'s, which only reads the sync stream."""
    return inspect.getattr_static(kind, "astream_chat") is vars(CustomLLM)["astream_chat"]


@cache
def _is_integration(kind: type[LLM]) -> bool:
    """Integrations pool their connections, and a pool works only on the loop that filled it."""
    return any(base.__module__.startswith("llama_index.llms.") for base in kind.__mro__)


def _set_text(message: ChatMessage, text: str) -> None:
    texts = [block for block in message.blocks if isinstance(block, TextBlock)]
    if "".join(block.text for block in texts) != text:
        others = [block for block in message.blocks if not isinstance(block, TextBlock)]
        message.blocks = [*others, TextBlock(text=text)]
