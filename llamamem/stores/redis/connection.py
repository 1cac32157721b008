"""Commands to one Redis deployment. Each is sent once, and each failure is a `StoreError`."""

# mypy: allow-untyped-calls
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from redis import RedisCluster
from redis.client import NEVER_DECODE
from redis.exceptions import AskError, NoScriptError, RedisClusterException, RedisError
from redis.sentinel import MasterNotFoundError

from llamamem.errors import ConfigError
from llamamem.runtime.forking import restart_after_fork
from llamamem.stores.failures import failure
from llamamem.stores.redis.scripts import LuaScript
from llamamem.stores.redis.url import Client, ClientOpener, parse

SCAN_STEP = 1000


class RedisConnection:
    """The connections to one Redis server, Sentinel group or Cluster."""

    def __init__(self, url: str | None, client: Client | None, timeout: float) -> None:
        self._open: ClientOpener
        if url is not None and client is None:
            self.address, self._open = parse(url, timeout)
        elif url is None and client is not None:
            self.address, self._open = _address(client), lambda opened: client
        else:
            raise ConfigError("the Redis store needs either `url` or `redis_client`")
        self.location = f"the Redis store at {self.address}"
        self.after_fork()
        restart_after_fork(self)

    def after_fork(self) -> None:
        """Forget the parent's connections."""
        self._lock = threading.Lock()
        self._client: Client | None = None
        self._opened = ExitStack()

    def close(self) -> None:
        """Close the connections that were opened here."""
        with self._lock:
            self._client = None
            self._opened.close()

    def send(self, key: str | bytes, *command: object) -> Any:
        """Send a command to the server that holds `key`."""
        return self._guarded(lambda client: _send_once(client, key, command))

    def run(self, script: LuaScript, keys: list[str], *values: object) -> Any:
        """Run a script on the server that holds `keys`."""

        def evaluate(client: Client) -> Any:
            arguments = (len(keys), *keys, *values)
            try:
                return _send_once(client, keys[0], ("EVALSHA", script.sha, *arguments))
            except NoScriptError:
                return _send_once(client, keys[0], ("EVAL", script.text, *arguments))

        return self._guarded(evaluate)

    def scan(self, pattern: str, kind: str) -> list[bytes]:
        """The keys of one type, found in small steps so that the server goes on serving."""

        def scan_all(client: Client) -> list[bytes]:
            raw: dict[str, Any] = {NEVER_DECODE: True}
            return sorted(set(client.scan_iter(pattern, SCAN_STEP, kind, **raw)))

        return self._guarded(scan_all)

    def _guarded[T](self, work: Callable[[Client], T]) -> T:
        try:
            return work(self._client or self._connect())
        except (RedisError, RedisClusterException, OSError) as error:
            problem = failure(self.location, _reason(error))
        raise problem

    def _connect(self) -> Client:
        with ExitStack() as opened:
            client = self._open(opened)  # Outside the lock, since a cluster may keep us waiting.
            with self._lock:
                if self._client is None:
                    self._client, self._opened = client, opened.pop_all()
                return self._client


def _send_once(client: Client, key: str | bytes, command: tuple[object, ...]) -> Any:
    """A client's own retries would apply a commit twice when only its answer was lost."""
    if isinstance(client, RedisCluster):
        node = client.get_node_from_key(key)  # A command for a named node is not retried.
        return client.execute_command(*command, target_nodes=node, **{NEVER_DECODE: True})
    pool = client.connection_pool
    connection = pool.get_connection()  # The pool reconnects one that the server has closed.
    try:
        connection.send_command(*command)
        return connection.read_response(disable_decoding=True)
    finally:
        pool.release(connection)


def _address(client: Client) -> str:
    if isinstance(client, RedisCluster):
        return ",".join(node.name for node in client.get_nodes())
    options = client.connection_pool.connection_kwargs
    if "host" in options:
        return f"{options['host']}:{options.get('port', 6379)}"
    return str(options.get("path") or getattr(client.connection_pool, "service_name", "a client"))


def _reason(error: Exception) -> str:
    if isinstance(error, MasterNotFoundError):  # Its text shows the connections' settings.
        return "no sentinel named a master. Check the name, addresses, password and certificates"
    if isinstance(error, AskError):
        return "it is a cluster, so its URL starts with redis+cluster:// or rediss+cluster://"
    return str(error).partition(", with args")[0].partition(" script: ")[0]
