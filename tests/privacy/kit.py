"""Looks at a store as somebody with a copy of it would."""

from contextlib import suppress
from pathlib import Path

from llamamem.stores.contract import Read


def dump(store):
    """Every list, by owner and name."""
    return {
        (owner, name): store.read(owner, [Read(name)])[0].items
        for owner in store.users()
        for name in store.lists(owner)
    }


def raw(store):
    """All names and records."""
    lists = dump(store).items()
    return b"\n".join(b" ".join([*map(str.encode, names), *items]) for names, items in lists)


def folder_bytes(folder):
    """The start of each file: the index's are sparse, and huge."""
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    assert files
    return b"".join(str(path).encode() + _start(path) for path in files)


def _start(path):
    with suppress(FileNotFoundError), path.open("rb") as file:  # The index may be dropping it.
        return file.read(4_000_000)
    return b""


def said(engine, user_id, session_id="default"):
    return [message.text for message in engine.session(user_id, session_id).messages()]
