"""`llamamem search` and `llamamem reindex`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from llamamem.cli.common import (
    ConfigOption,
    JsonOption,
    LoginUserOption,
    console,
    indented,
    one_line,
    open_engine,
    print_json,
    progress_bar,
    user_or_login,
    when,
)

if TYPE_CHECKING:
    from llamamem.records.prompt import Hit


def search(
    query: str,
    user: LoginUserOption = None,
    session: Annotated[str | None, typer.Option("--session", "-s", help="Only this one.")] = None,
    kind: Annotated[list[str] | None, typer.Option(help="message, tool, summary or fact.")] = None,
    since: Annotated[str | None, typer.Option(help="An ISO date or time.")] = None,
    until: Annotated[str | None, typer.Option(help="An ISO date or time.")] = None,
    limit: Annotated[int, typer.Option("--limit", "-n", min=1)] = 5,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Search one user's memory."""
    filters: dict[str, Any] = {"kind": kind or None, "since": since, "until": until}
    user_id = user_or_login(user)
    with open_engine(config) as engine:
        hits = engine.search(query, user_id, limit, session_id=session, **filters)
    if as_json:
        print_json(hits)
    elif hits:
        print_hits(hits)
    else:
        console.print(f"Nothing found for the user {one_line(user_id)}.")


def print_hits(hits: Sequence[Hit]) -> None:
    """Two lines each, which reads well at any width."""
    for hit in hits:
        source = hit.speaker if hit.kind == "message" else f"{hit.kind} {hit.speaker}".strip()
        details = [when(hit.timestamp), source, hit.session_id, f"score {hit.score:.2f}"]
        details += [f"{hit.tokens} tokens"] if hit.tokens else []
        console.print(one_line(" · ".join(filter(None, details))), style="dim")
        console.print(indented(one_line(hit.text, 1000)))


def reindex(config: ConfigOption = None, as_json: JsonOption = False) -> None:
    """Rebuild the vector index from the store."""
    with open_engine(config) as engine, progress_bar() as bar:
        task = bar.add_task("Indexing", total=None)
        count = engine.reindex(lambda done, total: bar.update(task, completed=done, total=total))
    if as_json:
        print_json({"passages": count})
    else:
        console.print(f"Indexed {count:,} passages.")
