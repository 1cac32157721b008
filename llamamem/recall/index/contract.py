"""What an index must do: keep one point for each distinct text of each user.

A point is two vectors and two hashes. What it stands for is known only to the chat store.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from llamamem.errors import RecallError
from llamamem.recall.index.markers import Marker, read_markers, write_marker
from llamamem.recall.keywords import Sparse

DENSE, KEYWORDS, TENANT = "dense", "keywords", "tenant"

# One model's vectors differ a little between processors, and between calls to a service.
SAME_MODEL_COSINE = 0.97

Scored = list[tuple[int, float]]


def tenant_of(user_id: str) -> str:
    return blake2b(user_id.encode(errors="surrogatepass"), digest_size=16).hexdigest()


def point_id(tenant: str, text: str) -> int:
    return int.from_bytes(blake2b((tenant + text).encode(), digest_size=8).digest())


class Fingerprint(msgspec.Struct, frozen=True):
    """What made an index's vectors."""

    name: str
    # The unit vector of a fixed text, which tells two models of one name apart.
    probe: list[float]

    @property
    def size(self) -> int:
        return len(self.probe)

    def matches(self, other: Fingerprint) -> bool:
        if (self.name, self.size) != (other.name, other.size):
            return False
        return self == other or bool(np.dot(self.probe, other.probe) >= SAME_MODEL_COSINE)


class Point(NamedTuple):
    id: int
    dense: list[float]
    keywords: Sparse


class Query(NamedTuple):
    dense: list[float]
    keywords: Sparse
    limit: int
    only: Collection[int] | None = None
    without: Collection[int] = ()


class StaleIndex(RecallError):
    """The index has lost points. Opening it again and refilling it mends that."""


class Points(ABC):
    """One embedding model's points. Safe to call from many threads. Raises `RecallError`."""

    @abstractmethod
    def ids(self, tenant: str, among: Collection[int] | None = None) -> set[int]:
        """The ids of the tenant's points."""

    @abstractmethod
    def add(self, tenant: str, points: Sequence[Point]) -> None:
        """Adding a point again changes nothing."""

    @abstractmethod
    def remove(self, ids: Collection[int]) -> None:
        """They are no longer found, but may stay on disk until a purge."""

    @abstractmethod
    def search(self, tenant: str, query: Query) -> tuple[Scored, Scored]:
        """The best points by cosine, and by BM25 with the tenant's own IDF."""

    @abstractmethod
    def discard(self) -> None:
        """Delete every point. The next `Index.open` starts afresh."""

    def suspect(self, symptom: str) -> None:  # noqa: B027
        """A search gave an odd result. Raise `StaleIndex` if nothing but damage explains it.

        On a server, approximate search and other processes' writes are innocent explanations.
        """


class Purge(NamedTuple):
    # Removes those points of the given tenants that the store no longer has.
    prune: Callable[[Points, set[str]], None]
    # Markers that fall due after this Unix time are left for later.
    due_by: float
    # Asked between steps. A purge that stops keeps its markers.
    should_stop: Callable[[], bool]


class Index(ABC):
    """Opens nothing until it is used. Removals wait in marker files, so a crash loses none."""

    @abstractmethod
    def open(self, fingerprint: Fingerprint) -> Points:
        """The same object on each call, until its points are lost."""

    @abstractmethod
    def marker_folders(self) -> list[Path]:
        """One for each copy of the points that is purged on its own."""

    @abstractmethod
    def purge(self, purge: Purge) -> None:
        """Carry out the marked removals, except in copies that another process owns."""

    @abstractmethod
    def close(self) -> None: ...

    def is_spare(self) -> bool:
        """Whether this is an extra copy, for only the users that this process serves."""
        return False

    def private_tenants(self) -> set[str]:
        """The tenants in a copy that an erasure on another machine would not have reached."""
        return set()

    def needs_watching(self) -> bool:
        """Whether `purge` and `save` may find work without this process having asked for it."""
        return bool(self.markers())

    def save(self, *, only_if_idle: bool = False) -> None:  # noqa: B027
        """Make added points outlast a crash. Losing them only costs embedding them again."""

    def mark(self, tenant: str, delay: float = 0) -> None:
        for folder in self.marker_folders():
            write_marker(folder, tenant, delay)

    def markers(self) -> list[Marker]:
        return [marker for folder in self.marker_folders() for marker in read_markers(folder)]
