"""The one way in which turns and background work call a language model."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llama_index.core.base.llms.types import ChatMessage, ChatResponse
from llama_index.core.llms import LLM
from llama_index.core.tools import BaseTool
from msgspec.structs import replace

from llamamem.errors import LlamaMemError, ModelError
from llamamem.models.calling import ModelCall
from llamamem.models.failures import to_model_error
from llamamem.models.react import answer_only, react_prompt, read_step
from llamamem.models.reply import ModelReply, OnDelta, TokenUsage
from llamamem.models.structured import Schema, native_options, refuses_schema, with_instruction
from llamamem.records.codec import new_id, storable_json
from llamamem.records.convert import to_message
from llamamem.records.message import (
    MESSAGE_TOKENS,
    Message,
    call_block,
    count_blocks,
    with_blocks,
)
from llamamem.runtime.pools import SLOW


class Model:
    """A LlamaIndex model that is built on first use, since clients take seconds to import."""

    def __init__(
        self,
        build: Callable[[], LLM] | None,
        name: str = "the model",
        secrets: Sequence[str] = (),
        why_unset: str = "",
    ) -> None:
        self._build, self.name, self._why_unset = build, name, why_unset
        self._secrets = [secret for secret in secrets if len(secret) > 3]
        self._llm: LLM | None = None
        self._building = threading.Lock()
        self._refused_schemas: list[Schema] = []

    @classmethod
    def of(cls, llm: LLM) -> Model:
        """A model that the caller has built."""
        api_key = getattr(llm, "api_key", None)
        model = cls(lambda: llm, type(llm).__name__, [api_key] if isinstance(api_key, str) else [])
        model._llm = llm
        return model

    @property
    def is_set(self) -> bool:
        """Whether there is a model to call. Memory works without one."""
        return self._build is not None

    @property
    def llm(self) -> LLM:
        """The LlamaIndex object. The first use builds it, which may take seconds."""
        if self._build is None:
            raise ModelError("no language model is set", self._why_unset)
        if self._llm is None:
            with self._building:
                self._llm = self._llm or self._build()
        return self._llm

    async def reply(
        self,
        messages: list[ChatMessage],
        *,
        tools: Sequence[BaseTool] = (),
        schema: Schema | None = None,
        on_delta: OnDelta | None = None,
    ) -> ModelReply:
        """Ask the model once, on any loop. `messages` start with the system prompt, if any.

        With `schema` the answer should be JSON of that shape, which the caller checks. With
        `on_delta` the answer is streamed. Cancelling closes the request. Raises `ModelError`.
        """
        llm = await SLOW.run(lambda: self.llm) if self._llm is None else self._llm
        if schema is None:
            return await self._ask(llm, messages, tools, {}, on_delta)
        messages = with_instruction(messages, schema)
        options = {} if schema in self._refused_schemas else native_options(llm, schema)
        try:
            return await self._ask(llm, messages, tools, options, on_delta)
        except ModelError as error:
            if not (options and refuses_schema(error)):
                raise
        reply = await self._ask(llm, messages, tools, {}, on_delta)
        self._refused_schemas.append(schema)
        return reply

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Turn whatever a provider raises into a `ModelError` that holds no secret."""
        try:
            yield
        except LlamaMemError:
            raise
        except Exception as error:
            failure = to_model_error(error, self.name, self._secrets)
            raise failure from failure.__cause__

    async def _ask(
        self,
        llm: LLM,
        messages: list[ChatMessage],
        tools: Sequence[BaseTool],
        options: dict[str, Any],
        on_delta: OnDelta | None,
    ) -> ModelReply:
        with self.calling():
            is_react = False
            if not llm.metadata.is_function_calling_model:
                messages, is_react, tools = react_prompt(messages, tools), bool(tools), ()
            if is_react:
                options, on_delta = {}, on_delta and answer_only(on_delta)
            call = ModelCall(llm, messages, tools, options, on_delta)
            response = await call.send()
            call.outcome.raise_if_failed()
            message = _to_reply(llm, response, bool(tools), call.outcome.is_cut)
        usage = _with_our_counts(call.outcome.usage, messages, message)
        message, retry = read_step(message) if is_react else (message, [])
        if message.cut and message.tool_calls:
            raise ModelError("the model's tool call was cut off, so it was not run")
        return ModelReply(message, usage, retry, call.outcome.is_refused)


def _to_reply(llm: Any, response: ChatResponse, has_tools: bool, is_cut: bool) -> Message:
    """The response as a message of ours, in which each tool call has an id of its own."""
    message = replace(to_message(response.message), role="assistant", cut=is_cut)
    calls = message.tool_calls
    if has_tools and not calls:  # Older integrations keep their calls outside the blocks.
        found = llm.get_tool_calls_from_response(response, error_on_no_tool_call=False)
        calls = [call_block(c.tool_id, c.tool_name, storable_json(c.tool_kwargs)) for c in found]
    if not calls:
        return message
    blocks = [b for b in message.blocks if b["block_type"] != "tool_call" and b.get("text") != ""]
    taken = {None, ""}
    for call in calls:
        # Some integrations give the tool's name as the id, which the next call would share.
        is_own = call.get("tool_call_id") not in (*taken, call["tool_name"])
        blocks.append(call if is_own else {**call, "tool_call_id": f"call_{new_id()}"})
        taken.add(blocks[-1]["tool_call_id"])
    return with_blocks(message, blocks)


def _with_our_counts(usage: TokenUsage, prompt: list[ChatMessage], reply: Message) -> TokenUsage:
    """The provider's counts where it gave them, and else our tokenizer's."""
    return TokenUsage(
        usage.prompt_tokens or sum(count_blocks(to_message(m).blocks) for m in prompt),
        usage.completion_tokens or reply.tokens - MESSAGE_TOKENS,
        usage.cached_tokens,
    )
