"""LibreChat's messages, linked by `parentMessageId`, in a flat list or nested as `children`."""

from collections.abc import Iterator

from llamamem.dialects.chat_dicts import Json, chat_content, tool_call, tool_result
from llamamem.transcripts.recorded import (
    FileContext,
    MessageFormat,
    Placed,
    count_attachments,
    numbered,
)
from llamamem.transcripts.shapes.trees import linked, visible_branch


def _arrange(messages: Placed, context: FileContext) -> Placed:
    flat, waiting = [], messages[::-1]
    while waiting:
        flat.append(waiting.pop())
        match flat[-1]:
            case _, {"children": list(children)}:
                waiting += numbered(messages[0][0], children)[::-1]
    nodes = linked(flat, id="messageId", parent="parentMessageId", time="createdAt")
    return visible_branch(nodes, None, context)


def _translate(message: Json, context: FileContext) -> Iterator[Json]:
    count_attachments(message, context, "files")
    skipped, time = context.report.skipped, {"timestamp": message.get("createdAt")}
    role = "user" if message.get("isCreatedByUser") else "assistant"
    if message.get("error"):
        skipped["error message"] += 1
        return
    content, said = message.get("content"), list[object]()
    for part in content if isinstance(content, list) and content else [message.get("text")]:
        match part:
            case {"tool_call": {"name": name} as call}:
                calls = [tool_call(name, call.get("args"), call.get("id"))]
                yield {
                    "role": role,
                    "content": chat_content(said, skipped),
                    "tool_calls": calls,
                    **time,
                }
                yield tool_result(call.get("output"), call.get("id"), name, skipped) | time
                said = []
            case _:
                said.append(part)
    if said:
        yield {"role": role, "content": chat_content(said, skipped), **time}


FORMAT = MessageFormat(lambda message: "isCreatedByUser" in message, _translate, _arrange)
