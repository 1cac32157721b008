"""What a store must do: keep versioned lists of bytes, each belonging to one user.

A store knows nothing of messages, summaries or facts. Users and list names arrive as printable
ASCII, with no spaces or braces. They may be long, and a user may be the empty string.
"""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

FORMAT_VERSION = 2
# What version 1 stored is valid in version 2, so moving up only changes the stamp.
READABLE_VERSIONS = (1, FORMAT_VERSION)
# Each user's list of the lists that were written. A new epoch makes every cache look again.
JOURNAL_NAME = "journal"


class Version(NamedTuple):
    """Appends change only the length, so (epoch, position) names one item for ever."""

    epoch: int
    length: int


ABSENT = Version(0, 0)


class Head(NamedTuple):
    """What a listing tells of one list."""

    version: Version
    # Unix time of the last write, by the writer's clock.
    written: float


class Read(NamedTuple):
    """`items[start:stop]` of one list. A negative `start` counts from the end; `stop` cannot."""

    name: str
    start: int = 0
    stop: int | None = None


class Slice(NamedTuple):
    """The items that were read, and the version of their whole list."""

    version: Version
    items: list[bytes]


class Write(NamedTuple):
    """Cut a list down to `keep` items, if that is given, then append `items`.

    Creating a list or giving `keep` draws a new epoch. A list left empty ceases to exist, and so
    does a user with no lists. With neither `items` nor `keep`, the write only checks `expect`.
    That is a version, or an epoch alone where appends since the read make no difference.
    """

    name: str
    items: Sequence[bytes] = ()
    keep: int | None = None
    expect: Version | int | None = None
    # The time to note as the list's last write, in place of now. Retention counts from it.
    written: float | None = None

    def check(self, found: Version) -> None:
        """Raise `Conflict` unless the list is as expected."""
        if self.expect not in (None, found, found.epoch):
            raise Conflict


class Conflict(Exception):
    """A list was not at its expected version, so nothing was written."""


def new_epoch() -> int:
    """Random, so that an erased list's epoch never returns. Small enough for Lua's numbers."""
    return secrets.randbits(46) + 1


class Lists(ABC):
    """Safe to call from many threads and processes. Failures raise `StoreError`."""

    @abstractmethod
    def read(self, user: str, reads: Sequence[Read]) -> list[Slice]:
        """Read several lists as of one moment. A missing list is `ABSENT` and empty."""

    @abstractmethod
    def commit(self, user: str, writes: Sequence[Write]) -> list[Version]:
        """Apply all writes durably, or none, and return the new versions. Names are distinct."""

    @abstractmethod
    def lists(self, user: str) -> dict[str, Head]:
        """All of one user's lists."""

    @abstractmethod
    def users(self) -> list[str]:
        """Everyone who has a list."""

    def secret(self, user: str) -> bytes | None:
        """A key for what is kept of this user elsewhere. Only llamamem's encryption gives one."""
        return None

    def scrub(self) -> None:  # noqa: B027
        """Remove what is left of deleted items from the store's own files, where it can."""

    def close(self) -> None:  # noqa: B027
        """Release the connections that the store opened itself."""
