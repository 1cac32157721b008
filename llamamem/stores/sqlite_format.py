"""The file store's tables, and how a file is created, recognised and opened.

When SQLite rebalances a table it leaves stale copies of rows behind, even with `secure_delete`,
and only a VACUUM of everybody's data removes them. So all text and ids live in `cells`, which is
never rebalanced: a row is added at the end or overwritten at the same size, and never deleted.
Removing an item zeroes its cell and lists it in `spare`, for a later item of about that size.
"""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from llamamem.stores.contract import FORMAT_VERSION, READABLE_VERSIONS
from llamamem.stores.failures import format_error, refusal
from llamamem.stores.sql import Statements

APPLICATION_ID = int.from_bytes(b"LMEM")
# SQLite's own wait backs off until it starves, so it stays short and the caller tries again.
BUSY_SECONDS = 0.02

_NEW_CELL = "(SELECT cell FROM slots WHERE list = NEW.list AND position = NEW.position)"
_SCHEMA = (
    """CREATE TABLE lists (key TEXT PRIMARY KEY, id INT, epoch INT, length INT, written REAL)
       WITHOUT ROWID""",
    """CREATE TABLE slots (list INT, position INT, size INT, cell INT, PRIMARY KEY (list, position))
       WITHOUT ROWID""",
    "CREATE TABLE cells (id INTEGER PRIMARY KEY, bytes BLOB)",
    "CREATE TABLE spare (cell INTEGER PRIMARY KEY, size INT)",
    "CREATE INDEX spare_by_size ON spare (size)",
    """CREATE VIEW items AS SELECT list, position,
           (SELECT ifnull(substr(bytes, 1, size), x'') FROM cells WHERE id = cell) AS data
       FROM slots""",
    f"""CREATE TRIGGER add_item INSTEAD OF INSERT ON items BEGIN
           INSERT INTO slots VALUES (NEW.list, NEW.position, length(NEW.data), coalesce(
               (SELECT cell FROM spare
                WHERE size BETWEEN length(NEW.data) AND length(NEW.data) * 3 / 2 ORDER BY size),
               (SELECT max(id) + 1 FROM cells), 1));
           INSERT INTO cells VALUES ({_NEW_CELL}, NEW.data) ON CONFLICT (id) DO UPDATE
           SET bytes = CAST(NEW.data || zeroblob(length(bytes) - length(NEW.data)) AS BLOB);
           DELETE FROM spare WHERE cell = {_NEW_CELL};
       END""",
    """CREATE TRIGGER remove_item INSTEAD OF DELETE ON items BEGIN
           DELETE FROM slots WHERE list = OLD.list AND position = OLD.position;
       END""",
    """CREATE TRIGGER wipe_cell AFTER DELETE ON slots BEGIN
           UPDATE cells SET bytes = zeroblob(length(bytes)) WHERE id = OLD.cell;
           INSERT INTO spare SELECT id, length(bytes) FROM cells WHERE id = OLD.cell;
       END""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_SETTINGS = """
    PRAGMA journal_mode = WAL;
    PRAGMA journal_size_limit = 16000000;
    PRAGMA wal_autocheckpoint = 200; -- Syncing a log that is reused beats syncing one that grows.
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON;
    PRAGMA secure_delete = ON;
    PRAGMA temp_store = MEMORY;
    SELECT 1 FROM lists LIMIT 1;  -- Opens the log.
"""
SQL = Statements(
    "lists",
    "items",
    """(SELECT key AS n, json_extract(value, '$.list_key') AS list_key,
            json_extract(value, '$.start') AS start, json_extract(value, '$.stop') AS stop
        FROM json_each(?))""",
    " LEFT JOIN {table} ON {condition}",
)


def create_file(file: Path) -> None:
    """Make the folder and an empty file, for the owner alone. SQLite's side files inherit that."""
    folder = file.parent
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if not any(folder.iterdir()):  # A folder that holds other things is not ours to lock.
        with suppress(PermissionError):  # Nor is a mounted volume with another owner.
            folder.chmod(0o700)
    # Never open an existing file: closing it would drop this process's SQLite locks.
    with suppress(FileExistsError):
        file.touch(0o600, exist_ok=False)


def locate(file: Path) -> str:
    """The store's name in error messages."""
    return f"the file store at {file.parent}"


def connect(file: Path) -> sqlite3.Connection:
    """Open the database, after making its tables or checking that they are ours."""
    log = file.with_name(f"{file.name}-wal")
    has_log = log.exists()
    if file.stat().st_size == 0:
        if has_log:
            raise refusal(locate(file), "is damaged: its database is empty, but has a log")
        _create_tables(file)
    # On closing, a writer would merge a log into a file that we refuse; a reader would leave one.
    with closing(_open(file, "ro" if has_log else "rw")) as probe:
        version = _checked_version(probe, locate(file))
    connection = _open(file, "rw")
    try:
        connection.executescript(_SETTINGS)
        if version != FORMAT_VERSION:  # So that older releases keep out from now on.
            connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    except BaseException:
        connection.close()
        raise
    return connection


def _open(file: Path, mode: str) -> sqlite3.Connection:
    address = f"{file.as_uri()}?mode={mode}"
    return sqlite3.connect(
        address, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True
    )


def _create_tables(file: Path) -> None:
    with closing(_open(file, "rw")) as connection:
        connection.execute("PRAGMA page_size = 2048")  # Each commit syncs about five pages.
        connection.execute("BEGIN IMMEDIATE")
        if file.stat().st_size == 0:  # Or else another process was first.
            for statement in _SCHEMA:
                connection.execute(statement)
            connection.commit()


def _checked_version(connection: sqlite3.Connection, location: str) -> int:
    [(application, version)] = connection.execute(
        "SELECT * FROM pragma_application_id, pragma_user_version"
    )
    if application != APPLICATION_ID:
        raise refusal(location, "is damaged, or is another program's database")
    if version not in READABLE_VERSIONS:
        raise format_error(location, version)
    return int(version)
