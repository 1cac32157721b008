"""Finds the files in paths, folders, archives and standard input, and opens each."""

import codecs
import gzip
import io
import lzma
import os
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path, PurePath
from typing import IO, NamedTuple

import webencodings

from llamamem.dialects.chat_dicts import Json
from llamamem.errors import InputError
from llamamem.transcripts.run_report import MAX_CONVERSATION_CHARS, Report, check_length
from llamamem.transcripts.table_files import Sheet, parquet_records, workbook_sheets

PathLike = str | os.PathLike[str]
Opener = Callable[[], AbstractContextManager[IO[bytes]]]

CHUNK_BYTES = 1 << 18
# An archive may unpack to this many times its size, or to the size of one conversation.
MAX_EXPANSION = 500
MAX_ARCHIVE_DEPTH = 3
UNREADABLE = (OSError, EOFError, UnicodeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
_ZIP, _PARQUET, _OLD_OFFICE = b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0"
_TRANSCRIPT_SUFFIXES = {".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt", ".gz", ".zip"}
_TRANSCRIPT_SUFFIXES |= {".xlsx", ".parquet"}
_EXPORT_FILE = re.compile(r"conversations(-\d+)?\.json|Conversations_.*\.zip")
# With one of these, the conversations are in a data export of ChatGPT or Claude.
_EXPORT_EXTRAS = {"user.json", "users.json", "chat.html", "report.html"}
_UNDECODED = re.compile("[\udc80-\udcff]")


class InputFile(NamedTuple):
    """One open file. It has `chunks` of text, a workbook's `sheets`, or `records`."""

    name: str
    # False for what merely lies beside transcripts, such as pictures and settings.
    expected: bool
    chunks: Iterator[str] | None = None
    sheets: Iterator[Sheet] | None = None
    records: Iterator[Json] | None = None


class _Allowance:
    """How much one file may still unpack to, however deep its archives are nested."""

    def __init__(self, size: int, tick: Callable[[], None]) -> None:
        self._left, self._tick = max(size * MAX_EXPANSION, MAX_CONVERSATION_CHARS), tick

    def check(self, size: int) -> None:
        if size > self._left:
            raise InputError(f"it unpacks to over {MAX_EXPANSION} times its size")

    def spend(self, size: int) -> None:
        self.check(size)
        self._left -= size
        self._tick()

    def chunks(self, data: IO[bytes] | gzip.GzipFile) -> Iterator[bytes]:
        while chunk := data.read(CHUNK_BYTES):
            self.spend(len(chunk))
            yield chunk


class _File(NamedTuple):
    name: str
    open: Opener
    size: int
    # None for a file that is not to be read at all.
    expected: bool | None = True


class InputFiles(ExitStack):
    """The files of one run. They can be read more than once: a pipe is copied to disk."""

    def __init__(self, paths: Sequence[PathLike], encoding: str | None) -> None:
        super().__init__()
        try:
            "".encode(encoding or "utf-8")  # Also refuses codecs that are not for text.
        except LookupError:
            raise InputError(f"--encoding {encoding!r} is unknown") from None
        codec = codecs.lookup(encoding or "utf-8")
        self._encoding = webencodings.Encoding(codec.name, codec)
        try:
            self._files = [file for path in paths for file in self._find(path)]
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}") from None

    def open_each(
        self, report: Report, progress: Callable[[int, int], None] | None = None
    ) -> Iterator[InputFile]:
        """Each file in turn, with archives unpacked. One that cannot be opened is reported."""
        done, total = 0, sum(file.size for file in self._files)

        def tick(stream: IO[bytes]) -> None:
            if progress:
                progress(done + stream.tell(), total)

        for file in self._files:
            with _reporting(file.name, file.expected, report), file.open() as stream:
                allowance = _Allowance(file.size, partial(tick, stream))
                yield from self._unpack(file.name, file.expected, stream, allowance, report)
            done += file.size
        if progress:
            progress(total, total)

    def _find(self, given: PathLike) -> Iterator[_File]:
        path = Path(given).expanduser()
        if given == "-":
            yield self._copy("standard input", sys.stdin.buffer)
        elif path.is_dir():
            for folder, folders, names in os.walk(path, onerror=_raise):
                folders[:] = sorted(name for name in folders if not _is_hidden(name))
                for name, expected in _listing(names):
                    if (file := Path(folder, name)).is_file():
                        yield _on_disk(file)._replace(expected=expected)
        elif path.is_file():
            yield _on_disk(path)
        else:
            with path.open("rb") as pipe:
                yield self._copy(str(path), pipe)

    def _copy(self, name: str, pipe: IO[bytes]) -> _File:
        copy = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        shutil.copyfileobj(pipe, copy)
        copy.flush()
        return _File(name, lambda: _lent(copy), copy.tell())

    def _unpack(
        self,
        name: str,
        expected: bool | None,
        stream: IO[bytes],
        allowance: _Allowance,
        report: Report,
        depth: int = 0,
    ) -> Iterator[InputFile]:
        if expected is None:
            report.skip_file(name)
            return
        stream.seek(0)
        magic = stream.read(4)
        stream.seek(0)
        if magic == _OLD_OFFICE:
            raise InputError("it is an old or locked Office file; save it as xlsx or CSV")
        if magic not in (_ZIP, _PARQUET):
            data = gzip.GzipFile(fileobj=stream, mode="rb") if magic[:2] == b"\x1f\x8b" else stream
            yield InputFile(name, expected, chunks=self._decode(allowance.chunks(data)))
            return
        if depth == MAX_ARCHIVE_DEPTH:
            raise InputError(f"archives are nested more than {MAX_ARCHIVE_DEPTH} deep")
        with tempfile.TemporaryFile() as copy:
            if depth:  # These formats are read from the end, and an archive cannot seek quickly.
                copy.writelines(allowance.chunks(stream))
                stream = copy
            if magic == _PARQUET:
                yield InputFile(name, expected, records=parquet_records(stream, allowance.spend))
            else:
                yield from self._unzip(name, expected, stream, allowance, report, depth)

    def _unzip(
        self,
        name: str,
        expected: bool,
        stream: IO[bytes],
        allowance: _Allowance,
        report: Report,
        depth: int,
    ) -> Iterator[InputFile]:
        with zipfile.ZipFile(stream) as archive:
            allowance.check(sum(member.file_size for member in archive.infolist()))
            names = [it for it in archive.namelist() if not it.endswith("/")]
            if "xl/workbook.xml" in names:
                yield InputFile(name, expected, sheets=workbook_sheets(stream, allowance.spend))
                return
            if "[Content_Types].xml" in names:
                raise InputError("it is a Word or PowerPoint file; save it as plain text")
            for inner, is_expected in _listing(names, in_archive=True):
                path = f"{name}/{inner}"
                try:
                    member = archive.open(inner)
                except RuntimeError:
                    raise InputError("it is encrypted or oddly packed; unzip it first") from None
                with member, _reporting(path, is_expected, report):
                    yield from self._unpack(path, is_expected, member, allowance, report, depth + 1)

    def _decode(self, chunks: Iterator[bytes]) -> Iterator[str]:
        """Bytes that are not text are kept for `check_decoded`, which knows their place."""
        pieces, _ = webencodings.iter_decode(chunks, self._encoding, "surrogateescape")
        line_ends = io.IncrementalNewlineDecoder(None, translate=True)
        yield from map(line_ends.decode, pieces)
        yield line_ends.decode("", final=True)


def check_decoded(text: str, what: str = "it") -> None:
    """Refuse text that holds bytes which its encoding could not decode."""
    if not text.isascii() and _UNDECODED.search(text):
        raise InputError(
            f"{what} has bytes in another encoding; name it, as in --encoding windows-1252"
        )


def lines(chunks: Iterable[str]) -> Iterator[str]:
    """Each line, with its end. The last may be an empty one that the file does not have."""
    number, pending, pending_chars = 0, list[str](), 0
    for chunk in chain(chunks, "\n"):
        *ended, rest = chunk.split("\n")
        for end in ended:
            line, pending, pending_chars = "".join([*pending, end, "\n"]), [], 0
            number += 1
            check_decoded(line, f"line {number}")
            yield line
        pending.append(rest)
        check_length(pending_chars := pending_chars + len(rest))


@contextmanager
def _reporting(name: str, expected: bool | None, report: Report) -> Iterator[None]:
    try:
        yield
    except (*UNREADABLE, InputError, NotImplementedError) as error:  # A zip of a later version.
        if expected:
            report.problem(name, error)
        else:
            report.skip_file(name)


def _listing(names: Iterable[str], in_archive: bool = False) -> list[tuple[str, bool | None]]:
    """The visible names in order, each with whether it ought to be a transcript.

    The rest of a data export is not read, since a table that the user uploaded is not their speech.
    """
    paths = {name: PurePath(name) for name in sorted(names)}
    paths = {name: path for name, path in paths.items() if not any(map(_is_hidden, path.parts))}
    exported = {name for name, path in paths.items() if _EXPORT_FILE.fullmatch(path.name)}
    suffixes = _TRANSCRIPT_SUFFIXES - {".json", ".txt"} if exported else _TRANSCRIPT_SUFFIXES
    has_extras = any(path.name in _EXPORT_EXTRAS for path in paths.values())
    if any(has_extras or name.endswith(".zip") for name in exported):
        return [(name, True if name in exported else None) for name in paths]
    if in_archive and any(path.suffix.lower() == ".zip" for path in paths.values()):
        suffixes = {".zip"}
    return [(name, name in exported or it.suffix.lower() in suffixes) for name, it in paths.items()]


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))


def _on_disk(path: Path) -> _File:
    return _File(str(path), lambda: path.open("rb"), path.stat().st_size)


@contextmanager
def _lent(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    """A look ahead reads it while another pass is under way, and must leave that where it was."""
    position = stream.tell()
    yield stream
    stream.seek(position)


def _raise(error: OSError) -> None:
    raise error
