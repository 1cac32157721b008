"""The folder that holds one process's embedded index, and the clearing of dead processes' ones."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from filelock import lock_descriptor

from llamamem.runtime.forking import restart_after_fork

PREFIX = "llamamem-cache-"
LOCK = "lock"


class CacheFolder:
    """A new private folder, locked for as long as this process lives, however it ends."""

    def __init__(self, parent: Path) -> None:
        for missing in reversed([path for path in (parent, *parent.parents) if not path.exists()]):
            missing.mkdir(0o700, exist_ok=True)
        while True:  # Until it is locked, another process may take it for abandoned.
            self.path = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
            self._file = (self.path / LOCK).open("ab")
            if lock_descriptor(self._file.fileno(), blocking=False) and self.is_held():
                break
            self._file.close()
        restart_after_fork(self)

    def is_held(self) -> bool:
        """False once someone has deleted the folder."""
        with suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(self._file.fileno()), (self.path / LOCK).stat())
        return False

    def delete(self) -> None:
        """Remove the folder and all that is in it."""
        self._file.close()
        shutil.rmtree(self.path, ignore_errors=True)

    def after_fork(self) -> None:
        """Closing the child's copy leaves the parent's lock, and lets it end with the parent."""
        self._file.close()


def clear_abandoned(parent: Path, is_shared: bool) -> None:
    """Delete the index folders in `parent` that no live process holds.

    Version 1 had them as `slot-0` and so on, but never in a folder that `is_shared` with others.
    """
    patterns = [f"{PREFIX}*"] if is_shared else [f"{PREFIX}*", "slot-[0-9]*"]
    for lock in [lock for pattern in patterns for lock in parent.glob(f"{pattern}/{LOCK}")]:
        if lock.is_file() and not lock.parent.is_symlink():
            with suppress(OSError), lock.open("rb") as file:
                if lock_descriptor(file.fileno(), blocking=False):
                    # The lock goes last, so that a clearing that is cut short is done again.
                    for path in set(lock.parent.iterdir()) - {lock}:
                        shutil.rmtree(path) if path.is_dir() else path.unlink()
                    shutil.rmtree(lock.parent)
