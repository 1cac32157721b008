"""What a prompt asks of recall."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime

from llamamem.records.message import Message


@dataclass(frozen=True, kw_only=True)
class RecallQuery:
    """One question in one session, and what its prompt holds already."""

    # Whose memory to search: a user's name in the repository, which includes their tenant.
    owner: str
    session_id: str
    question: str
    # The moment of asking, in the user's time zone.
    now: datetime
    token_limit: int
    window: Sequence[Message] = ()
    # Every message of the session from this position on is in `window`.
    window_start: int = 0
    # The ids of messages that the window holds only in part.
    shortened: Collection[str] = ()
    # Other owners whose memories are searched too, within the same `token_limit`.
    shared: Sequence[str] = ()
