"""A bounded cache that threads can share."""

import threading
from collections.abc import Callable, Hashable

from cachetools import LRUCache

from llamamem.runtime.forking import restart_after_fork


class Cache[K: Hashable, V]:
    """Drops the least recently used values once their weights add up to `capacity`."""

    def __init__(self, capacity: int, weigh: Callable[[V], int] = lambda _: 1) -> None:
        self._capacity, self._weigh = capacity, weigh
        self.after_fork()
        restart_after_fork(self)

    def after_fork(self) -> None:
        """Start empty, since a thread of the parent may have held the lock."""
        self._lock = threading.Lock()
        # An outsized value is kept, alone: it is the one that costs most to load again.
        self._values: LRUCache[K, V] = LRUCache(
            self._capacity, lambda value: min(self._weigh(value), self._capacity)
        )

    def get(self, key: K) -> V | None:
        """The key's value, or None."""
        with self._lock:
            return self._values.get(key)

    def put(self, key: K, value: V) -> None:
        """Keep a value, weighed as it is now."""
        with self._lock:
            self._values[key] = value

    def setdefault(self, key: K, value: V) -> V:
        """The key's value, which becomes `value` if it had none."""
        with self._lock:
            return self._values.setdefault(key, value)

    def drop(self, key: K) -> None:
        """Remove a key, if it is there."""
        with self._lock:
            self._values.pop(key, None)

    def drop_where(self, matches: Callable[[K], bool]) -> None:
        """Remove every key that matches."""
        for key in filter(matches, self.keys()):
            self.drop(key)

    def keys(self) -> list[K]:
        """A copy of the keys."""
        with self._lock:
            return list(self._values)
