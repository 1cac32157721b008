"""The points in one slot's folder: an Edge shard, and a manifest that names it.

Each shard's folder has a new name, so replacing the manifest swaps shards in one step.
"""

import logging
import re
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from llamamem.errors import RecallError
from llamamem.recall.index.contract import Fingerprint, Point, Points, Query, Scored, StaleIndex
from llamamem.recall.index.edge import Edge

log = logging.getLogger("llamamem")

MANIFEST = "manifest.json"
IDLE_SECONDS = 2
MAX_UNSAVED_POINTS = 20_000
MIN_FREE_BYTES = 16_000_000
# Out of memory, file handles, disk or quota: no sign of damage, and no wipe would help.
_SHORTAGE = re.compile(r"(?:os error|Errno) (?:12|23|24|28|122)\b")


class Manifest(msgspec.Struct):
    shard: str
    fingerprint: Fingerprint


class Shard(Points):
    """The caller holds the slot's lock. A shard that turns out damaged deletes itself."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.RLock()
        # The live shard, then its copy while one is being made. Writes go to both.
        self._edges: list[Edge] = []
        self._unsaved, self._last_use = 0, 0.0
        self.fingerprint = Fingerprint("", [])

    @classmethod
    def load(cls, folder: Path) -> Shard:
        """What an earlier run left. It is not open if that was nothing, or was damaged."""
        shard = cls(folder)
        if (folder / MANIFEST).exists():
            with suppress(StaleIndex), shard._watching_for_damage():
                manifest = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=Manifest)
                paths = {path.name: path for path in folder.glob("shard-*")}
                shard.fingerprint = manifest.fingerprint
                shard._edges = [Edge(paths[manifest.shard])]
        shard._delete_unused()
        return shard

    @classmethod
    def create(cls, folder: Path, fingerprint: Fingerprint) -> Shard:
        shard = cls(folder)
        shard.fingerprint = fingerprint
        shard._check_space()
        with shard._watching_for_damage():
            shard._edges = [shard._new_edge()]
            shard._write_manifest(shard._edges[0])
        return shard

    @property
    def is_open(self) -> bool:
        return bool(self._edges)

    def has_files(self) -> bool:
        return any(edge.path.exists() for edge in self._edges[:1])

    def tenants(self) -> set[str]:
        with self._using() as edges:
            return edges[0].tenants()

    def ids(self, tenant: str, among: Collection[int] | None = None) -> set[int]:
        with self._using() as edges:
            return edges[0].ids(tenant, among)

    def add(self, tenant: str, points: Sequence[Point]) -> None:
        self._check_space()
        with self._using() as edges:
            self._unsaved += len(points)
            for edge in edges:
                edge.add(tenant, points)

    def remove(self, ids: Collection[int]) -> None:
        with self._using() as edges:
            self._unsaved += len(ids)
            for edge in edges:
                edge.remove(ids)

    def search(self, tenant: str, query: Query) -> tuple[Scored, Scored]:
        with self._using() as edges:
            return edges[0].search(tenant, query)

    def suspect(self, symptom: str) -> None:
        with self._using():
            raise ValueError(symptom)

    def save(self, *, only_if_idle: bool = False) -> None:
        is_busy = time.monotonic() < self._last_use + IDLE_SECONDS
        if not self._unsaved or (only_if_idle and is_busy and self._unsaved < MAX_UNSAVED_POINTS):
            return
        self._write_back()
        with self._using() as edges:
            edges[0].save()
            self._unsaved = 0

    def compact(self, should_stop: Callable[[], bool]) -> bool:
        """Move to a new shard, the only way to get removed vectors out of the files.

        One thread at a time may call this. Returns False if it stopped early.
        """
        self._check_space()
        with self._using() as edges:
            old, new = edges[0], self._new_edge()
            edges.append(new)
        try:
            start = None
            while not should_stop():
                self._check_space()
                with self._using():
                    start = old.copy_chunk(new, start)
                if start is None:
                    self._write_back()
                    with self._using() as edges:
                        new.save()
                        self._write_manifest(new)
                        edges.reverse()
                        self._unsaved = 0
                    return True
                time.sleep(0.001)  # Locks are not fair: let waiting searches in.
            return False
        finally:
            with self._lock:
                if self.is_open:
                    _close(self._edges.pop())
                    self._delete_unused()

    def discard(self) -> None:
        with self._lock:
            if self.is_open:
                self.close()
                self._delete_unused()

    def close(self) -> None:
        with self._lock:
            while self._edges:
                _close(self._edges.pop())
            self._unsaved = 0

    @contextmanager
    def _using(self) -> Iterator[list[Edge]]:
        with self._lock:
            if not self.is_open:
                raise StaleIndex(f"the index in {self._folder} was closed or replaced")
            self._last_use = time.monotonic()
            with self._watching_for_damage():
                yield self._edges

    @contextmanager
    def _watching_for_damage(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not _is_fault(error):
                raise
            if _SHORTAGE.search(str(error)):
                raise RecallError(f"the index in {self._folder} failed: {error}") from None
            log.warning("the index in %s is damaged, and will be rebuilt", self._folder)
            self.discard()
            raise StaleIndex(f"the index in {self._folder} is damaged: {error}") from None

    def _write_back(self) -> None:
        for edge in self._edges[:]:
            with suppress(OSError):  # Saving does the same, and reports what fails.
                edge.write_back()

    def _new_edge(self) -> Edge:
        return Edge(self._folder / f"shard-{secrets.token_hex(6)}", self.fingerprint.size)

    def _write_manifest(self, edge: Edge) -> None:
        draft = self._folder / f"{MANIFEST}.new"
        draft.write_bytes(msgspec.json.encode(Manifest(edge.path.name, self.fingerprint)))
        draft.replace(self._folder / MANIFEST)

    def _delete_unused(self) -> None:
        with reporting(self._folder):
            if not self.is_open:
                (self._folder / MANIFEST).unlink(missing_ok=True)
            for path in set(self._folder.glob("shard-*")) - {edge.path for edge in self._edges}:
                shutil.rmtree(path)

    def _check_space(self) -> None:
        """Edge writes through memory maps, where a full disk kills the process."""
        with reporting(self._folder):
            if shutil.disk_usage(self._folder).free < MIN_FREE_BYTES:
                raise OSError("its disk is almost full")


@contextmanager
def reporting(folder: Path | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RecallError(f"the index in {folder} failed: {error}") from None


def _is_fault(error: BaseException) -> bool:
    # A Rust panic is not an `Exception`, and its class cannot be imported.
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"


def _close(edge: Edge) -> None:
    try:
        edge.close()
    except BaseException as error:  # It could not save. The next load finds what is missing.
        if not _is_fault(error):
            raise
