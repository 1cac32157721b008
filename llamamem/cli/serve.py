"""`llamamem serve`."""

import gc
import json
import os
import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from llamamem.cli.common import ConfigOption, import_tools, open_engine
from llamamem.cli.mcp import needing_server_extra
from llamamem.errors import ConfigError

if TYPE_CHECKING:
    from fastapi import FastAPI

# Carries the command's options to the worker processes.
OPTIONS_VARIABLE = "LLAMAMEM_SERVE_OPTIONS"
# uvicorn replaces a worker that is silent for this long, and its default is shorter than a start.
WORKER_PATIENCE_SECONDS = 60


def serve(
    host: Annotated[str, typer.Option(help="Use 0.0.0.0 to accept other machines.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    workers: Annotated[int, typer.Option(min=1, help="How many processes.")] = 1,
    tools: Annotated[
        str | None, typer.Option(metavar="MODULE:NAME", help="A tool or a list of tools for chat.")
    ] = None,
    config: ConfigOption = None,
) -> None:
    """Serve the HTTP API, MCP, and a page for support staff."""
    from llamamem.config import load_config
    from llamamem.server.bearer_tokens import TOKEN_VARIABLE, TokenTable

    settings = load_config(config)
    if workers > 1 and settings.store.type == "simple":
        raise ConfigError("each worker would have a `simple` store of its own; use another type")
    with needing_server_extra():
        import fastapi  # noqa: F401
        import mcp  # noqa: F401
        import uvicorn
    given_tools = import_tools(tools)
    if workers > 1:  # A mistake is reported once, and not by every worker again and again.
        with open_engine(settings, tools=given_tools):
            pass
    if not TokenTable(settings.server):
        os.environ[TOKEN_VARIABLE] = secrets.token_urlsafe(32)
        print(f"No {TOKEN_VARIABLE} is set. The token for this run: {os.environ[TOKEN_VARIABLE]}")
    os.environ[OPTIONS_VARIABLE] = json.dumps([config and str(config), tools])
    print(f"Staff page: http://{f'[{host}]' if ':' in host else host}:{port}/", flush=True)
    uvicorn.run(
        f"{__name__}:worker_app",
        factory=True,
        host=host,
        port=port,
        workers=workers,
        timeout_worker_healthcheck=WORKER_PATIENCE_SECONDS,
        ws="none",
        access_log=False,  # Paths hold users' ids, which a log would keep after an erasure.
    )


def worker_app() -> FastAPI:
    """The app of one worker process, with an engine of its own."""
    from llamamem import create_engine
    from llamamem.server import create_app

    config, tools = json.loads(os.environ[OPTIONS_VARIABLE])
    engine = create_engine(config and Path(config), tools=import_tools(tools))
    app = create_app(engine, closes_engine=True)
    gc.freeze()  # Full collections would walk all that was imported, and stall every request.
    return app
