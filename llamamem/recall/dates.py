"""Reads phrases such as "last Friday" and "3 May" as days of the calendar.

Statements get their relative dates pinned, because models are poor at calendar sums. Questions are
read for the days that they ask about.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from datetime import date, datetime, timedelta, tzinfo
from typing import NamedTuple

from dateutil.relativedelta import relativedelta
from text_to_num import alpha2digit

DAY = 86400
# Not calendar.month_name, which follows the locale.
MONTHS = (
    "January", "February", "March", "April", "May", "June",
    "July", "August", "September", "October", "November", "December",
)  # fmt: skip
WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
MAX_DATES = 8

_MONTH_NUMBERS = {
    form.lower(): number for number, name in enumerate(MONTHS, 1) for form in (name, name[:3])
} | {"sept": 9}
# Each date that is read here has a digit or one of these words.
TIME_WORDS = frozenset([*_MONTH_NUMBERS, *WEEKDAYS]).union(
    [
        "yesterday",
        "today",
        "tonight",
        "tomorrow",
        "ago",
        "last",
        "next",
        "morning",
        "afternoon",
        "evening",
        "night",
        "weekend",
        "hour",
        "hours",
        "day",
        "days",
        "week",
        "weeks",
        "month",
        "months",
        "year",
        "years",
    ]
)
_DAYS_AWAY = {
    "day before yesterday": -2,
    "yesterday": -1,
    "last night": -1,
    "today": 0,
    "tonight": 0,
    "this morning": 0,
    "this afternoon": 0,
    "this evening": 0,
    "tomorrow": 1,
    "day after tomorrow": 2,
}
_DIRECTIONS = {"last": -1, "this": 0, "next": 1}
_VAGUE_COUNTS = {"couple": 2, "few": 3, "several": 4}
_UNIT = "day|week|month|year"
_WEEKDAY = "|".join(WEEKDAYS)
_DAY = r"\d\d?(?:st|nd|rd|th)?\b"

# Phrases with one plain meaning, which can be pinned.
_RELATIVE = (
    rf"(?P<named>{'|'.join(_DAYS_AWAY)})"
    r"|(?<!the )(?<!my )(?P<direction>last|this|next) "
    rf"(?P<period>weekend|week|month|year|{_WEEKDAY})"
    r"|(?<![.,-])(?<!half )(?P<count>(?:(?:twen|thir|for|fif|six|seven|eigh|nine)ty[- ])?\w{1,9})"
    rf"(?<!hundred)(?<!thousand) (?P<unit>{_UNIT})s? ago"
)
_TO_PIN = re.compile(rf"\b(?:{_RELATIVE})\b(?! \()", re.IGNORECASE | re.ASCII)
# For text that has been through `with_digits`.
_ASKED = re.compile(
    r"\b(?P<since>since (?:the )?)?(?:"
    r"(?P<iso>\d{4}-\d\d-\d\d)"
    r"|(?P<numeric>\d\d?[./]\d\d?[./]\d{4})"
    rf"|(?:(?:the|this) (?:last|past|previous)|past|last(?= \d)) (?:(?P<length>\d{{1,3}}) )?"
    rf"(?P<span>hour|{_UNIT})s?(?! of\b)"
    rf"|(?P<weeks_back>{_WEEKDAY}),? (?:of )?last week|last week,? (?:on )?(?P<also>{_WEEKDAY})"
    rf"|(?:the )?(?P<before_last>week|month|year|{_WEEKDAY}) before last"
    r"|(?P<lately>the other day|(?:over|at|on|this past) (?:the )?weekend)"
    rf"|{_RELATIVE}"
    rf"|(?:(?:{_WEEKDAY}),? (?:the )?)?"
    rf"(?:(?P<before>{_DAY}),? (?:of )?|(?P<lead>in|of|during|last|this|from|between|and|to) )?"
    rf"(?P<month>{'|'.join(_MONTH_NUMBERS)})\b"
    rf"(?:\.? (?:the )?(?P<after>{_DAY}))?(?:,? ?(?P<year>\d{{4}}))?"
    rf"|(?<!every )(?<!each )(?P<weekday>{_WEEKDAY})"
    r"|on the (?P<of_month>\d\d?)(?:st|nd|rd|th)(?! [a-z])"
    r"|(?:in|during) (?P<whole_year>(?:19|20)\d\d)"
    r")\b",
    re.ASCII,
)
_VAGUE = re.compile(rf"\b(?:a )?({'|'.join(_VAGUE_COUNTS)})(?: of)?\b")
_UP_TO = re.compile(r"\s*(?:to|through|until|till|[-–])\s*(?:the )?")


class Days(NamedTuple):
    """A run of calendar days. Both ends are included."""

    first: date
    last: date

    def widened(self, days: int) -> Days:
        """With `days` more at each end."""
        return Days(self.first - timedelta(days), self.last + timedelta(days))


def local_date(moment: datetime, zone: tzinfo | None) -> date:
    """The day of `moment` in the user's zone. UTC means that none was set, so its own is kept."""
    if str(zone) != "UTC":
        with suppress(OverflowError):  # At the very ends of the calendar.
            return moment.astimezone(zone).date()
    return moment.date()


def pin_dates(text: str, said: date) -> str:
    """`text`, with "yesterday" turned into "yesterday (2023-05-07)" and so on."""
    return _TO_PIN.sub(lambda it: f"{it[0]} ({day})" if (day := _pinned(it, said)) else it[0], text)


def relative_dates(text: str, said: date) -> dict[str, str]:
    """Each phrase in `text` such as "yesterday", in lower case, with the date that it means."""
    return {it[0].lower(): day for it in _TO_PIN.finditer(text) if (day := _pinned(it, said))}


def with_digits(text: str) -> str:
    """`text` in lower case, with "twenty-first" as "21st" and "a few" as "3"."""
    exact = alpha2digit(text.lower(), "en", threshold=0)
    return _VAGUE.sub(lambda match: str(_VAGUE_COUNTS[match[1]]), exact)


def dates_in(text: str, today: date, years: Collection[int]) -> tuple[list[list[Days]], str]:
    """The readings of each date in a question, likeliest first, and the text without the dates.

    `text` comes from `with_digits`. A date without a year may be in any of `years`.
    """
    dates: list[list[Days]] = []
    rest, end = "", 0
    for match in _ASKED.finditer(text):
        readings = []
        with suppress(ValueError, OverflowError):  # No such date.
            readings = list(_readings(match, today, sorted(years, reverse=True)))
        if not readings or len(dates) == MAX_DATES:
            continue
        if match["since"]:
            readings = [Days(it.first, today) for it in readings if it.first <= today]
        joint = text[end : match.start()] + (match["lead"] or "")
        is_range = _UP_TO.fullmatch(joint) or (joint.strip() == "and" and "between" in text[:end])
        if dates and is_range:
            ranges = [Days(a.first, b.last) for a in dates[-1] for b in readings]
            dates[-1] = [it for it in ranges if 0 <= (it.last - it.first).days <= 366]
        else:
            dates.append(readings)
        rest, end = f"{rest} {text[end : match.start()]}", match.end()
    return dates, f"{rest} {text[end:]}"


def _pinned(match: re.Match[str], said: date) -> str | None:
    try:
        unit, (first, last) = _relative(match, said)
    except ValueError, OverflowError:  # Not a number, or off the end of the calendar.
        return None
    forms = {"day": first, "month": f"{MONTHS[first.month - 1]} {first.year}", "year": first.year}
    # A week is a range, since a model takes "the week of 1 May" for the day itself.
    return str(forms.get(unit, f"{first} to {last}"))


def _readings(match: re.Match[str], today: date, years: list[int]) -> Iterator[Days]:
    if match["month"]:
        day = int(re.sub(r"\D", "", match["before"] or match["after"] or "0"))
        # Alone, "May" and "Jan" are seldom months.
        is_led = match["since"] or match["lead"] not in (None, "and", "to", "from", "between")
        if day or match["year"] or is_led or (match["lead"] and len(match["month"]) > 3):
            for year in [int(match["year"])] if match["year"] else years:
                yield from _if_real(year, _MONTH_NUMBERS[match["month"]], day)
    elif digits := match["iso"] or match["numeric"]:
        a, b, c = map(int, re.split(r"\D", digits))
        for parts in [(a, b, c)] if match["iso"] else [(c, b, a), (c, a, b)]:
            yield from _if_real(*parts) if all(parts) else ()
    elif match["whole_year"]:
        yield _whole("year", date(int(match["whole_year"]), 1, 1))
    elif match["of_month"]:
        for month in today, today - relativedelta(months=1):
            yield from _if_real(month.year, month.month, int(match["of_month"]))
    elif unit := match["span"]:
        length = int(match["length"] or 1)
        start = today - timedelta(length // 24) if unit == "hour" else _moved(today, unit, -length)
        yield Days(start, today)
    else:
        yield from _recent_readings(match, today)


def _recent_readings(match: re.Match[str], today: date) -> Iterator[Days]:
    """People count back loosely, so most of these have a second, wider reading."""
    if weekday := match["weeks_back"] or match["also"]:
        yield _whole("day", today + timedelta(WEEKDAYS.index(weekday) - today.weekday() - 7))
    elif (period := match["before_last"]) in WEEKDAYS:
        yield _whole("day", _weekday(today, period, -1) - timedelta(7))
    elif period:
        yield _whole(period, _moved(today, period, -2))
    elif match["lately"] == "the other day":
        yield Days(today - timedelta(7), today - timedelta(1))
    elif match["lately"]:
        yield _whole("weekend", _weekday(today, "saturday", -1))
    elif match["weekday"] or (match["period"] in WEEKDAYS and match["direction"] == "last"):
        day = _weekday(today, match["weekday"] or match["period"], -1)
        yield from (_whole("day", day), _whole("day", day - timedelta(7)))
    else:
        unit, days = _relative(match, today)
        if match["count"] and unit != "day":  # "Two weeks ago" is first of all about 14 days ago.
            middle = _moved(today, unit, -_count(match["count"]))
            yield Days(middle, middle).widened({"week": 3, "month": 15, "year": 182}[unit])
        yield days
        if not match["named"]:
            yield days.widened(1 if unit in ("day", "weekend") else 4)


def _relative(match: re.Match[str], today: date) -> tuple[str, Days]:
    """The unit of a match of `_RELATIVE`, and its days."""
    if match["named"]:
        return "day", _whole("day", today + timedelta(_DAYS_AWAY[match["named"].lower()]))
    if match["count"]:
        unit, steps = match["unit"].lower(), -_count(match["count"])
    else:
        unit, steps = match["period"].lower(), _DIRECTIONS[match["direction"].lower()]
    if unit in WEEKDAYS:
        return "day", _whole("day", _weekday(today, unit, steps))
    return unit, _whole(unit, _moved(today, unit, steps))


def _count(word: str) -> int:
    return 1 if word.lower() == "a" else int(alpha2digit(word, "en", threshold=0))


def _weekday(today: date, name: str, direction: int) -> date:
    ahead = (WEEKDAYS.index(name) - today.weekday()) % 7
    return today + timedelta({-1: ahead - 7, 0: ahead, 1: ahead or 7}[direction])


def _moved(day: date, unit: str, steps: int) -> date:
    if unit in ("month", "year"):
        return day + relativedelta(months=steps * (12 if unit == "year" else 1))
    return day + timedelta(steps * (1 if unit == "day" else 7))


def _whole(unit: str, day: date) -> Days:
    """The day, weekend, week, month or year of `day`. Weeks start on Monday."""
    if unit == "day":
        return Days(day, day)
    if unit == "year":
        return Days(date(day.year, 1, 1), date(day.year, 12, 31))
    if unit == "month":
        return Days(day.replace(day=1), day + relativedelta(day=31))
    sunday = day + timedelta(6 - day.weekday())
    return Days(sunday - timedelta(1 if unit == "weekend" else 6), sunday)


def _if_real(year: int, month: int, day: int) -> Iterator[Days]:
    """That date if it exists. Day 0 stands for the whole month."""
    with suppress(ValueError):
        yield _whole("day" if day else "month", date(year, month, day or 1))
