"""`llamamem mcp`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from llamamem.cli.common import ConfigOption, LoginUserOption, open_engine, user_or_login
from llamamem.errors import ConfigError


def mcp(
    user: LoginUserOption = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Allow only search.")] = False,
    config: ConfigOption = None,
) -> None:
    """Give an MCP client search, remember and forget for one user, over stdio."""
    with needing_server_extra():
        from llamamem.server.mcp_tools import MemoryHolder, create_mcp_server
    with open_engine(config) as engine:
        holder = MemoryHolder(engine, user_or_login(user), "mcp", read_only)
        create_mcp_server(lambda _: holder).run("stdio")


@contextmanager
def needing_server_extra() -> Iterator[None]:
    """Wrap the imports of the `server` extra's packages."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(f"{error.name} is missing: install the `server` extra") from None
