"""The tags that set added text apart in a prompt, and how stored text is kept from using them."""

import re
import unicodedata

RECALLED = "recalled_memory"
SUMMARY = "conversation_summary"
STATE = "session_state"
DOCUMENTS = "retrieved_documents"

_TAGS = (RECALLED, SUMMARY, STATE, DOCUMENTS)
_NAMES = "|".join(_TAGS)
_OPENERS = "<\uff1c\ufe64"  # Plain, full-width and small.
_AFTER_OPENER = re.compile(rf"[{_OPENERS}]([^{_OPENERS}]*)")
_PLAIN_TAG = re.compile(rf"<(?=[\s/]*+(?:{_NAMES}))", re.IGNORECASE)
# Marks, controls, formats and spaces; and the slash and Hangul's blank letters.
_UNSEEN_CATEGORIES = {"Mn", "Me", "Cc", "Cf", "Zs", "Zl", "Zp"}
_UNSEEN = "/\u115f\u1160"
_LEADING_SECTIONS = re.compile(rf"\A(?:<({_NAMES})>\n.*?\n</\1>(?:\n\n|\Z))+", re.DOTALL)


def defuse(text: str) -> str:
    """`text`, unable to open or close one of our sections, however it spells the tag."""
    if "<" in text:
        text = _PLAIN_TAG.sub("&lt;", text)
    if text.isascii() or not any(opener in text for opener in _OPENERS):
        return text
    return _AFTER_OPENER.sub(lambda it: f"&lt;{it[1]}" if _starts_tag(it[1]) else it[0], text)


def _starts_tag(text: str) -> bool:
    """Whether a reader would see one of our tags' names at the start of `text`."""
    seen = ""
    for written in text:
        for char in unicodedata.normalize("NFKD", written).casefold():
            if char not in _UNSEEN and unicodedata.category(char) not in _UNSEEN_CATEGORIES:
                seen += char
        if seen.startswith(_TAGS):
            return True
        if not any(tag.startswith(seen) for tag in _TAGS):
            return False
    return False


def section(tag: str, body: str) -> str:
    """`body` between the tags."""
    return f"<{tag}>\n{defuse(body)}\n</{tag}>"


def without_sections(text: str) -> str:
    """The user's own words, from a message that a prompt put sections in front of."""
    return _LEADING_SECTIONS.sub("", text)
