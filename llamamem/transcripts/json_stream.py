"""Walks JSON of any size one value at a time, and carries on after a broken one.

The standard decoder does the parsing. Streaming parsers cannot go on after an error, limit a
value's size, or take the NaN and lone surrogates that Python and JavaScript programs write.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from llamamem.transcripts.input_files import check_decoded
from llamamem.transcripts.run_report import MAX_CONVERSATION_CHARS, TOO_DEEP, TOO_LONG

_DECODER = json.JSONDecoder()
_TOKEN = re.compile(r"[^\s,]")
_COLON = re.compile(":")
_NEXT_RECORD = re.compile(r"\n(?=[^\s\]}])")
_LOOKAHEAD = 64  # Longer than any number, keyword or escape that a chunk's end can cut.


class BrokenJson(Exception):
    """The stream is still at the start of the broken value."""


class JsonStream:
    """A position in JSON text that arrives in chunks."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self._chunks, self._text, self._at, self._ended = chunks, "", 0, False
        self.line = 1

    def peek(self) -> str:
        """The next character that is no space or comma. Empty at the end."""
        return self._text[self._at] if self._seek(_TOKEN) else ""

    def take(self, opening: re.Pattern[str]) -> bool:
        """Step past `opening`, if that comes next."""
        self.peek()
        self._fill(4 * _LOOKAHEAD)
        if found := opening.match(self._text, self._at):
            self._advance(found.end())
        return bool(found)

    def until(self, closing: str) -> Iterator[int]:
        """Count the items of an open array or object, while the caller reads each."""
        number = 0
        while (token := self.peek()) != closing:
            if not token:
                raise BrokenJson(f"the file ends before its closing {closing}")
            yield (number := number + 1)
        self._advance(self._at + 1)

    def keys(self) -> Iterator[str]:
        """Each key of an open object, while the caller reads its value."""
        for _ in self.until("}"):
            key = self.value()
            if not isinstance(key, str) or not self.take(_COLON):
                raise BrokenJson(f"not valid JSON (expected a key and a colon on line {self.line})")
            yield key

    def value(self) -> Any:
        """Decode the next value, and step past it."""
        self.peek()
        self._fill(_LOOKAHEAD)
        while (decoded := self._decode()) is None:
            waiting = len(self._text) - self._at
            if waiting > MAX_CONVERSATION_CHARS:
                raise BrokenJson(TOO_LONG)
            self._fill(min(2 * waiting, MAX_CONVERSATION_CHARS) + 1)
        value, end = decoded
        raw = self._text[self._at : end]
        self._advance(end)
        check_decoded(raw)
        return value

    def recover(self) -> None:
        """Go to the next line that is not indented: the next record of JSON Lines."""
        self._seek(_NEXT_RECORD)

    def _decode(self) -> tuple[Any, int] | None:
        """None if the value may go on in text that is still unread."""
        try:
            return _DECODER.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            at_end = error.pos + _LOOKAHEAD > len(self._text) or "Unterminated" in error.msg
            if at_end and not self._ended:
                return None
            line = self.line + self._text.count("\n", self._at, error.pos)
            cause = error.msg.removesuffix(" at").removesuffix(" starting")
            raise BrokenJson(f"not valid JSON ({cause} on line {line})") from None
        except RecursionError:
            raise BrokenJson(TOO_DEEP) from None
        except ValueError:
            raise BrokenJson("a number has too many digits") from None

    def _seek(self, pattern: re.Pattern[str]) -> bool:
        while not (found := pattern.search(self._text, self._at)):
            if self._ended:
                self._advance(len(self._text))
                return False
            self._advance(max(self._at, len(self._text) - 1))
            self._fill(_LOOKAHEAD)
        self._advance(found.start())
        return True

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _fill(self, chars: int) -> None:
        missing = chars - (len(self._text) - self._at)
        if missing <= 0 or self._ended:
            return
        parts = [self._text[self._at :]]
        for chunk in self._chunks:
            parts.append(chunk)
            if (missing := missing - len(chunk)) <= 0:
                break
        self._text, self._at, self._ended = "".join(parts), 0, missing > 0
