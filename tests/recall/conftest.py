import pytest

from tests.recall.rig import Rig


@pytest.fixture
def open_rig(tmp_path):
    """Each call stands for another process, on the same store and index folder."""
    rigs = []

    def open_rig(**options):
        rigs.append(Rig(tmp_path, **options))
        return rigs[-1]

    yield open_rig
    for rig in rigs:
        rig.close()
