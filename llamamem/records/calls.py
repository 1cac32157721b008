"""Tool calls as they are stored, and what became of each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from llamamem.records.message import Block, Message, new_message, text_block
from llamamem.records.turns import last_question_id


class StoredCall(NamedTuple):
    """One tool call, as the model made it."""

    step: Message
    number: int

    @property
    def key(self) -> str:
        """Names the call for ever, unlike the provider's id, which may repeat."""
        return f"{self.step.id}-{self.number}"

    @property
    def block(self) -> Block:
        """The call's name, arguments and provider's id."""
        return self.step.tool_calls[self.number]

    @property
    def name(self) -> str:
        """The tool's name."""
        return str(self.block["tool_name"])

    @property
    def needs_approval(self) -> bool:
        """Whether its tool was marked so when the call was made."""
        return self.number in self.step.waiting

    @property
    def is_masked(self) -> bool:
        """Whether storing hid some of its arguments, so that it cannot be run from the store."""
        return self.number in self.step.masked

    def result(self, blocks: list[Block], **fields: Any) -> Message:
        """A message that answers the call. `fields` are further fields of `Message`."""
        extras = {"tool_call_id": self.block["tool_call_id"], "name": self.name}
        return new_message("tool", blocks, additional_kwargs=extras, **fields)

    def refusal(self, reason: str, stored: Sequence[Message]) -> Message:
        """The result of a call that was not approved, to go after the `stored` messages."""
        text = "The call was refused, so the tool did not run."
        blocks = [text_block(f"{text} Reason: {reason}" if reason else text)]
        result = self.result(blocks, outcome="refused")
        question_id = self.question_id(stored)
        is_last = question_id == last_question_id(stored)
        return result if is_last else replace(result, turn=question_id, in_place=True)

    def question_id(self, stored: Sequence[Message]) -> str | None:
        """Of the call's turn. `stored` holds the step, and its question before it."""
        index = [message.id for message in stored].index(self.step.id)
        return self.step.turn or last_question_id(stored[:index])


def calls_with_results(messages: Sequence[Message]) -> list[tuple[StoredCall, Message | None]]:
    """Each call among `messages`, with its latest result."""
    found: list[tuple[StoredCall, Message | None]] = []
    places: dict[str | None, list[int]] = {}
    for message in messages:
        ids = [block.get("tool_call_id") for block in message.tool_calls]
        places |= {call_id: [] for call_id in ids}
        for number, call_id in enumerate(ids):
            places[call_id].append(len(found))
            found.append((StoredCall(message, number), None))
        # Calls of one step that share an id are answered in order.
        if message.role == "tool" and (sharing := places.get(message.tool_call_id)):
            place = sharing.pop(0) if len(sharing) > 1 else sharing[0]
            found[place] = found[place][0], message
    return found


def unanswered_marked_calls(stored: Sequence[Message]) -> list[StoredCall]:
    """Calls that needed approval and have no result. A newer user message ends any such wait."""
    start = len(stored)
    while start and stored[start - 1].role != "user":
        start -= 1
    if not any(message.waiting for message in stored[start:]):
        return []
    calls = calls_with_results(stored[start:])
    return [call for call, result in calls if call.needs_approval and not result]
