"""Brings over the lists that LlamaIndex's `RedisChatStore` wrote."""

import json
from collections.abc import Callable, Iterator
from hashlib import blake2b
from typing import NamedTuple

from llama_index.core.base.llms.types import ChatMessage
from msgspec.structs import replace

from llamamem.records.convert import to_message
from llamamem.records.message import Message
from llamamem.repository.names import owner_of
from llamamem.repository.retrying import until_committed
from llamamem.repository.session_log import SessionLog, SessionLogs
from llamamem.stores.redis.connection import RedisConnection


class Imported(NamedTuple):
    """What `import_stock` did."""

    # How many messages each key added.
    added: dict[str, int]
    # Lists that match the pattern, but hold something other than chat messages.
    skipped: list[str]


def import_lists(
    source: RedisConnection,
    logs: SessionLogs,
    pattern: str,
    session_of: Callable[[str], tuple[str, str]],
) -> Imported:
    """Copy the stock class's lists that match `pattern` into sessions of ours."""
    imported = Imported({}, [])
    for key in source.scan(pattern, "list"):
        if b":{u:" in key:  # Ours, under any prefix.
            continue
        name = key.decode(errors="surrogateescape")
        items = source.send(key, "LRANGE", key, 0, -1)
        try:
            messages = list(_parse(key, items))
        except ValueError:
            imported.skipped.append(name)
        else:
            user_id, session_id = session_of(name)
            imported.added[name] = _add_missing(logs.log(owner_of(user_id), session_id), messages)
    return imported


def _parse(key: bytes, items: list[bytes]) -> Iterator[Message]:
    # The same id on every run tells what has been brought over already. It depends on all that
    # came before, since a list that expired and began again may have a "yes" in the same place.
    digest = blake2b(key, digest_size=9)
    for item in items:
        match json.loads(item):
            case {"role": _, "blocks": _} | {"role": _, "content": _}:
                message = to_message(ChatMessage.model_validate_json(item), distill=False)
                digest.update(item)
                yield replace(message, id=digest.hexdigest())
            case _:
                raise ValueError("not a chat message")


def _add_missing(log: SessionLog, messages: list[Message]) -> int:
    def attempt() -> int:
        stored = log.read()
        present = {message.id for message in stored.messages}
        if missing := [message for message in messages if message.id not in present]:
            log.commit(stored, missing)
        return len(missing)

    return until_committed(attempt)
