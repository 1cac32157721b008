"""Puts one question to a model, and tells a bad batch (given up) from an outage (raised)."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from llama_index.core.llms import ChatMessage

from llamamem.distill.json_replies import BadReply
from llamamem.errors import ModelError
from llamamem.models import Model, ModelReply
from llamamem.models.structured import REJECTED
from llamamem.records.derived import Usage
from llamamem.records.message import MESSAGE_TOKENS
from llamamem.records.tokens import count_tokens
from llamamem.runtime.pools import QUICK

log = logging.getLogger("llamamem")

# The seconds to wait before each try.
PAUSES = (0.0, 0.1, 0.4)
# A lower limit, meant for replies or left at an integration's default, would cut the JSON short.
OUTPUT_TOKENS = 4096


@dataclass(frozen=True)
class BackgroundPrompt:
    """What a model is told to do, the text to do it on, and the JSON schema of its reply."""

    instructions: str
    material: str
    schema: dict[str, Any]

    @property
    def tokens(self) -> int:
        """The size of the prompt."""
        return count_tokens(self.instructions) + count_tokens(self.material) + 2 * MESSAGE_TOKENS


@dataclass(frozen=True)
class Answer[T]:
    """What was read from a reply, or else why none could be used; and what all tries cost."""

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
    """Asks one model for the JSON behind summaries and facts."""

    def __init__(self, model: Model) -> None:
        self.model = model

    async def ask[T](
        self,
        question: BackgroundPrompt,
        read: Callable[[ModelReply], T],
        wanted: Callable[[], Awaitable[bool]],
    ) -> Answer[T]:
        """Try until `read` accepts a reply, the tries run out, or it is no longer `wanted`.

        `read` runs on a thread. An outage raises `ModelError`. Cancelling closes the request.
        """
        usage, failure, note = Usage(), None, ""
        for pause in PAUSES:
            await asyncio.sleep(pause)
            if failure and not await wanted():
                break
            try:
                reply = await self._send(question, note)
                usage += Usage(1, reply.usage.prompt_tokens, reply.usage.completion_tokens)
                return Answer(await QUICK.run(read, reply), usage)
            except BadReply as error:
                failure = str(error)
                # At temperature 0, the same prompt would only bring the same reply.
                note = f"\nAn earlier try failed: {failure}. {error.hint}"
                log.info("a reply was not used: %s", failure)
        return Answer(None, usage, failure)

    async def _send(self, question: BackgroundPrompt, note: str) -> ModelReply:
        messages = _prompt(question.instructions + note, question.material)
        try:
            return await self.model.reply(
                messages, schema=question.schema, min_output_tokens=OUTPUT_TOKENS
            )
        except ModelError as error:
            if error.status not in REJECTED and not error.timed_out:
                raise
            # In an outage this fails too, as it does where a bad key is answered with 400.
            await self.model.reply(_prompt("Say OK.", "OK?"))
            if error.timed_out:  # Some batches send a small model into a loop that never ends.
                raise BadReply("the reply took longer than llm.timeout") from None
            raise BadReply(f"the server rejected the batch with HTTP {error.status}") from None


def _prompt(instructions: str, material: str) -> list[ChatMessage]:
    return [ChatMessage(role="system", content=instructions), ChatMessage(material)]
