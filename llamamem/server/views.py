"""The JSON bodies of responses, filled from the attributes of the engine's own results."""

from datetime import datetime
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from llamamem.records.convert import MEDIA_FIELDS
from llamamem.records.message import Message, Role, arguments_text
from llamamem.records.prompt_record import Kind


class ResponseBody(BaseModel):
    """Read from any object that has these attributes."""

    model_config = ConfigDict(from_attributes=True, use_attribute_docstrings=True)


class ProblemView(ResponseBody):
    """An error."""

    detail: str


class HealthView(ResponseBody):
    """Whether nothing is failing: the index, summaries, facts or expiry."""

    ok: bool


class GrantView(ResponseBody):
    """The caller's token, without its secret."""

    name: str
    tenant: str | None
    user: str | None
    shared: list[str]
    read_only: bool


class UsersView(ResponseBody):
    """One page of users."""

    users: list[str]
    total: int
    """How many match in all."""


class HoldingsView(ResponseBody):
    """How much is held on a user."""

    sessions: int
    messages: int
    facts: int
    """With those that were replaced."""


class AddedView(ResponseBody):
    """How many messages were stored."""

    added: int


class HitView(ResponseBody):
    """A piece of a user's memory."""

    text: str
    kind: Kind
    timestamp: datetime
    session_id: str | None
    speaker: str
    source_id: str
    tokens: int
    relevance: float
    owner: str | None
    """The user whose shared memory it is from."""
    outdated: bool
    metadata: dict[str, Any]


class SearchView(ResponseBody):
    """The best matches, best first."""

    hits: list[HitView]


class ContextView(ResponseBody):
    """A prompt for the client's own model."""

    text: str
    """The recalled block alone."""
    hits: list[HitView]
    messages: list[dict[str, Any]]
    """The whole prompt, as OpenAI chat messages."""
    warnings: list[str]
    fence: str
    """Send it with the reply when you add that."""


class RecalledView(ResponseBody):
    """What was recalled, and the best of what did not fit."""

    hits: list[HitView]
    missed: list[HitView]


class ExplanationView(ResponseBody):
    """What a prompt held, and where its tokens went."""

    tokens: dict[str, int]
    limits: dict[str, int]
    summary: HitView | None
    turns: list[HitView]
    recalled: RecalledView
    warnings: list[str]


class PendingView(ResponseBody):
    """A tool call that waits for approval."""

    id: str
    name: str
    arguments: dict[str, Any]
    is_masked: bool
    """`privacy.redact` hid part of the arguments, so an approval must carry the real ones."""


class UsageView(ResponseBody):
    """The tokens of a request's model calls."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


class ReplyView(ResponseBody):
    """A turn's outcome. While calls are `pending`, it has no answer yet."""

    response: str
    pending: list[PendingView]
    cut: bool
    usage: UsageView
    warnings: list[str]


class SessionInfoView(ResponseBody):
    """One session in a listing."""

    session_id: str
    messages: int
    last_active: datetime
    title: str | None
    metadata: dict[str, Any]
    pending: int
    """How many of its calls wait for approval."""


class CallView(ResponseBody):
    """A tool call in a message."""

    id: str | None
    name: str
    arguments: str


class MessageView(ResponseBody):
    """A stored message."""

    id: str
    role: Role
    name: str | None
    text: str
    timestamp: datetime
    attachments: list[str]
    """Their types. An export has their content."""
    tool_calls: list[CallView]
    tool_call_id: str | None
    outcome: str | None
    """On a tool's result: failed, refused or unknown."""
    cut: bool
    metadata: dict[str, Any]

    @classmethod
    def of(cls, message: Message) -> Self:
        """The view of a stored message."""
        kinds = [block["block_type"] for block in message.blocks]
        made = {
            "attachments": [it for it in kinds if it in MEDIA_FIELDS],
            "tool_calls": [
                CallView(
                    id=it.get("tool_call_id"), name=it["tool_name"], arguments=arguments_text(it)
                )
                for it in message.tool_calls
            ],
            "tool_call_id": None if message.tool_call_id is None else str(message.tool_call_id),
        }
        return cls.model_validate(
            {name: getattr(message, name) for name in cls.model_fields.keys() - made} | made
        )


class FactView(ResponseBody):
    """A fact, with the words that show it."""

    id: str
    text: str
    subject: str
    statement: str
    quote: str
    topic: str
    timestamp: datetime
    standing: bool
    session_id: str | None
    message_id: str | None
    """Of the quoted message. Null for a fact that was added by hand."""
    superseded_by: str | None


class ReceiptView(ResponseBody):
    """What an erasure removed."""

    sessions: int
    messages: int
    state_keys: int
    summaries: int
    facts: int
    prompts: int


class ForgottenView(ResponseBody):
    """What was forgotten or, after a dry run, what would be."""

    matches: list[HitView]
    """Send their `source_id`s as `message_ids` to confirm a dry run."""
    sessions: int
    messages: int
    summaries: int
    facts: int
    prompts: int
    unknown_ids: list[str]
    still_held_in: list[str]
    """Sessions whose state, metadata or given title also holds it."""
    dry_run: bool


class AuditView(ResponseBody):
    """One entry of the audit log."""

    action: str
    actor: str | None
    timestamp: datetime
    counts: dict[str, int]
