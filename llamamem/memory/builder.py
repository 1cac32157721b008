"""Reads what a prompt needs from the store and from recall."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from llamamem.memory.prompt import Prompt, Section, choose_summary, fit_section, fit_window
from llamamem.memory.window import Window, last_turns
from llamamem.recall.query import RecallQuery
from llamamem.recall.service import Recall
from llamamem.records.markup import STATE, SUMMARY
from llamamem.records.message import Message, total_tokens
from llamamem.records.prompt import Recalled
from llamamem.stores.session_log import SessionLog, Tail, place
from llamamem.stores.state import SessionState

RECENT_SUMMARIES = 16
STATE_SHARE = 0.25


@dataclass(frozen=True)
class PromptBuilder:
    window: Window
    recall: Recall
    state_keys: Sequence[str] = ()

    def build(
        self,
        log: SessionLog,
        tail: Tail,
        turn: Sequence[Message] = (),
        *,
        query: str | None = None,
        recalled: Recalled | None = None,
        other_tokens: int = 0,
    ) -> Prompt:
        """The prompt for `turn`, which goes last whether or not `tail` holds parts of it.

        `query` is a question that the caller will add itself. Pass `recalled` to use it again.
        """
        history = _with_turn_last(tail, turn)
        state = self._state_section(log)
        first, sent = fit_window(history, self.window, other_tokens + state.tokens)
        start = tail.start + first

        summary, summary_section = None, Section()
        if start > 0 and self.window.summary_tokens:
            summary = choose_summary(log.summaries(-RECENT_SUMMARIES), start)
            used = other_tokens + state.tokens + total_tokens(sent)
            room = min(self.window.summary_tokens, self.window.token_limit - used)
            summary_section = fit_section(SUMMARY, summary.rolling if summary else "", room)

        newest = last_turns(sent, 1)
        if query is None and sent and sent[newest].role == "user":
            query = sent[newest].text
        else:
            newest = len(sent)
        if recalled is None and query is not None:
            window = history[first:]
            recalled = self.recall.recall(
                RecallQuery(
                    owner=log.user_id,
                    session_id=log.session_id,
                    question=query,
                    now=datetime.now(UTC),
                    token_limit=self.recall.token_limit,
                    window=window,
                    window_start=start,
                    shortened=_shortened(window, sent),
                )
            )
        summary = summary if summary_section.text else None
        return Prompt(sent, summary, summary_section, state, recalled or Recalled(), newest)

    def _state_section(self, log: SessionLog) -> Section:
        if not self.state_keys:
            return Section()
        state = SessionState(log).copy()
        shown = {key: state[key] for key in self.state_keys if key in state}
        body = json.dumps(shown, ensure_ascii=False) if shown else ""
        return fit_section(STATE, body, int(self.window.token_limit * STATE_SHARE))


def _shortened(window: Sequence[Message], sent: Sequence[Message]) -> set[str]:
    """The ids of earlier turns' messages that are sent in part, so that recall finds the rest."""
    whole = {message.id: message.tokens for message in window}
    return {it.id for it in sent[: last_turns(sent, 1)] if it.tokens < whole.get(it.id, 0)}


def _with_turn_last(tail: Tail, turn: Sequence[Message]) -> Sequence[Message]:
    if not turn:
        return tail.messages
    ids = {message.id for message in turn}
    others = [message for message in tail.messages if message.id not in ids]
    if len(others) == len(tail.messages):
        return [*others, *place(turn, tail.end_offset)]
    return place([*others, *turn], tail.messages[0].offset)
