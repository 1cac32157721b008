"""Checks what a chat method was given, and finds or opens the turn that it is for."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from zoneinfo import ZoneInfo

from llama_index.core.base.llms.types import ChatMessage

from llamamem.agent.decisions import Decision, decided_turn
from llamamem.agent.runner import TurnSettings
from llamamem.errors import InputError
from llamamem.memory.merge import store_history
from llamamem.memory.session_view import SessionView
from llamamem.records.codec import encode
from llamamem.records.convert import to_message
from llamamem.records.message import Message
from llamamem.repository.open_turn import OpenTurn
from llamamem.repository.retrying import until_committed
from llamamem.repository.session_log import SessionLog
from llamamem.runtime.loops import TOOLS, LastingLoop

type Asked = str | ChatMessage | Sequence[Decision]
type GivenHistory = Sequence[ChatMessage] | None


@dataclass(frozen=True)
class Opening:
    """A turn that is ready to run."""

    turn: OpenTurn
    settings: TurnSettings
    # None if the caller brought decisions instead.
    question: Message | None = None
    decisions: Sequence[Decision] = ()
    turn_id: str | None = None
    # Where a synchronous caller's async tools run. The caller may itself be such a tool.
    tool_loop: LastingLoop = field(default_factory=TOOLS.apart_from_caller)


def open_turn(
    view: SessionView,
    asked: Asked,
    history: GivenHistory,
    turn_id: str | None,
    settings: TurnSettings,
) -> Opening:
    """Nothing is stored until all the arguments have been checked."""
    log = view.log
    if turn_id is not None and not (isinstance(turn_id, str) and turn_id.isprintable() and turn_id):
        raise InputError("turn_id must be a string of printable characters, and not empty")
    if isinstance(history, str) or not isinstance(history, Sequence | None):
        raise InputError("chat_history must be a list of messages")
    given = list(map(to_message, history or ()))
    if instructions := [it.text for it in given if it.role == "system"]:
        parts = dict.fromkeys(filter(None, [settings.system_prompt, *instructions]))
        settings = replace(settings, system_prompt="\n\n".join(parts))

    if isinstance(asked, Decision | list | tuple):
        decisions = [asked] if isinstance(asked, Decision) else list(asked)
        if not decisions or not all(isinstance(it, Decision) for it in decisions):
            raise InputError("a list as a message holds one or more of `approve()` or `refuse()`")
        tail, fence = log.fenced_tail()
        stored = decided_turn(log, tail, decisions, turn_id, settings.tools)
        turn = OpenTurn(log, tail, fence, stored[0], stored)
        return Opening(turn, settings, None, decisions, turn_id)

    question = to_question(asked, view.zone, turn_id)
    tail, fence = log.fenced_tail()
    stored = log.turn_named(turn_id) if turn_id else []
    opening = Opening(OpenTurn(log, tail, fence, question, stored), settings, question)
    check_same_question(opening)
    said = [it for it in given if it.role != "system"]
    if said and (said[-1].role, said[-1].blocks) == (question.role, question.blocks):
        said.pop()  # Chat UIs often add the question to their history before they ask it.
    if said:
        store_history(log, said, may_replace=False, fence=fence)
        opening.turn.reload()
    if not stored and log.waiting(tail)[0]:
        _refuse_waiting_calls(log)  # Now, so that the model is told.
        opening.turn.reload()
    return opening


def to_question(asked: object, zone: ZoneInfo, turn_id: str | None = None) -> Message:
    """A user's message, dated in their zone."""
    if not isinstance(asked, str | ChatMessage):
        raise InputError(f"a message is a string or a ChatMessage, not {type(asked).__name__}")
    given = {"role": "user", "content": asked} if isinstance(asked, str) else asked
    is_dated = isinstance(asked, ChatMessage) and "timestamp" in asked.additional_kwargs
    now = {} if is_dated else {"timestamp": datetime.now(zone)}
    question = to_message(given, turn_id=turn_id, **now)
    if question.role != "user":
        raise InputError(f"`chat` takes a user message, not one with the role {question.role}")
    encode(question)  # Refuse one that is too large now, not after paying for its reply.
    return question


def check_same_question(opening: Opening) -> None:
    """A `turn_id` stands for one message."""
    if opening.question and opening.turn.question.blocks != opening.question.blocks:
        raise InputError(f"turn_id {opening.question.turn_id!r} was used for another message")


def _refuse_waiting_calls(log: SessionLog) -> None:
    def attempt() -> None:
        tail = log.tail()
        refusals, guard = log.refusals(tail)
        if refusals:
            log.commit(tail, refusals, *guard)

    until_committed(attempt)
