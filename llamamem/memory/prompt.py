"""The prompt, as a pure function of the history, the summaries, what was recalled and budgets.

It holds no system message: what users said must not gain a system prompt's authority.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from llama_index.core.base.llms.types import ChatMessage, TextBlock

from llamamem.memory.repair import repair
from llamamem.memory.shorten import shorten_text, shorten_turn
from llamamem.memory.window import Window, last_turns
from llamamem.records.convert import to_chat_message
from llamamem.records.derived import Summary
from llamamem.records.markup import defuse, section
from llamamem.records.message import Message, split_turns, total_tokens
from llamamem.records.prompt_record import Recalled
from llamamem.records.tokens import count_tokens

SECTION_END = "\n\n"
SMALLEST_SECTION_TOKENS = 8
SMALLEST_TURN_TOKENS = 40


class PromptSection(NamedTuple):
    """Tagged text that the prompt adds, with its size."""

    text: str = ""
    tokens: int = 0


NO_SECTION = PromptSection()


@dataclass(frozen=True)
class Prompt:
    """All that one model call is sent, but for the system prompt."""

    # The window as it is sent: repaired, and shortened where it had to be.
    messages: list[Message]
    summary: Summary | None
    summary_section: PromptSection
    state_section: PromptSection
    recalled: Recalled
    # Where the question is in `messages`, or their end if the runner will add it itself.
    question_index: int
    documents: PromptSection = NO_SECTION

    def chat_messages(self) -> list[ChatMessage]:
        """The summary leads. State and recalled text change often, so they ride at the end."""
        messages = list(map(to_chat_message, self.messages))
        recalled = self.recalled.text and self.recalled.text + SECTION_END
        riders = self.state_section.text + recalled + self.documents.text
        if riders:
            _put_before(messages, self.question_index, riders)
        if self.summary_section.text:
            _put_before(messages, 0, self.summary_section.text)
        return messages


def _put_before(messages: list[ChatMessage], index: int, text: str) -> None:
    if index == len(messages) or messages[index].role != "user":
        messages.insert(index, ChatMessage(role="user", content=text.removesuffix(SECTION_END)))
        return
    blocks = messages[index].blocks
    if blocks and isinstance(blocks[0], TextBlock):
        blocks[0].text = text + blocks[0].text
    else:
        blocks.insert(0, TextBlock(text=text))


def fit_window(
    history: Sequence[Message], window: Window, other_tokens: int, lendable: int = 0
) -> tuple[int, list[Message]]:
    """Where in `history` the window starts, and its messages as they are sent.

    To keep the previous turn, it may go over its limit by `lendable` tokens.
    """
    first, newest = window.first_kept(history, other_tokens), last_turns(history, 1)
    limit = window.token_limit - other_tokens
    sent = repair(history[first:])
    used = total_tokens(sent)
    if used > limit:  # Repairs add tokens.
        for turn in split_turns(history[first:newest]):
            if used > limit:
                first, used = first + len(turn), used - total_tokens(repair(turn))
        sent = repair(history[first:])
    if first < newest and used <= limit:
        return first, sent

    previous = last_turns(history, 2)
    has_previous = previous < newest and window.max_turns != 1 and history[previous].role == "user"
    before = repair(history[previous:newest], followed=True) if has_previous and limit > 0 else []
    if used > limit and sent:
        question = total_tokens([message for message in sent if message.role == "user"])
        set_aside = min(total_tokens(before), max(limit - question, 0) // 4)
        # A question that is over the limit by itself must still leave room for tool results.
        room = limit - set_aside if question < limit else question + window.token_limit // 2
        sent = shorten_turn(sent, room, ("tool", "assistant"))
    room = max(limit - total_tokens(sent), 0)
    before = _fit_previous(before, room - min(window.summary_tokens, room // 4), lendable)
    return (previous, before + sent) if before else (first, sent)


def _fit_previous(turn: list[Message], room: int, lendable: int) -> list[Message]:
    """A follow-up needs the turn before it: whole if borrowing allows, or else shortened."""
    for limit, roles in (
        (room, ("tool",)),
        (room + lendable, ("tool",)),
        (max(room, lendable // 2), ("tool", "assistant", "user")),
    ):
        is_legible = "user" not in roles or limit >= SMALLEST_TURN_TOKENS
        if is_legible and total_tokens(fitted := shorten_turn(turn, limit, roles)) <= limit:
            return fitted
    return []


def choose_summary(summaries: Sequence[Summary], window_start: int) -> Summary | None:
    """The first that leaves no gap before the window. Later ones would change the prefix."""
    written = [summary for summary in summaries if summary.rolling]
    return next((s for s in written if s.stop >= window_start), written[-1] if written else None)


def fit_section(tag: str, body: str, limit: int) -> PromptSection:
    """`body` in its tags, shortened to `limit` tokens. Empty if there is too little room."""
    room = limit - _frame_tokens(tag)
    if not body or room < SMALLEST_SECTION_TOKENS:
        return PromptSection()
    text = section(tag, shorten_text(defuse(body), room)) + SECTION_END
    return PromptSection(text, count_tokens(text))


@lru_cache
def _frame_tokens(tag: str) -> int:
    """The tags, and a message's own framing in case the section has to stand alone."""
    return count_tokens(section(tag, "x") + SECTION_END) + 4
