import os
import secrets
import warnings

import pytest

from tests.recall.qdrant_stand_in import QdrantStandIn
from tests.recall.rig import Rig


@pytest.fixture
def qdrant():
    warnings.filterwarnings("ignore", "Api key is used")
    with QdrantStandIn() as server:
        yield server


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


@pytest.fixture(params=["embedded", "server"])
def back_end(request):
    """The settings of each index. LLAMAMEM_TEST_QDRANT_URL takes the stand-in's place."""
    if request.param == "embedded":
        yield {}
    elif url := os.environ.get("LLAMAMEM_TEST_QDRANT_URL"):
        from qdrant_client import QdrantClient

        api_key, stem = os.environ.get("LLAMAMEM_TEST_QDRANT_API_KEY"), secrets.token_hex(4)
        yield {"url": url, "api_key": api_key, "collection": f"test-{stem}"}
        client = QdrantClient(url, api_key=api_key)
        for collection in client.get_collections().collections:
            if collection.name.startswith(f"test-{stem}."):
                client.delete_collection(collection.name)
    else:
        yield request.getfixturevalue("qdrant").settings


@pytest.fixture
def start(back_end, open_rig):
    """`open_rig`, on each back end."""
    return lambda **options: open_rig(**back_end, **options)
