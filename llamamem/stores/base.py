"""LlamaIndex's `BaseChatStore`, written once on top of the store contract."""

from typing import Any, Self

from llama_index.core.base.llms.types import ChatMessage
from llama_index.core.storage.chat_store.base import BaseChatStore
from pydantic import PrivateAttr

from llamamem.privacy.audit import AuditLog
from llamamem.privacy.encryption import CheckedLists
from llamamem.records.convert import to_history, to_message
from llamamem.repository.core import Repository
from llamamem.repository.lists import MESSAGES
from llamamem.repository.names import check_id, owner_of, scope_of, user_id_of
from llamamem.repository.retrying import until_committed
from llamamem.repository.session_log import SessionLog, SessionLogs
from llamamem.stores.contract import Lists
from llamamem.stores.keys import BARE_KEY_SESSION, chat_key, parse_chat_key


class Store(BaseChatStore, Lists):
    """Subclass this and write `read`, `commit`, `lists` and `users`.

    Keep connections and secrets in private attributes: LlamaIndex dumps the fields.
    """

    prefix: str = "llamamem"
    _logs: SessionLogs | None = PrivateAttr(None)
    _scope: str = PrivateAttr("")

    @classmethod
    def class_name(cls) -> str:
        """The name that LlamaIndex's dumps give it."""
        return cls.__name__

    @property
    def location(self) -> str:
        """Where the data is, in words fit for an error message: no password."""
        return self.class_name()

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        return self  # A store is a handle; writes to a copy would be lost.

    def seen_through(self, logs: SessionLogs, scope: str = "") -> Self:
        """This store, with chat methods that follow an engine's expiry, keys and tenant."""
        view = self.model_copy()
        view._logs, view._scope = logs, scope
        return view

    @property
    def sessions(self) -> SessionLogs:
        """What the chat methods below read and write through."""
        return self._logs or SessionLogs(Repository(CheckedLists(self)))

    def key(self, user_id: str, session_id: str = "default") -> str:
        """The key of a session, for the methods below."""
        check_id(session_id, "session_id")
        return chat_key(self.prefix, owner_of(user_id, self._scope), session_id)

    def get_messages(self, key: str) -> list[ChatMessage]:
        """All of a session's messages."""
        return to_history(self._log(key).read().history)

    def add_message(self, key: str, message: ChatMessage, idx: int | None = None) -> None:
        """Add a message at the end, or before the one at `idx`."""
        if idx is None:
            self._log(key).append([to_message(message)])
        else:
            self._splice(key, slice(idx, idx), [message])

    def set_messages(self, key: str, messages: list[ChatMessage]) -> None:
        """Replace a session's messages, in one commit."""
        if messages:
            self._splice(key, slice(None), messages)
        else:
            self.delete_messages(key)

    def delete_messages(self, key: str) -> list[ChatMessage] | None:
        """Erase a session, and return its messages."""
        log, messages = self._log(key), self.get_messages(key)
        if log.repository.erase(*log.key):
            counts = {"sessions": 1, "messages": len(messages)}
            AuditLog.of(log.repository, log.owner).record_done("erase", log.owner, None, counts)
        log.repository.scrub()
        return messages or None

    def delete_message(self, key: str, idx: int) -> ChatMessage | None:
        """Remove and return the message at `idx`."""
        return next(iter(self._splice(key, slice(idx, idx + 1 or None), [])), None)

    def delete_last_message(self, key: str) -> ChatMessage | None:
        """Remove and return the newest message."""
        return self.delete_message(key, -1)

    def get_keys(self) -> list[str]:
        """The key of every session that has messages."""
        repository = self.sessions.repository
        return [
            user_id_of(owner) if name == BARE_KEY_SESSION else chat_key(self.prefix, owner, name)
            for owner in repository.owners(self._scope)
            if scope_of(owner) == self._scope
            for _, kind, name in repository.lists(owner)
            if kind is MESSAGES and name is not None
        ]

    def _log(self, key: str) -> SessionLog:
        return self.sessions.log(*parse_chat_key(self.prefix, key, self._scope))

    def _splice(self, key: str, part: slice, messages: list[ChatMessage]) -> list[ChatMessage]:
        """Replace a part of the session in one commit, and return what stood there."""
        log, added = self._log(key), [to_message(message) for message in messages]

        def attempt() -> list[ChatMessage]:
            old = log.read()
            new = list(old.history)
            new[part] = added
            log.set_history(old, new)
            return to_history(old.history[part])

        return until_committed(attempt)
