"""CSV files and spreadsheets, with one message or one exchange a row."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain, islice
from typing import NamedTuple

from llamamem.dialects.chat_dicts import Json
from llamamem.errors import InputError
from llamamem.transcripts.field_names import FieldNames, Layout, missing_columns, simplify
from llamamem.transcripts.recorded import FileContext, Recorded
from llamamem.transcripts.run_report import MAX_CONVERSATION_CHARS
from llamamem.transcripts.shapes.logs import RowLog
from llamamem.transcripts.shapes.rows import translate_row, with_role
from llamamem.transcripts.table_files import Sheet

MAX_TITLE_LINES = 50
SEPARATORS = ",;\t|"
# What databases, pandas and spreadsheets write for an empty value.
_NULLS = {"null", "\\n", "none", "nan", "nat", "n/a", "#n/a"}
_SPEECH = ("text", "question", "answer", "details")
_ROUNDED = re.compile(r"\d([.,]\d+)?E\+\d+", re.IGNORECASE)
_WHOLE = re.compile(r"\d+\.0")
_MARKDOWN_RULE = re.compile(r":?-{3,}:?|```")

# A row's number, with its cells or the reason why it has none.
TableRow = tuple[int, list[str] | str]


class TableHeader(NamedTuple):
    """The names of a table's columns, and where they are."""

    # Its line or row, from 1. Zero if the table has no header, and `cells` are column numbers.
    number: int
    cells: list[str]
    separator: str = ","


def find_header(head: str, fields: FieldNames) -> TableHeader | None:
    """The first line of CSV text that names columns of speech, under any separator."""
    candidates = (
        TableHeader(number, _cells(line, separator), separator)
        for number, line in enumerate(islice(io.StringIO(head), MAX_TITLE_LINES), 1)
        for separator in SEPARATORS
    )
    return _first_header(candidates, fields)


def find_grid(head: str) -> tuple[TableHeader, list[str]] | None:
    """The top row of text whose rows are equally wide, and the first line of each row."""
    lines = io.StringIO(head).readlines()
    for top in range(min(len(lines), 5)):
        for separator in SEPARATORS:
            reader = csv.reader(lines[top:], delimiter=separator, skipinitialspace=True)
            rows, starts, at = [], [], top
            with suppress(csv.Error):
                for row in islice(reader, 20):
                    if any(row):
                        rows.append([cell.strip() for cell in row])
                        starts.append(lines[at])
                    at = top + reader.line_num
            widths = [len(row) for row in rows]
            if len(rows) > 1 and widths[0] > 1 and widths.count(widths[0]) > 0.7 * len(rows):
                return TableHeader(top + 1, rows[0], separator), starts
    return None


def widest_header(line: str) -> TableHeader:
    """A table's first line, split by the separator that gives the most cells."""
    return max(
        (TableHeader(1, _cells(line, it), it) for it in SEPARATORS), key=lambda it: len(it.cells)
    )


def by_number(top: TableHeader, fields: FieldNames) -> TableHeader:
    """The header for a table that has none we know, if the caller gave its columns' numbers."""
    numbers = [str(number) for number in range(1, len(top.cells) + 1)]
    if header := _first_header([TableHeader(0, numbers, top.separator)], fields):
        return header
    _check_named(top, fields)
    raise InputError(
        f"it is a table, but {missing_columns(top.cells, fields)}. "
        "If it has no header, NAME is a column's number"
    )


def read_csv(lines: Iterable[str], header: TableHeader, context: FileContext) -> Iterator[Recorded]:
    """The conversations in CSV text."""
    return _read(_csv_rows(lines, header), header, "line", context)


def read_workbook(sheets: Iterator[Sheet], context: FileContext) -> Iterator[Recorded]:
    """The conversations in each sheet that has any. Covers and totals are passed over."""
    is_read, refusals = False, [(0, InputError("it is empty"))]
    for title, rows in sheets:
        top = list(islice(rows, MAX_TITLE_LINES))
        candidates = [
            TableHeader(number, cells) for number, cells in enumerate(top, 1) if any(cells)
        ]
        if not candidates:
            continue
        widest = max(candidates, key=lambda it: len(it.cells))
        try:
            header = _first_header(candidates, context.fields) or by_number(widest, context.fields)
        except InputError as error:
            refusals.append((len(widest.cells), error))
            context.report.skipped[f"sheet {title}"] += 1
            continue
        is_read, body = True, islice(enumerate(chain(top, rows), 1), header.number, None)
        yield from _read(body, header, f"sheet {title}, row", context)
    if not is_read:
        raise max(refusals, key=lambda it: it[0])[1]


def _cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line[:20_000]], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _first_header(candidates: Iterable[TableHeader], fields: FieldNames) -> TableHeader | None:
    for header in candidates:
        # A row of data can end in a word like "question" too, but is seldom as short as a name.
        names = tuple(
            cell if len(cell.split()) < 4 or fields.given else "" for cell in header.cells
        )
        if fields.layout(names).has_speech:
            _check_named(header, fields)
            return header
    return None


def _check_named(header: TableHeader, fields: FieldNames) -> None:
    present = set(map(simplify, header.cells))
    if missing := [
        name for name in fields.given.values() if name and simplify(name) not in present
    ]:
        listed = ", ".join(cell[:30] for cell in header.cells[:12])
        raise InputError(f"it has no column {missing[0]!r}, only {listed}")


def _csv_rows(lines: Iterable[str], header: TableHeader) -> Iterator[TableRow]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CONVERSATION_CHARS))
    body = islice(lines, header.number, None)
    reader = csv.reader(body, delimiter=header.separator, skipinitialspace=True, strict=True)
    while True:
        number = header.number + reader.line_num + 1
        try:
            yield number, [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            last = header.number + reader.line_num
            yield number, f"the quotes up to line {last} do not pair ({error})"


def _read(
    rows: Iterable[TableRow], header: TableHeader, unit: str, context: FileContext
) -> Iterator[Recorded]:
    layout, report = context.fields.layout(tuple(header.cells)), context.report
    columns = _columns(header.cells, layout, context.fields)
    if header.number > 1:
        report.skipped["line above the header"] += header.number - 1
    for index, cell in enumerate(header.cells):
        if cell and index not in columns.values():
            report.skipped[f"column {cell[:40]}"] += 1
    for doubt in layout.doubts.values():
        context.note_once(doubt)
    above: Json | None = None
    with closing(RowLog(context)) as log:
        for number, cells in rows:
            place = f"{context.name}, {unit} {number}"
            if isinstance(cells, str):
                row = {"broken": cells}
            elif cells == header.cells or all(map(_MARKDOWN_RULE.fullmatch, filter(None, cells))):
                continue
            else:
                row = with_role(_row(cells, header, columns), layout, context)
            if "broken" not in row or "session" in row:
                above = row
                log.add(place, row, row)
            elif above is None:
                report.problem(place, row["broken"])
            else:  # It is a gap in the conversation above it, for a mended file to fill.
                log.add(place, row, {key: above.get(key) for key in ("user", "session")})
                if "user" in columns and not columns.keys() & {"session", "question"}:
                    # It may be another person's question, so the next reply is nobody's.
                    log.add(place, {"role": "user"}, {"role": "user"})
        for conversation in log.conversations():
            yield conversation._replace(translate=_translate)


def _translate(row: Json, context: FileContext) -> Iterator[Json]:
    if "broken" in row:
        raise InputError(row["broken"])
    return translate_row(row, context)


def _columns(cells: list[str], layout: Layout, fields: FieldNames) -> dict[str, int]:
    """The index of each field's column."""
    columns = {field: cells.index(keys[0]) for field, keys in layout.keys.items()}
    names = list(map(simplify, cells))
    if "callid" in names and "session" not in {*columns, *fields.given}:  # Not so in JSON.
        columns["session"] = names.index("callid")
    if "date" in names and "time" in columns and names[columns["time"]] == "time":
        columns["date"] = names.index("date")
    if "reply_to" not in columns:
        columns.pop("id", None)
    return columns


def _row(cells: list[str], header: TableHeader, columns: dict[str, int]) -> Json:
    if any(cells[len(header.cells) :]):
        broken = {"broken": f"it has more cells than the header; quote any {header.separator!r}"}
        at = columns.get("session", len(cells))  # Cells before the first text have not moved.
        is_in_place = all(at < columns[field] for field in _SPEECH if field in columns)
        return {**broken, "session": cells[at]} if is_in_place else broken
    row: Json = {field: None for field in _SPEECH if field in columns}
    for field, at in columns.items():
        if at < len(cells) and cells[at] and (field in _SPEECH or cells[at].lower() not in _NULLS):
            row[field] = cells[at]
    if row.get("answer") in ("NULL", "\\N", "nan", "NaN"):  # Nobody answered.
        row["answer"] = None
    for field in row.keys() & {"user", "session", "id", "reply_to"}:
        if _ROUNDED.fullmatch(row[field]):  # Different people's ids round to the same.
            return {"broken": f"a spreadsheet rounded the id {row[field]}; export it again as text"}
        if _WHOLE.fullmatch(row[field]):  # pandas writes a column that has gaps as floats.
            row[field] = row[field].removesuffix(".0")
    if "session" in columns and "session" not in row:
        name = header.cells[columns["session"]]
        return {"broken": f"its {name} is empty; to ignore that column, pass --column session="}
    return {**row, "time": " ".join(row.pop(key) for key in ("date", "time") if key in row)}
