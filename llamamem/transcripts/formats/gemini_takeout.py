"""Gemini's activity in Google Takeout: one exchange a record, newest first, replies in HTML."""

import html
import re
from collections.abc import Iterator

from llamamem.dialects.chat_dicts import Json
from llamamem.transcripts.recorded import FileContext, MessageFormat, Placed

_LINE_END = re.compile(r"(?:<br ?/?>|</(?:p|li|tr|h\d|pre|div)>)\n?")


def _recognises(record: Json) -> bool:
    return "title" in record and str(record.get("header")).startswith(("Gemini", "Bard"))


def _translate(record: Json, context: FileContext) -> Iterator[Json]:
    title, time = str(record.get("title")), {"timestamp": record.get("time")}
    items = record["safeHtmlItem"] if isinstance(record.get("safeHtmlItem"), list) else []
    if not title.startswith("Prompted") and not items:
        context.report.skipped["other activity"] += 1
        return
    yield {"role": "user", "content": title.removeprefix("Prompted").strip(), **time}
    page = "\n".join(str(item.get("html", "")) for item in items if isinstance(item, dict))
    text = re.sub(r"<[^<>]*>", "", _LINE_END.sub("\n", page).replace("</td>", " "))
    yield {"role": "assistant", "content": html.unescape(text).strip(), **time}


def _arrange(records: Placed, context: FileContext) -> Placed:
    return sorted(records, key=lambda it: str(isinstance(it[1], dict) and it[1].get("time")))


FORMAT = MessageFormat(_recognises, _translate, _arrange)
