"""`llamamem facts`."""

from typing import TYPE_CHECKING, Annotated

import typer

from llamamem.cli.common import (
    ConfigOption,
    JsonOption,
    LoginUserOption,
    actor_or_login,
    console,
    errors,
    indented,
    one_line,
    open_engine,
    print_json,
    user_or_login,
    when,
)
from llamamem.errors import InputError

if TYPE_CHECKING:
    from llamamem import Engine
    from llamamem.records.derived import Fact


def facts(
    user: LoginUserOption = None,
    history: Annotated[bool, typer.Option("--history", help="Superseded facts too.")] = False,
    add: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Add a fact, or bring a superseded one back.")
    ] = None,
    topic: Annotated[
        str | None, typer.Option(help="With --add: replace the fact on this topic.")
    ] = None,
    standing: Annotated[
        bool, typer.Option("--standing", help="With --add: put it in every prompt.")
    ] = False,
    remove: Annotated[
        str | None, typer.Option(metavar="ID", help="Remove a fact and its history for good.")
    ] = None,
    flush: Annotated[
        bool, typer.Option("--flush", help="First finish all pending work, and retry what failed.")
    ] = False,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the facts known about a user, or add or remove one."""
    if add is None and (topic is not None or standing):
        raise InputError("--topic and --standing need --add")
    if add is not None and remove is not None:
        raise InputError("give --add or --remove, not both")
    user_id = user_or_login(user)
    with open_engine(config) as engine:
        if flush:
            engine.flush(retry_failed=True)
        if add is not None:
            engine.add_fact(user_id, add, topic, standing, actor=actor_or_login())
        if remove is not None:
            engine.remove_fact(user_id, remove, actor=actor_or_login())
        found = engine.facts(user_id, history)
        _warn_if_incomplete(engine, user_id)
    if as_json:
        print_json([_with_every_field(fact) for fact in found])
        return
    for fact in found:
        _print_fact(fact)
    if not found:
        console.print(f"No facts about the user {one_line(user_id)}.")


def _warn_if_incomplete(engine: Engine, user_id: str) -> None:
    status = engine.status(user_id).facts
    if status.pending or status.failures:
        errors.print(
            f"Sessions not yet read for facts: {status.pending}."
            f" Batches given up: {len(status.failures)}. --flush does them now.",
            style="yellow",
        )


def _with_every_field(fact: Fact) -> dict[str, object]:
    """Stored records leave their defaults out, which a script should not have to know."""
    return {name: getattr(fact, name) for name in fact.__struct_fields__ if name != "gist"}


def _print_fact(fact: Fact) -> None:
    source = "added by hand" if fact.session_id is None else fact.session_id
    details = [fact.id, when(fact.timestamp), fact.topic, source]
    details += ["standing"] if fact.standing else []
    details += [f"superseded by {fact.superseded_by}"] if fact.superseded_by else []
    console.print(one_line(" · ".join(details)), style="dim")
    console.print(
        indented(one_line(fact.statement, 1000)), style="dim" if fact.superseded_by else None
    )
    if fact.message_id:
        console.print(indented(f"“{one_line(fact.quote)}”"), style="dim italic")
