"""From paths to conversations that have a user: recognises each file, and reports what it meets."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cached_property
from itertools import chain
from typing import Self

from llamamem.errors import InputError
from llamamem.repository.names import check_id
from llamamem.transcripts.building import Conversation, build
from llamamem.transcripts.fields import FIELDS, Roles
from llamamem.transcripts.formats import documents, plain, table
from llamamem.transcripts.grouping import Groups
from llamamem.transcripts.records import Export, ReadOptions, Recorded, Report
from llamamem.transcripts.sources import UNREADABLE, Inputs, PathLike, Source, lines
from llamamem.transcripts.times import AmbiguousDate, Clock

FORMATS = (*documents.FORMATS, "csv", "text")
HEAD_CHARS = 200_000
POOLED = "the input names several users, and --user made them one; leave it out to keep them apart"
_JSON_START = re.compile(r'\s*"?(\{|\[\s*([\[\]{"]|\Z))')
_JSON_LINE = re.compile(r'^(\{\s*"|\[\s*\{)', re.MULTILINE)


class Reader:
    """Reads the same input as often as asked, until it is closed."""

    def __init__(
        self, paths: Sequence[PathLike], options: ReadOptions, *, restores: bool = False
    ) -> None:
        """Unless it `restores` them, llamamem's own exports are read as conversations."""
        if unknown := options.keys() - ReadOptions.__optional_keys__:
            raise InputError(f"unknown option {min(unknown)}")
        if options.get("format") not in (None, *FORMATS):
            raise InputError(f"--format is one of {', '.join(FORMATS)}")
        if options.get("columns", {}).keys() - FIELDS.keys():
            raise InputError(f"--column names one of {', '.join(FIELDS)}, as in role=Speaker")
        if not paths:
            raise InputError("name a file or folder to replay")
        self._options, self._roles = options, Roles(options.get("roles", {}))
        self._restores = restores
        self._new_clock()  # Checks its options.
        self._inputs = Inputs(paths, options.get("encoding"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._inputs.close()

    def conversations(self, report: Report, *, quietly: bool = False) -> Iterator[Conversation]:
        return (it for it in self.read(report, quietly=quietly) if isinstance(it, Conversation))

    def read(self, report: Report, *, quietly: bool = False) -> Iterator[Conversation | Export]:
        progress = None if quietly else self._options.get("progress")
        for file, source in enumerate(self._inputs.sources(report, progress)):
            clock, refused = self._new_clock(), set[str]()
            try:
                for found in self._records(source, clock, report):
                    try:
                        user_id = self._owner(found, report)
                    except InputError as error:
                        report.skipped["conversation without a clear user"] += 1
                        if str(error) not in refused:
                            report.problem(found.place, error)
                        refused.add(str(error))
                        continue
                    if isinstance(found, Export):
                        yield found._replace(user_id=user_id)
                        continue
                    with report.reporting(found.place):
                        yield from self._conversation(found, file, user_id, clock, report)
            except AmbiguousDate as error:
                place, cause = error.args
                report.problem(place, f"{cause}. The rest of the file is unread")
        if not (report.conversations or report.problem_count or report.users):
            report.problem("the input", "it holds no conversation")

    def _conversation(
        self, found: Recorded, file: int, user_id: str, clock: Clock, report: Report
    ) -> Iterator[Conversation]:
        check_id(found.session_id or "", "the session id")
        entries = build(found, self._roles, clock, report)
        if not entries:
            report.skipped["empty conversation"] += 1
            return
        report.count(user_id, [entry.message for entry in entries])
        is_own_user = self._is_own_user(found)
        yield Conversation(
            found.place, file, user_id, found.session_id, entries, found.tools, is_own_user
        )

    def _is_own_user(self, found: Recorded | Export) -> bool:
        return found.user_id is None and bool(self._options.get("user_per_conversation"))

    def _owner(self, found: Recorded | Export, report: Report) -> str:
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
                "it names no user; pass --user, or --user-per-conversation if they are many people"
            )
        check_id(user_id, "the user id")
        return user_id

    @cached_property
    def _named_users(self) -> set[str]:
        """Looks ahead through the input for two people and the given user, if it has them."""
        given, unused, named = self._options.get("user_id"), Report(), set[str]()
        for source in self._inputs.sources(unused):
            for found in self._records(source, self._new_clock(), unused):
                if found.user_id is not None and (len(named) < 2 or found.user_id == given):
                    named.add(found.user_id)
        return named

    def _records(self, source: Source, clock: Clock, report: Report) -> Iterator[Recorded | Export]:
        """A file that merely lies beside transcripts is no problem unless it holds one."""
        mark, is_empty = report.problem_count, True
        try:
            with closing(Groups(self._roles, clock)) as groups:
                for found in self._recognise(source, groups, report):
                    is_empty = False
                    yield found
        except (*UNREADABLE, InputError) as error:
            report.problem(source.name, error)
        if is_empty and not source.expected:
            del report.problems[mark:]
            report.problem_count = mark
            report.skip_file(source.name)

    def _recognise(
        self, source: Source, groups: Groups, report: Report
    ) -> Iterator[Recorded | Export]:
        head, format = "", self._options.get("format")
        for chunk in source.chunks:
            if len(head := head + chunk) >= HEAD_CHARS:
                break
        if len(head) < HEAD_CHARS and not head.strip():
            raise InputError("it is empty")
        chunks = chain([head], source.chunks)
        is_json = format in documents.FORMATS or (not format and _JSON_START.match(head))
        if not is_json and format != "text":
            header = table.find_header(head, self._options.get("columns", {}))
            if header and (format or not plain.quotes_line(head, header.lines_above, self._roles)):
                return table.read(lines(chunks), header, source.name, groups, report)
            if format == "csv":
                raise InputError(f"no header was found; {table.HINT}")
        # One label is too little in a file that need not be a transcript: think of `user: admin`.
        sides = 1 if source.expected else 2
        if not is_json and (format or plain.count_sides(head, self._roles) >= sides):
            return iter([plain.read(lines(chunks), source.name, self._roles, report)])
        if is_json or _JSON_LINE.search(head):
            reader = documents.Documents(source.name, format, groups, report, self._restores)
            return reader.read(chunks)
        raise InputError(
            f"it is in no known format. If it is CSV, {table.HINT}. If it is text, "
            "name its speakers, as in --role Dana=user. If it is not UTF-8, pass --encoding"
        )

    def _new_clock(self) -> Clock:
        return Clock(self._options.get("date_order"), self._options.get("timezone"))
