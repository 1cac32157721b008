"""The body of a Chat Completions request, as the server at hand wants it."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

from llama_index.core.base.llms.types import ChatMessage, TextBlock, ThinkingBlock, ToolCallBlock
from llama_index.llms.openai.utils import to_openai_message_dict

from llamamem.models.alternation import alternating
from llamamem.models.providers import NO_SIGNATURE
from llamamem.records.convert import CALL_EXTRAS, ORIGIN

Json = dict[str, Any]

_OPENAI_MODEL = re.compile(r"gpt-\d|o\d|chatgpt-|ft:")
_OPENAI_HOSTS = (".openai.com", ".azure.com")
_MISTRAL_MODEL = re.compile(r"stral|mixtral")
_MISTRAL_CALL_ID = re.compile(r"[A-Za-z0-9]{9}")


class ChatEndpoint:
    """One model on one server. It remembers the parameters that the server has refused."""

    def __init__(self, host: str, port: int | None, model: str) -> None:
        # Stored with a reply's reasoning, which only the endpoint that wrote it takes back.
        self.origin = hashlib.sha256(f"{host} {port} {model}".encode()).hexdigest()[:12]
        self.is_openai = host.endswith(_OPENAI_HOSTS) or bool(_OPENAI_MODEL.match(model))
        self._names = f"{host} {model}".lower()
        self._cap_name = "max_completion_tokens" if self.is_openai else "max_tokens"
        self._counts_streams = True
        # OpenAI's small models take tools on this API only if they are told not to reason.
        self._never_reasons = self.is_openai and "-luna" in model
        self._reasons_with_tools = self._takes_temperature = True

    def body(self, messages: Sequence[ChatMessage], parameters: Json, stream: bool) -> Json:
        """The request for `messages`. Parameters that are None are left out."""
        body = {name: value for name, value in parameters.items() if value is not None}
        if "max_tokens" in body:
            body.setdefault(self._cap_name, body.pop("max_tokens"))
        if self._never_reasons or (body.get("tools") and not self._reasons_with_tools):
            body.setdefault("reasoning_effort", "none")
        if not self._takes_temperature:
            body.pop("temperature", None)
        if stream and self._counts_streams:
            body["stream_options"] = {"include_usage": True}
        return body | {"stream": stream, "messages": self._messages(alternating(messages))}

    def learn(self, refusal: str) -> None:
        """Change later requests, if `refusal` names a parameter that has another form."""
        if "stream_options" in refusal:
            self._counts_streams = False
        elif "'max_completion_tokens' instead" in refusal:
            self._cap_name = "max_completion_tokens"
        elif "reasoning_effort to 'none'" in refusal:
            self._reasons_with_tools = False
        elif re.search(r"Unsupported (value|parameter): \W*temperature", refusal):
            self._takes_temperature = False  # LlamaIndex's classes always send one.

    def _messages(self, messages: Sequence[ChatMessage]) -> list[Json]:
        sent = [self._message(message) for message in messages]
        if "deepseek" in self._names or any("reasoning_content" in it for it in sent):
            for message in sent:  # DeepSeek also wants the field on steps that had no reasoning.
                if message["role"] == "assistant":
                    message.setdefault("reasoning_content", "")
        if _MISTRAL_MODEL.search(self._names):
            _shorten_call_ids(sent)
        return sent

    def _message(self, message: ChatMessage) -> Json:
        blocks, extras = message.blocks, message.additional_kwargs
        if len(blocks) == 1 and isinstance(blocks[0], TextBlock) and not extras:
            return {"role": message.role.value, "content": blocks[0].text}
        sent: Json = dict(to_openai_message_dict(message))
        is_own = extras.get(ORIGIN) == self.origin
        for block in blocks:
            if isinstance(block, ThinkingBlock) and (is_own or "deepseek" in self._names):
                sent |= _reasoning(block, is_own)
        if calls := sent.get("tool_calls"):
            if is_own or "gemini" in self._names:
                held = zip(blocks, extras.get(CALL_EXTRAS, ()), strict=False)
                of_calls = [extra for block, extra in held if isinstance(block, ToolCallBlock)]
                for call, extra in zip(calls, of_calls, strict=False):
                    call |= {"extra_content": extra} if extra else {}
            if "gemini" in self._names:
                calls[0].setdefault(
                    "extra_content", {"google": {"thought_signature": NO_SIGNATURE}}
                )
        return sent


def _reasoning(block: ThinkingBlock, is_own: bool) -> Json:
    """The reasoning, under the field that it came in."""
    about = block.additional_information
    text = block.content or about.get("hidden_content") or ""
    field = about.get("field") if is_own else "reasoning_content"
    return {field: text} if field else {}


def _shorten_call_ids(messages: list[Json]) -> None:
    """Mistral's API and templates take only ids of nine letters and digits."""

    def short(call_id: str) -> str:
        fits = _MISTRAL_CALL_ID.fullmatch(call_id)
        return call_id if fits else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    for message in messages:
        if "tool_call_id" in message:
            message["tool_call_id"] = short(message["tool_call_id"])
        for call in message.get("tool_calls", ()):
            call["id"] = short(call["id"])
