"""Finds users by part of their id, without visiting the whole store for each keystroke."""

import threading
import time
from bisect import bisect_right

from cachetools import TTLCache

from llamamem.engine import Engine

# A listing that takes less than this is made afresh for each request.
QUICK_SECONDS = 0.05
CACHE_SECONDS = 30
CACHED_TENANTS = 100


class UserListing:
    """Each tenant's user ids, cached for a short time."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cache: TTLCache[str, list[str]] = TTLCache(CACHED_TENANTS, CACHE_SECONDS)

    def page(
        self, engine: Engine, part: str, after: str | None, limit: int
    ) -> tuple[list[str], int]:
        """Up to `limit` sorted ids that hold `part` in any case, and how many there are in all.

        A new user is found by their whole id at once, and an erased one is never listed.
        """
        wanted = part.casefold()
        matches = [it for it in self._ids(engine) if wanted in it.casefold()]
        if part not in matches and _exists(engine, part):
            matches = sorted([*matches, part])
        found, total = list[str](), len(matches)
        for user_id in matches[0 if after is None else bisect_right(matches, after) :]:
            if len(found) == limit:
                break
            if _exists(engine, user_id):
                found.append(user_id)
            else:
                total -= 1
        return found, total

    def _ids(self, engine: Engine) -> list[str]:
        with self._lock:  # Requests that arrive meanwhile share one visit.
            if (ids := self._cache.get(engine.scope)) is None:
                started, ids = time.monotonic(), engine.users()
                if time.monotonic() - started > QUICK_SECONDS:
                    self._cache[engine.scope] = ids
            return ids


def _exists(engine: Engine, user_id: str) -> bool:
    return bool(engine.repository.lists(engine.owner(user_id)))
