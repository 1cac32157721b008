"""Makes stored turns into ones that providers accept. The store itself is never changed."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from llamamem.models.alternation import FILLERS, missing_between
from llamamem.models.attachments import attachment_mark
from llamamem.records.convert import MEDIA_FIELDS, ORIGIN, is_empty_attachment, plain_tool_name
from llamamem.records.markup import defuse
from llamamem.records.message import (
    Block,
    Message,
    Role,
    arguments_text,
    call_block,
    is_reply,
    new_message,
    parsed_arguments,
    split_turns,
    text_block,
    with_blocks,
)

CUT_NOTE = " [cut off]"
NO_RESULT = "[outcome unknown: no result was recorded, so this call may or may not have run]"
EMPTY_QUESTION = "[no text]"
OUR_CALL_PREFIX = "mem_"
# How far past its own results a call looks for a late one.
LATE_RESULT_MESSAGES = 50
_VALID_CALL_ID = re.compile(r"[\w-]{1,40}", re.ASCII)


def repair(messages: Sequence[Message], *, followed: bool = False) -> list[Message]:
    """`messages` as any provider takes them. With `followed`, another turn will come after them.

    The user speaks first, and the two sides alternate. Each call is followed by its result, each
    result has its call, and nothing is `system`. Attachments stay for their own turn and the next.
    """
    if _are_plain(messages, followed):
        return list(messages)
    turns = split_turns(messages)
    is_open = followed or not (turns and is_reply(turns[-1][-1]))
    current = len(turns) - 1 if is_open and not followed else len(turns)
    repaired: list[Message] = []
    call_ids: set[str] = set()
    for number, turn in enumerate(turns):
        if _are_plain(turn, followed=False):
            kept = turn
        else:
            # An attachment that got no reply may be one that the model refuses.
            shows = number == current or (number == current - 1 and is_reply(turn[-1]))
            kept = _repair_turn(turn, _Age(number == current, shows), call_ids)
        for message in kept:
            # A filler from the user would end the current turn, so the model layer joins those.
            if not (number == current and repaired and repaired[-1].role == message.role != "user"):
                _fill_gap(repaired, message.role)
            repaired.append(message)
    if followed:
        _fill_gap(repaired, "user")
    return repaired


def is_filler(message: Message) -> bool:
    """Whether `message` only stands in a prompt for a side that said nothing."""
    return not message.tool_calls and message.text == FILLERS.get(message.role)


class _Age(NamedTuple):
    is_current: bool
    shows_attachments: bool


def _fill_gap(messages: list[Message], next_role: Role) -> None:
    if missing := missing_between(messages[-1].role if messages else None, next_role):
        messages.append(new_message(missing, [text_block(FILLERS[missing])]))


def _repair_turn(turn: Sequence[Message], age: _Age, call_ids: set[str]) -> list[Message]:
    repaired: list[Message] = []
    for index, message in enumerate(turn):
        if message.role == "assistant" and message.tool_calls:
            results = [[_clean(it, age) for it in parts] for parts in results_after(turn, index)]
            repaired += _call_group(_clean(message, age), results, call_ids)
        elif message.role == "user" or (message.role == "assistant" and message.text.strip()):
            repaired.append(_clean(message, age))
    return repaired


def results_after(turn: Sequence[Message], index: int) -> list[list[Message]]:
    """For each call in `turn[index]`, its results: by id where there is one, else in order."""
    calls = [call.get("tool_call_id") for call in turn[index].tool_calls]
    results: list[list[Message]] = [[] for _ in calls]
    for position in range(index + 1, min(len(turn), index + 2 * len(calls) + LATE_RESULT_MESSAGES)):
        message = turn[position]
        if message.tool_calls and all(results):
            break
        if message.role == "tool":
            wanted = message.tool_call_id
            slots = [i for i, call in enumerate(calls) if call == wanted or not (call and wanted)]
            if slots:
                results[next((i for i in slots if not results[i]), slots[-1])].append(message)
        elif any(call.get("tool_call_id") in calls for call in message.tool_calls):
            break  # The id is used again, so later results belong to that call.
    return results


def _are_plain(messages: Sequence[Message], followed: bool) -> bool:
    """Whether these are alternating texts that need no repair, as most windows are."""
    expected = "user"
    for message in messages:
        blocks = message.blocks
        text = len(blocks) == 1 and blocks[0].get("text")
        if not text or message.role != expected or message.cut or message.additional_kwargs:
            return False
        if text.isspace() or defuse(text) != text:
            return False
        expected = "assistant" if expected == "user" else "user"
    return expected == "user" or not followed


def _clean(message: Message, age: _Age) -> Message:
    blocks = [kept for block in message.blocks if (kept := _clean_block(block, message, age))]
    if not blocks and message.role != "assistant":
        blocks = [text_block(EMPTY_QUESTION)]
    if message.cut:
        blocks.append(text_block(CUT_NOTE))
    extras = {k: v for k, v in message.additional_kwargs.items() if k != "tool_call_id"}
    cleaned = replace(message, additional_kwargs=extras)
    return cleaned if blocks == message.blocks else with_blocks(cleaned, blocks)


def _clean_block(block: Block, message: Message, age: _Age) -> Block | None:
    """One block that a provider refuses would fail every later turn of the session."""
    role = message.role
    match block["block_type"]:
        case "text":
            return {**block, "text": defuse(block["text"])} if block["text"].strip() else None
        case "citable":
            parts = [part.get("text", "") for part in block["content"]]
            return text_block(defuse("\n".join([block["title"], *parts])))
        case "tool_call" | "thinking" if role != "assistant":
            return None
        case "thinking" if not age.is_current:
            return _hidden_thinking(block) if ORIGIN in message.additional_kwargs else None
        case kind if kind in MEDIA_FIELDS:
            is_allowed = role == "user" or (role == "tool" and kind in ("image", "document"))
            if not (is_allowed and age.shows_attachments) or is_empty_attachment(block):
                return text_block(defuse(attachment_mark(kind, block.get("title"))))
        case "citation" | "cache":
            return None
    return block


def _hidden_thinking(block: Block) -> Block:
    """DeepSeek wants an earlier turn's reasoning back, and Claude refuses it.

    Every integration skips a thinking block with no content. Ours for Chat Completions reads it.
    """
    about = {"hidden_content": block.get("content") or ""} | block.get("additional_information", {})
    return {"block_type": "thinking", "additional_information": about}


def _call_group(message: Message, results: list[list[Message]], taken: set[str]) -> list[Message]:
    calls: list[Block] = []
    answers = []
    for number, (call, parts) in enumerate(zip(message.tool_calls, results, strict=True)):
        call_id = call.get("tool_call_id") or ""
        if call_id in taken or not _VALID_CALL_ID.fullmatch(call_id):
            call_id = f"{OUR_CALL_PREFIX}{message.id}_{number}"
        taken.add(call_id)
        arguments = parsed_arguments(call)
        if arguments is None:
            arguments = {"arguments": arguments_text(call)}
        calls.append(call | call_block(call_id, plain_tool_name(call["tool_name"]), arguments))
        answers.append(_answer(call_id, parts))
    if calls != message.blocks[-len(calls) :]:
        others = [block for block in message.blocks if block["block_type"] != "tool_call"]
        message = with_blocks(message, others + calls)
    return [message, *answers]


def _answer(call_id: str, parts: list[Message]) -> Message:
    """Providers take exactly one result for each call."""
    answer = parts[0] if parts else new_message("tool", [text_block(NO_RESULT)])
    if len(parts) > 1:
        answer = with_blocks(answer, [block for part in parts for block in part.blocks])
    return replace(answer, additional_kwargs={**answer.additional_kwargs, "tool_call_id": call_id})
