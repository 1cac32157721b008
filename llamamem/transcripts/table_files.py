"""Excel workbooks and Parquet files, which need the `tables` extra."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import datetime, time
from importlib.util import find_spec
from typing import IO, Any

import msgspec

from llamamem.dialects.chat_dicts import Json
from llamamem.errors import InputError

# Called with the size of each row, so that it can refuse a file that unpacks too far.
Meter = Callable[[int], None]
# A sheet's name, and its rows.
Sheet = tuple[str, Iterator[list[str]]]
_EXCEL_DIGITS = 10**15  # Excel keeps no more digits than this has.
_PARQUET_BATCH_ROWS = 64


def workbook_sheets(stream: IO[bytes], meter: Meter) -> Iterator[Sheet]:
    """The name and the rows of each visible sheet. Cells are text, as CSV would have them."""
    _require("openpyxl", "an Excel file")
    import openpyxl

    def rows(sheet: Any) -> Iterator[list[str]]:
        sheet.reset_dimensions()  # Some programs write wrong ones, which would hide rows.
        with _damaged("workbook"):
            for values in sheet.iter_rows(values_only=True):
                cells = list(map(_cell_text, values))
                meter(sum(map(len, cells)) + len(cells) + 100)
                yield cells

    with _damaged("workbook"), warnings.catch_warnings(action="ignore"):  # They are about styles.
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
    with closing(book):
        yield from ((it.title, rows(it)) for it in book.worksheets if it.sheet_state == "visible")


def parquet_records(stream: IO[bytes], meter: Meter) -> Iterator[Json]:
    """Each row as JSON data, since a cell may hold a whole list of messages."""
    _require("pyarrow", "a Parquet file")
    from pyarrow import parquet

    with _damaged("Parquet file"):
        for batch in parquet.ParquetFile(stream).iter_batches(_PARQUET_BATCH_ROWS):
            meter(batch.nbytes + batch.num_rows)
            yield from msgspec.to_builtins(batch.to_pylist(), enc_hook=str, str_keys=True)


def _cell_text(value: object) -> str:
    match value:
        case None:
            return ""
        case int() | float() if abs(value) >= _EXCEL_DIGITS:
            return f"{value:.14E}"  # So that an id which has lost digits is refused.
        case datetime() if value.time() == time():
            return value.date().isoformat()  # Another column may hold the time of day.
    return str(value).replace("_x000D_", "").strip()  # That is how a carriage return is stored.


def _require(library: str, what: str) -> None:
    if find_spec(library) is None:
        raise InputError(f"it is {what}; install the `tables` extra to read it")


@contextmanager
def _damaged(what: str) -> Iterator[None]:
    """On a damaged file, these libraries raise errors of every type."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"the {what} is damaged ({type(error).__name__})") from None
