"""A stored message: LlamaIndex's JSON for a `ChatMessage`, with our fields beside its own."""

import json
from base64 import b64decode
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from mimetypes import guess_file_type
from typing import Any, Literal

import msgspec

from llamamem.privacy.masking import without_secrets
from llamamem.records.codec import check_size, new_id
from llamamem.records.tokens import count_tokens

Role = Literal["user", "assistant", "tool", "system"]
Block = dict[str, Any]

MESSAGE_TOKENS = 4  # The role and separators around each message.
CALL_TOKENS = 12  # A tool call's framing, in OpenAI's form or ReAct's.
MEDIA_TOKENS = 765  # What OpenAI bills for a 1024-pixel image; an estimate for other media.


class Message(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True, gc=False):
    """Shared between caches and threads, so never change its blocks in place."""

    role: Role
    blocks: list[Block]
    additional_kwargs: dict[str, Any] = {}
    id: str
    timestamp: datetime
    tokens: int
    # The tokens before it in its session, so that a window can be cut from the tail alone.
    offset: int = 0
    # On a user message: the caller's name for the turn that it opens.
    turn_id: str | None = None
    # On a reply: it broke off, or its reader left.
    cut: bool = False
    # False for imported history that nobody asked to spend model calls on.
    distill: bool = True
    # The caller's own, for search filters. It is never sent to a model.
    metadata: dict[str, Any] = {}
    # The id of its question, if another turn stood last when it was stored. See `turns`.
    turn: str | None = None
    in_place: bool = False
    # On a user message: `forget` removed tool steps of its turn, so a retry might repeat them.
    has_lost_steps: bool = False
    # On a tool step: the numbers of its calls that need approval.
    waiting: tuple[int, ...] = ()
    # On a tool step: the numbers of its calls whose arguments were not stored as they were given.
    masked: tuple[int, ...] = ()
    # On a tool's result, if the tool did not simply return it.
    outcome: Literal["failed", "refused", "unknown"] | None = None
    # On a tool's result: it quotes documents, which are not the user's memory.
    is_from_documents: bool = False

    @property
    def remembered_text(self) -> str:
        """What recall, summaries and facts may use: `text_with_files`, with its secrets masked."""
        return "" if self.is_from_documents else without_secrets(self.text_with_files)

    @property
    def text_with_files(self) -> str:
        """`text`, then any text files of the user's."""
        files = map(attached_text, self.blocks) if self.role == "user" else ()
        return "\n".join(filter(None, [self.text, *files]))

    @property
    def text(self) -> str:
        """Its text blocks, joined."""
        return "\n".join([block["text"] for block in self.blocks if block["block_type"] == "text"])

    @property
    def name(self) -> str | None:
        """The speaker's own name, or the tool's."""
        name = self.additional_kwargs.get("name")
        return name if isinstance(name, str) else None

    @property
    def tool_calls(self) -> list[Block]:
        """Its blocks that call tools."""
        return [block for block in self.blocks if block["block_type"] == "tool_call"]

    @property
    def tool_call_id(self) -> str | None:
        """On a tool's result: the provider's id of the call that it answers."""
        return self.additional_kwargs.get("tool_call_id")

    @property
    def end_offset(self) -> int:
        """The tokens in its session up to and including it."""
        return self.offset + self.tokens


def attached_text(block: Block) -> str:
    """The text of an attached text file. Empty for any other block."""
    if block["block_type"] != "document":
        return ""
    kind = block.get("document_mimetype") or guess_file_type(block.get("title") or "")[0] or ""
    is_text = kind.startswith("text/") or kind == "application/json"
    with suppress(ValueError):
        return b64decode(block.get("data") or "").decode("utf-8-sig", "replace") if is_text else ""
    return ""


def new_message(
    role: Role, blocks: list[Block], timestamp: datetime | None = None, **fields: Any
) -> Message:
    """A message with a new id, and its tokens counted. `fields` are further fields of it."""
    return Message(
        role=role,
        blocks=blocks,
        id=new_id(),
        timestamp=timestamp or datetime.now(UTC),
        # Stored system messages are never sent.
        tokens=0 if role == "system" else count_blocks(blocks),
        **fields,
    )


def with_blocks(message: Message, blocks: list[Block]) -> Message:
    """A copy of `message` with other content, and its tokens counted again."""
    return msgspec.structs.replace(message, blocks=blocks, tokens=count_blocks(blocks))


def text_block(text: str) -> Block:
    """A block of text, in LlamaIndex's form."""
    return {"block_type": "text", "text": text}


def call_block(call_id: str | None, name: str, arguments: dict[str, Any] | str) -> Block:
    """A block that calls a tool, in LlamaIndex's form."""
    return {
        "block_type": "tool_call",
        "tool_call_id": call_id,
        "tool_name": name,
        "tool_kwargs": arguments,
    }


def arguments_text(call: Block) -> str:
    """A call's arguments as JSON, or as the model wrote them if that was text."""
    arguments = call.get("tool_kwargs", {})
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def parsed_arguments(call: Block) -> dict[str, Any] | None:
    """None if they are not a JSON object."""
    arguments = call.get("tool_kwargs") or {}
    try:
        return (
            msgspec.json.decode(arguments, type=dict) if isinstance(arguments, str) else arguments
        )
    except msgspec.DecodeError, RecursionError:
        return None


def count_blocks(blocks: Sequence[Block]) -> int:
    """The tokens that a message of these blocks takes in a prompt."""
    return MESSAGE_TOKENS + sum(map(_count_block, blocks))


def _count_block(block: Block) -> int:
    match block["block_type"]:
        case "text":
            text, extra = block["text"], 0
        case "thinking":
            hidden = block.get("additional_information", {}).get("hidden_content")
            text, extra = block.get("content") or hidden or "", 0
        case "tool_call":
            text = f"{block.get('tool_call_id')} {block['tool_name']} {arguments_text(block)}"
            extra = CALL_TOKENS
        case "image" | "audio" | "video" | "document":
            return MEDIA_TOKENS
        case _:
            text, extra = json.dumps(block), 0
    check_size(len(text))
    return count_tokens(text) + extra


def split_turns(messages: Sequence[Message]) -> list[list[Message]]:
    """A turn is a user message and all that follows it, up to the next one."""
    turns: list[list[Message]] = []
    for message in messages:
        if message.role == "user" or not turns:
            turns.append([])
        turns[-1].append(message)
    return turns


def total_tokens(messages: Sequence[Message]) -> int:
    """The tokens that the messages take in a prompt."""
    return sum([message.tokens for message in messages])


def is_reply(message: Message) -> bool:
    """Whether `message` ends its turn with a whole answer."""
    return message.role == "assistant" and not message.cut and not message.tool_calls
