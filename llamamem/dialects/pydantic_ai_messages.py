"""pydantic-ai's requests and responses. A request's parts may have several speakers."""

from collections.abc import Iterator

from llamamem.dialects.chat_dicts import Json, Skipped, attachment, tool_call, tool_result
from llamamem.errors import InputError


def recognises(message: Json) -> bool:
    """Whether it is a `ModelRequest` or a `ModelResponse`."""
    return message.get("kind") in ("request", "response") and "parts" in message


def translate(message: Json, skipped: Skipped) -> Iterator[Json]:
    """A response is one message. A request gives one for each prompt and each result."""
    parts = message.get("parts")
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        raise InputError("a pydantic-ai message needs a list of `parts`")
    content: list[object] = []
    calls = []
    for part in parts:
        time = {"timestamp": part.get("timestamp")}
        match part:
            case {"part_kind": "system-prompt", "content": text}:
                yield {"role": "system", "content": text, **time}
            case {"part_kind": "user-prompt", "content": prompt}:
                items = prompt if isinstance(prompt, list) else [prompt]
                yield {"role": "user", "content": list(_chat_parts(items)), **time}
            case {"part_kind": "speech", "speaker": speaker, "transcript": text}:
                yield {"role": speaker, "content": text}
            # A retry that names no tool is the library's own complaint, not the user's.
            case {"part_kind": "tool-return" | "retry-prompt", "tool_name": str(name)}:
                yield (
                    tool_result(part.get("content"), part.get("tool_call_id"), name, skipped) | time
                )
            case {"part_kind": "text" | "file", "content": item}:
                content += _chat_parts([item])
            case {"part_kind": "tool-call", "tool_name": name}:
                calls.append(
                    tool_call(name, _arguments(part.get("args")), part.get("tool_call_id"))
                )
            case _:
                skipped[str(part.get("part_kind", "unknown part"))] += 1
    if content or calls:
        yield {"role": "assistant", "content": content, "tool_calls": calls}


def _chat_parts(items: list[object]) -> Iterator[object]:
    for item in items:
        match item:
            case {"kind": "text-content" | "structured-content", "content": str(text)}:
                yield text
            case {"kind": "image-url", "url": url}:
                yield {"image_url": url}
            case {"kind": "binary", "media_type": str(media_type), "data": str(data)}:
                yield attachment(media_type, data)
            case {"kind": "cache-point"}:
                pass
            case {"kind": kind}:
                yield {"type": kind}  # It cannot be stored, and is reported under this name.
            case _:
                yield item


def _arguments(arguments: object) -> object:
    match arguments:
        case {"args_dict": inner} | {"args_json": inner}:  # As early versions wrote them.
            return inner
    return arguments
