"""From a URL to a Redis client: one server, Sentinel or Cluster, with or without TLS."""

# mypy: allow-untyped-calls, no-warn-return-any
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

from redis import ConnectionPool, Redis, RedisCluster, RedisError, Sentinel
from redis.backoff import NoBackoff
from redis.cluster import ClusterNode
from redis.connection import parse_url
from redis.retry import Retry

from llamamem.errors import ConfigError
from llamamem.stores.failures import check_url

Client = Redis | RedisCluster
# Makes a client, and leaves what must be closed on the stack.
ClientOpener = Callable[[ExitStack], Client]
ClientOptions = dict[str, Any]
Hosts = list[tuple[str, int]]

# Each thread holds at most one. redis-py's default fails calls from the 101st thread.
MAX_CONNECTIONS = 10_000


def parse(url: str, timeout: float) -> tuple[str, ClientOpener]:
    """The server's address without secrets, and how to connect to it."""
    check_url(url)
    with suppress(ValueError, TypeError, RedisError):  # The message may quote the password.
        return _parse(url.strip(), timeout)
    raise ConfigError(
        "the store's URL is not like redis://user:password@host:6379/0, or has an unknown option. "
        "The schemes are "
        "redis, rediss, redis+sentinel, rediss+sentinel, redis+cluster, rediss+cluster and unix"
    )


def _parse(url: str, timeout: float) -> tuple[str, ClientOpener]:
    parts = urlsplit(url)
    scheme, _, mode = parts.scheme.partition("+")
    login, _, servers = parts.netloc.rpartition("@")
    address, path = f"{parts.scheme}://{servers}{parts.path}", parts.path.removeprefix("/")
    query = dict(parse_qsl(parts.query, keep_blank_values=True))
    if mode == "sentinel":
        service, _, path = path.partition("/")
        own = [key for key in ("username", "password") if f"sentinel_{key}" in query]
        sentinel_login = {key: query.pop(f"sentinel_{key}") or None for key in own}
    options = _options(f"{scheme}://{login}@/{path}?{urlencode(query)}", timeout)
    if parts.scheme == "unix":
        return address, partial(_open_server, options)
    if not re.fullmatch(r"\d*/?", path):
        raise ValueError("the database is a number")

    hosts = [_host(server, 26379 if mode == "sentinel" else 6379) for server in servers.split(",")]
    options["socket_keepalive"] = True
    if not mode:
        [(options["host"], options["port"])] = hosts
        return address, partial(_open_server, options)
    options.pop("connection_class", None)
    options["ssl"] = scheme == "rediss"
    if mode == "cluster" and not options.pop("db", 0):
        return address, partial(_open_cluster, hosts, options)
    if mode == "sentinel":
        for_sentinels = {**options, "db": 0, **sentinel_login}
        service = service or "mymaster"
        return address, partial(_open_sentinel, hosts, service, for_sentinels, options)
    raise ValueError("unknown scheme")


def _options(url: str, timeout: float) -> ClientOptions:
    options: ClientOptions = {
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "max_connections": MAX_CONNECTIONS,
        "retry": Retry(NoBackoff(), 0),
        "protocol": 2,
    }
    if url.startswith("rediss:"):
        options |= {"ssl_cert_reqs": "required", "ssl_check_hostname": True}
    options |= parse_url(url)
    ConnectionPool(**options).make_connection()  # Refuses unknown options, and does not connect.
    return options


def _host(server: str, default_port: int) -> tuple[str, int]:
    parts = urlsplit(f"//{server}")
    if not parts.hostname:
        raise ValueError("no host")
    return parts.hostname, parts.port or default_port


def _open_server(options: ClientOptions, opened: ExitStack) -> Client:
    return opened.enter_context(Redis.from_pool(ConnectionPool(**options)))


def _open_cluster(hosts: Hosts, options: ClientOptions, opened: ExitStack) -> Client:
    nodes = [ClusterNode(host, port) for host, port in hosts]
    # Without these, one dead node would stop every user, or the URL's other nodes be forgotten.
    cluster = RedisCluster(
        startup_nodes=nodes, require_full_coverage=False, dynamic_startup_nodes=False, **options
    )
    opened.enter_context(cluster)
    return cluster


def _open_sentinel(
    hosts: Hosts,
    service: str,
    for_sentinels: ClientOptions,
    options: ClientOptions,
    opened: ExitStack,
) -> Client:
    sentinel = Sentinel(hosts, sentinel_kwargs=for_sentinels, **options)
    for client in sentinel.sentinels:
        opened.enter_context(client)
    return opened.enter_context(sentinel.master_for(service))
