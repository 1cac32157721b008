"""The `llamamem` command: arguments and printing only. Commands import what they use, late."""

import atexit
import gc
import io
import logging
import sys

import typer
from dotenv import find_dotenv, load_dotenv

from llamamem.cli import (
    chat,
    doctor,
    encrypt,
    eval,
    explain,
    facts,
    mcp,
    privacy,
    replay_command,
    search,
    serve,
    show,
)
from llamamem.cli.common import errors, plain, warn, with_tenant_option
from llamamem.errors import ConfigError, LlamaMemError

app = typer.Typer(
    help="Memory for LlamaIndex agents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # They can show local variables, which hold secrets.
)
app.command()(with_tenant_option(chat.chat))
app.command()(with_tenant_option(replay_command.replay))
app.command()(with_tenant_option(search.search))
app.command()(with_tenant_option(show.show))
app.command()(with_tenant_option(explain.explain))
app.command()(with_tenant_option(facts.facts))
app.command()(with_tenant_option(privacy.export))
app.command()(with_tenant_option(privacy.forget))
app.command()(with_tenant_option(privacy.erase))
app.command()(with_tenant_option(privacy.audit))
app.command()(encrypt.keygen)
app.command()(encrypt.encrypt)
app.command()(serve.serve)
app.command()(with_tenant_option(mcp.mcp))
app.command("eval")(eval.evaluate)
app.command()(search.reindex)
app.command()(doctor.doctor)


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(record.getMessage())


def main() -> None:
    """Run the command, and turn our errors into one line and exit status 1."""
    # Searching the libraries' objects for garbage, on import and at exit, takes a third of a run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # It may be set to ASCII or a Windows code page.
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(level=logging.WARNING, handlers=[_Warnings()])
    try:
        _load_variables()
        app()
    except (LlamaMemError, OSError) as error:
        errors.print(plain(f"error: {error}"), style="red", soft_wrap=True)
        sys.exit(1)


def _load_variables() -> None:
    path = find_dotenv(usecwd=True)
    try:
        load_dotenv(path, encoding="utf-8-sig")
    except ValueError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
