"""The engine: every user's sessions, memory and facts, on one store."""

import atexit
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Self

from llama_index.core.llms import LLM

from llamamem import archive
from llamamem.agent.runner import Runner
from llamamem.config import Config
from llamamem.dialects.intake import to_messages
from llamamem.distill.factbook import FactBook
from llamamem.distill.service import Distiller
from llamamem.distill.status import Status
from llamamem.erasure import Eraser, Receipt
from llamamem.errors import InputError
from llamamem.memory.buffer import MemorySource
from llamamem.models import Model
from llamamem.recall.service import Recall
from llamamem.records.convert import to_timestamp
from llamamem.records.derived import Fact
from llamamem.records.prompt import Hit, Kind
from llamamem.session import Session
from llamamem.stores.base import Store
from llamamem.stores.ledger import Ledger, last_activity
from llamamem.stores.names import MESSAGES, check_id, list_name
from llamamem.stores.session_log import Sessions


@dataclass(frozen=True)
class SessionInfo:
    session_id: str
    messages: int
    last_active: datetime


@dataclass(eq=False, repr=False)
class Engine:
    """Get one from `create_engine`, share it between threads, and `close` it at the end."""

    config: Config
    store: Store
    logs: Sessions
    model: Model
    recall: Recall
    distiller: Distiller
    _runner: Runner
    _memories: MemorySource
    _eraser: Eraser
    _resources: ExitStack

    def __post_init__(self) -> None:
        self._facts = FactBook(self.ledger)
        atexit.register(self.close)  # Native code must not be running when the interpreter ends.

    @property
    def ledger(self) -> Ledger:
        return self.logs.ledger

    @property
    def llm(self) -> LLM:
        """The configured model, for use in other LlamaIndex agents."""
        return self.model.llm

    def session(self, user_id: str, session_id: str = "default") -> Session:
        return Session(self.logs.log(user_id, session_id), self._runner, self._memories)

    def add(self, messages: Iterable[object], user_id: str, session_id: str = "default") -> None:
        """Store messages without a reply: all of them, or none if one is bad.

        They may come from LlamaIndex, OpenAI's client, Anthropic's, LangChain or pydantic-ai.
        """
        log = self.logs.log(user_id, session_id)
        if records := to_messages(messages):
            log.append(records)

    def search(
        self,
        query: str,
        user_id: str,
        limit: int = 5,
        *,
        session_id: str | None = None,
        kind: Kind | Sequence[Kind] | None = None,
        since: datetime | str | None = None,
        until: datetime | str | None = None,
    ) -> list[Hit]:
        """The best matches in one user's memory, best first. Times without a zone are UTC."""
        check_id(user_id, "user_id")
        if not isinstance(query, str) or not isinstance(limit, int) or limit < 1:
            raise InputError("`search` takes a string, and a limit of 1 or more")
        start, end = (None if time is None else to_timestamp(time) for time in (since, until))
        return self.recall.search(
            query, user_id, limit, session_id=session_id, kind=kind, since=start, until=end
        )

    def facts(self, user_id: str, history: bool = False) -> list[Fact]:
        """Current facts, oldest first. With `history`, superseded ones too."""
        return self._facts.list(user_id, history)

    def add_fact(
        self, user_id: str, text: str, topic: str | None = None, standing: bool = False
    ) -> Fact:
        fact = self._facts.add(user_id, text, topic, standing)
        self.recall.notice(user_id)
        return fact

    def remove_fact(self, user_id: str, fact_id: str) -> None:
        """Remove a fact and its history for good. The message that it quotes stays."""
        self._facts.remove(user_id, fact_id)

    def users(self) -> list[str]:
        return self.ledger.users()

    def sessions(self, user_id: str) -> list[SessionInfo]:
        """A user's sessions, the most recently active last."""
        heads = self.ledger.lists(user_id)
        infos = []
        for session_id, written in sorted(last_activity(heads).items(), key=lambda it: it[::-1]):
            head = heads.get(list_name(MESSAGES, session_id))
            count = head.version.length if head else 0
            infos.append(SessionInfo(session_id, count, datetime.fromtimestamp(written, UTC)))
        return infos

    def export(self, user_id: str) -> dict[str, Any]:
        return archive.export(self.ledger, user_id)

    def restore(self, export: Mapping[str, Any], user_id: str | None = None) -> int:
        """Add what this store lacks of an export, and return the number of messages added."""
        return archive.restore(self.ledger, export, user_id)

    def erase(self, user_id: str, session_id: str | None = None) -> Receipt:
        """Remove a user, or one session, from every layer."""
        check_id(user_id, "user_id")
        if session_id is not None:
            check_id(session_id, "session_id")
        return self._eraser.erase(user_id, session_id)

    def flush(self, retry_failed: bool = False) -> None:
        """Finish all pending indexing, summaries and facts, or raise what prevents it."""
        self._eraser.expire_all()
        try:
            self.distiller.flush(retry_failed)
        finally:
            self.recall.flush()

    def status(self, user_id: str | None = None) -> Status:
        """Pending and failed summaries and facts, and the tokens that they have cost."""
        return self.distiller.status(user_id)

    def reindex(self, progress: Callable[[int, int], None] | None = None) -> int:
        """Rebuild the index from the store, and return the number of passages in it."""
        return self.recall.reindex(progress)

    def close(self) -> None:
        """Release everything, promptly. The next start carries on with any pending work."""
        atexit.unregister(self.close)
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
