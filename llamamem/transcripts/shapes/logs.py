"""Gathers a log's rows into conversations. They may interleave, so they wait on disk."""

import marshal
import sqlite3
from collections.abc import Iterator
from datetime import datetime
from itertools import chain
from typing import Any

from llamamem.dialects.chat_dicts import Json
from llamamem.transcripts.recorded import FileContext, Recorded
from llamamem.transcripts.run_report import check_length
from llamamem.transcripts.shapes.rows import asks

# How many rows are asked whether the log runs forwards or backwards.
SAMPLE_ROWS = 1000

# `asks` is true of a user's message. Rows that name no session have the empty one. `depth` counts
# the replies between a row and the start of its thread.
_SCHEMA = """
    CREATE TABLE rows (
        n INTEGER PRIMARY KEY, user, session, run, asks, id, reply_to, data, depth DEFAULT 0);
    CREATE INDEX named ON rows (session, run, n) WHERE user NOTNULL;
    CREATE INDEX groups ON rows (user, session, run, depth, n);
"""
_DROP_AUTHORS = """
    -- Where no reply has the id of someone who asks, the replies have their authors' ids.
    UPDATE rows SET user = NULL WHERE NOT asks AND (session, run) IN (
        SELECT session, run FROM (
            SELECT session, run, max(asks) AS asks, max(NOT asks) AS replies
            FROM rows WHERE user NOTNULL GROUP BY user, session, run)
        GROUP BY session, run HAVING max(asks) AND NOT max(asks AND replies))
"""
_FIND_PARENTS = """
    CREATE INDEX ids ON rows (id, session);
    CREATE TABLE links AS SELECT n, (
        SELECT min(n) FROM rows WHERE id = it.reply_to AND session = it.session) AS parent
    FROM rows AS it;
    CREATE INDEX children ON links (parent);
"""
# A reply takes the user of the question that it answers. With no session to go by, a reply to a
# question that is missing is nobody's.
_FOLLOW_LINKS = """
    WITH RECURSIVE thread (n, root, run, depth, asker) AS (
        SELECT n, n, run, 0, iif(asks, user, NULL) FROM links JOIN rows USING (n)
        WHERE parent ISNULL
        UNION ALL
        SELECT it.n, root, thread.run, thread.depth + 1, iif(it.asks, it.user, asker)
        FROM thread JOIN links ON parent = thread.n JOIN rows AS it ON it.n = links.n)
    UPDATE rows SET
        user = iif(asks OR reply_to ISNULL, user, coalesce(asker, iif(session = x'', x'', user))),
        run = iif(:threaded AND session = x'', -abs(root), thread.run),
        depth = iif(:threaded AND session = x'', thread.depth, 0)
    FROM thread WHERE thread.n = rows.n
"""
_SETTLE_USERS = """
    -- A question with neither id is nobody's, and so is its reply.
    UPDATE rows SET user = x'' WHERE user ISNULL AND asks AND session = x'';

    -- Any other row belongs to whoever spoke last, unless people there ask across each other.
    UPDATE rows AS it SET user = coalesce(
        (SELECT user FROM rows WHERE session = it.session AND run = it.run AND user NOTNULL
         AND n < it.n ORDER BY n DESC LIMIT 1),
        (SELECT user FROM rows WHERE session = it.session AND run = it.run AND user NOTNULL
         ORDER BY n LIMIT 1))
    WHERE user ISNULL AND n NOT IN (
        SELECT n FROM (
            SELECT n, max(crosses) OVER (PARTITION BY session, run) AS is_unclear FROM (
                SELECT n, session, run,
                    asks AND lag(asks) OVER turns AND user != lag(user) OVER turns AS crosses
                FROM rows WINDOW turns AS (PARTITION BY session, run ORDER BY n)))
        WHERE is_unclear);
"""


class RowLog:
    """The rows of one file. Close it to drop them."""

    def __init__(self, context: FileContext) -> None:
        self._context, self._names_users = context, False
        self._replies = self._linked_replies = self._links = 0
        self._db = sqlite3.connect("")  # A nameless temporary file.
        self._db.executescript(_SCHEMA)

    def close(self) -> None:
        """Delete the temporary file."""
        self._db.close()

    def add(self, place: str, message: Any, row: Json, run: int = 0) -> None:
        """`row` has the fields of `message`, under our own names.

        Rows that name no session belong together if they have the same `run`.
        """
        self._context.clock.observe(row.get("time"))
        user, session, id, reply_to = (
            row.get(field) and row[field].encode(errors="surrogatepass")
            for field in ("user", "session", "id", "reply_to")
        )
        is_question = asks(row, self._context)
        self._names_users |= bool(user)
        self._links += bool(reply_to)
        self._replies += not is_question
        self._linked_replies += bool(reply_to) and not is_question
        data = marshal.dumps((place, message, row.get("time")))
        values = user, session or b"", 0 if session else run, is_question, id, reply_to, data
        self._db.execute("INSERT INTO rows VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, 0)", values)

    def conversations(self) -> Iterator[Recorded]:
        """In the order of their first rows."""
        if self._is_newest_first():
            self._db.execute("UPDATE rows SET n = -n WHERE run = 0")
        if self._names_users:
            self._db.execute(_DROP_AUTHORS)
        if self._links:
            self._db.executescript(_FIND_PARENTS)
            # Where most replies say what they answer, each thread is a conversation.
            self._db.execute(_FOLLOW_LINKS, {"threaded": self._linked_replies * 2 > self._replies})
        if self._names_users or self._links:
            self._db.executescript(_SETTLE_USERS)
        groups = "SELECT user, session, run FROM rows GROUP BY 1, 2, 3 ORDER BY min(n)"
        for key in self._db.execute(groups):
            user, session = (it.decode(errors="surrogatepass") if it else None for it in key[:2])
            rows = self._rows(key)
            first = next(rows)
            yield Recorded(first[0], chain([first], rows), None, user, session, is_log=True)

    def _is_newest_first(self) -> bool:
        """Decided for the whole log, since one conversation's times may all be equal."""
        sample = "SELECT user, session, asks, data FROM rows WHERE run = 0 ORDER BY n LIMIT ?"
        # People can share a session's id, so each question is compared with its own user's rows.
        askers: dict[bytes, bytes | None] = {}
        last: dict[object, datetime] = {}
        backwards = 0
        for user, session, is_question, data in self._db.execute(sample, (SAMPLE_ROWS,)):
            if now := self._context.clock.peek(marshal.loads(data)[2]):
                is_another = is_question and user and askers.get(session) not in (None, user)
                before = last.get((session, user) if is_another else session, now)
                backwards += (now < before) - (now > before)
                askers[session] = user if is_question else askers.get(session)
                last[session] = last[session, askers[session]] = now
        return backwards > 0

    def _rows(self, key: tuple[object, ...]) -> Iterator[tuple[str, Any]]:
        rows = "SELECT data FROM rows WHERE user IS ? AND session = ? AND run = ? ORDER BY depth, n"
        size = 0
        for (data,) in self._db.execute(rows, key):
            check_length(size)
            size += len(data)
            yield marshal.loads(data)[:2]
