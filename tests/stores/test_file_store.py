import os
import random
import resource
import shutil
import sqlite3
import stat
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from llamamem.errors import StoreError
from llamamem.repository.core import Repository
from llamamem.repository.lists import Change
from llamamem.stores.contract import Write
from llamamem.stores.sqlite import FileStore
from llamamem.stores.sqlite_database import FILE_NAME, READERS
from tests.helpers import raw_list
from tests.stores.rig import FORK, TEXT, append, children, fails, items, run_children


@pytest.fixture
def store(tmp_path):
    with closing(FileStore(tmp_path / "a folder?#%41")) as store:
        yield store


def database(store):
    return Path(store.path) / FILE_NAME


def connect(store):
    return closing(sqlite3.connect(database(store), isolation_level=None))


def all_bytes(store):
    """Read by another process: closing one of the files here would drop SQLite's locks."""
    return subprocess.check_output(["cat", *Path(store.path).iterdir()])


def test_only_the_owner_can_read_it(store):
    append(store)
    folder = Path(store.path)
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert [stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()] == [0o600] * 3


def test_a_folder_with_other_files_keeps_its_mode(tmp_path):
    (tmp_path / "notes.txt").touch()
    tmp_path.chmod(0o755)
    FileStore(tmp_path).close()
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o755


def test_a_path_that_is_a_file_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match=str(tmp_path / "file")):
        FileStore(tmp_path / "file")


def test_commits_are_synced(store):
    query = store._database().query
    assert query("SELECT * FROM pragma_journal_mode, pragma_synchronous", ()) == [("wal", 2)]


def test_short_lived_threads_share_a_few_connections(store):
    before = len(list(Path("/dev/fd").iterdir()))
    for _ in range(3):
        with ThreadPoolExecutor(100) as threads:
            list(threads.map(lambda _: (append(store), items(store)), range(100)))
    assert len(list(Path("/dev/fd").iterdir())) - before <= 2 * (READERS + 1)


def run_sql(statement):
    def spoil(file):
        with closing(sqlite3.connect(file, isolation_level=None)) as connection:
            connection.execute(statement)

    return spoil


def crash_of_a_newer_version(file):
    code = "import os, sqlite3, sys; c = sqlite3.connect(sys.argv[1]); "
    code += "c.execute('PRAGMA user_version = 3'); os._exit(0)"
    subprocess.run([sys.executable, "-c", code, file], check=True)


def foreign(file):
    file.unlink()
    run_sql("CREATE TABLE theirs (x)")(file)


@pytest.mark.parametrize(
    ("spoil", "says"),
    [
        (run_sql("PRAGMA user_version = 3"), "format version 3"),
        (crash_of_a_newer_version, "format version 3"),
        (foreign, "another program's"),
        (lambda file: file.write_bytes(b"not a database" * 500), "damaged"),
        (lambda file: file.write_bytes(b"x"), "damaged"),
        (lambda file: file.write_bytes(file.read_bytes()[:5000]), "damaged"),
    ],
)
def test_a_newer_foreign_or_damaged_file_is_refused_and_untouched(store, spoil, says):
    def snapshot():  # The -shm file is only an index of the log, which any reader rebuilds.
        files = Path(store.path).iterdir()
        return {file.name: file.name.endswith("-shm") or file.read_bytes() for file in files}

    append(store)
    store.close()
    spoil(database(store))
    before = snapshot()
    with fails(store, says):
        FileStore(store.path)
    with fails(store, says):
        append(store)
    assert snapshot() == before


def test_a_missing_item_is_an_error_and_no_gap(store):
    store.commit("u", [Write("a", [b"1", b"2", b"3"])])
    with connect(store) as connection:
        connection.execute("DELETE FROM items WHERE position = 1")
    with fails(store, "damaged"):
        items(store)


def test_nothing_is_acknowledged_into_a_deleted_file(store):
    append(store)
    shutil.rmtree(store.path)
    with fails(store):
        append(store)


def test_copying_the_folder_from_this_process_loses_no_later_commit(store, tmp_path):
    def read_in_another_process():
        code = "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); "
        code += "print(*c.execute('SELECT length FROM lists').fetchone()); c.close()"
        return int(subprocess.check_output([sys.executable, "-c", code, database(store)]))

    append(store)
    shutil.copytree(store.path, tmp_path / "backup")
    assert read_in_another_process() == 1
    append(store)
    assert read_in_another_process() == 2


def test_a_held_lock_fails_all_writers_and_no_reader(tmp_path):
    def write(_):
        with fails(store, "locked|no answer"):
            append(store)

    with closing(FileStore(tmp_path, timeout=0.2)) as store, connect(store) as other:
        other.execute("BEGIN IMMEDIATE")
        with ThreadPoolExecutor(20) as threads:
            list(threads.map(write, range(20)))
        assert items(store) == []
        other.rollback()
        assert append(store).length == 1


def test_a_full_disk_fails_the_commit_and_loses_nothing(store):
    def child():
        append(store)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
        try:
            with fails(store):
                append(store, TEXT * 50_000)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        append(store)

    run_children(child)
    assert items(store) == [TEXT] * 2


def test_a_read_only_store_fails_writes_until_it_is_writable():
    def child():
        if os.geteuid() == 0:  # Root ignores file modes.
            os.setuid(65534)
        with tempfile.TemporaryDirectory() as folder, closing(FileStore(folder)) as store:
            append(store)
            store.close()
            database(store).chmod(0o400)
            with fails(store, "readonly"):
                append(store)
            assert items(store) == [TEXT]
            for file in Path(folder).iterdir():
                file.chmod(0o600)
            assert append(store).length == 2

    run_children(child)


@pytest.mark.parametrize("seed", range(2))
def test_nothing_erased_remains_in_any_byte(store, seed):
    rng, repository, done = random.Random(seed), Repository(store), FORK.Event()
    users = [f"user-{n}-id" for n in range(40)]

    def bystander():
        while not done.wait(0.005):
            append(store, user="bystander")
            items(store, user="bystander")

    with children(bystander):
        for step in range(600):
            user = rng.choice(users)
            sizes = rng.choices([1, 3, 10, 30, 100, 700], [5, 5, 9, 9, 3, 1], k=rng.randint(1, 6))
            texts = [f"<{user.upper()}>".encode() * size for size in sizes]
            keep = rng.choice([None] * 9 + [2])
            repository.commit(
                user, Change(raw_list(f"messages:of-{user}-{rng.randrange(3)}"), texts, keep)
            )
            if step % 15 == 14:
                marks = [user.encode(), user.upper().encode()]
                assert all(map(all_bytes(store).__contains__, marks))
                repository.erase(user)
                store.scrub()
                assert not any(map(all_bytes(store).__contains__, marks))
        done.set()
    assert store._database().query("PRAGMA integrity_check", ()) == [("ok",)]


def test_scrub_says_when_a_reader_keeps_erased_text_alive(tmp_path):
    with closing(FileStore(tmp_path, timeout=0.2)) as store, connect(store) as other:
        append(store)
        other.executescript("BEGIN; SELECT * FROM lists")
        store.commit("u", [Write("a", keep=0)])
        with fails(store, "log"):
            store.scrub()
        other.rollback()
        store.scrub()
        assert TEXT not in all_bytes(store)


def test_erased_space_is_used_again(store):
    rng, sizes = random.Random(0), []
    for _ in range(12):
        store.commit("u", [Write("a", [bytes(rng.randrange(100, 3000)) for _ in range(300)], 0)])
        store.scrub()
        sizes.append(database(store).stat().st_size)
    assert sizes[-1] < 1.5 * sizes[0]
