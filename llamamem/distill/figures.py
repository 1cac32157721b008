"""Whether the numbers and identifiers that a model wrote are in its source, however formatted."""

import re
from collections.abc import Iterable, Iterator
from datetime import date
from decimal import Decimal

from text_to_num import alpha2digit

from llamamem.recall.dates import MONTHS
from llamamem.recall.languages import ENGLISH, language_of

# The languages in which a source may spell its numbers out.
_LANGUAGES = ("en", "de", "es", "fr", "it", "nl", "pt", "da")
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_SCALES |= {"k": 10**3, "grand": 10**3, "m": 10**6, "bn": 10**9}
_SCALE = rf" ?(?P<scale>{'|'.join(_SCALES)})\b"
_NUMBER = re.compile(
    rf"(?P<digits>\d{{1,3}}(?:,\d{{2,3}}){{0,8}},\d{{3}}(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?)(?:{_SCALE})?",
    re.IGNORECASE,
)
# Kept from the library: it would make "1.5 1000000" of "1.5 million".
_SCALED = rf"\d ?(?:{'|'.join(_SCALES)})\b"
# These name no amount: "for the third time", "loved ones", "thousands".
_NOT_AMOUNTS = rf"\b(?:first|second|third|[a-z]+th|(?:one|{'|'.join(_SCALES)})s)\b"
_GROUPED = re.compile(r"(?<!\d)\d+(?:[ .-]\d+)+")  # 555-0142, 1 200, 8.5.2023
_TOKEN = re.compile(r"[A-Za-z0-9]+(?:[-_.@][A-Za-z0-9]+)*")
_IDENTIFIER = re.compile(r"@|[A-Za-z]\d|[A-Z]{2}[-_]\d|\b[A-Z][-_]\d|\d[A-JLN-Z]\b")
_NAMES_A_DATE = re.compile(rf"(?<!\d)(?:19|20)\d\d(?!\d)|\b(?:{'|'.join(m[:3] for m in MONTHS)})")


def with_digits(text: str, smallest: int = 0) -> str:
    """`text`, with its spelled English numbers from `smallest` up in digits."""
    parts = re.split(f"({_SCALED}|{_NOT_AMOUNTS})", text, flags=re.IGNORECASE)
    parts[::2] = [alpha2digit(part, "en", smallest) for part in parts[::2]]
    return "".join(parts)


def figures(text: str) -> list[str]:
    """The values in `text`, in order. "$1,200", "1200.00" and "1.2k" are all the same one."""
    return [_readings(match)[0] for match in _NUMBER.finditer(with_digits(text))]


def unsupported(claim: str, source: str, days: Iterable[date] = ()) -> list[str]:
    """What `claim` states that is not in `source`. It may also name any of `days`."""
    known = set(_values(source))
    if _NAMES_A_DATE.search(claim):
        known |= {str(part) for day in days for part in (day.year, day.month, day.day)}
        known |= {str(n) for n, month in enumerate(MONTHS, 1) if month.lower() in source.lower()}
    for run in _GROUPED.findall(claim):
        if "." not in run and _squash(run) in known:
            known.update(figures(run))
    # Small spelled numbers are mostly grammar: "one of them", "the two agreed".
    stated = _NUMBER.finditer(with_digits(claim, smallest=3))
    missing = [match[0] for match in stated if _readings(match)[0] not in known]
    squashed = _squash(source)
    identifiers = filter(_IDENTIFIER.search, _TOKEN.findall(claim))
    return missing + [name for name in identifiers if _squash(name) not in squashed]


def _values(source: str) -> Iterator[str]:
    """Every fair reading of the numbers in `source`."""
    languages = ["en"] if language_of(source) == ENGLISH else _LANGUAGES
    for text in {source, with_digits(source), *(alpha2digit(source, it, 0) for it in languages)}:
        for match in _NUMBER.finditer(text):
            yield from _readings(match)
    for run in _GROUPED.findall(source):
        if not re.fullmatch(r"\d+\.\d\d?", run):
            yield from (_plain(Decimal(part)) for part in (*re.split(r"\D", run), _squash(run)))
    for hour, half in re.findall(r"\b(\d\d?)(?::\d\d)? ?([ap])\.?m\b", source, re.IGNORECASE):
        yield from ("0", str(int(hour) % 12 + 12 * (half in "pP")))


def _readings(match: re.Match[str]) -> list[str]:
    """The likeliest value first. "5k" may be money or a race, so it is also 5."""
    value = Decimal(match["digits"].replace(",", ""))
    scale = _SCALES.get((match["scale"] or "").casefold())
    return [_plain(value * scale), _plain(value)] if scale else [_plain(value)]


def _plain(value: Decimal) -> str:
    text = f"{value:f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def _squash(text: str) -> str:
    return re.sub(r"[\W_]", "", text.casefold())
