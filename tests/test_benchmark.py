"""The benchmark's llamamem side still runs, at a tiny size. No timing is checked."""

import pytest

from scripts.benchmark import users
from scripts.benchmark.bench import Bench
from scripts.benchmark.sections import measure

DIVISOR = 400
# The other sections need a database server, or start whole commands.
SECTIONS = ["window", "recall", "turn", "prefix", "growth-window", "growth-recall", "load-file"]
SECTIONS += ["turn-features", "encryption", "paging", "replay", "features", "idle", "flush"]
SECTIONS += ["vectors-giant"]


@pytest.mark.parametrize("section", SECTIONS)
def test_a_section_gives_whole_tables_and_finds_no_fault(section, tmp_path):
    tables = measure(section, tmp_path, DIVISOR, with_peers=False)
    assert tables
    for table in tables:
        assert table.faults == []
        assert {len(row) for row in table.rows} == {len(table.columns)}
        assert table.markdown().startswith(f"### {table.title}\n\n| {table.columns[0]} |")


def test_memory_is_sampled_as_users_are_served(tmp_path):
    with Bench(tmp_path, DIVISOR, with_peers=False) as bench:
        assert [row[0] for row in users.memory(bench, 3).rows] == [1, 2, 3]
