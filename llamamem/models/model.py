"""The one way in which turns and background work call a language model."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from llama_index.core.base.llms.types import ChatMessage, ChatResponse
from llama_index.core.llms import LLM
from llama_index.core.tools import BaseTool
from msgspec.structs import replace

from llamamem.errors import LlamaMemError, ModelError
from llamamem.models.alternation import alternating
from llamamem.models.attachments import has_links, with_links_fetched, without_earlier_attachments
from llamamem.models.calling import ModelCall
from llamamem.models.claude_models import Bedrock, Claude
from llamamem.models.provider_errors import to_model_error
from llamamem.models.providers import (
    ChatCompletions,
    Gemini,
    Ollama,
    Options,
    Provider,
    Responses,
    without_thinking,
)
from llamamem.models.react import answer_only, react_prompt, read_step
from llamamem.models.reply import ModelReply, OnDelta, TokenUsage
from llamamem.models.structured import REJECTED, Schema, refuses_schema, with_instruction
from llamamem.records.codec import new_id, storable_json
from llamamem.records.convert import count_chat_message, to_message
from llamamem.records.message import (
    MESSAGE_TOKENS,
    Message,
    call_block,
    with_blocks,
)
from llamamem.runtime.pools import QUICK, SLOW

log = logging.getLogger("llamamem")

# By the name of the integration's class, which spares importing each of them.
_PROVIDERS: dict[str, type[Provider]] = {
    "OpenAI": ChatCompletions,
    "OpenAIResponses": Responses,
    "Anthropic": Claude,
    "BedrockConverse": Bedrock,
    "GoogleGenAI": Gemini,
    "Ollama": Ollama,
}
# What integrations leave in a reply's `additional_kwargs` that is no part of the message.
_NOT_KEPT = {
    *("usage", "stop_reason", "thinking_delta", "status", "tool_call_id"),
    *("prompt_tokens", "completion_tokens", "total_tokens"),
}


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
        self._refused_schemas: list[tuple[Schema, bool]] = []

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
        min_output_tokens: int = 0,
    ) -> ModelReply:
        """Ask the model once, on any loop. `messages` start with the system prompt, if any.

        With `schema` the answer should be JSON of that shape, which the caller checks. With
        `on_delta` the answer is streamed. A lower limit on the model's output is raised to
        `min_output_tokens`. Cancelling closes the request. Raises `ModelError`.
        """
        with self.calling():
            llm = await SLOW.run(lambda: self.llm) if self._llm is None else self._llm
            provider = await _provider_of(llm, min_output_tokens)
            enforced = {}
            if schema is not None:
                messages = with_instruction(messages, schema)
                if (schema, bool(tools)) not in self._refused_schemas:
                    enforced = provider.schema_options(schema, bool(tools))
        ask = partial(self._ask_with_fallback, provider, messages, tools, on_delta)
        try:
            return await ask(enforced)
        except ModelError as error:
            if not (schema and enforced and refuses_schema(error)):
                raise
        reply = await ask({})
        self._refused_schemas.append((schema, bool(tools)))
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

    async def _ask_with_fallback(
        self,
        provider: Provider,
        messages: list[ChatMessage],
        tools: Sequence[BaseTool],
        on_delta: OnDelta | None,
        options: Options,
    ) -> ModelReply:
        """A stored block that this model refuses must not fail every later turn of its session."""
        has_streamed = False

        def pass_on(delta: str) -> None:
            nonlocal has_streamed
            has_streamed = True
            if on_delta:
                on_delta(delta)

        try:
            return await self._ask(provider, messages, tools, on_delta and pass_on, options)
        except ModelError as error:
            # An integration raises with no status for a block that it cannot write, and
            # llama.cpp answers 500 for one that its model cannot read.
            if has_streamed or error.timed_out or error.status not in (None, 500, *REJECTED):
                raise
            plain = without_earlier_attachments(messages)
            plain = without_thinking(plain) if "thinking" in str(error) else plain
            if plain == messages:
                raise
        log.warning("%s refused a prompt; asking again without its earlier blocks", self.name)
        return await self._ask(provider, plain, tools, on_delta, options)

    async def _ask(
        self,
        provider: Provider,
        messages: list[ChatMessage],
        tools: Sequence[BaseTool],
        on_delta: OnDelta | None,
        options: Options,
    ) -> ModelReply:
        with self.calling():
            options, is_react = dict(options), bool(tools) and not provider.calls_functions
            if not (provider.calls_functions and (tools or provider.takes_steps_without_tools)):
                messages, tools = react_prompt(messages, tools), ()
            if is_react:
                options, on_delta = {}, on_delta and answer_only(on_delta)
            if not provider.fetches_urls and has_links(messages):
                messages = await SLOW.run(with_links_fetched, messages)
            messages = provider.shape(alternating(messages), tools, options)
            call = ModelCall(provider, messages, tools, options, on_delta)
            response = await call.send()
            call.outcome.raise_if_failed()
            provider.finish(response.message, call.outcome)
            message = _to_reply(provider.llm, response, bool(tools), call.outcome.is_cut)
        usage = _with_our_counts(call.outcome.usage, messages, message)
        message, retry = read_step(message) if is_react else (message, [])
        if message.cut and message.tool_calls:
            raise ModelError("the model's tool call was cut off, so it was not run")
        return ModelReply(message, usage, retry, call.outcome.is_refused)


async def _provider_of(llm: LLM, min_output_tokens: int) -> Provider:
    kind = provider_class(type(llm))
    if kind is Provider or type(llm).__name__ == "OpenAIChat":
        return kind(llm, min_output_tokens)
    return await QUICK.run(kind, llm, min_output_tokens)  # It may have to build a client.


@cache
def provider_class(kind: type[Any]) -> type[Provider]:
    """What knows the ways of the integration that `kind` is, or is built on."""
    names = [base.__name__ for base in kind.__mro__ if base.__module__.startswith("llama_index.")]
    return next((_PROVIDERS[name] for name in names if name in _PROVIDERS), Provider)


def _to_reply(llm: Any, response: ChatResponse, has_tools: bool, is_cut: bool) -> Message:
    """The response as a message of ours, in which each tool call has an id of its own."""
    extras = {k: v for k, v in response.message.additional_kwargs.items() if k not in _NOT_KEPT}
    said = response.message.model_copy(update={"additional_kwargs": extras})
    message = replace(to_message(said), role="assistant", cut=is_cut)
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
        usage.prompt_tokens or sum(map(count_chat_message, prompt)),
        usage.completion_tokens or reply.tokens - MESSAGE_TOKENS,
        usage.cached_tokens,
    )
