"""Builds a reply from a Chat Completions response, whole or streamed, from any server."""

import json
from dataclasses import dataclass
from typing import Any

from llama_index.core.base.llms.types import (
    ChatMessage,
    ChatResponse,
    ContentBlock,
    TextBlock,
    ThinkingBlock,
    ToolCallBlock,
)

from llamamem.models.outcome import ProviderError
from llamamem.records.codec import new_id
from llamamem.records.convert import CALL_EXTRAS, ORIGIN

Json = dict[str, Any]


@dataclass
class _PartialCall:
    index: int | None
    id: str
    name: str = ""
    arguments: str = ""
    extra: Json | None = None


class CompletionReader:
    """Reads plain JSON, since building objects for each streamed token costs more than the rest."""

    def __init__(self, origin: str) -> None:
        self._origin = origin
        self._text: list[str] = []
        self._thoughts: list[str] = []
        self._about_thoughts: Json = {}
        self._calls: list[_PartialCall] = []
        self._refusal = ""
        self._head: Json = {}
        self._reason: str | None = None
        self._usage: Json | None = None
        self._is_stream = self._has_choice = False

    def read(self, body: object) -> str:
        """Take in a whole response or one chunk of a stream. Returns the text that it adds."""
        if not isinstance(body, dict):
            raise ProviderError("the response is not a chat completion")
        _raise_if_error(body)
        self._head = self._head or body
        self._usage = body.get("usage") or self._usage
        if not (choices := body.get("choices")):
            return ""
        choice, self._has_choice = choices[0], True
        _raise_if_error(choice)
        self._reason = choice.get("finish_reason") or self._reason
        self._is_stream = "delta" in choice
        part = choice.get("delta") or choice.get("message") or {}
        text = part.get("content") or ""
        if isinstance(text, list):
            text = self._read_parts(text)
        if refusal := part.get("refusal"):
            self._refusal += refusal
            text += refusal
        self._read_reasoning(part)
        for call in part.get("tool_calls") or ():
            self._read_call(call)
        self._text.append(text)
        return text

    def finish(self) -> ChatResponse:
        """The whole response. Raises `ProviderError` if the server sent no reply."""
        if not self._has_choice:
            said = self._head.get("message") or self._head.get("detail") or "no choices"
            raise ProviderError(f"the server sent no reply ({said})")
        # A stream that just stops raises nothing, but it gives no reason either.
        self._reason = self._reason or ("incomplete" if self._is_stream else "stop")
        return self.so_far()

    def so_far(self, delta: str | None = None) -> ChatResponse:
        """The response up to now. Its `raw` is shaped like a whole chat completion."""
        text = "".join(self._text)
        blocks: list[ContentBlock] = []
        if about := self._about_thoughts:
            thoughts = "".join(self._thoughts)
            blocks.append(ThinkingBlock(content=thoughts, additional_information=dict(about)))
        if text or not self._calls:
            blocks.append(TextBlock(text=text))
        extras: Json = {}
        if any(call.extra for call in self._calls):
            extras[CALL_EXTRAS] = [None] * len(blocks) + [call.extra for call in self._calls]
        if extras or about:
            extras[ORIGIN] = self._origin
        blocks += [
            ToolCallBlock(tool_call_id=c.id, tool_name=c.name, tool_kwargs=c.arguments or {})
            for c in self._calls
        ]
        said = {"role": "assistant", "content": text, "refusal": self._refusal or None}
        choice = {"index": 0, "message": said, "finish_reason": self._reason}
        counts = ("prompt_tokens", "completion_tokens", "total_tokens")
        return ChatResponse(
            message=ChatMessage(role="assistant", blocks=blocks, additional_kwargs=extras),
            delta=delta,
            raw={**self._head, "choices": [choice], "usage": self._usage},
            additional_kwargs={name: self._usage.get(name) for name in counts if self._usage},
        )

    def _read_parts(self, parts: list[Any]) -> str:
        """Mistral's reasoning models give `content` as a list of text and thinking."""
        for part in parts:
            if isinstance(part, dict) and isinstance(thinking := part.get("thinking"), list):
                self._thoughts.append(self._read_parts(thinking))
                self._about_thoughts["field"] = None
        return "".join(p if isinstance(p, str) else p.get("text") or "" for p in parts)

    def _read_reasoning(self, part: Json) -> None:
        if isinstance(thought := part.get("reasoning_content"), str):
            self._thoughts.append(thought)
            self._about_thoughts["field"] = "reasoning_content"
        elif (thought := part.get("reasoning")) and isinstance(thought, str):
            self._thoughts.append(thought)
            self._about_thoughts["field"] = "reasoning"

    def _read_call(self, piece: Json) -> None:
        """Servers mark a new call by its index, by its id, or only by giving a name again."""
        function = piece.get("function") or {}
        index, call_id, name = piece.get("index"), piece.get("id"), function.get("name") or ""
        call = next((it for it in reversed(self._calls) if index in (None, it.index)), None)
        if (
            call is None
            or not self._is_stream
            or (name and call.name and call_id and call_id != call.id)
            or (name and call.name and _is_whole(call.arguments) and function.get("arguments"))
            or (name and call.name and index is None and not call_id)
        ):
            call = _PartialCall(index, call_id or f"call_{new_id()}")
            self._calls.append(call)
        if name != call.name:  # Some servers repeat the name in every piece.
            call.name += name
        arguments = function.get("arguments") or ""
        call.arguments += arguments if isinstance(arguments, str) else json.dumps(arguments)
        call.extra = piece.get("extra_content") or call.extra


def _is_whole(arguments: str) -> bool:
    try:
        return arguments.rstrip().endswith("}") and isinstance(json.loads(arguments), dict)
    except ValueError:
        return False


def _raise_if_error(holder: Json) -> None:
    if error := holder.get("error"):
        details = error if isinstance(error, dict) else {}
        raise ProviderError(str(details.get("message") or error), details.get("code"))
