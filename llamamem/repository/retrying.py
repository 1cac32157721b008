"""Optimistic commits: read, commit what follows from it, and start again on a conflict."""

import random
import time
from collections.abc import Callable

from llamamem.stores.contract import Conflict


def until_committed[T](attempt: Callable[[], T]) -> T:
    """Repeat a read-then-commit. Each conflict means that another writer succeeded."""
    pause = 0.0
    while True:
        try:
            return attempt()
        except Conflict:
            time.sleep(random.uniform(0, pause))
            pause = min(pause * 2 + 0.001, 0.05)
