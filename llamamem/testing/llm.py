"""A LlamaIndex model that says what it is told to, and records what it was sent."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from llama_index.core.base.llms.types import (
    ChatMessage,
    ChatResponse,
    ChatResponseGen,
    CompletionResponse,
    LLMMetadata,
    ToolCallBlock,
)
from llama_index.core.llms.function_calling import FunctionCallingLLM
from llama_index.core.llms.llm import ToolSelection
from llama_index.core.tools import BaseTool
from pydantic import PrivateAttr

from llamamem.records.convert import to_message
from llamamem.records.message import total_tokens
from llamamem.testing.script import (
    DEFAULT_BACKGROUND_REPLY,
    DEFAULT_REPLY,
    Cut,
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
        return "\n".join(message.content or "" for message in self.messages)

    @property
    def tokens(self) -> int:
        """Of all but the system prompt, which no budget covers."""
        return total_tokens([to_message(message) for message in self.messages])

    def __contains__(self, text: str) -> bool:
        return text in self.text


class ScriptedLLM(FunctionCallingLLM):
    """A reply is a string, `call(...)`, a list of calls, `Cut(...)`, an exception to raise, or a
    function from the `SentPrompt` to one of those. `background` answers for summaries and facts.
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
        return self._script.prompts

    @property
    def background_prompts(self) -> list[SentPrompt]:
        return self._script.background_prompts

    @property
    def metadata(self) -> LLMMetadata:
        return LLMMetadata(
            context_window=128_000,
            is_chat_model=True,
            is_function_calling_model=self.function_calling,
            model_name="scripted",
        )

    def stream_chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponseGen:
        prompt = SentPrompt(list(messages), kwargs.get("tools", ()))
        line = self._script.answer(prompt, messages[0].role.value, messages[0].content or "")
        if isinstance(line, list):
            blocks = [
                ToolCallBlock(tool_call_id=call.id, tool_name=call.name, tool_kwargs=call.arguments)
                for call in line
            ]
            yield ChatResponse(message=ChatMessage(role="assistant", blocks=blocks), delta="")
            return
        said = ""
        for delta in pieces(line.text if isinstance(line, Cut) else line) or [""]:
            said += delta
            yield ChatResponse(message=ChatMessage(role="assistant", content=said), delta=delta)
        if isinstance(line, Cut):
            raise ConnectionError("the scripted connection broke")

    def chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        *_, whole = self.stream_chat(messages, **kwargs)
        return whole

    async def achat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        return self.chat(messages, **kwargs)

    async def astream_chat(
        self, messages: Sequence[ChatMessage], **kwargs: Any
    ) -> AsyncGenerator[ChatResponse]:
        async def stream() -> AsyncGenerator[ChatResponse]:
            for response in self.stream_chat(messages, **kwargs):
                yield response

        return stream()

    def complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> CompletionResponse:
        return CompletionResponse(text=self.chat([ChatMessage(prompt)]).message.content or "")

    async def acomplete(
        self, prompt: str, formatted: bool = False, **kwargs: Any
    ) -> CompletionResponse:
        return self.complete(prompt)

    def stream_complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("ScriptedLLM is a chat model: use stream_chat")

    async def astream_complete(
        self, prompt: str, formatted: bool = False, **kwargs: Any
    ) -> NoReturn:
        self.stream_complete(prompt)

    def get_tool_calls_from_response(
        self, response: ChatResponse, error_on_no_tool_call: bool = True, **kwargs: Any
    ) -> list[ToolSelection]:
        return [
            ToolSelection(
                tool_id=call["tool_call_id"],
                tool_name=call["tool_name"],
                tool_kwargs=call["tool_kwargs"],
            )
            for call in to_message(response.message).tool_calls
        ]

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
