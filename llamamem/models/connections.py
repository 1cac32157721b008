"""The HTTP connections of OpenAI's and Anthropic's async clients. They all live on `HOME`.

A connection works only on the loop that opened it. A caller's model may also be used on the
caller's own loops, so our calls go through a copy of its client that has connections of its own.
"""

import atexit
import os
import sys
import threading
from functools import cache
from typing import Any

from llamamem.runtime.loops import HOME

KEEP_ALIVE_SECONDS = 15
_A_YEAR = 365 * 86400
_creating = threading.Lock()


def shared_http_client(library: str) -> Any:
    """This process's HTTP client for `openai` or `anthropic`, which is imported already."""
    with _creating:
        return _http_client(library, os.getpid())


def on_shared_connections(client: Any, library: str) -> Any:
    """A copy of an API client. It is returned as it is if the caller chose its HTTP client, or if
    its URL holds a password, which aiohttp refuses beside the client's own header.
    """
    if type(client._client).__name__ != "AsyncHttpxClientWrapper" or client.base_url.userinfo:
        return client
    return client.copy(http_client=shared_http_client(library), timeout=timeout_of(client.timeout))


def timeout_of(seconds: Any) -> Any:
    """A time-out that does not count the wait for a free connection."""
    import httpx2

    return httpx2.Timeout(seconds, pool=None) if isinstance(seconds, int | float) else seconds


@cache
def _http_client(library: str, process_id: int) -> Any:
    import httpx2

    # Half of the files that the process may open. Calls past that wait their turn.
    most = os.sysconf("SC_OPEN_MAX") // 2 if hasattr(os, "sysconf") else 1000
    limits = httpx2.Limits(max_connections=most, keepalive_expiry=KEEP_ALIVE_SECONDS)
    # A redirect would send the text on to a server that nobody configured.
    client = sys.modules[library].DefaultAioHttpClient(limits=limits, follow_redirects=False)
    # The loop holds the client, so that a forked child never closes its parent's sockets.
    HOME.loop.call_soon_threadsafe(HOME.loop.call_later, _A_YEAR, id, client)
    atexit.register(lambda: os.getpid() == process_id and HOME.wait_for(client.aclose()))
    return client
