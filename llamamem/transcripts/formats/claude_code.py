"""Claude Code's session logs: one event a line, of which some hold a message."""

import re
from collections.abc import Iterator

from llamamem.dialects import anthropic_messages
from llamamem.dialects.chat_dicts import Json, kind_of
from llamamem.transcripts.recorded import FileContext, MessageFormat, Placed
from llamamem.transcripts.shapes.trees import PREVIOUS, TreeNode, visible_branch

# The program writes these under the user's role.
_NOT_TYPED = re.compile(
    r"\s*(<(command-|local-command-|system-reminder|bash-std|ide_|task-notification)"
    r"|\[Request interrupted by user)"
)


def _recognises(event: Json) -> bool:
    if not (kind := kind_of(event)):
        return False
    is_setting = "sessionId" in event and ("-" in kind or kind in ("mode", "tag"))
    return is_setting or bool(event.keys() & {"parentUuid", "leafUuid", "snapshot"})


def _arrange(events: Placed, context: FileContext) -> Placed:
    """Only a prompt starts a branch. Parallel calls fork the links too, but are all one turn."""
    nodes, seen = [], set()
    for place, event in events:
        if not isinstance(event, dict):
            nodes.append(TreeNode(place, event, None, PREVIOUS))
        elif event.get("isSidechain"):
            context.report.skipped["subagent's message"] += 1
        elif "uuid" in event and (uuid := str(event["uuid"])) not in seen:  # A resume repeats them.
            seen.add(uuid)
            has_message = isinstance(event.get("message"), dict)
            parent = event.get("parentUuid") if has_message and _is_prompt(event) else PREVIOUS
            nodes.append(TreeNode(place, event if has_message else None, uuid, parent))
    return visible_branch(nodes, None, context)


def _is_prompt(event: Json) -> bool:
    is_result = anthropic_messages.recognises(event["message"])
    return event.get("type") == "user" and not is_result and not _is_injected(event)


def _is_injected(event: Json) -> bool:
    return any(map(event.get, ("isMeta", "isCompactSummary", "isApiErrorMessage")))


def _translate(event: Json, context: FileContext) -> Iterator[Json]:
    message, skipped = {"role": event.get("type"), **event["message"]}, context.report.skipped
    if message["role"] == "user":
        content = message.get("content")
        blocks = content if isinstance(content, list) else [content]
        message["content"] = [block for block in blocks if not _is_program_text(block)]
    if _is_injected(event) or message.get("content") == []:
        skipped["hidden message"] += 1
        return
    for chat in anthropic_messages.translate(message, skipped):
        yield {**chat, "timestamp": event.get("timestamp")}


def _is_program_text(block: object) -> bool:
    text = block.get("text") if isinstance(block, dict) else block
    return isinstance(text, str) and bool(_NOT_TYPED.match(text))


FORMAT = MessageFormat(_recognises, _translate, _arrange)
