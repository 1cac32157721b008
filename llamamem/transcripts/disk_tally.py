"""Numbers by key, kept on disk so that a replay's memory does not grow with its input."""

import json
import sqlite3
from collections.abc import Hashable, Iterable


class DiskTally:
    """Works a batch at a time: `fetch` its keys, change them, then `save` or `discard`."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")  # A nameless temporary file.
        self._db.execute("CREATE TABLE tally (key INTEGER PRIMARY KEY, n)")
        self._fetched: dict[int, int] = {}
        self._changed: dict[int, int] = {}

    def fetch(self, keys: Iterable[Hashable]) -> None:
        """Make these keys readable."""
        query = "SELECT tally.key, n FROM json_each(?) JOIN tally ON tally.key = value"
        self._fetched.update(self._db.execute(query, [json.dumps(list(map(hash, keys)))]))

    def __getitem__(self, key: Hashable) -> int:
        return self._changed.get(code := hash(key)) or self._fetched.get(code, 0)

    def __setitem__(self, key: Hashable, number: int) -> None:
        self._changed[hash(key)] = number

    def save(self) -> None:
        """Keep the batch's changes."""
        self._db.executemany("REPLACE INTO tally VALUES (?, ?)", self._changed.items())
        self.discard()

    def discard(self) -> None:
        """Forget the batch."""
        self._fetched, self._changed = {}, {}

    def close(self) -> None:
        """Delete the temporary file."""
        self._db.close()
