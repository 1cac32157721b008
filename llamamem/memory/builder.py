"""Reads what a prompt needs from the store and from recall."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime

from llamamem.memory.prompt import (
    NO_SECTION,
    Prompt,
    PromptSection,
    choose_summary,
    fit_section,
    fit_window,
)
from llamamem.memory.window import Window, last_turns
from llamamem.recall.query import RecallQuery
from llamamem.recall.service import Recall
from llamamem.records.markup import STATE, SUMMARY
from llamamem.records.message import Message, total_tokens
from llamamem.records.prompt_record import Recalled
from llamamem.repository.fence import Fence
from llamamem.repository.names import user_id_of
from llamamem.repository.session_log import SessionLog
from llamamem.repository.state import SessionState
from llamamem.repository.tail import Tail, place
from llamamem.runtime.pools import QUICK, SLOW, ThreadPool

RECENT_SUMMARIES = 16
STATE_SHARE = 0.25
# Of recall's budget, what the previous turn may borrow. The rest is for standing facts.
LENDABLE_SHARE = 0.8


@dataclass(kw_only=True)
class PromptRequest:
    """What one model call needs from the memory."""

    tail: Tail
    # They are told which sessions the prompt quotes.
    fences: Sequence[Fence] = ()
    # The turn being answered. It goes last, whether or not `tail` holds parts of it.
    turn: Sequence[Message] = ()
    # The ids of stored messages that are not to be sent.
    left_out: Collection[str] = ()
    # A question that the caller will add itself.
    query: str | None = None
    # What an earlier prompt of the turn recalled, to use again.
    recalled: Recalled | None = None
    # What the caller will add, out of the window's budget.
    other_tokens: int = 0
    now: datetime | None = None
    # A retriever's passages, which have a budget of their own.
    documents: PromptSection = NO_SECTION


@dataclass(frozen=True)
class PromptBuilder:
    """Makes prompts within the budgets of one config."""

    window: Window
    recall: Recall
    # Zero if nothing is ever recalled.
    recall_limit: int
    state_keys: Sequence[str] = ()

    @property
    def pool(self) -> ThreadPool:
        """Where async callers build prompts."""
        return QUICK if self.recall.is_local or not self.recall_limit else SLOW

    def build(
        self, log: SessionLog, request: PromptRequest, shared: Sequence[str], now: datetime
    ) -> Prompt:
        """The prompt for one model call."""
        history, recalled = _arranged(request), request.recalled
        state = self._state_section(log)
        other_tokens = request.other_tokens + state.tokens
        lendable = int(self.recall_limit * LENDABLE_SHARE)
        if recalled is not None:
            lendable = min(lendable, self.recall_limit - recalled.tokens)
        first, sent = fit_window(history, self.window, other_tokens, lendable)
        start = _window_start(request.tail, history, first)
        room = self.window.token_limit - other_tokens - total_tokens(sent)

        summary, summary_section = None, PromptSection()
        if start > 0 and self.window.summary_tokens:
            summary = choose_summary(log.summaries(-RECENT_SUMMARIES), start)
            limit = min(self.window.summary_tokens, room)
            summary_section = fit_section(SUMMARY, summary.rolling if summary else "", limit)

        newest, question = last_turns(sent, 1), request.query
        if question is None and sent and sent[newest].role == "user":
            question = sent[newest].text
        else:
            newest = len(sent)
        if recalled is None and question is not None and self.recall_limit:
            borrowed = min(max(-room, 0), lendable) if last_turns(sent, 1) else 0
            query = RecallQuery(
                owner=log.owner,
                session_id=log.session_id,
                question=question,
                now=now,
                token_limit=self.recall_limit - borrowed,
                window=history[first:],
                window_start=start,
                shortened=_shortened(history[first:], sent),
                shared=shared,
            )
            recalled = self._recall(query, request.fences)
        summary = summary if summary_section.text else None
        recalled = recalled or Recalled()
        return Prompt(sent, summary, summary_section, state, recalled, newest, request.documents)

    def _recall(self, query: RecallQuery, fences: Sequence[Fence]) -> Recalled:
        """Recall, and tie the fences to whatever it finds."""
        watching: list[tuple[str | None, Fence]] = [(None, fence) for fence in fences]
        watching += [(user_id_of(it), fence.also(it)) for it in query.shared for fence in fences]
        recalled = self.recall.recall(query)
        for user_id, fence in watching:
            fence.note_read(hit.session_id for hit in recalled.hits if hit.owner == user_id)
        return recalled

    def _state_section(self, log: SessionLog) -> PromptSection:
        if not self.state_keys:
            return PromptSection()
        state = SessionState(log).copy()
        shown = {key: state[key] for key in self.state_keys if key in state}
        body = json.dumps(shown, ensure_ascii=False) if shown else ""
        return fit_section(STATE, body, int(self.window.token_limit * STATE_SHARE))


def _arranged(request: PromptRequest) -> Sequence[Message]:
    """The tail in reading order, with the turn last, and with offsets that follow that order."""
    tail, turn = request.tail, [it for it in request.turn if it.id not in request.left_out]
    history = tail.history
    if request.turn or request.left_out:
        ids = {message.id for message in request.turn}.union(request.left_out)
        if len(others := [it for it in history if it.id not in ids]) < len(history):
            history = others
    if history is tail.messages:
        return [*history, *place(turn, tail.end_offset)] if turn else history
    return place([*history, *turn], tail.messages[0].offset)


def _window_start(tail: Tail, history: Sequence[Message], first: int) -> int:
    """The position in the session from which every stored message is in the window."""
    outside = {message.id for message in history[:first]}
    for index in range(len(tail.messages), 0, -1):
        if tail.messages[index - 1].id in outside:
            return tail.start + index
    return tail.start


def _shortened(window: Sequence[Message], sent: Sequence[Message]) -> set[str]:
    """The ids of earlier turns' messages that are sent in part, so that recall finds the rest."""
    whole = {message.id: message.tokens for message in window}
    return {it.id for it in sent[: last_turns(sent, 1)] if it.tokens < whole.get(it.id, 0)}
