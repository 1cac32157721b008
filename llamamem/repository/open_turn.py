"""Stores a turn in parts, and keeps it whole while others write to the same session."""

import threading
from collections.abc import Sequence

from msgspec.structs import replace

from llamamem.errors import ErasedError
from llamamem.records.message import Message, with_blocks
from llamamem.records.turns import last_question_id
from llamamem.repository.fence import Fence
from llamamem.repository.lists import Change
from llamamem.repository.session_log import SessionLog
from llamamem.repository.tail import Tail


class Superseded(Exception):
    """Another writer added to the turn first. Read it again, and go on from there."""


class OpenTurn:
    """A turn under way. Its question is stored with its first part, not before."""

    def __init__(
        self,
        log: SessionLog,
        before: Tail,
        fence: Fence,
        question: Message,
        stored: Sequence[Message] = (),
    ) -> None:
        """`stored` is what the session held of the turn at `before`, or later."""
        self.log, self.before, self.fence = log, before, fence
        # With `privacy.redact`, only this object has the turn's messages as they were said.
        self._asked, self._unmasked = question, dict[str, Message]()
        self._stored, self._version = self.as_said(stored), before.version
        self.question = self._stored[0] if stored else question
        self._lock = threading.Lock()
        # Whether it stays before turns that were asked later, even if it ends after them.
        self._keeps_place = False

    @property
    def messages(self) -> list[Message]:
        """The turn so far, stored or not."""
        return self._stored or [self.question]

    def as_said(self, stored: Sequence[Message]) -> list[Message]:
        """Stored messages of this turn, with the values that storing masked, where it has them."""
        redactor, messages = self.log.repository.redactor, list(stored)
        for at, message in enumerate(stored if redactor else ()):
            said = self._asked if message.role == "user" else self._unmasked.get(message.id)
            is_masked = said and said.blocks != message.blocks
            if said and is_masked and redactor.message(said).blocks == message.blocks:
                real = replace(message, masked=(), additional_kwargs=said.additional_kwargs)
                messages[at] = with_blocks(real, said.blocks)
        return messages

    def reload(self) -> None:
        """Take in what others have stored of the turn."""
        with self._lock:
            tail = self.log.tail()
            stored = self.as_said(self._read_again(tail))
            self._check_not_removed(stored)
            self.before, self._stored, self._version = tail, stored, tail.version
            self.question = stored[0] if stored else self.question

    def keep_place(self) -> None:
        """Store the question now, so that the turn stays before those that follow."""
        self._keeps_place = True
        self.save([], is_exclusive=False)

    def save(self, new: Sequence[Message], *also: Change, is_exclusive: bool = True) -> None:
        """Append `new` to the turn, with `also`, in one commit. Saving it again does nothing.

        Raises `Superseded` if another writer has added to the turn, unless `is_exclusive` is false.
        """
        with self._lock:
            seen_length = self._version.length
            self.log.update(lambda tail: self._commit(tail, new, also, is_exclusive), seen_length)

    def _commit(
        self, tail: Tail, new: Sequence[Message], also: Sequence[Change], is_exclusive: bool
    ) -> None:
        self._unmasked |= {message.id: message for message in new}
        is_current = tail.version == self._version
        stored = self._stored if is_current else self.as_said(self._read_again(tail))
        self._check_not_removed(stored)
        if stored and new and new[-1].id in _ids(stored):  # Only the store's answer was lost.
            self._stored = stored
            return
        is_ours = _ids(stored) == _ids(self._stored)
        if not is_ours and (is_exclusive or stored[0].id != self.question.id):
            raise Superseded
        parts = list(new) if stored else [self.question, *new]
        if stored and last_question_id(tail.messages) != self.question.id:
            in_place = self._keeps_place or not is_exclusive  # A late result moves no turn.
            parts = [replace(it, turn=self.question.id, in_place=in_place) for it in parts]
        if parts or also:
            tail = self.log.commit(tail, parts, *also, fence=self.fence)
        self._stored, self._version = [*stored, *parts], tail.version

    def _check_not_removed(self, stored: Sequence[Message]) -> None:
        if self._stored and not stored:
            self.fence.check()
            raise ErasedError("the turn was removed while it ran, so the rest was not stored")

    def _read_again(self, tail: Tail) -> list[Message]:
        """The turn as it is stored now."""
        history = tail.history
        if self.question.id in (ids := _ids(history)):
            first = ids.index(self.question.id)
            later = (i for i in range(first + 1, len(ids)) if history[i].role == "user")
            return list(history[first : next(later, None)])
        if self._stored:
            return self.log.turn(self.question.id)
        return self.log.turn_named(self.question.turn_id) if self.question.turn_id else []


def _ids(messages: Sequence[Message]) -> list[str]:
    return [message.id for message in messages]
