"""The prompt for a client that calls its model itself, and the fence for storing its reply."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
from llama_index.core.base.llms.types import ChatMessage, TextBlock, VideoBlock

from llamamem.errors import InputError
from llamamem.memory.explanation import Explanation
from llamamem.models.alternation import alternating
from llamamem.records.prompt_record import Hit
from llamamem.repository.core import Repository
from llamamem.repository.fence import Fence, FenceMark, mark_now
from llamamem.repository.names import decode_id, encode_id, user_id_of
from llamamem.session import Session


@dataclass(frozen=True)
class ClientContext:
    """What `engine.context` gives for one question."""

    # The window, the summary and where the tokens went.
    explanation: Explanation = field(repr=False)
    # Pass it to `engine.add`, which then refuses a reply if what it quotes was erased meanwhile.
    fence: str

    @property
    def text(self) -> str:
        """The recalled block, for a client that keeps the recent turns itself. It may be empty."""
        return self.explanation.recalled.text

    @property
    def hits(self) -> tuple[Hit, ...]:
        """The pieces of memory in `text`."""
        return self.explanation.recalled.hits

    @property
    def warnings(self) -> tuple[str, ...]:
        """Why recall may have found less than is stored."""
        return self.explanation.warnings

    @cached_property
    def messages(self) -> list[dict[str, Any]]:
        """The whole prompt as OpenAI chat dicts. The last is the question, after `text`."""
        return openai_dicts(alternating(self.explanation.messages))


class MemoryRead(NamedTuple):
    """What a context read of one user's memory, and when. Its ids are percent-encoded."""

    user: str
    mark: FenceMark
    sessions: list[str | None]


def build_context(
    session: Session,
    question: str | ChatMessage,
    now: datetime | str | None,
    system_prompt: str | None,
) -> ClientContext:
    """The session's preview of `question`, with a fence on every memory that it read."""
    view = session.view
    marks = {it: mark_now(view.log.repository, it) for it in (session.owner, *view.shared)}
    found = session.preview(question, now, system_prompt=system_prompt)
    reads = []
    for owner, mark in marks.items():
        user_id, is_own = user_id_of(owner), owner == session.owner
        quoted = [it for it in found.recalled.hits if it.owner == (None if is_own else user_id)]
        sessions = {it.session_id for it in quoted} | ({session.session_id} if is_own else set())
        if sessions:
            names = [it and encode_id(it) for it in sessions]
            reads.append(MemoryRead(encode_id(user_id), mark, names))
    return ClientContext(found, base64.urlsafe_b64encode(msgspec.json.encode(reads)).decode())


def fenced_users(fence: str) -> list[str]:
    """The users whose memories a context read: its own first, then shared ones."""
    return [user_id for user_id, _, _ in _parse(fence)]


def load_fence(
    fence: str, repository: Repository, user_id: str, owner_of: Callable[[str], str]
) -> Fence:
    """The fence for a commit of this user's. Raises `ErasedError` if shared memory was erased."""
    fences = []
    for user, mark, sessions in _parse(fence):
        fences.append(Fence(repository, owner_of(user), (), mark))
        fences[-1].note_read(sessions)
    own, *shared = fences
    if own.owner != owner_of(user_id):
        raise InputError("the fence is from another user's context")
    for other in shared:
        other.check()
    return own


def openai_dicts(messages: Sequence[ChatMessage]) -> list[dict[str, Any]]:
    """A prompt as Chat Completions takes it. That API has no videos, so each becomes a mark."""
    from llama_index.llms.openai.utils import to_openai_message_dict

    def without_video(message: ChatMessage) -> ChatMessage:
        mark = TextBlock(text="[video]")
        blocks = [mark if isinstance(it, VideoBlock) else it for it in message.blocks]
        return message.model_copy(update={"blocks": blocks})

    return [dict(to_openai_message_dict(without_video(it))) for it in messages]


def _parse(fence: str) -> list[tuple[str, FenceMark, list[str | None]]]:
    try:
        first, *others = msgspec.json.decode(base64.urlsafe_b64decode(fence), type=list[MemoryRead])
        return [
            (decode_id(user), mark, [it and decode_id(it) for it in sessions])
            for user, mark, sessions in (first, *others)
        ]
    except ValueError, TypeError, msgspec.DecodeError:
        raise InputError("`fence` is not one that `context` gave") from None
