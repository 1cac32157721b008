"""The embedded index. A shard takes one process at a time, so the folder has numbered slots.

Each process owns the first free slot. Slots outlive their owners, so a restart finds its points.
"""

import itertools
import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import lock_descriptor

from llamamem.errors import RecallError
from llamamem.recall.index.contract import Fingerprint, Index, Points, Purge, StaleIndex
from llamamem.recall.index.markers import delete_markers, due_markers, make_private_folder
from llamamem.recall.index.shard import Shard, reporting
from llamamem.runtime.forking import restart_after_fork

log = logging.getLogger("llamamem")


class Slot:
    """One folder, and the lock on it. The lock ends with the process, however that ends."""

    def __init__(self, folder: Path) -> None:
        make_private_folder(folder)
        self.folder = folder
        self._file = (folder / "lock").open("ab")
        self._identity = os.fstat(self._file.fileno())
        restart_after_fork(self)

    @classmethod
    def take(cls, folder: Path) -> Slot | None:
        slot = cls(folder)
        if lock_descriptor(slot._file.fileno(), blocking=False):
            return slot
        slot.release()
        return None

    def is_held(self) -> bool:
        """False once the folder was deleted, since another process can then lock a new one."""
        with suppress(FileNotFoundError):
            return os.path.samestat(self._identity, (self.folder / "lock").stat())
        return False

    def release(self) -> None:
        self._file.close()

    # Closing the child's copy leaves the parent's lock in place, and lets it end with the parent.
    after_fork = release


class EmbeddedIndex(Index):
    def __init__(self, folder: Path | None) -> None:
        """With no folder, a temporary one is made on first use and deleted on `close`."""
        self._lasting_folder = folder and folder.expanduser().absolute()
        self._closed = False
        self.after_fork()
        restart_after_fork(self)

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._folder = self._lasting_folder
        self._slot: Slot | None = None
        self._shard: Shard | None = None

    def open(self, fingerprint: Fingerprint) -> Points:
        slot, shard = self._slot, self._shard
        is_ready = slot and shard and slot.is_held() and shard.has_files()
        if is_ready and shard and fingerprint is shard.fingerprint:
            return shard
        with self._lock, reporting(self._folder):
            slot = self._own_slot()
            shard = self._own_shard(slot)
            if shard.is_open and not fingerprint.matches(shard.fingerprint):
                log.warning("the index has another model or version, and will be rebuilt")
                shard.discard()
            if not shard.is_open:
                shard = self._shard = Shard.create(slot.folder, fingerprint)
            shard.fingerprint = fingerprint
            return shard

    def is_spare(self) -> bool:
        with self._lock, reporting(self._folder):
            return self._own_slot().folder.name != "slot-0"

    def private_tenants(self) -> set[str]:
        with self._lock, reporting(self._folder), suppress(StaleIndex):
            if self.marker_folders():
                return self._own_shard(self._own_slot()).tenants()
        return set()

    def needs_watching(self) -> bool:
        return self._slot is not None or super().needs_watching()

    def marker_folders(self) -> list[Path]:
        with reporting(self._folder):
            return sorted(self._folder.glob("slot-*")) if self._folder else []

    def purge(self, purge: Purge) -> None:
        for folder in self.marker_folders():
            if not (markers := due_markers(folder, purge.due_by)) or purge.should_stop():
                continue
            with reporting(self._folder), self._borrow(folder) as shard:
                if shard and _purge_shard(shard, {marker.tenant for marker in markers}, purge):
                    delete_markers(markers)

    def save(self, *, only_if_idle: bool = False) -> None:
        if shard := self._shard:
            with suppress(StaleIndex):
                shard.save(only_if_idle=only_if_idle)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._leave()
            if self._folder and not self._lasting_folder:
                shutil.rmtree(self._folder, ignore_errors=True)

    def _own_slot(self) -> Slot:
        if self._closed:
            raise RecallError("the index is closed")
        if not (self._slot and self._slot.is_held()):
            self._leave()
            folder = self._folder = self._folder or Path(tempfile.mkdtemp(prefix="llamamem-"))
            slots = (Slot.take(folder / f"slot-{number}") for number in itertools.count())
            self._slot = next(filter(None, slots))
        return self._slot

    def _own_shard(self, slot: Slot) -> Shard:
        if not (self._shard and self._shard.has_files()):
            if self._shard:
                self._shard.close()
            self._shard = Shard.load(slot.folder)
        return self._shard

    @contextmanager
    def _borrow(self, folder: Path) -> Iterator[Shard | None]:
        """The shard in `folder`, unless another process owns it."""
        with self._lock:
            # Its own slot comes first, or this process could lock itself out of the best one.
            own = self._own_slot()
            shard = self._own_shard(own) if own.folder == folder else None
        if shard or not (slot := Slot.take(folder)):
            yield shard
            return
        try:
            shard = Shard.load(folder)
            yield shard
        finally:
            if shard:
                shard.close()
            slot.release()

    def _leave(self) -> None:
        if self._shard:
            self._shard.close()
        if self._slot:
            self._slot.release()
        self._slot = self._shard = None


def _purge_shard(shard: Shard, tenants: set[str], purge: Purge) -> bool:
    try:
        purge.prune(shard, tenants)
        return shard.compact(purge.should_stop)
    except StaleIndex:  # There is no shard, or it was damaged and has deleted itself.
        return not purge.should_stop()
