"""Engines on a store and an index of their own, which are deleted afterwards."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from llamamem.config import Config
from llamamem.engine import Engine
from llamamem.errors import InputError
from llamamem.evaluation.dataset import LabelledUser
from llamamem.factory import create_engine

# What is being done, how much of it is done, and of how much.
StageProgress = Callable[[str, int, int], None]
# Stored sessions are numbered, so this one is always new.
NEW_SESSION = "question"


class StoredUser(NamedTuple):
    """A labelled user, and the id that they have in the scratch store."""

    id: str
    set_name: str
    conversation: LabelledUser


class Scratch(NamedTuple):
    """A scratch store that holds the labelled users."""

    users: list[StoredUser]
    # Opens an engine with that recall budget. Open one at a time.
    engine: Callable[[int], Engine]


@contextmanager
def scratch(
    sets: Mapping[str, list[LabelledUser]], config: Config, progress: StageProgress, **objects: Any
) -> Iterator[Scratch]:
    """Store and index `sets`. Of `config`, nothing that says where data is kept is used."""
    named = [(name, conversation) for name in sets for conversation in sets[name]]
    users = [StoredUser(str(number), *pair) for number, pair in enumerate(named)]
    with TemporaryDirectory(prefix="llamamem-eval-") as folder:

        def open_engine(budget: int) -> Engine:
            changed = config.with_changes(
                store={"type": "file", "path": Path(folder), "url": None, "ttl": None},
                recall={"enabled": True, "token_limit": budget, "path": None, "url": None},
                summaries={"enabled": False},
                facts={"enabled": False},
            )
            return create_engine(changed, **objects)

        with open_engine(config.recall.token_limit) as engine:
            for user in users:
                _store(engine, user)
            engine.recall.flush(lambda done, total: progress("Indexing", done, total))
        yield Scratch(users, open_engine)


def _store(engine: Engine, user: StoredUser) -> None:
    for number, session in enumerate(user.conversation.sessions):
        try:
            engine.add([said.as_message() for said in session.messages], user.id, f"{number:06}")
        except InputError as error:
            place = f"{user.set_name}, user {user.conversation.user_id}, {session.session_id}"
            raise InputError(f"{place}: {error}") from None
