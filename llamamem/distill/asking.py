"""Puts one question to a model, and tells a bad batch (given up) from an outage (raised)."""

import logging
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llama_index.core.llms import ChatMessage, ChatResponse

from llamamem.distill.replies import BadReply, usage_of
from llamamem.errors import ModelError
from llamamem.models import Model
from llamamem.records.derived import Usage
from llamamem.records.message import MESSAGE_TOKENS
from llamamem.records.tokens import count_tokens

log = logging.getLogger("llamamem")

# The seconds to wait before each try.
PAUSES = (0.0, 0.1, 0.4)
# The server understood the request and will not take it.
_REJECTED = (400, 413, 415, 422)
# What servers that lack structured output answer to a request for it.
_UNSUPPORTED = (*_REJECTED, 500, 501)


@dataclass(frozen=True)
class Question:
    instructions: str
    material: str
    schema: dict[str, Any]

    @property
    def tokens(self) -> int:
        return count_tokens(self.instructions) + count_tokens(self.material) + 2 * MESSAGE_TOKENS


@dataclass(frozen=True)
class Answer[T]:
    value: T | None = None
    usage: Usage = Usage()  # noqa: RUF009  It is frozen.
    failure: str | None = None


def object_schema(**properties: dict[str, Any]) -> dict[str, Any]:
    """In the form that OpenAI's strict mode demands."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


class Asker:
    def __init__(self, model: Model) -> None:
        self.model = model
        # Whether the server takes a JSON schema. None until a call has shown it.
        self._takes_schema: bool | None = None

    def ask[T](
        self, question: Question, read: Callable[[ChatResponse], T], wanted: Callable[[], bool]
    ) -> Answer[T]:
        """Try until `read` accepts a reply, the tries run out, or it is no longer `wanted`."""
        usage, failure, note = Usage(), None, ""
        for pause in PAUSES:
            time.sleep(pause)
            if failure and not wanted():
                break
            asked = Question(question.instructions + note, question.material, question.schema)
            try:
                response = self._send(asked)
                usage += usage_of(response, asked.tokens)
                return Answer(read(response), usage)
            except BadReply as error:
                failure = str(error)
                # At temperature 0, the same prompt would only bring the same reply.
                note = f"\nAn earlier try failed: {failure}. {error.hint}"
                log.info("a reply was not used: %s", failure)
        return Answer(None, usage, failure)

    def _send(self, question: Question) -> ChatResponse:
        messages = [
            ChatMessage(role="system", content=question.instructions),
            ChatMessage(role="user", content=question.material),
        ]
        try:
            return self._chat_in_shape(messages, question.schema)
        except ModelError as error:
            if error.status not in _REJECTED and not error.timed_out:
                raise
            # In an outage this fails too, as it does where a bad key is answered with 400.
            self._chat([ChatMessage(role="system", content="Say OK."), ChatMessage("OK?")])
            if error.timed_out:  # Some batches send a small model into a loop that never ends.
                raise BadReply("the reply took longer than llm.timeout") from None
            raise BadReply(f"the server rejected the batch with HTTP {error.status}") from None

    def _chat_in_shape(self, messages: list[ChatMessage], schema: dict[str, Any]) -> ChatResponse:
        if self._takes_schema is not False and self._speaks_openai():
            spec = {"name": "result", "strict": True, "schema": schema}
            try:
                response = self._chat(
                    messages, response_format={"type": "json_schema", "json_schema": spec}
                )
            except ModelError as error:
                if self._takes_schema or error.status not in _UNSUPPORTED:
                    raise
            else:
                self._takes_schema = True
                return response
        response = self._chat(messages)
        self._takes_schema = False
        return response

    def _speaks_openai(self) -> bool:
        llm = self.model.llm
        module = sys.modules.get("llama_index.llms.openai")  # Slow to import for nothing.
        return module is not None and isinstance(llm, module.OpenAI)

    def _chat(self, messages: list[ChatMessage], **options: Any) -> ChatResponse:
        with self.model.calling():
            return self.model.llm.chat(messages, **options)
