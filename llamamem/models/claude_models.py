"""Claude, through Anthropic's API and through Bedrock's Converse API.

Claude's thinking block is bound to all that came before it: the system prompt, the tools and the
messages. Ours change, as recalled text does and as the window moves. So a block is stored with a
digest of the prompt that it answered, and is sent back only behind the same prompt.
"""

import hashlib
import re
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from llama_index.core.base.llms.types import ChatMessage, DocumentBlock, ThinkingBlock
from llama_index.core.tools import BaseTool

from llamamem.models.connections import on_shared_connections
from llamamem.models.outcome import Outcome
from llamamem.models.providers import Options, Provider, has_own_chat, with_chat_blocks
from llamamem.models.structured import Schema

_PROMPT_DIGEST = "prompt_digest"
# Anthropic's client no longer has these arguments, though older models still take them.
_SAMPLING = ("temperature", "top_p", "top_k")


class _EmptyThought(str):
    """Claude may sign a thought without showing it, and LlamaIndex leaves out what is falsy."""

    def __bool__(self) -> bool:
        return True


class BoundThinking(Provider):
    """Sends back only the thinking blocks that are still valid."""

    fetches_urls = False

    def shape(
        self, messages: list[ChatMessage], tools: Sequence[BaseTool], options: Options
    ) -> list[ChatMessage]:
        """`messages` without the thinking that another prompt, or another provider, brought."""
        specs = [tool.metadata.to_openai_tool(skip_length_check=True) for tool in tools]
        digest, shaped = hashlib.sha256(repr((self.llm.model, specs)).encode()), []
        for message in messages:
            blocks = [kept for b in message.blocks if (kept := _if_valid(b, digest.hexdigest()))]
            # The integration writes cache marks into a message's `additional_kwargs`.
            extras = dict(message.additional_kwargs)
            shaped.append(
                message.model_copy(update={"blocks": blocks, "additional_kwargs": extras})
            )
            digest.update(repr((message.role.value, blocks)).encode())
        self._digest = digest.hexdigest()
        return shaped

    def finish(self, reply: ChatMessage, outcome: Outcome) -> None:
        """Note in each thinking block which prompt it answered."""
        for block in reply.blocks:
            if isinstance(block, ThinkingBlock):
                block.additional_information[_PROMPT_DIGEST] = self._digest


class Claude(BoundThinking):
    """LlamaIndex's `Anthropic`."""

    def __init__(self, llm: Any, min_output_tokens: int) -> None:
        super().__init__(llm, min_output_tokens)
        if has_own_chat(type(llm)):
            return
        self._use_copy("max_tokens", min_output_tokens)
        client = on_shared_connections(llm._aclient, "anthropic")
        if client is not llm._aclient:
            client.messages.create = partial(_create_with_sampling, client.messages.create)
            self.llm._aclient = client

    def shape(
        self, messages: list[ChatMessage], tools: Sequence[BaseTool], options: Options
    ) -> list[ChatMessage]:
        """A turn that has lost its thinking cannot go on with thinking of a fixed budget."""
        shaped = super().shape(messages, tools, options)
        if _needs_missing_thinking(self.llm.thinking_dict, shaped):
            options["thinking"] = {"type": "disabled"}
        return shaped

    def schema_options(self, schema: Schema, has_tools: bool) -> Options:
        """Part of the output config."""
        from anthropic import transform_schema

        asked = {"format": {"type": "json_schema", "schema": transform_schema(schema)}}
        return {"output_config": self.llm.additional_kwargs.get("output_config", {}) | asked}


class Bedrock(BoundThinking):
    """LlamaIndex's `BedrockConverse`."""

    takes_steps_without_tools = False

    def __init__(self, llm: Any, min_output_tokens: int) -> None:
        super().__init__(llm, min_output_tokens)
        self.sync_only = "aioboto3" not in sys.modules  # The integration imports it if it can.
        self._is_copy = not has_own_chat(type(llm))
        if self._is_copy:
            self._use_copy("max_tokens", min_output_tokens)

    def shape(
        self, messages: list[ChatMessage], tools: Sequence[BaseTool], options: Options
    ) -> list[ChatMessage]:
        """As for Claude. Bedrock also refuses a dot in a document's name."""
        named = [with_chat_blocks(m, list(map(_with_plain_title, m.blocks))) for m in messages]
        shaped = super().shape(named, tools, options)
        if self._is_copy and _needs_missing_thinking(self.llm.thinking, shaped):
            self.llm.thinking = None
        return shaped

    def finish(self, reply: ChatMessage, outcome: Outcome) -> None:
        """The integration drops a stream's stop reason, but keeps the counts that follow it."""
        super().finish(reply, outcome)
        if outcome.reason is None and not 0 < outcome.completion_tokens < self.llm.max_tokens:
            outcome.reason = "incomplete"


def _if_valid(block: Any, digest: str) -> Any:
    if not isinstance(block, ThinkingBlock):
        return block
    about = block.additional_information
    if about.get(_PROMPT_DIGEST) != digest or not about.get("signature"):
        return None
    return block.model_copy(update={"content": block.content or _EmptyThought()})


def _needs_missing_thinking(setting: Any, messages: list[ChatMessage]) -> bool:
    question = max((i for i, m in enumerate(messages) if m.role == "user"), default=0)
    first_step = messages[question + 1 : question + 2]
    is_missing = any(not isinstance(step.blocks[0], ThinkingBlock) for step in first_step)
    return is_missing and (setting or {}).get("type") == "enabled"


def _with_plain_title(block: Any) -> Any:
    if not isinstance(block, DocumentBlock):
        return block
    title = " ".join(re.findall(r"[A-Za-z0-9()\[\]-]+", block.title or "")) or "document"
    return block.model_copy(update={"title": title})


def _create_with_sampling(create: Any, **arguments: Any) -> Any:
    sampling = {name: arguments.pop(name) for name in _SAMPLING if name in arguments}
    return create(**arguments | {"extra_body": sampling | arguments.get("extra_body", {})})
