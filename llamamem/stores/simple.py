"""A store in this process's memory, for tests and throwaway runs."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic import PrivateAttr

from llamamem.stores.base import Store
from llamamem.stores.contract import ABSENT, Head, Read, Slice, Version, Write, new_epoch


@dataclass
class _List:
    epoch: int = ABSENT.epoch
    items: list[bytes] = field(default_factory=list)
    written: float = 0

    @property
    def version(self) -> Version:
        return Version(self.epoch, len(self.items))


class SimpleStore(Store):
    """Keeps its lists in a dict. It is also the shortest example of a store."""

    _lists: dict[str, dict[str, _List]] = PrivateAttr(default_factory=dict)
    _lock: threading.Lock = PrivateAttr(default_factory=threading.Lock)

    @property
    def location(self) -> str:
        """Where the data is, in words fit for an error message."""
        return f"the simple store {id(self):x}"

    def read(self, user: str, reads: Sequence[Read]) -> list[Slice]:
        """Read several lists as of one moment."""
        with self._lock:
            lists = self._lists.get(user, {})
            found = [(lists.get(read.name) or _List(), read) for read in reads]
            return [Slice(it.version, it.items[read.start : read.stop]) for it, read in found]

    def commit(self, user: str, writes: Sequence[Write]) -> list[Version]:
        """Apply all the writes or none, and return the new versions."""
        with self._lock:
            lists = self._lists.get(user, {})
            targets = [(lists.get(write.name) or _List(), write) for write in writes]
            for target, write in targets:
                write.check(target.version)
            for target, write in targets:
                _apply(write, target)
                if target.items:
                    lists[write.name] = target
                else:
                    lists.pop(write.name, None)
            if lists:
                self._lists[user] = lists
            else:
                self._lists.pop(user, None)
            return [target.version for target, _ in targets]

    def lists(self, user: str) -> dict[str, Head]:
        """The version and time of each of one user's lists."""
        with self._lock:
            lists = self._lists.get(user, {})
            return {name: Head(it.version, it.written) for name, it in lists.items()}

    def users(self) -> list[str]:
        """Everyone who has a list."""
        with self._lock:
            return list(self._lists)


def _apply(write: Write, target: _List) -> None:
    if write.keep is None and not write.items:
        return
    if write.keep is not None or not target.items:
        target.epoch = new_epoch()
        del target.items[write.keep :]
    target.items += write.items
    target.written = write.written or time.time()
    if not target.items:
        target.epoch = ABSENT.epoch
