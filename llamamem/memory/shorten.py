"""Squeezes one turn into the tokens that are left."""

from collections.abc import Sequence

from llamamem.memory.repair import is_filler
from llamamem.models.attachments import attachment_mark
from llamamem.records.message import (
    MESSAGE_TOKENS,
    Block,
    Message,
    arguments_text,
    count_blocks,
    text_block,
    total_tokens,
    with_blocks,
)
from llamamem.records.tokens import count_tokens, first_tokens

SHORTENED_NOTE = " [… shortened]"
# A question or a reply keeps enough of its start to be recognised.
FEWEST_SPOKEN_TOKENS = 12


def shorten_text(text: str, limit: int) -> str:
    """`text` within `limit` tokens, with a note at its end if it was cut."""
    start = first_tokens(text, limit)
    if start == text:
        return text
    # One spare token, since text can split differently where the note joins it.
    return first_tokens(start, limit - count_tokens(SHORTENED_NOTE) - 1) + SHORTENED_NOTE


def shorten_turn(turn: Sequence[Message], limit: int, roles: Sequence[str]) -> list[Message]:
    """Cap the blocks of messages with these roles, all at one size, as large as will fit.

    If the smallest cap is still too much, the oldest tool steps are left out, each one whole.
    """
    kept = list(turn)
    while total_tokens(kept) > limit:
        cap = _largest_cap(kept, limit, roles)
        while True:
            capped = [_cap(message, cap) if message.role in roles else message for message in kept]
            excess = total_tokens(capped) - limit
            if excess <= 0 or cap == 0:
                break
            cap = max(0, cap - max(1, excess // len(kept)))
        steps = _older_steps(kept)
        if excess <= 0 or not steps or "assistant" not in roles:
            return capped
        dropped = {index for step in steps[: max(1, len(steps) // 4)] for index in step}
        kept = [message for index, message in enumerate(kept) if index not in dropped]
    return kept


def _older_steps(turn: Sequence[Message]) -> list[range]:
    """Where each call and its results are, but for the model's newest message."""
    starts = [index for index, message in enumerate(turn) if message.role == "assistant"][:-1]
    return [range(i, i + 1 + len(turn[i].tool_calls)) for i in starts if turn[i].tool_calls]


def _largest_cap(turn: Sequence[Message], limit: int, roles: Sequence[str]) -> int:
    sizes = sorted(_size(block, m) for m in turn if m.role in roles for block in m.blocks)
    room = limit - (total_tokens(turn) - sum(sizes))
    for index, size in enumerate(sizes):
        share = room // (len(sizes) - index)
        if size > share:
            return max(0, share)
        room -= size
    return 0


def _size(block: Block, message: Message) -> int:
    tokens = message.tokens if len(message.blocks) == 1 else count_blocks([block])
    return tokens - MESSAGE_TOKENS


def _cap(message: Message, cap: int) -> Message:
    if message.role != "tool" and not message.tool_calls:
        cap = max(cap, FEWEST_SPOKEN_TOKENS)
    if message.tokens - MESSAGE_TOKENS <= cap or is_filler(message):
        return message
    blocks = [b if _size(b, message) <= cap else _cap_block(b, cap) for b in message.blocks]
    capped = with_blocks(message, [block for block in blocks if block])
    return capped if capped.tokens < message.tokens else message


def _cap_block(block: Block, cap: int) -> Block | None:
    match block["block_type"]:
        case "text":
            return text_block(shorten_text(block["text"], cap))
        case "tool_call":  # Arguments must stay valid JSON.
            frame = count_blocks([{**block, "tool_kwargs": {"arguments": ""}}])
            arguments = shorten_text(arguments_text(block), cap - frame)
            capped = {**block, "tool_kwargs": {"arguments": arguments}}
            return min(block, capped, key=lambda call: count_blocks([call]))
        case "thinking":  # Providers sign it, so it goes whole or not at all.
            return None
        case kind:
            return text_block(attachment_mark(kind, None))
