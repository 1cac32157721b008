import pytest

from llamamem.testing.store_contract import StoreContract


class TestStore(StoreContract):
    @pytest.fixture(params=["simple", "file", "redis", "redis_cluster", "postgres", "pgbouncer"])
    def store(self, request, open_store):
        return open_store(request.param)
