"""Takes chosen messages and facts out of all of a user's lists, in one commit."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from llamamem.privacy.selection import ForgetRequest, Selection, all_text, values_in
from llamamem.records.derived import Fact, FactBatch, recap_of
from llamamem.records.message import Message, call_block, split_turns, text_block, with_blocks
from llamamem.records.prompt_record import Hit, Kind
from llamamem.records.turns import in_turn_order
from llamamem.repository.core import THE_JOURNAL, Repository
from llamamem.repository.lists import (
    DETAILS,
    FACT_EDITS,
    FACTS,
    MESSAGES,
    PROMPTS,
    STATE,
    SUMMARIES,
    Change,
    ListKind,
    replacement,
    shared_start,
)
from llamamem.repository.survivors import Removal, derived_changes
from llamamem.repository.tail import place

REQUEST_NOTE = "[A request to forget something. Its words were not kept.]"
STEP_NOTE = "[Not kept.]"
REREAD_MESSAGES = 60

_READ = (MESSAGES, FACTS, SUMMARIES, DETAILS, STATE, FACT_EDITS)


class ForgetPlan:
    """What a request takes from a user's lists as they are now, and the changes that do it."""

    def __init__(
        self, repository: Repository, owner: str, request: ForgetRequest, asking: Sequence[Message]
    ) -> None:
        """`asking` is the turn that asks for it, if one does. That stays, without its words."""
        self._repository, self._owner = repository, owner
        self._asking = {message.id for message in asking}
        self._journal = repository.read(owner, THE_JOURNAL, 0, 0).version
        self._heads = repository.lists(owner)
        self._sessions = sorted({it.session_id for it in self._heads if it.session_id is not None})
        wanted = [list_id for list_id in self._heads if list_id.kind in _READ]
        self._stored = dict(zip(wanted, repository.read_many(owner, wanted), strict=True))

        histories = [in_turn_order(self._records(MESSAGES, it)) for it in self._sessions]
        others = [[it for it in history if it.id not in self._asking] for history in histories]
        self.selection = Selection(request, others, list(self._facts()))
        self._changes: dict[str, Change] = {}
        self.counts = dict.fromkeys(("sessions", "messages", "summaries", "facts", "prompts"), 0)
        if self.selection.ids or asking:
            self._plan()

    @property
    def has_changes(self) -> bool:
        """Whether there is anything to commit."""
        return bool(self._changes)

    def commit(self) -> None:
        """Make the changes, or raise `Conflict` if the user's data has changed meanwhile."""
        self._repository.erase_parts(
            self._owner, list(self._changes.values()), self._heads, self._journal
        )

    def matches(self, relevance: dict[str, float]) -> tuple[Hit, ...]:
        """Each message and fact that goes, once, oldest first."""
        hits = [_message_hit(it, name) for name in self._sessions for it in self._going(name)]
        hits += [
            Hit(it.statement, 0, "fact", it.timestamp, it.session_id, "", it.id)
            for it in self._facts()
            if it.id in self.selection.ids
        ]
        once: dict[str, Hit] = {}
        for hit in sorted(hits, key=lambda hit: hit.timestamp):
            hit.score = hit.relevance = relevance.get(hit.source_id, 0.0)
            once.setdefault(hit.source_id, hit)
        return tuple(once.values())

    def still_held(self) -> tuple[str, ...]:
        """The sessions whose state, metadata or given title touches what is forgotten."""

        def own_values(name: str) -> list[object]:
            details = self._records(DETAILS, name)
            titles = [it.title for it in details if not it.is_title_derived]
            return [*self._records(STATE, name), *[it.metadata for it in details], *titles]

        touches = self.selection.touches
        return tuple(it for it in self._sessions if any(map(touches, values_in(own_values(it)))))

    def _records(self, kind: ListKind[Any], session_id: str | None = None) -> list[Any]:
        stored = self._stored.get(kind.of(session_id))
        return stored.records if stored else []

    def _going(self, session_id: str) -> list[Message]:
        return [it for it in self._records(MESSAGES, session_id) if it.id in self.selection.ids]

    def _facts(self) -> Iterator[Fact]:
        yield from (edit.added for edit in self._records(FACT_EDITS) if edit.added)
        for name in self._sessions:
            for batch in self._records(FACTS, name):
                yield from (replace(fact, session_id=name) for fact in batch.facts)

    def _plan(self) -> None:
        facts = list(self._facts())
        self._gone = self.selection.ids | {it.id for it in facts if it.message_id in self._asking}
        self._topics = {it.topic for it in facts if it.id not in self._gone}
        self.counts["facts"] = len({it.id for it in facts} & self._gone)
        for name in self._sessions:
            self._plan_session(name)
        edits = self._records(FACT_EDITS)
        self._replace(
            FACT_EDITS, None, [it for it in edits if not (it.added and it.added.id in self._gone)]
        )

    def _plan_session(self, name: str) -> None:
        old: list[Message] = self._records(MESSAGES, name)
        removed = [at for at, message in enumerate(old) if message.id in self._gone]
        kept = _with_turns_named([it for it in old if it.id not in self._gone], old)
        kept = [_without_words(it) if it.id in self._asking else it for it in kept]
        lost_steps = {
            turn[0].id
            for turn in split_turns(in_turn_order(old))
            if turn[0].turn_id and any(it.tool_calls and it.id in self._gone for it in turn)
        }
        kept = [replace(it, has_lost_steps=True) if it.id in lost_steps else it for it in kept]
        # Where the summaries start again. One may have learnt of the subject from another session.
        summaries = self._records(SUMMARIES, name)
        touching = [
            it.start for it in summaries if self.selection.touches(f"{it.text}\n{it.rolling}")
        ]
        keep = min([shared_start(old, kept), *touching])
        titles = [it.title or "" for it in self._records(DETAILS, name) if it.is_title_derived]
        recaps = [it.recap.text for it in self._records(FACTS, name) if it.recap]
        is_changed = keep < len(old) or any(map(self.selection.touches, titles + recaps))
        if is_changed:
            self._replace(MESSAGES, name, place(kept, 0) if kept != old else old)
            # The asking turn's steps keep their approvals, so that a repeat of one finds its reply.
            asked = {it.id for it in old if it.id in self._asking and not it.tool_calls}
            gone = {old[at].id for at in removed} | asked
            for change in derived_changes(
                self._repository, self._owner, name, Removal(keep, gone, self._asking)
            ):
                self._add(change)
            lost = [it for it in summaries if it.stop > keep and it.text]
            self.counts["sessions"] += bool(removed)
            self.counts["messages"] += len(removed)
            self.counts["summaries"] += len(lost) + bool(recaps)
        batches = [self._kept_batch(it, removed) for it in self._records(FACTS, name)]
        self._replace(FACTS, name, _without_recap(batches, len(kept)) if is_changed else batches)

    def _kept_batch(self, batch: FactBatch, removed: list[int]) -> FactBatch:
        """The batch with the facts that stay, at the positions that their messages move up to."""

        def moved(position: int) -> int:
            return position - bisect_left(removed, position)

        facts = [
            replace(
                fact,
                position=fact.position and moved(fact.position),
                also_replaces=tuple(it for it in fact.also_replaces if it in self._topics),
            )
            for fact in batch.facts
            if fact.id not in self._gone
        ]
        return replace(batch, start=moved(batch.start), stop=moved(batch.stop), facts=tuple(facts))

    def _replace(self, kind: ListKind[Any], name: str | None, records: Sequence[Any]) -> None:
        if stored := self._stored.get(kind.of(name)):
            self._add(replacement(kind.of(name), stored, records))

    def _add(self, change: Change) -> None:
        list_id = change.list_id
        self._changes.pop(list_id.name, None)
        if change.keep is not None:
            self._changes[list_id.name] = change
            if list_id.kind is PROMPTS and list_id in self._heads:
                left = change.keep + len(change.records)
                self.counts["prompts"] += self._heads[list_id].version.length - left


def _message_hit(message: Message, session_id: str) -> Hit:
    kind: Kind = "tool" if message.role == "tool" or message.tool_calls else "message"
    text, speaker = message.text or all_text(message), message.name or message.role
    return Hit(text, 0, kind, message.timestamp, session_id, speaker, message.id)


def _without_recap(batches: list[FactBatch], length: int) -> list[FactBatch]:
    """The last messages are left unread, so that the session gets a new recap and title."""
    unread = max(length - REREAD_MESSAGES * bool(recap_of(batches)), 0)
    cut = [
        replace(it, start=min(it.start, unread), stop=min(it.stop, unread), recap=None)
        for it in batches
    ]
    return [it for it in cut if it.facts or it.start < it.stop]


def _with_turns_named(kept: list[Message], old: Sequence[Message]) -> list[Message]:
    """A message that names no turn follows the one before it, which may be going."""
    if len(kept) == len(old) or not any(message.turn for message in old):
        return kept
    questions, question = {}, None
    for message in in_turn_order(old):
        question = message.id if message.role == "user" else question
        questions[message.id] = question
    named, last = [], None
    for it in kept:
        if it.role != "user" and it.turn is None and questions.get(it.id) != last:
            it = replace(it, turn=questions.get(it.id))
        last = last if it.in_place else questions.get(it.id)
        named.append(it)
    return named


def _without_words(message: Message) -> Message:
    """The same place in its turn, and the same calls, with nothing that was said."""
    calls = [call_block(it["tool_call_id"], it["tool_name"], {}) for it in message.tool_calls]
    note = REQUEST_NOTE if message.role == "user" else STEP_NOTE
    extras = {k: v for k, v in message.additional_kwargs.items() if k in ("tool_call_id", "name")}
    bare = replace(message, additional_kwargs=extras, metadata={}, masked=tuple(range(len(calls))))
    return with_blocks(bare, calls or [text_block(note)])
