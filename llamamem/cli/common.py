"""Options and output that the commands share."""

import getpass
import json
import pkgutil
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache, wraps
from inspect import Parameter, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.padding import Padding
from rich.table import Column, Table

from llamamem.errors import InputError

if TYPE_CHECKING:
    from rich.progress import Progress

    from llamamem import Engine
    from llamamem.catalogue import Catalogue
    from llamamem.config import ConfigSource

ConfigOption = Annotated[
    Path | None, typer.Option("--config", "-c", metavar="FILE", help="A YAML config.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
UserOption = Annotated[str, typer.Option("--user", "-u", help="The user's id.")]
LoginUserOption = Annotated[
    str | None, typer.Option("--user", "-u", help="The user's id. Default: your login name.")
]
TenantOption = Annotated[str | None, typer.Option("--tenant", help="Act within this tenant.")]
ActorOption = Annotated[
    str | None, typer.Option("--actor", help="Who the audit log names. Default: your login name.")
]
SessionOption = Annotated[str, typer.Option("--session", "-s", help="The session's id.")]

# Stored text passes through these, so they read nothing as markup.
console = Console(markup=False, emoji=False, highlight=False)
errors = Console(markup=False, emoji=False, highlight=False, stderr=True)

# Control codes, marks that reorder text, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


_tenant: ContextVar[str | None] = ContextVar("llamamem_tenant", default=None)


def with_tenant_option(command: Callable[..., None]) -> Callable[..., None]:
    """`command` with a `--tenant` option, which `open_engine` follows."""

    @wraps(command)
    def run(*, tenant: str | None, **arguments: Any) -> None:
        with _tenant.set(tenant):
            command(**arguments)

    option = Parameter("tenant", Parameter.KEYWORD_ONLY, default=None, annotation=TenantOption)
    own = signature(command)
    vars(run)["__signature__"] = own.replace(parameters=[*own.parameters.values(), option])
    run.__annotations__ = {**command.__annotations__, "tenant": TenantOption}
    return run


@contextmanager
def open_engine(config: ConfigSource, **objects: Any) -> Iterator[Engine]:
    """The engine of the config, or of the command's `--tenant` in it."""
    from llamamem import create_engine

    with create_engine(config, **objects) as engine:
        tenant = _tenant.get()
        yield engine if tenant is None else engine.tenant(tenant)


def open_for_reading(config: ConfigSource) -> AbstractContextManager[Catalogue]:
    """As `open_engine`, for a command that only lists or searches. It starts much sooner."""
    from llamamem.layers import open_catalogue

    return open_catalogue(config, _tenant.get())


def import_tools(name: str | None) -> list[Any]:
    """The tool or the list of tools at `module:name`, which may be in the working folder."""
    if name is None:
        return []
    sys.path.append(str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"--tools: cannot import {name}: {error}") from None
    return list(found) if isinstance(found, list | tuple) else [found]


def user_or_login(user: str | None) -> str:
    """The given user id, or else the login name."""
    try:
        return getpass.getuser() if user is None else user
    except KeyError, OSError:  # A container may run under a number that has no name.
        raise InputError("there is no login name here, so pass --user") from None


def actor_or_login(actor: str | None = None) -> str | None:
    """Who the audit log is to name."""
    try:
        return user_or_login(actor)
    except InputError:
        return None


def plain(text: str) -> str:
    """`text` with all that a terminal would act on spelt out."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


@lru_cache
def warn(text: str) -> None:
    """Each warning is printed once, though the log and a reply may both bring it."""
    errors.print(plain(f"warning: {text}"), style="yellow", soft_wrap=True)


def one_line(text: str, width: int = 300) -> str:
    """`text` made safe for a terminal, on one line of at most `width` characters."""
    line = plain(" ".join(text[: width * 2].split()))
    return line if len(line) <= width else f"{line[: width - 1]}…"


def indented(text: str) -> Padding:
    """Every line is set in, so that stored text cannot pass for a heading of ours."""
    return Padding(text, (0, 0, 0, 2), expand=False)


def when(time: datetime) -> str:
    """A time to the minute."""
    return f"{time:%Y-%m-%d %H:%M}"


def table(*headers: str) -> Table:
    """Cells fold in a narrow terminal; none is cut."""
    columns = [Column(header, overflow="fold") for header in headers]
    return Table(*columns, box=None, pad_edge=False, header_style="bold")


def print_json(data: object) -> None:
    """Print records and dataclasses as JSON."""
    print(json.dumps(data, indent=2, default=_as_json))


def _as_json(value: Any) -> object:
    import msgspec

    return msgspec.to_builtins(value, enc_hook=str)


def progress_bar() -> Progress:
    """On standard error, and only where that is a terminal."""
    from rich.progress import (
        BarColumn,
        MofNCompleteColumn,
        Progress,
        TextColumn,
        TimeRemainingColumn,
    )

    columns = [TextColumn("{task.description}", markup=False), BarColumn()]
    return Progress(
        *columns,
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=errors,
        transient=True,
        disable=not errors.is_terminal,
    )
