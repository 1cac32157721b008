"""What an index does: search one user's texts by meaning and by keyword.

An index is a cache. It fills itself from a `History`, and holds no text and no user's id.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from llamamem.recall.embedding import Vectors
from llamamem.recall.history import History
from llamamem.recall.keywords import Sparse

DENSE, KEYWORDS, TENANT = "dense", "keywords", "tenant"

# First rows of the history, each with its score, best first.
type Scored = list[tuple[int, float]]


class IndexQuery(NamedTuple):
    """A search of one history. Rows are first rows."""

    # None to search by keyword alone.
    dense: Vectors | None
    keywords: Sparse
    limit: int
    only: Sequence[int] | None = None
    without: Sequence[int] = ()


class IndexMatches(NamedTuple):
    """The best texts by cosine, and by BM25 with the user's own IDF."""

    dense: Scored
    keywords: Scored
    # Why some texts could not be searched.
    warning: str | None = None


class Index(ABC):
    """Opens nothing until it is used. It is safe for threads, and raises `RecallError`."""

    # Why the last attempt to clear out removed text failed, if it did.
    purge_error: str | None = None

    @abstractmethod
    def search(self, history: History, query: IndexQuery) -> IndexMatches:
        """Take in what is new in the history, then search it. Hold the history's lock."""

    def fill(self, history: History) -> None:  # noqa: B027
        """Take in the history ahead of any search, where that pays. Do not hold its lock."""

    def before_removal(self, owner: str) -> None:  # noqa: B027
        """The owner is about to lose text, and the process may die right after that."""

    @abstractmethod
    def after_removal(self, owner: str) -> None:
        """The owner has lost text: purge it soon. This does no I/O."""

    @property
    @abstractmethod
    def purge_pending(self) -> bool:
        """Whether text that this process removed may still have points."""

    @abstractmethod
    def purge(self) -> None:
        """Delete the points of the text that this process removed, now."""

    @abstractmethod
    def clear(self) -> None:
        """Delete all points."""

    @abstractmethod
    def close(self) -> None:
        """Release everything, promptly."""
