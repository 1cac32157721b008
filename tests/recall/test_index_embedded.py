"""The embedded index among several processes, and when its files are damaged."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from llamamem.errors import RecallError

NOTES = [f"note {n} about the kettle" for n in range(5)]
PRELUDE = """
import os, pathlib, sys
from tests.recall import rig
folder = pathlib.Path(sys.argv[1])
"""


def run_script(script, folder, **options):
    command = [sys.executable, "-c", PRELUDE + script, str(folder)]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, **options)


def slots(rig):
    return sorted(path.name for path in rig.folder.iterdir())


def test_a_second_process_takes_a_spare_slot_for_the_users_it_serves(open_rig):
    app, cli = open_rig(), open_rig()
    app.say("ann", "s", "red kettle")
    app.say("bob", "s", "blue kettle")
    app.recall.flush()
    cli.say("ann", "t", "green kettle")
    assert set(cli.find("ann", "kettle")) == {"red kettle", "green kettle"}
    assert set(app.find("ann", "kettle")) == {"red kettle", "green kettle"}
    cli.recall.flush()
    assert "blue kettle" not in cli.model.texts
    cli.close()
    again = open_rig()
    assert len(again.find("ann", "kettle")) == 2
    assert "red kettle" not in again.model.texts
    assert slots(app) == ["slot-0", "slot-1"]


FORK = """
parent = rig.Rig(folder)
parent.say("ann", "s", "red kettle")
parent.find("ann", "kettle")
if (child := os.fork()) == 0:
    parent.say("ann", "s", "blue kettle")
    assert len(parent.find("ann", "kettle")) == 2
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
assert len(parent.find("ann", "kettle")) == 2

if os.fork() == 0:
    print("the child outlives its parent", flush=True)
    sys.stdin.read()
    os._exit(0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_its_own_slot_and_keeps_no_lock_alive(open_rig, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with run_script(FORK, tmp_path, **pipes) as process:
        assert process.stdout.readline()
        assert process.wait(120) == 0
        rig = open_rig()
        assert len(rig.find("ann", "kettle")) == 2
        assert not rig.recall._index.is_spare()
        assert "blue kettle" not in rig.model.texts
        assert slots(rig) == ["slot-0", "slot-1"]


WRITE_FOR_EVER = """
it = rig.Rig(folder)
for n in range(10**9):
    it.say("ann", "s", *[f"word{n}x{m} kettle" for m in range(10)])
    it.find("ann", "kettle")
    if n % 4 == 1:
        it.rewind("ann", "s", 1)
        it.recall.flush()
    print(n, flush=True)
"""


def test_after_kill_9_everything_is_found_and_saved_points_are_kept(open_rig, tmp_path):
    with run_script(WRITE_FOR_EVER, tmp_path, stdout=subprocess.PIPE) as process:
        assert "8\n" in process.stdout
        process.kill()
    rig = open_rig()
    for message in rig.logs.log("ann", "s").read().messages:
        assert message.text in rig.find("ann", message.text, 1)
    assert "word0x0 kettle" not in rig.model.texts


def scramble(path):
    with path.open("r+b") as file:
        file.write(b"\x7b\xfa" * 2048)


def truncate(path):
    path.write_bytes(b"")


@pytest.mark.parametrize(
    ("damage", "pattern"),
    [
        (truncate, "*"),
        (scramble, "*"),
        (Path.unlink, "manifest.json"),
        (Path.unlink, "segment.json"),
        (Path.unlink, "*.mappings"),
        (Path.unlink, "vectors/status.dat"),  # The points are listed, but none is found.
        (truncate, "vectors/status.dat"),  # Rust panics.
        (scramble, "chunk_0.mmap"),  # Nothing fails, but the scores are absurd.
    ],
)
def test_a_damaged_index_is_rebuilt(open_rig, damage, pattern):
    first = open_rig()
    first.say("ann", "s", *NOTES)
    first.recall.flush()
    first.close()
    files = [path for path in first.folder.rglob(pattern) if path.is_file()]
    assert files
    for path in files:
        damage(path)
    rig = open_rig()
    recalled = rig.ask("ann", "Which note is about the kettle?")
    assert recalled.hits
    assert recalled.warnings == ()
    assert set(NOTES) <= set(rig.model.texts)
    assert len(list(rig.folder.glob("*/shard-*"))) == 1


@pytest.mark.parametrize("pattern", [".", "slot-0/shard-*"])
def test_an_index_deleted_while_in_use_refills(open_rig, pattern):
    rig = open_rig()
    rig.say("ann", "s", *NOTES)
    rig.recall.flush()
    shutil.rmtree(rig.folder if pattern == "." else next(rig.folder.glob(pattern)))
    assert sorted(rig.find("ann", "kettle")) == NOTES
    rig.close()
    assert rig.files_hold_vector(NOTES[0])


def test_a_folder_that_cannot_be_made_is_named_and_erasure_goes_on(open_rig, tmp_path):
    (tmp_path / "index").write_text("a file")
    rig = open_rig()
    rig.say("ann", "s", *NOTES)
    assert str(rig.folder) in rig.ask("ann", "kettle").warnings[0]
    with pytest.raises(RecallError, match="the index in"):
        rig.recall.flush()
    rig.erase("ann")
    assert rig.repository.owners() == []


def test_a_full_disk_stops_indexing_but_keeps_the_index(open_rig, monkeypatch):
    rig = open_rig()
    rig.say("ann", "s", *NOTES)
    rig.recall.flush()
    rig.say("ann", "s", "one more kettle")
    with monkeypatch.context() as patch:
        patch.setattr("llamamem.recall.index.shard.MIN_FREE_BYTES", float("inf"))
        with pytest.raises(RecallError, match="disk is almost full"):
            rig.recall.flush()
    assert len(rig.find("ann", "kettle")) == 6
    assert rig.model.texts.count(NOTES[0]) == 1


def test_a_temporary_index_is_deleted_on_close(open_rig, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    rig = open_rig(index=None)
    rig.say("ann", "s", *NOTES)
    assert len(rig.find("ann", "kettle")) == 5
    assert list(tmp_path.glob("llamamem-*"))
    rig.close()
    assert not list(tmp_path.glob("llamamem-*"))
