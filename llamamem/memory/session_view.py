"""Makes an engine's memories, and finds the engine again for a memory that was dumped."""

import hashlib
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from zoneinfo import ZoneInfo

from llamamem.config.schema import time_zone
from llamamem.errors import InputError
from llamamem.memory.builder import PromptBuilder
from llamamem.repository.session_log import SessionLog, SessionLogs
from llamamem.stores.base import Store

_sources: weakref.WeakSet[MemorySource] = weakref.WeakSet()


class SessionView(NamedTuple):
    """One session, as the caller asked to see it."""

    source: MemorySource
    log: SessionLog
    # Other owners whose memories it also recalls from.
    shared: Sequence[str]
    zone: ZoneInfo


@dataclass(eq=False)
class MemorySource:
    """What all of an engine's memories share."""

    store: Store
    logs: SessionLogs
    builder: PromptBuilder
    erase: Callable[[str, str], object]

    def __post_init__(self) -> None:
        # A dump names its store by this, since a location may be a secret.
        location = f"{self.store.location} {self.store.prefix}"
        self.name = hashlib.sha256(location.encode()).hexdigest()
        _sources.add(self)

    def view(self, log: SessionLog, shared: Sequence[str], timezone: str) -> SessionView:
        """A view of one session."""
        return SessionView(self, log, shared, time_zone(timezone))


def source_named(name: str) -> MemorySource:
    """The source of an open engine on the store that a dump names."""
    for source in list(_sources):
        if source.name == name and not source.logs.repository.is_closed:
            return source
    raise InputError("to load this memory, first create an engine on the store that it used")
