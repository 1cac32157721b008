"""A session of the Gemini CLI: typed messages, with each call and its result inside the reply."""

from collections.abc import Iterator

from llamamem.dialects.chat_dicts import Json, tool_call, tool_result
from llamamem.transcripts.field_names import to_id
from llamamem.transcripts.recorded import ConversationFormat, FileContext, Recorded, numbered


def _read(record: Json, place: str, context: FileContext) -> Recorded:
    messages = numbered(place, record["messages"])
    return Recorded(place, messages, _translate, session_id=to_id(record.get("sessionId")))


def _translate(message: Json, context: FileContext) -> Iterator[Json]:
    kind, time = message.get("type"), {"timestamp": message.get("timestamp")}
    if kind not in ("user", "gemini"):
        context.report.skipped["notice"] += 1
        return
    listed = message["toolCalls"] if isinstance(message.get("toolCalls"), list) else []
    uses = [it for it in listed if isinstance(it, dict)]
    calls = [tool_call(it.get("name"), it.get("args"), it.get("id")) for it in uses]
    yield {"role": kind, "content": message.get("content"), "tool_calls": calls, **time}
    for use in uses:
        match result := use.get("result"):
            case [{"functionResponse": {"response": response}}, *_]:
                result = response
        yield tool_result(result, use.get("id"), use.get("name"), context.report.skipped) | time


FORMAT = ConversationFormat(lambda record: "projectHash" in record and "messages" in record, _read)
