"""Text in which a label starts each message: `User: …`, a Markdown heading, or a phone's line."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from llamamem.dialects.chat_dicts import Json
from llamamem.transcripts.field_names import simplify
from llamamem.transcripts.recorded import FileContext, Recorded
from llamamem.transcripts.run_report import check_length
from llamamem.transcripts.shapes.text_labels import DOUBTFUL, SIDES, TextLabels
from llamamem.transcripts.shapes.text_lines import (
    CLOCK,
    DATE,
    TextLine,
    is_rule,
    parse_line,
    time_on_line,
)
from llamamem.transcripts.speaker_roles import SpeakerRoles

# The first label is in this many lines that are not blank.
MAX_TITLE_LINES = 40

_SECOND_LABEL = re.compile(r"(?:\s[|/>-]{1,3}|[,;\t|])\s{0,3}(?P<speaker>\w[\w ]{0,20}):\s")
# What WhatsApp writes in place of a picture or a call. On an iPhone it follows U+200E.
_PLACEHOLDER = re.compile(
    r"^\u200e.*|\u200e(?:<[^<>]{1,200}>|[\w ]{1,20} omitted)$|<This message was edited>$"
    r"|^<[^<>]{0,20}(?:omit|omis|omess|ocult|ausgeschlossen|weggelaten|attached)[^<>]{0,200}>$"
    r"|^(?:.{1,200} \(file attached\)|This message was deleted|You deleted this message)$"
)


@dataclass
class _Passage:
    """A label, and the lines up to the next one."""

    label: TextLine
    lines: list[TextLine] = field(default_factory=list)
    time: str = ""


def count_sides(head: str, roles: SpeakerRoles) -> int:
    """How many of user and assistant speak in the first lines.

    Weak signs count as one side: unknown names after times, or labels such as `Input:`.
    """
    lines = islice(filter(str.strip, head.split("\n")), MAX_TITLE_LINES)
    opening = [parse_line(0, line) for line in lines]
    names = {simplify(it.speaker) for it in opening if roles.find(it.speaker) in SIDES}
    if names - (DOUBTFUL - roles.given.keys()):
        return len(set(map(roles.find, names)))
    timed = sum(bool(it.stamp and it.style == ":" and DATE.search(it.time)) for it in opening)
    return int(bool(names) or timed > 1)


def read_text(text: Iterable[str], context: FileContext) -> Recorded:
    """The one conversation in a text file."""
    lines, size = [], 0
    for number, line in enumerate(text, 1):
        check_length(size := size + len(line))
        lines.append(parse_line(number, line))
    lines = _split_exchanges(lines, context.roles)
    labels = TextLabels(lines, context)
    title = _Passage(TextLine(0, ""))
    passages: list[_Passage] = []
    for index, parsed in enumerate(lines):
        if label := labels.starts.get(index):
            passages.append(_Passage(label, time=label.time))
        else:
            (passages[-1] if passages else title).lines.append(parsed)
    _take_times(title, passages, context)
    if above := sum(bool(it.text.strip()) for it in title.lines):
        context.report.skipped["line above the first message"] += above
    messages = [it for passage in passages for it in _message(passage, context)]
    labels.check([message["role"] for _, message in messages])
    return Recorded(context.name, messages)


def _split_exchanges(lines: list[TextLine], roles: SpeakerRoles) -> list[TextLine]:
    """Some logs have `User: … | Bot: …` on one line. Then no line starts with the assistant."""
    if any(roles.find(line.speaker) == "assistant" and line.style for line in lines):
        return lines
    split = []
    for line in lines:
        labels = _SECOND_LABEL.finditer(line.rest) if roles.find(line.speaker) == "user" else ()
        second = next((it for it in labels if roles.find(it["speaker"]) == "assistant"), None)
        if second:
            split.append(line._replace(rest=line.rest[: second.start()]))
            line = line._replace(speaker=second["speaker"], rest=line.rest[second.end() :], name="")
        split.append(line)
    return split


def _take_times(title: _Passage, passages: list[_Passage], context: FileContext) -> None:
    """Take the times that have lines of their own out of the text, and give them to messages."""
    if not passages:
        return
    lead = next(filter(None, (time_on_line(it.text) for it in reversed(title.lines))), "")
    title.lines = [it for it in title.lines if not (is_rule(it.text) or time_on_line(it.text))]
    tails = [_tail_time(passage) for passage in passages]
    last = tails[-1] or ""
    # The times stand below their messages if the file ends with one that is unlike its first.
    are_below = bool(CLOCK.search(last)) and _shape(last) != _shape(lead)
    above, waiting, day = lead, list[_Passage](), ""
    for passage, tail in zip(passages, tails, strict=True):
        day = found[0] if (found := DATE.search(above)) else day
        if passage.time and day and not DATE.search(passage.time):
            passage.time = f"{day} {passage.time}"
        passage.time, above = passage.time or _head_time(passage) or above, ""
        waiting.append(passage)
        is_set_off = any(is_rule(it.text) for it in passage.lines[_tail_start(passage) :])
        if tail and (are_below or is_set_off or _shape(tail) == _shape(lead)):
            above = "" if are_below else tail
            for it in waiting if are_below else ():
                it.time = it.label.time or tail
            waiting = []
        elif tail:
            context.note_once(
                f"a time such as {tail!r} ends a message and was read as part of it; "
                "to date the next message, put a rule (---) above the time"
            )
            continue
        del passage.lines[_tail_start(passage) :]


def _tail_start(passage: _Passage) -> int:
    """Where the blank lines, rules and time at the end of a passage start."""
    at, has_time = len(passage.lines), False
    first = 0 if passage.label.rest.strip() else _first_text(passage) + 1
    while at > first:
        text = passage.lines[at - 1].text
        if text.strip() and not is_rule(text):
            if has_time or not time_on_line(text):
                break
            has_time = True
        at -= 1
    return at


def _tail_time(passage: _Passage) -> str | None:
    times = (time_on_line(it.text) for it in passage.lines[_tail_start(passage) :])
    return next(filter(None, times), None)


def _head_time(passage: _Passage) -> str | None:
    """Remove and return a time that stands between a heading and its text."""
    at = _first_text(passage)
    if passage.label.rest.strip() or not any(it.text.strip() for it in passage.lines[at + 1 :]):
        return None
    if (time := time_on_line(passage.lines[at].text)) and CLOCK.search(time):
        del passage.lines[at]
        return time
    return None


def _first_text(passage: _Passage) -> int:
    return next((at for at, it in enumerate(passage.lines) if it.text.strip()), 0)


def _shape(time: str) -> str:
    return re.sub(r"\w+", "0", re.sub(r"(?<=:\d\d)[.,]\d+", "", time))  # Fractions come and go.


def _message(passage: _Passage, context: FileContext) -> Iterator[tuple[str, Json]]:
    label, first = passage.label, passage.label.rest
    if not label.speaker:
        context.report.skipped["notice"] += 1
        return
    if label.stamp and (kept := _PLACEHOLDER.sub("", first.rstrip())) != first.rstrip():
        context.report.skipped["attachment or notice"] += 1
        if not (first := f"{kept}\n").strip() and not any(it.text.strip() for it in passage.lines):
            return
    content = "".join([first, *(line.text for line in passage.lines)]).strip()
    message = {"role": label.speaker, "content": content, "name": label.name}
    yield f"{context.name}, line {label.number}", {**message, "timestamp": passage.time}
