"""The engine: every user's sessions, memory and facts, on one store."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Self

from llama_index.core.llms import LLM, ChatMessage

from llamamem import archive
from llamamem.agent.runner import Runner
from llamamem.catalogue import Catalogue
from llamamem.client_context import ClientContext, build_context, load_fence
from llamamem.dialects.intake import to_messages
from llamamem.distill.distiller import Distiller
from llamamem.distill.factbook import FactBook
from llamamem.erasure import Eraser, Receipt
from llamamem.errors import InputError
from llamamem.health import Monitor, Status
from llamamem.memory.session_view import MemorySource
from llamamem.models import Model
from llamamem.privacy.audit import AuditEntry, AuditLog, check_actor
from llamamem.privacy.forgetter import ForgetReceipt, Forgetter
from llamamem.records.derived import Fact
from llamamem.repository.names import check_id, tenant_scope
from llamamem.retention import Retention
from llamamem.runtime.twins import async_twin
from llamamem.session import Session
from llamamem.stores.base import Store


@dataclass(eq=False, repr=False, kw_only=True)
class Engine(Catalogue):
    """Get one from `create_engine`, share it between threads, and `close` it at the end.

    Each method that can wait has an async twin, whose name starts with `a`.
    """

    store: Store
    model: Model
    distiller: Distiller
    _runner: Runner
    _memories: MemorySource
    _eraser: Eraser
    _forgetter: Forgetter
    _retention: Retention
    _monitor: Monitor
    _facts: FactBook
    _resources: ExitStack

    @property
    def llm(self) -> LLM:
        """The configured model, for use in other LlamaIndex agents."""
        return self.model.llm

    @property
    def _audit(self) -> AuditLog:
        return AuditLog(self.repository, self.scope)

    def tenant(self, name: str) -> Engine:
        """An engine whose users are apart from all others. It is cheap, and needs no closing."""
        scope = tenant_scope(name, self.scope)
        store = self.store.seen_through(self.logs, scope)
        return replace(self, scope=scope, store=store, _resources=ExitStack())

    def session(
        self,
        user_id: str,
        session_id: str = "default",
        *,
        shared: Iterable[str] = (),
        timezone: str | None = None,
    ) -> Session:
        """One conversation. It also recalls from the users in `shared`, and never writes to them.

        `timezone` is the user's, such as "America/Denver". Making a session stores nothing.
        """
        if isinstance(shared, str) or not isinstance(shared, Iterable):
            raise InputError("`shared` takes a list of user ids")
        log = self.logs.log(self.owner(user_id), session_id)
        others = [it for it in dict.fromkeys(map(self.owner, shared)) if it != log.owner]
        zone = self.config.timezone if timezone is None else timezone
        return Session(self._memories.view(log, others, zone), self._runner)

    def context(
        self,
        question: str | ChatMessage,
        user_id: str,
        session_id: str = "default",
        *,
        shared: Iterable[str] = (),
        timezone: str | None = None,
        now: datetime | str | None = None,
        system_prompt: str | None = None,
    ) -> ClientContext:
        """The prompt that `chat` would send, for a client that calls its model itself.

        It stores nothing: `add` the question and the reply afterwards.
        """
        session = self.session(user_id, session_id, shared=shared, timezone=timezone)
        return build_context(session, question, now, system_prompt)

    def add(
        self,
        messages: Iterable[object],
        user_id: str,
        session_id: str = "default",
        *,
        fence: str | None = None,
    ) -> None:
        """Store messages without a reply: all of them, or none if one is bad.

        They may come from LlamaIndex, OpenAI's client, Anthropic's, LangChain or pydantic-ai.
        With a context's `fence`, it raises `ErasedError` if what that read has been erased since.
        """
        log = self.logs.log(self.owner(user_id), session_id)
        if records := to_messages(messages):
            guard = load_fence(fence, self.repository, user_id, self.owner) if fence else None
            log.append(records, guard)

    def facts(self, user_id: str, history: bool = False) -> list[Fact]:
        """Current facts, oldest first. With `history`, superseded ones too."""
        return self._facts.list(self.owner(user_id), history)

    def add_fact(
        self,
        user_id: str,
        text: str,
        topic: str | None = None,
        standing: bool = False,
        *,
        actor: str | None = None,
    ) -> Fact:
        """Add a fact by hand. It replaces the current one on `topic`, if there is one."""
        check_actor(actor)
        text = self.repository.redactor.value(text)  # Before its digest is taken.
        fact = self._facts.add(owner := self.owner(user_id), text, topic, standing)
        self._audit.record_done("add_fact", owner, actor, {"facts": 1})
        return fact

    def remove_fact(self, user_id: str, fact_id: str, *, actor: str | None = None) -> None:
        """Remove a fact and its history for good. The message that it quotes stays."""
        check_actor(actor)
        self._facts.remove(owner := self.owner(user_id), fact_id)
        self._audit.record_done("remove_fact", owner, actor, {"facts": 1})

    def export(self, user_id: str, *, actor: str | None = None) -> dict[str, Any]:
        """All that is held on a user, as JSON data. `actor` is a name for the audit log."""
        check_actor(actor)
        data = archive.export(self.repository, owner := self.owner(user_id))
        self._audit.record("export", owner, actor, archive.counts_of(data))
        return data

    def restore(
        self, export: Mapping[str, Any], user_id: str | None = None, *, actor: str | None = None
    ) -> int:
        """Add what this store lacks of an export, and return the number of messages added."""
        check_actor(actor)
        parsed = archive.parse(export)
        owner = self.owner(parsed.user_id if user_id is None else user_id)
        added = archive.restore(self.repository, parsed, owner)
        self._audit.record_done("restore", owner, actor, {"messages": added})
        return added

    def forget(
        self,
        user_id: str,
        about: str | None = None,
        message_ids: Iterable[str] = (),
        dry_run: bool = False,
        *,
        actor: str | None = None,
    ) -> ForgetReceipt:
        """Remove what a user said about a subject, or chosen messages and facts, for good.

        All that repeats them or was derived from them goes too. A `dry_run` only lists the matches.
        """
        check_actor(actor)
        owner = self.owner(user_id)
        return self._forgetter.forget(owner, about, message_ids, dry_run=dry_run, actor=actor)

    def erase(
        self, user_id: str, session_id: str | None = None, *, actor: str | None = None
    ) -> Receipt:
        """Remove a user, or one session, from every layer."""
        owner = self.owner(user_id)
        if session_id is not None:
            check_id(session_id, "session_id")
        check_actor(actor)
        return self._eraser.erase(owner, session_id, actor)

    def erase_all(self, *, actor: str | None = None) -> Receipt:
        """Erase every user of this tenant, and of any tenants within it."""
        if not self.scope:
            raise InputError("`erase_all` erases one tenant: call it on `engine.tenant(name)`")
        check_actor(actor)
        return self._eraser.erase_tenant(self.scope, actor)

    def audit(self, user_id: str | None = None) -> list[AuditEntry]:
        """The audit log, oldest first: of one user, even an erased one, or of all this engine's."""
        return self._audit.entries(None if user_id is None else self.owner(user_id))

    def flush(self, retry_failed: bool = False) -> None:
        """Finish all pending indexing, summaries and facts, or raise what prevents it.

        On a tenant's engine it covers that tenant. `retry_failed` also redoes batches given up.
        """
        self._retention.expire_all()
        try:
            self.distiller.flush(retry_failed, scope=self.scope)
        finally:
            self.recall.flush(owners=lambda owner: owner.startswith(self.scope))

    def status(self, user_id: str | None = None) -> Status:
        """The health of the store and the index, and the state and cost of summaries and facts.

        It is cheap enough for a health check. It does not raise if the store is down.
        """
        return self._monitor.status(self.scope, None if user_id is None else self.owner(user_id))

    def reindex(self, progress: Callable[[int, int], None] | None = None) -> int:
        """Rebuild the index from the store, and return the number of passages in it."""
        return self.recall.reindex(progress, self.scope)

    def close(self) -> None:
        """Release everything, promptly. The next start carries on with any pending work."""
        self._resources.close()

    acontext = async_twin(context, is_slow=True)
    aadd = async_twin(add)
    asearch = async_twin(Catalogue.search, is_slow=True)
    afacts = async_twin(facts)
    aadd_fact = async_twin(add_fact)
    aremove_fact = async_twin(remove_fact)
    ausers = async_twin(Catalogue.users, is_slow=True)
    asessions = async_twin(Catalogue.sessions)
    aexport = async_twin(export, is_slow=True)
    arestore = async_twin(restore, is_slow=True)
    aforget = async_twin(forget, is_slow=True)
    aaudit = async_twin(audit, is_slow=True)
    aerase = async_twin(erase, is_slow=True)
    aerase_all = async_twin(erase_all, is_slow=True)
    aflush = async_twin(flush, is_slow=True)
    astatus = async_twin(status, is_slow=True)
    areindex = async_twin(reindex, is_slow=True)
    aclose = async_twin(close, is_slow=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
