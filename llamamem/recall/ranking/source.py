"""What ranking is given of each memory that a question may draw on."""

from collections.abc import Callable
from typing import NamedTuple

from llamamem.recall.table import Mask, PassageTable, Scores

# How long each of a search's two top lists should be.
SEARCH_DEPTH = 150

# Takes a text and the rows to search, or None for all current ones. Gives cosines and BM25 scores
# by row, NaN where a row is not in that top list.
Search = Callable[[str, Mask | None], tuple[Scores, Scores]]


class Source(NamedTuple):
    """One owner's passages, and the way to search them."""

    table: PassageTable
    # None if only facts are to be recalled.
    search: Search | None
    # The name of the local embedding model that gives the cosines, if it is one.
    model: str | None = None
    # The user id of a shared memory. None for the user's own.
    owner: str | None = None
