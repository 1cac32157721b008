"""`llamamem search` and `llamamem reindex`."""

import json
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
    open_for_reading,
    print_json,
    progress_bar,
    user_or_login,
    when,
)

if TYPE_CHECKING:
    from llamamem.records.prompt_record import Hit


def search(
    query: str,
    user: LoginUserOption = None,
    session: Annotated[str | None, typer.Option("--session", "-s", help="Only this one.")] = None,
    kind: Annotated[list[str] | None, typer.Option(help="message, tool, summary or fact.")] = None,
    since: Annotated[str | None, typer.Option(help="An ISO date or time.")] = None,
    until: Annotated[str | None, typer.Option(help="An ISO date or time.")] = None,
    limit: Annotated[int, typer.Option("--limit", "-n", min=1)] = 5,
    min_relevance: Annotated[float, typer.Option(min=0, max=1, help="From 0 to 1.")] = 0,
    where: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Message metadata; repeat it.")
    ] = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Search one user's memory."""
    filters: dict[str, Any] = {"kind": kind or None, "since": since, "until": until}
    filters |= {"min_relevance": min_relevance, "where": dict(map(_condition, where or ()))}
    user_id = user_or_login(user)
    with open_for_reading(config) as catalogue:
        hits = catalogue.search(query, user_id, limit, session_id=session, **filters)
    if as_json:
        print_json(hits)
    elif hits:
        print_hits(hits)
    else:
        console.print(f"Nothing found for the user {one_line(user_id)}.")


def _condition(text: str) -> tuple[str, Any]:
    """The value is read as JSON if it is that, so that 7 and true are not strings."""
    key, has_value, value = text.partition("=")
    if not has_value:
        raise typer.BadParameter("give it as KEY=VALUE", param_hint="--where")
    try:
        return key, json.loads(value)
    except ValueError:
        return key, value


def print_hits(hits: Sequence[Hit]) -> None:
    """Two lines each, which reads well at any width."""
    for hit in hits:
        source = hit.speaker if hit.kind == "message" else f"{hit.kind} {hit.speaker}".strip()
        details = [when(hit.timestamp), source, hit.session_id, f"relevance {hit.relevance:.2f}"]
        details += [hit.owner and f"shared by {hit.owner}", "outdated" if hit.outdated else None]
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
