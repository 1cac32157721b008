"""A LlamaIndex model that says what it is told to, and records what it was sent."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from inspect import getattr_static
from typing import Any, NoReturn

from llama_index.core.base.llms.types import (
    ChatMessage,
    ChatResponse,
    ChatResponseGen,
    CompletionResponse,
    LLMMetadata,
    TextBlock,
    ToolCallBlock,
)
from llama_index.core.llms.function_calling import FunctionCallingLLM
from llama_index.core.llms.llm import ToolSelection
from llama_index.core.tools import BaseTool
from pydantic import PrivateAttr

from llamamem.records.convert import to_message
from llamamem.records.message import total_tokens
from llamamem.runtime.pools import SLOW
from llamamem.testing.script import (
    DEFAULT_BACKGROUND_REPLY,
    DEFAULT_REPLY,
    PlayedLine,
    Script,
    Scripted,
    pieces,
)


@dataclass(frozen=True)
class SentPrompt:
    """One call to the model. `"text" in prompt` looks in all of its messages."""

    messages: list[ChatMessage]
    tools: Sequence[BaseTool] = ()

    @property
    def text(self) -> str:
        """The text of all the messages."""
        return "\n".join(message.content or "" for message in self.messages)

    @property
    def tokens(self) -> int:
        """Of all but the system prompt, which no budget covers."""
        return total_tokens([to_message(message) for message in self.messages])

    def __contains__(self, text: str) -> bool:
        return text in self.text


class ScriptedLLM(FunctionCallingLLM):
    """A reply is a string, `call(...)`, a list of calls, `Cut(...)`, a pydantic object or dict
    to give as JSON, `Billed(...)`, an exception to raise, or a function (plain or async) from the
    `SentPrompt` to one of those. `background` answers for summaries and facts.
    """

    function_calling: bool = True
    _script: Script = PrivateAttr()

    def __init__(
        self,
        *replies: Scripted,
        default: Scripted = DEFAULT_REPLY,
        background: Scripted = DEFAULT_BACKGROUND_REPLY,
        **fields: Any,
    ) -> None:
        super().__init__(**fields)
        self._script = Script(replies, default, background)

    def say(self, *replies: Scripted) -> None:
        """Add replies to the end of the script."""
        self._script.replies.extend(replies)

    @property
    def prompts(self) -> list[SentPrompt]:
        """What turns have sent, in order."""
        return self._script.prompts

    @property
    def background_prompts(self) -> list[SentPrompt]:
        """What was sent for summaries and facts, in order."""
        return self._script.background_prompts

    @property
    def metadata(self) -> LLMMetadata:
        """What LlamaIndex asks of every model."""
        return LLMMetadata(
            context_window=128_000,
            is_chat_model=True,
            is_function_calling_model=self.function_calling,
            model_name="scripted",
        )

    def chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        """The next reply."""
        *_, whole = self.stream_chat(messages, **kwargs)
        return whole

    def stream_chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponseGen:
        """The next reply, a word at a time."""
        yield from _chunks(self._script.answer(*_asked(messages, kwargs)))

    async def achat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        """The next reply."""
        if self._overrides("chat") or self._overrides("stream_chat"):
            return await SLOW.run(self.chat, messages, **kwargs)
        return _whole(await self._script.aanswer(*_asked(messages, kwargs)))

    async def astream_chat(
        self, messages: Sequence[ChatMessage], **kwargs: Any
    ) -> AsyncGenerator[ChatResponse]:
        """The next reply, a word at a time."""

        async def stream() -> AsyncGenerator[ChatResponse]:
            if self._overrides("stream_chat"):
                chunks = self.stream_chat(messages, **kwargs)
                while chunk := await SLOW.run(next, chunks, None):
                    yield chunk
            else:
                for chunk in _chunks(await self._script.aanswer(*_asked(messages, kwargs))):
                    yield chunk

        return stream()

    def complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> CompletionResponse:
        """The next reply, as a completion."""
        return CompletionResponse(text=self.chat([ChatMessage(prompt)]).message.content or "")

    async def acomplete(
        self, prompt: str, formatted: bool = False, **kwargs: Any
    ) -> CompletionResponse:
        """The next reply, as a completion."""
        response = await self.achat([ChatMessage(prompt)])
        return CompletionResponse(text=response.message.content or "")

    def stream_complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> NoReturn:
        """Not supported."""
        raise NotImplementedError("ScriptedLLM is a chat model: use stream_chat")

    async def astream_complete(
        self, prompt: str, formatted: bool = False, **kwargs: Any
    ) -> NoReturn:
        """Not supported."""
        self.stream_complete(prompt)

    def get_tool_calls_from_response(
        self, response: ChatResponse, error_on_no_tool_call: bool = True, **kwargs: Any
    ) -> list[ToolSelection]:
        """The calls in `response`, for LlamaIndex's agents."""
        return [
            ToolSelection(
                tool_id=call["tool_call_id"],
                tool_name=call["tool_name"],
                tool_kwargs=call["tool_kwargs"],
            )
            for call in to_message(response.message).tool_calls
        ]

    def _overrides(self, method: str) -> bool:
        """A subclass that replaces a sync method expects the async ones to follow it."""
        return getattr_static(type(self), method) is not getattr_static(ScriptedLLM, method)

    def _prepare_chat_with_tools(
        self,
        tools: Sequence[BaseTool],
        user_msg: str | ChatMessage | None = None,
        chat_history: list[ChatMessage] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> dict[str, Any]:
        asked = ChatMessage(user_msg) if isinstance(user_msg, str) else user_msg
        return {"messages": [*(chat_history or ()), *filter(None, [asked])], "tools": tools}


def _asked(messages: Sequence[ChatMessage], options: dict[str, Any]) -> tuple[SentPrompt, str, str]:
    prompt = SentPrompt(list(messages), options.get("tools", ()))
    return prompt, messages[0].role.value, messages[0].content or ""


def _whole(line: PlayedLine) -> ChatResponse:
    if line.breaks:
        raise ConnectionError("the scripted connection broke")
    return _response(line, line.text, None)


def _chunks(line: PlayedLine) -> ChatResponseGen:
    said = ""
    for delta in pieces(line.text) or [""]:
        said += delta
        yield _response(line, said, delta)
    if line.breaks:
        raise ConnectionError("the scripted connection broke")


def _response(line: PlayedLine, text: str, delta: str | None) -> ChatResponse:
    calls = [
        ToolCallBlock(tool_call_id=call.id, tool_name=call.name, tool_kwargs=call.arguments)
        for call in line.calls
    ]
    message = ChatMessage(role="assistant", blocks=calls or [TextBlock(text=text)])
    return ChatResponse(message=message, delta=delta, raw=line.usage and {"usage": line.usage})
