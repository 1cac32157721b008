"""The tags that set added text apart in a prompt, and how stored text is kept from using them."""

import re

RECALLED = "recalled_memory"
SUMMARY = "conversation_summary"
STATE = "session_state"
DOCUMENTS = "retrieved_documents"

_NAMES = f"{RECALLED}|{SUMMARY}|{STATE}|{DOCUMENTS}"
_TAG = re.compile(rf"<(?=[\s/]{{0,20}}(?:{_NAMES}))", re.IGNORECASE)
_LEADING_SECTIONS = re.compile(rf"\A(?:<({_NAMES})>\n.*?\n</\1>(?:\n\n|\Z))+", re.DOTALL)


def defuse(text: str) -> str:
    """`text`, unable to open or close one of our sections."""
    return _TAG.sub("&lt;", text) if "<" in text else text


def section(tag: str, body: str) -> str:
    return f"<{tag}>\n{defuse(body)}\n</{tag}>"


def without_sections(text: str) -> str:
    """The user's own words, from a message that a prompt put sections in front of."""
    return _LEADING_SECTIONS.sub("", text)
