"""The Redis store. A session is a list that LlamaIndex's `RedisChatStore` can read."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from llama_index.core.base.llms.types import ChatMessage
from llama_index.core.storage.chat_store.base import BaseChatStore
from llama_index.storage.chat_store.redis import RedisChatStore
from pydantic import PrivateAttr

from llamamem.errors import StoreError
from llamamem.stores.base import Store
from llamamem.stores.contract import (
    JOURNAL_NAME,
    Conflict,
    Head,
    Read,
    Slice,
    Version,
    Write,
    new_epoch,
)
from llamamem.stores.failures import check_prefix, format_error
from llamamem.stores.keys import full_name
from llamamem.stores.redis import scripts
from llamamem.stores.redis.connection import RedisConnection
from llamamem.stores.redis.stock import Imported, import_lists
from llamamem.stores.redis.url import Client

REPAIRS = 3


class RedisStore(Store, RedisChatStore):
    """Connects on first use. A client that is passed in keeps its own time-outs, and stays open."""

    timeout: float = 5
    _server: RedisConnection = PrivateAttr()

    # The stock class's own versions would write around ours.
    aget_messages = BaseChatStore.aget_messages
    aset_messages = BaseChatStore.aset_messages
    adelete_messages = BaseChatStore.adelete_messages
    adelete_message = BaseChatStore.adelete_message

    def __init__(
        self,
        url: str | None = None,
        redis_client: Client | None = None,
        prefix: str = "llamamem",
        timeout: float = 5,
    ) -> None:
        check_prefix(prefix)
        server = RedisConnection(url, redis_client, timeout)
        fields: dict[str, Any] = {"prefix": prefix, "timeout": timeout, "redis_url": server.address}
        BaseChatStore.__init__(self, **fields)  # The stock constructor connects to localhost.
        self._server = server

    @property
    def location(self) -> str:
        """Where the data is, in words fit for an error message."""
        return self._server.location

    async def async_add_message(
        self, key: str, message: ChatMessage, idx: int | None = None
    ) -> None:
        """As `add_message`."""
        await asyncio.to_thread(self.add_message, key, message, idx)

    def read(self, user: str, reads: Sequence[Read]) -> list[Slice]:
        """Read several lists as of one moment."""
        ranges = msgspec.json.encode([read[1:] for read in reads])
        found = self._run(scripts.READ, user, [read.name for read in reads], ranges)
        return [Slice(Version(epoch, length), items) for epoch, length, items in found]

    def commit(self, user: str, writes: Sequence[Write]) -> list[Version]:
        """Apply all the writes or none, and return the new versions."""
        now = time.time()
        plan = msgspec.json.encode(
            [(len(w.items), w.keep, w.expect, new_epoch(), str(w.written or now)) for w in writes]
        )
        names = [write.name for write in writes]
        items = [item for write in writes for item in write.items]
        versions = self._run(scripts.COMMIT, user, names, plan, *items)
        return [Version(epoch, length) for epoch, length in versions]

    def lists(self, user: str) -> dict[str, Head]:
        """The version and time of each of one user's lists."""
        fields = [field.decode() for field in self._run(scripts.HEADS, user, [])]
        heads = dict(zip(fields[::2], map(str.split, fields[1::2]), strict=True))
        heads.pop(scripts.FORMAT_FIELD, None)
        return {
            name: Head(Version(int(epoch), int(length)), float(written))
            for name, (epoch, length, written) in heads.items()
        }

    def users(self) -> list[str]:
        """Everyone who has a list."""
        keys = self._server.scan(self._heads_key("*"), "hash")
        return [key.decode().partition("{u:")[2][:-1] for key in keys]

    def close(self) -> None:
        """Release the connections that the store opened itself."""
        self._server.close()

    def import_stock(
        self,
        pattern: str = "*",
        session_of: Callable[[str], tuple[str, str]] = lambda key: (key, "default"),
    ) -> Imported:
        """Copy in the chats that the stock class wrote on this server, under keys like `pattern`.

        `session_of` gives a key's user id and session id. The source is left as it is, and a
        second call adds only what is new.
        """
        return import_lists(self._server, self.sessions, pattern, session_of)

    def _heads_key(self, user: str) -> str:
        return full_name(self.prefix, user, "").removesuffix(":")

    def _keys(self, user: str, names: list[str]) -> list[str]:
        heads = self._heads_key(user)
        return [heads, *[f"{heads}:{name}" for name in (JOURNAL_NAME, *names)]]

    def _run(self, script: scripts.LuaScript, user: str, names: list[str], *values: object) -> Any:
        for _ in range(REPAIRS):
            answer = self._server.run(script, self._keys(user, names), *values)
            if isinstance(answer, list):
                return answer
            if answer == scripts.CONFLICT:
                raise Conflict
            if answer != scripts.TAMPERED:
                raise format_error(self.location, answer.decode(errors="replace"))
            self._repair(user, names)
        raise StoreError(f"{self.location} failed: another program keeps changing its keys")

    def _repair(self, user: str, names: list[str]) -> None:
        """Keys were deleted, trimmed or evicted behind our back. Go on with what is left."""
        known = self._run(scripts.NAMES, user, [])
        if not known:  # The heads went, so only a scan finds the lists, which erasure must do.
            keys = self._server.scan(full_name(self.prefix, user, "*"), "list")
            known = [key.partition(b"}:")[2] for key in keys]
        names = list({*names, *map(bytes.decode, known)} - {scripts.FORMAT_FIELD})
        self._run(scripts.REPAIR, user, names, new_epoch(), time.time())
