"""Loads transcripts into an engine's store."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Unpack

from llamamem.errors import InputError
from llamamem.transcripts.conversations import Conversation
from llamamem.transcripts.input_files import PathLike
from llamamem.transcripts.loading import Loader, Outcome
from llamamem.transcripts.recorded import Export
from llamamem.transcripts.run_report import ReadOptions, Report
from llamamem.transcripts.transcript_reader import TranscriptReader

if TYPE_CHECKING:
    from llamamem.engine import Engine

log = logging.getLogger("llamamem")

# What is read is stored once it reaches either of these.
BATCH_MESSAGES = 2000
BATCH_BYTES = 4_000_000


@dataclass
class ReplayReport(Report):
    """In a dry run, `added` is what would be added."""

    added: int = 0
    already_stored: int = 0
    # Dry runs only: about how many prompt tokens summaries and facts would cost.
    distill_tokens: int | None = None


def replay(
    engine: Engine,
    *paths: PathLike,
    distill: bool = False,
    dry_run: bool = False,
    **options: Unpack[ReadOptions],
) -> ReplayReport:
    """Store what is new in files, folders, archives or "-" (standard input).

    Bad records do not raise: the rest is loaded, and they are in the report's `problems`.
    No language model is called, now or later, unless `distill` asks for summaries and facts.
    """
    if distill and not dry_run:
        engine.llm  # noqa: B018  Raises if no model is set, before anything is stored.
    report = ReplayReport(distill_tokens=0 if dry_run else None)
    loader = Loader(engine.logs, scope=engine.scope, distill=distill, dry_run=dry_run)
    with closing(loader), TranscriptReader(paths, options, restores=not dry_run) as reader:
        for batch in _batches(reader.read(report)):
            if isinstance(batch, Export):
                _restore(engine, batch, report)
                continue
            for conversation, outcome in zip(batch, loader.load(batch), strict=True):
                _record(engine, conversation, outcome, report)
    if report.problem_count:
        log.warning("replay left out bad records (%d); its report lists them", report.problem_count)
    if not dry_run:
        for user_id in report.users:
            engine.recall.notice(engine.owner(user_id))
        if distill:
            engine.distiller.flush()
    return report


def _batches(found: Iterable[Conversation | Export]) -> Iterator[list[Conversation] | Export]:
    """Whole conversations, one user's at a time, since a commit is one user's."""
    waiting: dict[str, list[Conversation]] = {}
    messages = size = 0
    for it in found:
        if isinstance(it, Conversation):
            waiting.setdefault(it.user_id, []).append(it)
            messages += len(it.entries)
            size += sum(entry.size for entry in it.entries)
        if isinstance(it, Export) or messages >= BATCH_MESSAGES or size >= BATCH_BYTES:
            yield from waiting.values()
            waiting, messages, size = {}, 0, 0
        if isinstance(it, Export):
            yield it
    yield from waiting.values()


def _record(
    engine: Engine, conversation: Conversation, outcome: Outcome, report: ReplayReport
) -> None:
    if outcome.session_id is None:
        report.problem(
            conversation.place,
            f"another conversation has the id {conversation.session_id!r:.80}, and "
            "--user-per-conversation would make their people one; give it an id of its own",
        )
        return
    report.added += outcome.added
    report.already_stored += len(conversation.entries) - outcome.added
    if outcome.added and conversation.session_id not in (None, outcome.session_id):
        report.note(
            conversation.place,
            f"session {conversation.session_id!r:.80} holds other messages, "
            f"so this conversation is in {outcome.session_id!r}",
        )
    if report.distill_tokens is not None:
        report.distill_tokens += engine.distiller.estimate(outcome.undistilled)


def _restore(engine: Engine, export: Export, report: ReplayReport) -> None:
    with report.reporting(export.place):
        if export.user_id is None:
            raise InputError("the export names no user")
        added = engine.restore(export.data, export.user_id)
        report.added += added
        report.already_stored -= added
        for session in export.data["sessions"]:
            count = len(session.get("messages", ()))
            stored = engine.logs.log(engine.owner(export.user_id), session["session_id"]).read(
                0, count
            )
            report.count(export.user_id, stored.messages)
            report.already_stored += count
