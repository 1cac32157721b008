"""The file store: one SQLite database in a folder, shared by threads and processes."""

from pathlib import Path
from typing import Any

from pydantic import PrivateAttr

from llamamem.stores.base import Store
from llamamem.stores.sqlite_database import FileLists, SqliteDatabase


class FileStore(FileLists, Store):
    """Opens the store in the folder `path`, creating it if need be."""

    path: str = ".llamamem"
    timeout: float = 5
    _file: SqliteDatabase = PrivateAttr()

    def __init__(
        self, path: str | Path = ".llamamem", timeout: float = 5, prefix: str = "llamamem"
    ) -> None:
        folder = Path(path).expanduser().absolute()
        fields: dict[str, Any] = {"path": str(folder), "timeout": timeout, "prefix": prefix}
        Store.__init__(self, **fields)
        FileLists.__init__(self, folder, timeout)
