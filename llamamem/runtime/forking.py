"""A forked child inherits connections and held locks, but no threads. Owners start afresh."""

import os
import weakref
from typing import Protocol


class ForkAware(Protocol):
    """Something that holds locks, threads or connections."""

    def after_fork(self) -> None:
        """Drop whatever the child cannot share with its parent."""


# By id, since pydantic models are not hashable.
_owners: weakref.WeakValueDictionary[int, ForkAware] = weakref.WeakValueDictionary()


def restart_after_fork(owner: ForkAware) -> None:
    """Call `owner.after_fork()` in each forked child, for as long as `owner` lives."""
    _owners[id(owner)] = owner


def _restart_owners() -> None:
    for owner in list(_owners.values()):
        owner.after_fork()


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_restart_owners)
