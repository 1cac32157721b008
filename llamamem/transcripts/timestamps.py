"""Times as programs and spreadsheets write them. What could mean two days is never guessed."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo

from dateutil import parser

from llamamem.errors import InputError

_NUMBER = re.compile(r"\d+([.,]\d+)?")
_YEAR_LAST = re.compile(r"(?<![\d:./-])(\d\d?)([./-]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?![\d:])")
_DOTTED_CLOCK = re.compile(r"(\d[./-]\d+[./-]\d+),? (?:klo |kl\. )?(\d\d?\.\d\d(?:\.\d\d)?)$")
_SPREADSHEET_DAYS = (20_000, 80_000)  # 1954 to 2119, counted from the day below.
_SPREADSHEET_EPOCH = datetime(1899, 12, 30)
# Abbreviations with one meaning, so not CST, IST or BST.
_ZONE_HOURS = {"EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
_ZONE_HOURS |= {"CET": 1, "CEST": 2, "JST": 9}
_NO_DATE = datetime(4, 1, 1)


class AmbiguousDate(Exception):
    """Stops the whole file, since its other dates are no clearer."""


class Clock:
    """Reads the times of one file."""

    def __init__(self, date_order: str | None = None, timezone: str | None = None) -> None:
        if date_order not in (None, "dmy", "mdy"):
            raise InputError(f"--date-order is dmy or mdy, not {date_order!r}")
        try:
            self._zone: tzinfo = ZoneInfo(timezone) if timezone else UTC
        except KeyError, ValueError, OSError:
            raise InputError(f"--timezone {timezone!r} is not a name like Europe/Paris") from None
        self._given = {date_order} if date_order else set()
        self._seen: set[str] = set()

    def observe(self, value: object) -> None:
        """One date like 27/04/2025 tells the order of day and month for the whole file."""
        if isinstance(value, str) and (date := _YEAR_LAST.search(value[:100])):
            first, second = int(date[1]), int(date[3])
            if min(first, second) <= 12 < max(first, second) <= 31:
                self._seen.add("dmy" if first > 12 else "mdy")

    def read(self, value: object, place: str) -> datetime | None:
        """None if `value` is empty, or has no date in it."""
        try:
            time = self._parse(value.strip() if isinstance(value, str) else value, place)
            if time is not None:
                time = (time if time.tzinfo else time.replace(tzinfo=self._zone)).astimezone(UTC)
        except ValueError, OverflowError, OSError:
            shown = str(value)[:40]
            raise InputError(f"the time {shown!r} is unclear; write it as ISO 8601") from None
        return time

    def peek(self, value: object) -> datetime | None:
        """As `read`, but None for a bad time. That is reported when its message is read."""
        with suppress(InputError, AmbiguousDate):
            return self.read(value, "")
        return None

    def _parse(self, value: object, place: str) -> datetime | None:
        match value:
            case None | "":
                return None
            case int() | float():
                return _from_number(value)
            case (
                {"$date": inner} | {"$numberLong": inner} | {"seconds": inner} | {"_seconds": inner}
            ):
                return self._parse(inner, place)
            case str() if len(value) <= 100:
                if _NUMBER.fullmatch(value) and len(value) not in (8, 14):  # Not 20250427.
                    return _from_number(float(value.replace(",", ".")))
                try:
                    return datetime.fromisoformat(value)
                except ValueError:
                    return self._from_words(value, place)
        raise ValueError

    def _from_words(self, text: str, place: str) -> datetime | None:
        text = _DOTTED_CLOCK.sub(lambda it: f"{it[1]} {it[2].replace('.', ':')}", text)
        text = re.sub(r"(?i)\b([ap])\.\sm\.", r"\1m", text)
        text = _YEAR_LAST.sub(lambda date: self._year_first(date, place), text)
        # dateutil reads GMT+2 as POSIX does, two hours behind.
        text = re.sub(r"(?:GMT|UTC) ?([+-][\d:]+)(?: \(.*\))?", r"\1", text)
        text = re.sub("[年月]", "-", text).replace("日", " ")
        time = _parse_words(text, _NO_DATE)
        if time.date() == _NO_DATE.date():
            return None
        if time.year == _NO_DATE.year or (
            time.day == 1 and _parse_words(text, _NO_DATE.replace(day=2)) != time
        ):
            raise ValueError  # The year or the day is missing.
        return time

    def _year_first(self, date: re.Match[str], place: str) -> str:
        first, second, year = int(date[1]), int(date[3]), date[4]
        orders = self._given or self._seen
        if len(orders) == 1:
            day_first = "dmy" in orders
        elif first == second or max(first, second) > 12:
            day_first = first > 12
        else:
            raise AmbiguousDate(
                place, f"{date[0]} could be either of two days; pass --date-order dmy or mdy"
            )
        day, month = (first, second) if day_first else (second, first)
        full_year = int(year) if len(year) == 4 else datetime.strptime(year, "%y").year
        return datetime(full_year, month, day).date().isoformat()


def _from_number(number: float) -> datetime | None:
    if 0 <= number < _SPREADSHEET_DAYS[0]:  # Seconds into a call, or a turn's number.
        return None
    if _SPREADSHEET_DAYS[0] <= number < _SPREADSHEET_DAYS[1]:
        return _SPREADSHEET_EPOCH + timedelta(seconds=round(number * 86_400))
    for per_second in (1, 1e3, 1e6, 1e9):
        if 1e8 <= number / per_second < 1e10:
            return datetime.fromtimestamp(number / per_second, UTC)
    raise ValueError


def _parse_words(text: str, default: datetime) -> datetime:
    return parser.parse(text, default=default, tzinfos=_zone)


def _zone(name: str | None, offset: int | None) -> int | None:
    if name is None or offset is not None:
        return offset
    if name not in _ZONE_HOURS:
        raise ValueError
    return _ZONE_HOURS[name] * 3600
