"""Why the model said what it said: what its prompt held, now or for a past turn."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Self

from llama_index.core.base.llms.types import ChatMessage
from llama_index.core.schema import NodeWithScore

from llamamem.errors import InputError
from llamamem.memory.documents import as_node, stored_documents
from llamamem.memory.prompt import Prompt
from llamamem.privacy.masking import without_secrets
from llamamem.records.derived import Summary
from llamamem.records.message import Message, split_turns, total_tokens
from llamamem.records.prompt_record import Hit, Kind, Pointer, PromptRecord, Recalled
from llamamem.repository.lists import FACT_EDITS, FACTS, MESSAGES, PROMPTS, SUMMARIES
from llamamem.repository.names import owner_of, scope_of
from llamamem.repository.session_log import SessionLog

REMOVED = "[since removed]"


@dataclass(frozen=True)
class Explanation:
    """What one prompt held, and where its tokens went."""

    # Spent on each part: system, summary, turns, state, recalled and, with a retriever, documents.
    tokens: dict[str, int]
    # The `window` limit covers summary, turns and state; the `recall` limit covers the rest.
    limits: dict[str, int]
    # For each turn that was sent: the id of its first message, and the whole turn's tokens.
    turn_tokens: tuple[tuple[str, int], ...]
    # Masking the turns' text takes a millisecond, so that waits until somebody asks for them.
    _read_turns: Callable[[], tuple[Hit, ...]] = field(repr=False, compare=False)
    summary: Hit | None
    recalled: Recalled
    # The retriever's passages that were sent.
    documents: tuple[NodeWithScore, ...] = ()
    # The prompt itself. Empty for a past turn, of which only pointers are stored.
    messages: list[ChatMessage] = field(default_factory=list, repr=False)

    @cached_property
    def turns(self) -> tuple[Hit, ...]:
        """The first message of each turn that was sent, with the whole turn's tokens."""
        return self._read_turns()

    @property
    def warnings(self) -> tuple[str, ...]:
        """Why recall may have found less than is stored."""
        return self.recalled.warnings

    @classmethod
    def of(
        cls,
        prompt: Prompt,
        session_id: str,
        messages: list[ChatMessage],
        system_tokens: int,
        limits: dict[str, int],
        documents: Sequence[NodeWithScore] = (),
    ) -> Self:
        """Of a prompt that was just built."""
        turns = split_turns(prompt.messages)
        sizes = tuple((turn[0].id, total_tokens(turn)) for turn in turns)
        tokens = {
            "system": system_tokens,
            "summary": prompt.summary_section.tokens,
            "turns": total_tokens(prompt.messages),
            "state": prompt.state_section.tokens,
            "recalled": prompt.recalled.tokens,
        }
        if "documents" in limits:
            tokens["documents"] = prompt.documents.tokens
        summary = _rolling_hit(prompt.summary, session_id, tokens["summary"])
        hits = partial(_turn_hits, turns, session_id)
        return cls(
            tokens, limits, sizes, hits, summary, prompt.recalled, tuple(documents), messages
        )

    def record(self, question: Message, reply: Message) -> PromptRecord:
        """What is stored of it: pointers, and no text."""
        return PromptRecord(
            question_id=question.id,
            reply_id=reply.id,
            tokens=self.tokens,
            limits=self.limits,
            turns=self.turn_tokens,
            summary_id=self.summary.source_id if self.summary else None,
            recalled=tuple(map(_pointer, self.recalled.hits)),
            missed=tuple(map(_pointer, self.recalled.missed)),
            warnings=self.warnings,
        )


def explain_turn(log: SessionLog, turn: int | str | Message) -> Explanation:
    """`turn` is a question, a `turn_id`, or a number: 1 is the first turn and -1 the last."""
    question = (
        turn if isinstance(turn, Message) else _find_turn(split_turns(log.read().history), turn)[0]
    )
    found = log.repository.read(log.owner, PROMPTS.of(log.session_id))
    records = [r for r in found.records if r.question_id == question.id]
    if not records:
        raise InputError("that turn has no record of a prompt: no `chat` call answered it")
    record = records[-1]
    user_ids = {None, *(pointer.owner for pointer in (*record.recalled, *record.missed))}
    sources = {(it, hit.source_id): hit for it in user_ids for hit in _sources(log, it)}
    gone = Hit(REMOVED, 0, "message", question.timestamp, None, "", "")

    def follow(pointer: Pointer) -> Hit:
        source = sources.get((pointer.owner, pointer.source_id))
        text = source.text[pointer.start : pointer.stop] if source else REMOVED
        shared = {name: getattr(pointer, name) for name in pointer.__struct_fields__}
        del shared["stop"]
        return replace(source or gone, text=text, **shared)

    summary = next((s for s in log.summaries() if s.id == record.summary_id), None)
    recalled = Recalled(
        tokens=record.tokens["recalled"],
        hits=tuple(map(follow, record.recalled)),
        missed=tuple(map(follow, record.missed)),
        warnings=record.warnings,
    )
    turns = [replace(sources.get((None, it), gone), tokens=tokens) for it, tokens in record.turns]
    return Explanation(
        record.tokens,
        record.limits,
        record.turns,
        partial(tuple, turns),
        _rolling_hit(summary, log.session_id, record.tokens["summary"]),
        recalled,
        tuple(as_node(it) for it in stored_documents(log, question.id) if it.result_id is None),
    )


def _find_turn(turns: Sequence[list[Message]], wanted: int | str) -> list[Message]:
    if isinstance(wanted, str):
        found = [turn for turn in turns if turn[0].turn_id == wanted]
        if found:
            return found[0]
    elif isinstance(wanted, int) and 0 < abs(wanted) <= len(turns):
        return turns[wanted - 1 if wanted > 0 else wanted]
    raise InputError(f"there is no turn {wanted!r}: the session has {len(turns)}")


def _sources(log: SessionLog, shared_user_id: str | None) -> Iterator[Hit]:
    """All that a pointer can lead to. The session's own come last, to win over a fork's copies."""
    owner = log.owner if shared_user_id is None else owner_of(shared_user_id, scope_of(log.owner))
    kinds = (MESSAGES, SUMMARIES, FACTS, FACT_EDITS)
    lists = [it for it in log.repository.lists(owner) if it.kind in kinds]
    lists.sort(key=lambda it: it.session_id == log.session_id)
    found = log.repository.read_many(owner, lists)
    for (_, kind, session_id), (_, records) in zip(lists, found, strict=True):
        if kind is MESSAGES:
            yield from (_message_hit(message, session_id, 0) for message in records)
            continue
        recaps = [batch.recap for batch in records if batch.recap] if kind is FACTS else []
        for it in records if kind is SUMMARIES else recaps:
            yield Hit(without_secrets(it.text), 0, "summary", it.timestamp, session_id, "", it.id)
        if kind is not SUMMARIES:
            facts = (
                [fact for batch in records for fact in batch.facts]
                if kind is FACTS
                else [edit.added for edit in records if edit.added]
            )
            yield from (
                Hit(without_secrets(f.statement), 0, "fact", f.timestamp, session_id, "", f.id)
                for f in facts
            )


def _turn_hits(turns: Sequence[Sequence[Message]], session_id: str) -> tuple[Hit, ...]:
    return tuple(_message_hit(turn[0], session_id, total_tokens(turn)) for turn in turns)


def _message_hit(message: Message, session_id: str | None, tokens: int) -> Hit:
    kind: Kind = "tool" if message.role == "tool" else "message"
    speaker = message.name or message.role
    return Hit(
        message.remembered_text,
        0,
        kind,
        message.timestamp,
        session_id,
        speaker,
        message.id,
        0,
        tokens,
    )


def _rolling_hit(summary: Summary | None, session_id: str, tokens: int) -> Hit | None:
    if summary is None:
        return None
    return Hit(
        summary.rolling, 0, "summary", summary.timestamp, session_id, "", summary.id, 0, tokens
    )


def _pointer(hit: Hit) -> Pointer:
    where = hit.kind, hit.source_id, hit.start, hit.start + len(hit.text)
    score, relevance = round(hit.score, 3), round(hit.relevance, 3)
    return Pointer(*where, score, hit.tokens, relevance, hit.owner, hit.outdated)
