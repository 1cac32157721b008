"""A prompt saved by Google AI Studio: chunks of text, thoughts and files."""

from collections.abc import Iterator

from llamamem.dialects.chat_dicts import Json
from llamamem.errors import InputError
from llamamem.transcripts.recorded import ConversationFormat, FileContext, Recorded, numbered


def _read(record: Json, place: str, context: FileContext) -> Recorded:
    if not isinstance(prompt := record["chunkedPrompt"], dict):
        raise InputError("its `chunkedPrompt` has no `chunks`")
    chunks = numbered(place, prompt.get("chunks", []))
    match record.get("systemInstruction"):
        case {"text": str(text)} | {"parts": [{"text": str(text)}, *_]}:
            chunks.insert(0, (place, {"role": "system", "text": text}))
    return Recorded(place, chunks, _translate)


def _translate(chunk: Json, context: FileContext) -> Iterator[Json]:
    if chunk.get("isThought"):
        context.report.skipped["thinking"] += 1
    elif "text" in chunk:  # Its `parts` repeat the text, in the pieces in which it was streamed.
        yield {
            "role": chunk.get("role"),
            "content": chunk["text"],
            "timestamp": chunk.get("createTime"),
        }
    else:
        context.report.skipped["attachment"] += 1


FORMAT = ConversationFormat(lambda record: "chunkedPrompt" in record, _read)
