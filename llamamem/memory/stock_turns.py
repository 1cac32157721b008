"""Follows the turns of stock runners, which store a question first and its reply later.

A runner never says which question a reply answers, or which read it rests on. Agents' steps share a
run id, and chat engines keep one context for a turn, so those tell the callers apart.
"""

import copy
import threading
from collections import Counter
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from llamamem.errors import ErasedError
from llamamem.memory.merge import store_history
from llamamem.records.codec import new_id
from llamamem.records.message import Message, is_reply, new_message, text_block, with_blocks
from llamamem.records.prompt_record import Recalled
from llamamem.repository.fence import Fence, FenceMark
from llamamem.repository.open_turn import OpenTurn, Superseded
from llamamem.repository.session_log import SessionLog
from llamamem.repository.tail import Tail
from llamamem.runtime.tracing import workflow_run_id
from llamamem.stores.contract import Version

# How many sessions one context follows, and how many ended runs one memory keeps.
REMEMBERED = 64

_in_context: ContextVar[tuple[tuple[object, CallerState], ...]] = ContextVar("llamamem", default=())


@dataclass(kw_only=True)
class CallerState:
    """Where one caller stands."""

    turn: OpenTurn | None = None
    # The caller has read the memory since it stored the question.
    was_asked: bool = False
    # Of a read that no question has followed yet, and the text that it was for.
    read_fence: Fence | None = None
    read_query: str | None = None
    # Agents read the memory again after each tool step and after the reply. One recall serves all.
    recalled: Recalled | None = None
    # Steps that bound tools have stored, and that the agent still holds and sends itself.
    early_steps: list[Message] = field(default_factory=list)
    # The keys of their calls that have begun.
    running: set[str] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def is_open(self) -> bool:
        """Whether it has a question that waits for its reply."""
        return self.turn is not None and not is_reply(self.turn.messages[-1])


class StockTurns:
    """The progress of each caller of one memory."""

    def __init__(self, log: SessionLog) -> None:
        self._log, self._key = log, (id(log.repository), *log.key)
        self._runs: dict[str, CallerState] = {}
        # For a caller that has moved: to a thread with no context, or to a resumed run.
        self.latest = CallerState()

    def own(self) -> CallerState | None:
        """The progress of the calling run or context."""
        if run_id := workflow_run_id():
            return self._runs.get(run_id)
        return next((progress for key, progress in _in_context.get() if key == self._key), None)

    def current(self) -> CallerState:
        """The caller's own progress, or else that which it is most likely carrying on."""
        is_carried_on = self.latest.is_open or not workflow_run_id()
        return self.own() or (self.latest if is_carried_on else CallerState())

    def follow(self, progress: CallerState) -> None:
        """Make `progress` the caller's. Call it in the caller's own context."""
        self.latest = progress
        if run_id := workflow_run_id():
            self._runs[run_id] = progress
            if progress.turn:  # What an agent read for its own turn binds no later caller.
                self.latest = copy.replace(progress, read_fence=None)
            oldest = next(iter(self._runs))
            if len(self._runs) > REMEMBERED and (moved := self._runs.pop(oldest, None)):
                self._runs.update({oldest: moved} if moved.is_open else {})
        else:
            others = [entry for entry in _in_context.get() if entry[0] != self._key]
            _in_context.set(((self._key, progress), *others[:REMEMBERED]))

    def store(self, new: Sequence[Message]) -> CallerState:
        """Store what the caller has put, and return its progress."""
        is_question = len(new) == 1 and new[0].role == "user"
        progress = (
            (self.own() or CallerState()) if is_question and workflow_run_id() else self.current()
        )
        try:
            if is_question:
                return self._open(new[0], progress)
            if progress.turn and new[0].role != "user" and (progress.is_open or workflow_run_id()):
                self._continue(progress, progress.turn, new)
                return progress
            self._log.append(new, progress.read_fence)
            return CallerState()
        except ErasedError:
            if not workflow_run_id():  # The caller has been told, and may start afresh.
                progress.turn = progress.read_fence = None
            raise

    def hand_back(self, history: Sequence[Message]) -> None:
        """Store what is new or edited in a history that the caller may have read from here."""
        # An agent is handed a history that its caller read, outside the run.
        progress = self.own() or self.latest
        try:
            store_history(self._log, history, may_replace=True, fence=progress.read_fence)
        except ErasedError:
            progress.read_fence = None
            raise

    def dump(self) -> dict[str, Any] | None:
        """The open turn, as ids and numbers, so that a paused agent resumes behind its fence."""
        progress = self.latest
        if progress.turn is None or not progress.is_open:
            return None
        fence = progress.turn.fence
        return {
            "question_id": progress.turn.question.id,
            "fence": list(fence.mark),
            "shared_fences": {owner: list(mark) for owner, mark in fence.shared_marks().items()},
            "early_steps": [message.id for message in progress.early_steps],
        }

    def load(self, dumped: dict[str, Any]) -> None:
        """Carry on from what `dump` gave."""
        log = self._log
        fence = Fence(log.repository, log.owner, None, FenceMark(*dumped["fence"]))
        for owner, mark in dumped["shared_fences"].items():
            fence.add_shared(owner, FenceMark(*mark))
        stored = log.turn(dumped["question_id"])
        early = [message for message in stored if message.id in dumped["early_steps"]]
        # If the turn has gone, a stand-in for its question makes the next save fail.
        stored = stored or [replace(new_message("user", []), id=dumped["question_id"])]
        # No list has this version, so that save also reads the turn again first.
        turn = OpenTurn(log, Tail(Version(-1, 0)), fence, stored[0], stored)
        self.latest = CallerState(turn=turn, was_asked=True, early_steps=early)

    def _open(self, question: Message, before: CallerState) -> CallerState:
        tail, fence = self._log.fenced_tail()
        earlier = before.read_fence
        # Some engines read first, and store the question only once they have its reply.
        if earlier and (earlier.mark == fence.mark or before.read_query == question.text):
            fence, earlier = earlier, None
        last = tail.history[-1] if tail.messages else None
        masked = self._log.repository.redactor.message
        is_repeat = last and last.role == "user" and last.blocks == masked(question).blocks
        # The model call failed, and the caller is trying again.
        is_retry = is_repeat and (before.was_asked or before is not self.own())
        stored = tail.history[-1:] if is_retry else ()
        turn = OpenTurn(self._log, Tail(tail.version), fence, question, stored)
        turn.save([])
        return CallerState(turn=turn, read_fence=earlier)

    def _continue(self, progress: CallerState, turn: OpenTurn, new: Sequence[Message]) -> None:
        if progress.read_fence and not progress.was_asked:
            progress.read_fence.check()
        early = progress.early_steps
        new = [_without_documents(it, early) for it in not_among(early, new)]
        try:
            turn.save(new, is_exclusive=len(turn.messages) == 1)
        except Superseded:
            # Two callers asked the same at once, and one took the other's question for a failed
            # try of its own. The other has answered it, so this reply needs its own copy.
            question = replace(turn.question, id=new_id())
            progress.turn = OpenTurn(self._log, Tail(), turn.fence, question)
            progress.turn.save(new)
        progress.early_steps, progress.read_fence = [], None


def not_among(stored: Sequence[Message], given: Sequence[Message]) -> list[Message]:
    """`given` without the tool steps that `stored` has, going by their calls' ids."""
    left = Counter(map(_step_key, stored))
    fresh = []
    for message in given:
        left[key := _step_key(message)] -= 1
        if left[key] < 0:
            fresh.append(message)
    return fresh


def _without_documents(message: Message, steps: Sequence[Message]) -> Message:
    """A stock agent may copy a tool's documents into its reply, where they would become memory."""
    if not is_reply(message):
        return message
    for document in (it.text.strip() for it in steps if it.is_from_documents):
        if message.text.strip() == document:  # The tool's result is the reply.
            return replace(message, is_from_documents=True)
        if document and (observed := f"Observation: {document}") in message.text:  # ReAct's trace.
            trace = message.text.replace(observed, "Observation: [the tool's result]")
            message = with_blocks(message, [text_block(trace)])
    return message


def _step_key(message: Message) -> tuple[object, ...]:
    calls = [call.get("tool_call_id") for call in message.tool_calls]
    return message.role, message.tool_call_id, *calls
