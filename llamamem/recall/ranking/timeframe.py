"""The time that a question asks about: days of the calendar, or earlier conversations."""

import re
from datetime import datetime, time
from typing import NamedTuple

import numpy as np

from llamamem.recall.cues import word_set
from llamamem.recall.dates import DAY, TIME_WORDS, Days, dates_in, with_digits
from llamamem.recall.languages import plain_words
from llamamem.recall.table import PAUSE_SECONDS, Mask, PassageTable, Rows, Scores, Sitting

ANY_SESSION = -1
# How many conversations "my recent calls" are.
RECENT = 3

_CHAT = "(?:session|conversation|discussion|chat|convo)"
_TALK = rf"(?:phone |support )?(?:{_CHAT}|call|talk|meeting)"
_SPOKE = "(?:spoke|speak|talk(?:ed)?|chat(?:ted)?|met|call(?:ed)?|rang|was here|were in touch)"
_NTH = r"(?:st|nd|rd|th)"
# For text that has been through `with_digits`.
_CONVERSATIONS = re.compile(
    r"\b(?:"
    rf"(?P<ago>\d{{1,4}}) {_TALK}s? (?:ago|back|earlier)"
    rf"|(?P<from_end>\d{{1,4}}){_NTH}[ -](?:to[ -])?last {_TALK}"
    rf"|(?P<before_last>(?:{_TALK}|time|1) before (?:the |our |my )?last|penultimate {_TALK})"
    rf"|(?:last|previous|prior|past|latest|recent|earlier) "
    rf"(?:(?P<latest>\d{{1,4}}) (?:{_TALK}|time)s?|{_TALK}(?P<plural>s)?)"
    rf"|1st (?P<earliest>\d{{1,4}}) {_TALK}s"
    rf"|(?P<nth>\d{{1,4}}){_NTH} (?:ever )?(?:{_TALK}|time (?:we|i) {_SPOKE})"
    rf"|{_CHAT} (?:number |no\.? |#)?(?P<number>\d{{1,4}})"
    rf"|(?P<first>(?:we|i) 1st {_SPOKE})"
    rf"|last time (?:that )?(?:we|i) {_SPOKE}|(?<!the )last time|the last time(?=\W*$)"
    rf"|(?:we|i) last {_SPOKE}|(?:we|i) {_SPOKE}(?: about)? last(?=\W*$)|we (?:leave|left) off"
    r")\b",
    re.ASCII,
)
# The commonest phrases of a few other languages, by their English meaning.
_TRANSLATIONS = {
    "last time": r"letztes mal|letzten mal|la última vez|la vez pasada|la dernière fois|上一?次",
    "day before yesterday": "vorgestern|anteayer|avant-hier|前天",
    "yesterday": r"\bgestern\b|\bayer\b|\bd['’]hier\b|昨天",
    "today": r"\bheute\b|\bhoy\b|aujourd['’]hui|今天",
    "last week": "letzte woche|la semana pasada|la semaine dernière|上个?(?:周|星期)",
    "last month": "letzten monat|el mes pasado|le mois dernier|上个月",
}
_FOREIGN = re.compile("|".join(f"({phrases})" for phrases in _TRANSLATIONS.values()))
_MEANINGS = list(_TRANSLATIONS)
_DIGIT = re.compile("[0-9]")
_HINTS = TIME_WORDS | word_set(
    "first off on session sessions conversation conversations discussion discussions chat chats "
    "convo convos call calls talk talks meeting meetings time times"
)


class Period(NamedTuple):
    """A span of POSIX time, without its `stop`. That of a conversation has its session."""

    start: float
    stop: float
    session: int = ANY_SESSION


class Timeframe(NamedTuple):
    """What a question says about time."""

    periods: list[Period]
    # The question in lower case, without those phrases.
    rest: str
    # Even if there are no such conversations, and so no periods.
    names_conversations: bool


def read_timeframe(text: str, table: PassageTable, session_id: str, now: datetime) -> Timeframe:
    """The periods that `text` names. Of a phrase with several readings, the first with messages."""
    text = _FOREIGN.sub(lambda it: f" {_MEANINGS[(it.lastindex or 1) - 1]} ", text.lower())
    if _HINTS.isdisjoint(plain_words(text)) and not _DIGIT.search(text):
        return Timeframe([], text, False)  # Most questions, which then cost no further patterns.
    text = with_digits(text)
    periods = []
    if match := _CONVERSATIONS.search(text):
        earlier = _earlier_conversations(table, session_id, now)
        periods += [Period(it.start, it.end + 0.001, it.session) for it in earlier[_which(match)]]
        text = f"{text[: match.start()]} {text[match.end() :]}"
    dates, rest = dates_in(text, now.date(), table.years | {now.year})
    for readings in dates:
        spans = [_period(days, now) for days in readings]
        periods += next(([span] for span in spans if within(table, [span]).any()), spans)
    return Timeframe(periods, rest, bool(match))


def within(table: PassageTable, periods: list[Period]) -> Mask:
    """The rows that were said in any of `periods`."""
    times, mask = table.columns["time"], np.zeros(len(table), bool)
    for start, stop, session in periods:
        inside = (times >= start) & (times < stop)
        mask |= inside if session == ANY_SESSION else inside & (table.columns["session"] == session)
    return mask


def nearness(table: PassageTable, periods: list[Period], rows: Rows) -> Scores:
    """1 within a period, fading more slowly after a date than before: events are told later."""
    near = np.zeros(len(rows), np.float32)
    if periods:
        times, sessions = table.columns["time"][rows], table.columns["session"][rows]
    for start, stop, session in periods:
        days = np.maximum((start - times) / 2, (times - stop) / 5).clip(0, 50 * DAY) / DAY
        fading = np.exp(-days) if session == ANY_SESSION else (days == 0) & (sessions == session)
        np.maximum(near, fading, out=near)
    return near


def _earlier_conversations(table: PassageTable, session_id: str, now: datetime) -> list[Sitting]:
    """Oldest first, without the one that is going on."""
    session, moment = table.sessions.get(session_id), now.timestamp()
    return sorted(
        (
            it
            for it in table.conversations
            if it.start <= moment
            and not (it.session == session and moment < it.end + PAUSE_SECONDS)
        ),
        key=lambda it: (it.end, it.first_row),
    )


def _which(match: re.Match[str]) -> slice:
    if back := int(match["ago"] or match["from_end"] or 2 * bool(match["before_last"])):
        return slice(-back, 1 - back or None)
    if number := int(match["nth"] or match["number"] or bool(match["first"])):
        return slice(number - 1, number)
    if match["earliest"]:
        return slice(int(match["earliest"]))
    return slice(-(int(match["latest"] or 0) or (RECENT if match["plural"] else 1)), None)


def _period(days: Days, now: datetime) -> Period:
    start = datetime.combine(days.first, time.min, now.tzinfo)
    return Period(start.timestamp(), datetime.combine(days.last, time.max, now.tzinfo).timestamp())
