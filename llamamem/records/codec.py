"""Records to bytes and back, and the checks that make a value safe to store."""

import json
import secrets
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, tzinfo
from functools import cache
from typing import Any

import msgspec

from llamamem.errors import InputError, StoreError

MAX_RECORD_BYTES = 20_000_000
MAX_NESTING = 100

_encoder = msgspec.json.Encoder()
_decoder: Callable[[Any], msgspec.json.Decoder[Any]] = cache(msgspec.json.Decoder)


def new_id() -> str:
    """A random id of 12 characters that is safe in URLs."""
    return secrets.token_urlsafe(9)


def encode(record: object) -> bytes:
    """A record as JSON. One that is over the size limit is an `InputError`."""
    data = _encoder.encode(record)
    check_size(len(data))
    return data


def decode[R](items: Iterable[bytes], kind: type[R]) -> list[R]:
    """The records that `encode` was given. A damaged one is a `StoreError`."""
    try:
        return list(map(_decoder(kind).decode, items))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise StoreError(f"a stored {kind.__name__} is damaged: {error}") from None


def check_size(size: int) -> None:
    """Refuse a size that is over the limit for one record."""
    if size > MAX_RECORD_BYTES:
        raise InputError(f"a message or value of {size:,} bytes is over {MAX_RECORD_BYTES:,}")


def to_timestamp(value: object, zone: tzinfo = UTC) -> datetime:
    """An ISO string, a datetime or Unix seconds. One without a zone is taken to be in `zone`."""
    try:
        if isinstance(value, int | float):
            return datetime.fromtimestamp(value, UTC)
        parsed = value if isinstance(value, datetime) else datetime.fromisoformat(str(value))
        parsed = parsed if parsed.tzinfo else parsed.replace(tzinfo=zone)
        parsed.astimezone(zone)  # In the first and last years, this may overflow.
    except ValueError, OverflowError, OSError:
        raise InputError(f"the timestamp {str(value)[:40]!r} is not an ISO 8601 time") from None
    return parsed


def storable_text(text: str) -> str:
    """`text` with any lone surrogate replaced, since UTF-8 cannot hold one."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def storable_json(value: object, default: Callable[[Any], Any] | None = None) -> Any:
    """A copy of `value` as plain JSON data. `default` converts what JSON has no form for."""
    _check_nesting(value, MAX_NESTING)
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=default)
    except (TypeError, ValueError) as error:
        raise InputError(f"only JSON values can be stored: {error}") from None
    return json.loads(storable_text(text))


def _check_nesting(value: object, levels_left: int) -> None:
    if isinstance(value, dict | list | tuple):
        if levels_left == 0:
            raise InputError(f"a value is nested more than {MAX_NESTING} deep")
        for child in value.values() if isinstance(value, dict) else value:
            _check_nesting(child, levels_left - 1)
