"""From paths to conversations that have a user: recognises each file, and reports what it meets."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Self

from llamamem.errors import InputError
from llamamem.repository.names import check_id
from llamamem.transcripts.conversations import Conversation, build_entries
from llamamem.transcripts.field_names import FieldNames
from llamamem.transcripts.formats import all_formats
from llamamem.transcripts.input_files import UNREADABLE, InputFile, InputFiles, PathLike, lines
from llamamem.transcripts.recorded import Export, FileContext, Found, Recorded, RecordedFact
from llamamem.transcripts.run_report import ReadOptions, Report
from llamamem.transcripts.shapes import labelled_text, tables
from llamamem.transcripts.shapes.message_lists import JsonRecords
from llamamem.transcripts.shapes.rows import DIALECTS
from llamamem.transcripts.speaker_roles import SpeakerRoles
from llamamem.transcripts.timestamps import AmbiguousDate, Clock

Readable = Conversation | RecordedFact | Export

JSON_FORMATS = ("json", *DIALECTS, *all_formats(), "eval")
FORMATS = (*JSON_FORMATS, "csv", "text")
HEAD_CHARS = 200_000
POOLED = "the input names several users, and --user made them one; leave it out to keep them apart"
_JSON_START = re.compile(r'\s*+(?:(?:```\w*|//.*)\n\s*+)*+"?(\{|\[\s*([\[\]{"]|\Z))')
_JSON_LINE = re.compile(r'^(\{\s*"|\[\s*\{)', re.MULTILINE)


class TranscriptReader:
    """Reads the same input as often as asked, until it is closed."""

    def __init__(
        self, paths: Sequence[PathLike], options: ReadOptions, *, restores: bool = False
    ) -> None:
        """Unless it `restores` them, llamamem's own exports are read as conversations."""
        if unknown := options.keys() - ReadOptions.__optional_keys__:
            raise InputError(f"unknown option {min(unknown)}")
        if options.get("format") not in (None, *FORMATS):
            raise InputError(f"--format is one of {', '.join(FORMATS)}")
        if not paths:
            raise InputError("name a file or folder to replay")
        self._options, self._roles = options, SpeakerRoles(options.get("roles", {}))
        self._fields, self._restores = FieldNames(options.get("columns", {})), restores
        self._context("", Report())  # Checks the options for times.
        self._inputs = InputFiles(paths, options.get("encoding"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._inputs.close()

    def conversations(self, report: Report, *, quietly: bool = False) -> Iterator[Conversation]:
        """As `read`, but only the conversations."""
        return (it for it in self.read(report, quietly=quietly) if isinstance(it, Conversation))

    def read(self, report: Report, *, quietly: bool = False) -> Iterator[Readable]:
        """All that the input holds, each with its user. `quietly` shows no progress."""
        progress = None if quietly else self._options.get("progress")
        for number, file in enumerate(self._inputs.open_each(report, progress)):
            context, refused = self._context(file.name, report), set[str]()
            try:
                for found in self._records(file, context):
                    try:
                        user_id = self._owner(found, report)
                    except InputError as error:
                        report.skipped["conversation without a clear user"] += 1
                        if str(error) not in refused:
                            report.problem(found.place, error)
                        refused.add(str(error))
                        continue
                    with report.reporting(found.place):
                        yield from self._checked(found, number, user_id, context)
            except AmbiguousDate as error:
                place, cause = error.args
                report.problem(place, f"{cause}. The rest of the file is unread")
        if not (report.conversations or report.problem_count or report.users):
            report.problem("the input", "it holds no conversation")

    def _checked(
        self, found: Found, file: int, user_id: str, context: FileContext
    ) -> Iterator[Readable]:
        report = context.report
        if isinstance(found, Export):
            yield found._replace(user_id=user_id)
        elif isinstance(found, RecordedFact):
            fact = found._replace(user_id=user_id, time=context.clock.read(found.time, found.place))
            report.facts += 1
            report.list_user(user_id)
            yield fact
        else:
            check_id(found.session_id or "", "the session id")
            if entries := build_entries(found, context):
                report.count(user_id, [entry.message for entry in entries])
                details = found.session_id, entries, found.tools, self._is_own_user(found)
                yield Conversation(found.place, file, user_id, *details)
            else:
                report.skipped["empty conversation"] += 1

    def _is_own_user(self, found: Found) -> bool:
        return found.user_id is None and bool(self._options.get("user_per_conversation"))

    def _owner(self, found: Found, report: Report) -> str:
        given, named = self._options.get("user_id"), found.user_id
        if self._is_own_user(found):
            named = found.session_id if isinstance(found, Recorded) else None
            if named is None and self._restores:
                raise InputError("--user-per-conversation needs conversations that have ids")
            named = named or found.place  # Nothing is kept, so the name need not last.
            given = None
        if given is not None and named not in (None, given) and len(self._named_users) > 1:
            if given in self._named_users:  # Then it picks one of them, and the rest stay apart.
                given = None
            elif not (report.notes and POOLED in report.notes[0]):
                report.notes.insert(0, f"{found.place}: {POOLED}")  # Lesser notes must not bury it.
                report.note_count += 1
        user_id = named if given is None else given
        if user_id is None:
            raise InputError(
                "it names no user; pass --user, or if they are many people, "
                "--column user=NAME or --user-per-conversation"
            )
        check_id(user_id, "the user id")
        return user_id

    @cached_property
    def _named_users(self) -> set[str]:
        """Looks ahead through the input for two people and the given user, if it has them."""
        given, unused, named = self._options.get("user_id"), Report(), set[str]()
        for file in self._inputs.open_each(unused):
            for found in self._records(file, self._context(file.name, unused)):
                if found.user_id is not None and (len(named) < 2 or found.user_id == given):
                    named.add(found.user_id)
        return named

    def _context(self, name: str, report: Report) -> FileContext:
        clock = Clock(self._options.get("date_order"), self._options.get("timezone"))
        format = self._options.get("format")
        return FileContext(name, format, self._fields, self._roles, clock, report)

    def _records(self, file: InputFile, context: FileContext) -> Iterator[Found]:
        """A file that merely lies beside transcripts is no problem unless it holds one."""
        report = context.report
        mark, is_empty = report.problem_count, True
        try:
            for found in self._recognise(file, context):
                is_empty = False
                yield found
        except (*UNREADABLE, InputError) as error:
            report.problem(file.name, error)
        if is_empty and not file.expected:
            del report.problems[mark:]
            report.problem_count = mark
            report.skip_file(file.name)

    def _recognise(self, file: InputFile, context: FileContext) -> Iterator[Found]:
        if file.sheets is not None:
            return tables.read_workbook(file.sheets, context)
        if file.chunks is None:
            return JsonRecords(context, restores=False).read_values(file.records or ())
        head = ""
        for chunk in file.chunks:
            if len(head := head + chunk) >= HEAD_CHARS:
                break
        if len(head) < HEAD_CHARS and not head.strip():
            raise InputError("it is empty")
        chunks, format = chain([head], file.chunks), context.format
        is_json = format in JSON_FORMATS or (not format and _JSON_START.match(head))
        if not is_json:
            if format != "text" and (header := self._table_header(head, context)):
                return tables.read_csv(lines(chunks), header, context)
            # One label is too little in a file that need not be a transcript: `user: admin`.
            if format or labelled_text.count_sides(head, self._roles) >= (
                1 if file.expected else 2
            ):
                return iter([labelled_text.read_text(lines(chunks), context)])
        if is_json or _JSON_LINE.search(head):
            return JsonRecords(context, restores=self._restores).read_text(chunks)
        raise InputError(
            "it is in no known format. If it is text, name its speakers, as in --role Dana=user. "
            "If it is not UTF-8, pass --encoding"
        )

    def _table_header(self, head: str, context: FileContext) -> tables.TableHeader | None:
        """None if the text is no table. A table whose columns are unknown is an error."""

        def speaks(text: str) -> bool:
            return labelled_text.count_sides(text, self._roles) > 0

        is_csv = context.format == "csv"
        if header := tables.find_header(head, self._fields):
            *above, line, below = f"{head}\n".split("\n", header.number)
            if is_csv or not speaks("\n".join([*above, line])):
                return header
            # Speakers above it: they are in its title, or else a message quotes a table.
            if not (line.startswith("|") or "```" in "".join(above[-1:]) or speaks(below)):
                context.note_once(
                    f"it was read as a table from line {header.number}; "
                    "if that table is part of a message, pass --format text"
                )
                return header
        elif (grid := tables.find_grid(head)) and not _JSON_LINE.search(head):
            top, starts = grid
            if is_csv or not speaks("".join([*head.splitlines(True)[: top.number], *starts])):
                return tables.by_number(top, self._fields)
        first = head.lstrip().partition("\n")[0]
        is_named_so = context.name.lower().endswith((".csv", ".tsv")) and not speaks(first)
        if is_csv or is_named_so:
            return tables.by_number(tables.widest_header(first), self._fields)
        return None
