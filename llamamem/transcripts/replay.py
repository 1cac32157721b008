"""Loads transcripts into an engine's store."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Unpack

from llamamem.distill.factbook import FactBook, checked_fact
from llamamem.transcripts.conversations import Conversation
from llamamem.transcripts.input_files import PathLike
from llamamem.transcripts.recorded import Export, RecordedFact
from llamamem.transcripts.run_report import ReadOptions, Report
from llamamem.transcripts.session_writer import Placement, SessionWriter
from llamamem.transcripts.transcript_reader import Readable, TranscriptReader

if TYPE_CHECKING:
    from llamamem.engine import Engine

log = logging.getLogger("llamamem")

# What is read is stored once it reaches either of these.
BATCH_MESSAGES = 5000
BATCH_BYTES = 4_000_000


@dataclass
class ReplayReport(Report):
    """What a replay read and stored. In a dry run, `added` is what would be added."""

    added: int = 0
    already_stored: int = 0
    facts_added: int = 0
    # Dry runs only: about how many prompt tokens summaries and facts would cost.
    distill_tokens: int | None = None


def replay(
    engine: Engine,
    *paths: PathLike,
    distill: bool = False,
    dry_run: bool = False,
    actor: str | None = None,
    **options: Unpack[ReadOptions],
) -> ReplayReport:
    """Store what is new in files, folders, archives or "-" (standard input).

    Bad records do not raise: the rest is loaded, and they are in the report's `problems`.
    No language model is called, now or later, unless `distill` asks for summaries and facts.
    The audit log names `actor` for any export of llamamem's own that is restored.
    """
    if distill and not dry_run:
        engine.llm  # noqa: B018  Raises if no model is set, before anything is stored.
    options["timezone"] = options.get("timezone") or engine.config.timezone
    report = ReplayReport(distill_tokens=0 if dry_run else None)
    writer = SessionWriter(engine.logs, scope=engine.scope, distill=distill, dry_run=dry_run)
    with closing(writer), TranscriptReader(paths, options, restores=not dry_run) as reader:
        for user_id, batch in _batches(reader.read(report)):
            if conversations := [it for it in batch if isinstance(it, Conversation)]:
                for it, placed in zip(conversations, writer.write(conversations), strict=True):
                    _record(engine, it, placed, report)
            if facts := [it for it in batch if isinstance(it, RecordedFact)]:
                _add_facts(engine, user_id, facts, dry_run, report)
            if isinstance(batch[-1], Export):
                _restore(engine, user_id, batch[-1], actor, report)
    if report.problem_count:
        log.warning("replay left out bad records (%d); its report lists them", report.problem_count)
    if not dry_run:
        for user_id in report.users:
            engine.recall.notice(engine.owner(user_id))
        if distill:
            engine.distiller.flush(scope=engine.scope)
    return report


def _batches(found: Iterable[Readable]) -> Iterator[tuple[str, list[Readable]]]:
    """Groups what is read by user, since a commit is one user's. An export ends its batch."""
    waiting: dict[str, list[Readable]] = {}
    records = size = 0
    for it in found:
        waiting.setdefault(str(it.user_id), []).append(it)
        entries = it.entries if isinstance(it, Conversation) else []
        records += len(entries) or 1
        size += sum([entry.size for entry in entries])
        if isinstance(it, Export) or records >= BATCH_MESSAGES or size >= BATCH_BYTES:
            yield from waiting.items()
            waiting, records, size = {}, 0, 0
    yield from waiting.items()


def _record(
    engine: Engine, conversation: Conversation, placed: Placement, report: ReplayReport
) -> None:
    if placed.session_id is None:
        report.problem(
            conversation.place,
            f"another conversation has the id {conversation.session_id!r:.80}, and "
            "--user-per-conversation would make their people one; give it an id of its own",
        )
        return
    report.added += placed.added
    report.already_stored += len(conversation.entries) - placed.added
    if placed.added and conversation.session_id not in (None, placed.session_id):
        report.note(
            conversation.place,
            f"session {conversation.session_id!r:.80} holds other messages, "
            f"so this conversation is in {placed.session_id!r}",
        )
    if report.distill_tokens is not None:
        report.distill_tokens += engine.distiller.estimate(placed.undistilled)


def _add_facts(
    engine: Engine, user_id: str, facts: list[RecordedFact], dry_run: bool, report: ReplayReport
) -> None:
    dated = []
    for fact in facts:
        with report.reporting(fact.place):
            # Masked now, so that it is compared with what an earlier replay stored.
            dated.append((engine.repository.redactor.value(checked_fact(fact.text)), fact.time))
    if dry_run:
        known = {fact.text for fact in engine.facts(user_id, history=True)}
        report.facts_added += len({text for text, _ in dated} - known)
    else:
        report.facts_added += FactBook(engine.repository).add_all(engine.owner(user_id), dated)


def _restore(
    engine: Engine, user_id: str, export: Export, actor: str | None, report: ReplayReport
) -> None:
    with report.reporting(export.place):
        added = engine.restore(export.data, user_id, actor=actor)
        report.added += added
        report.already_stored -= added
        report.list_user(user_id)
        for session in export.data["sessions"]:
            count = len(session.get("messages", ()))
            stored = engine.logs.log(engine.owner(user_id), session["session_id"])
            report.count(user_id, stored.read(0, count).messages)
            report.already_stored += count
