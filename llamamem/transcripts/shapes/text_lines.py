"""What one line of a text transcript is: a speaker's label, a time, a rule, or just text."""

import re
from typing import NamedTuple

from dateutil import parser

_COLOUR = re.compile(r"\x1b\[[\d;]{0,30}m")  # Left in what was captured from a terminal.
_UNSEEN = "\u200b\u200e\u200f\u202a\u202b\u202c\ufeff"  # Phones put these around times and names.
_LEVEL = r"\[?(?:INFO|DEBUG|WARNING)\]?(?::root)?[ :|-]{1,4}"
_STAMP = re.compile(
    r"(?P<stamp>\[(?P<bracketed>[^\]]{0,30}\d[^\]]{0,12})\]"
    r"|\(?(?P<bare>\d(?:[\d:./,\s+-]|T(?=\d)|klo? ){2,32}\d(?:\s?[AaPp]\.?\s?[Mm]\b\.?|Z)?)\)?)"
    rf"(?P<dash>\s[-–]\s)?[ ,:|-]{{0,3}}(?:{_LEVEL})?"
)
_LABEL = re.compile(
    rf"(?:{_LEVEL})?(?P<markup>[\W_]{{0,10}})(?P<count>\d{{1,4}}\. )?"
    r"(?P<speaker>[^\W\d_][\w .'@-]{0,40}?)(?: (?:said|asked))?[*_\]>]{0,3}"
    r"(?:\s?[(\[](?P<aside>[^)\]]{1,40})[)\]]|\s[-–—·|]\s(?P<when>\d[^\n]{4,39}?)(?=[*_\s]*$))?"
    r"[*_]{0,3}(?:\s{0,3}(?P<colon>[:：])(?:[*_]{1,3}(?=\s))?|(?<=[\]>])(?=\s)|[^\w.?!,;]{0,10}$)"
)
# After a phone's time, a name can be anything, such as a number or an emoji.
_CONTACT = re.compile(r"(?P<speaker>[^:\n\"“]{1,60}):(?=\s)")
_RULE = re.compile(r"\s*([-=_*~#─━═])(?: ?\1){2,}\s*|#+ (?:Turn|Exchange|Message) #?\d+\s*")
_CAPTION_WORD = "time|timestamp|date|session|conversation|chat|log|new|sent|start|started|at|on"
_CAPTION = rf"(?:(?:{_CAPTION_WORD})[\W_]{{1,5}}){{0,5}}"
_TIME_LINE = re.compile(rf"[\W_]{{0,60}}{_CAPTION}(?P<time>\w.{{2,43}}\w)[\W_]{{0,60}}", re.I)
DATE = re.compile(r"\d{1,4}[./-]\d\d?[./-]\d{1,4}|[A-Za-z]{3}.{0,20} \d{4}\b")
CLOCK = re.compile(r"\d:\d\d|\d \d\d?\.\d\d|klo? \d")


class TextLine(NamedTuple):
    """A line, and its parts if it starts with a time or a label."""

    number: int
    text: str
    indent: int = 0
    time: str = ""
    # The shape of a time of day at its start, the same for all that are written alike.
    stamp: str = ""
    speaker: str = ""
    # How the label is set off, such as "##" or "**:". The labels of one file have one style.
    style: str = ""
    name: str = ""
    # What follows the label.
    rest: str = ""


def parse_line(number: int, line: str) -> TextLine:
    """Split a line into its time, its label and the rest. Any word before a colon is a label."""
    text = _COLOUR.sub("", line) if "\x1b" in line else line
    start = text.lstrip(_UNSEEN).lstrip()
    parsed = TextLine(number, text, len(text.lstrip(_UNSEEN)) - len(start))
    stamp = _STAMP.match(start)
    time = stamp and (stamp["bracketed"] or stamp["bare"])
    if stamp and time and re.search(r"\d[:./-]\d|\d{4}", time):
        shape = re.sub(r"\w+", "0", stamp["stamp"]) if CLOCK.search(time) else ""
        parsed, start = parsed._replace(time=time, stamp=shape), start[stamp.end() :]
    label = _LABEL.match(start)
    if (
        parsed.stamp
        and stamp
        and (stamp["dash"] or stamp["bracketed"])
        and DATE.search(parsed.time)
    ):
        contact = _CONTACT.match(start)
        if contact and not (label and label["colon"] and label["markup"].isascii()):
            speaker = "".join(it for it in contact["speaker"] if it not in _UNSEEN).strip()
            return parsed._replace(
                speaker=speaker, style=":", rest=start[contact.end() :].lstrip(" ")
            )
    if not label or '"' in label["markup"]:  # That is a key of JSON, or a quotation.
        return parsed
    aside = label["aside"] or label["when"] or ""
    is_time = bool(re.search(r"\d[:./-]\d", aside))
    markup = re.sub(r"[^#*>\[<|`'-]", "", label["markup"]) + ("1" if label["count"] else "")
    return parsed._replace(
        time=parsed.time or (aside if is_time else ""),
        speaker=re.sub(r"(?<=^[QA])\d+$", "", label["speaker"].rstrip(" _")),  # Q1 is Q.
        style=markup + (":" if label["colon"] and "#" not in markup else ""),
        name="" if is_time else aside,
        rest=start[label.end() :].lstrip(" \t\xa0"),
    )


def is_rule(text: str) -> bool:
    """Whether the line is a rule, such as `-----`, or a heading such as `## Turn 2`."""
    return bool(_RULE.fullmatch(text[:1000]))


def time_on_line(text: str) -> str | None:
    """The date, with any time of day, on a line that holds nothing else but a caption."""
    found = _TIME_LINE.fullmatch(text.strip()) if len(text) < 200 else None
    if not found or not DATE.search(time := found["time"]):
        return None
    if not (CLOCK.search(time) or re.search(r"\d{4}", time)):  # Such as version 1.2.3.
        return None
    try:
        parser.parse(time, ignoretz=True)
    except ValueError, OverflowError:
        return None
    return time
