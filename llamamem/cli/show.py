"""`llamamem show`."""

import json
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from llamamem.cli.common import (
    ConfigOption,
    JsonOption,
    console,
    indented,
    one_line,
    open_for_reading,
    plain,
    print_json,
    table,
    user_or_login,
    when,
)
from llamamem.errors import InputError

if TYPE_CHECKING:
    from llamamem.catalogue import Catalogue
    from llamamem.records.message import Message

_ROLE_STYLES = {"user": "bold cyan", "assistant": "bold green", "tool": "yellow", "system": "dim"}


def show(
    user: Annotated[str | None, typer.Option("--user", "-u", help="List their sessions.")] = None,
    session: Annotated[str | None, typer.Option("--session", "-s", help="Print it.")] = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """List users, list a user's sessions, or print a session.

    A list is followed by its only session, or else by the one that `chat` would go on with.
    """
    with open_for_reading(config) as catalogue:
        if session is not None:
            user_id = user_or_login(user)
            if session not in [info.session_id for info in catalogue.sessions(user_id)]:
                raise InputError(f"the user {user_id!r} has no session {session!r}")
            _print_session(catalogue, user_id, session, as_json)
            return
        if user is None:
            listed = _list_users(catalogue, as_json)
        else:
            listed = _list_sessions(catalogue, user, as_json)
        if len(listed) > 1:
            with suppress(InputError):  # With no login name, `chat` would go on with none.
                resumed = user_or_login(user), "default"
                listed = [resumed] if resumed in listed else []
        if len(listed) == 1 and not as_json:
            console.print()
            _print_session(catalogue, *listed[0], as_json)


def _list_users(catalogue: Catalogue, as_json: bool) -> list[tuple[str, str]]:
    users = {user_id: catalogue.sessions(user_id) for user_id in catalogue.users()}
    rows = table("User", "Sessions", "Messages", "Last active (UTC)")
    for user_id, sessions in users.items():
        messages = sum(info.messages for info in sessions)
        active = when(sessions[-1].last_active) if sessions else ""
        rows.add_row(one_line(user_id), str(len(sessions)), str(messages), active)
    if as_json:
        print_json([{"user_id": user_id, "sessions": found} for user_id, found in users.items()])
    else:
        console.print(rows if users else "Nothing is stored yet.")
    return [(user_id, info.session_id) for user_id, found in users.items() for info in found]


def _list_sessions(catalogue: Catalogue, user_id: str, as_json: bool) -> list[tuple[str, str]]:
    sessions = catalogue.sessions(user_id)
    rows = table("Session", "Messages", "Last active (UTC)", "Title")
    for info in sessions:
        cells = info.session_id, str(info.messages), when(info.last_active), info.title or ""
        rows.add_row(*map(one_line, cells))
    if as_json:
        print_json(sessions)
    else:
        console.print(rows if sessions else f"The user {one_line(user_id)} has no sessions.")
    return [(user_id, info.session_id) for info in sessions]


def _print_session(catalogue: Catalogue, user_id: str, session_id: str, as_json: bool) -> None:
    from llamamem.repository.state import SessionState

    log = catalogue.logs.log(catalogue.owner(user_id), session_id)
    messages, state, summaries = log.page(), SessionState(log).copy(), log.shown_summaries()
    if as_json:
        ids = {"user_id": user_id, "session_id": session_id}
        print_json({**ids, "messages": messages, "state": state, "summaries": summaries})
        return
    console.rule(one_line(f"{user_id} · {session_id}"), align="left")
    turn = 0
    for position, message in enumerate(messages):
        opens_turn = message.role == "user" or position == 0
        turn += opens_turn
        _print_message(message, turn if opens_turn else None)
    if state:
        console.rule("State", align="left")
        console.print(plain(json.dumps(state, indent=2, ensure_ascii=False)))
    if summaries:
        console.rule("Summaries", align="left")
    for summary in summaries:
        span = f"messages {summary.start + 1} to {summary.stop}"
        console.print(f"{when(summary.timestamp)} · {span}", style="dim")
        console.print(indented(plain(summary.text)))


def _print_message(message: Message, turn: int | None) -> None:
    from llamamem.records.message import arguments_text

    speaker = f"{message.role} {one_line(message.name or '')}".strip()
    details = [when(message.timestamp), turn and f"turn {turn}", message.cut and "cut off"]
    console.print(speaker, style=_ROLE_STYLES[message.role], end=" ")
    console.print(" · ".join(str(detail) for detail in details if detail), style="dim")
    for block in message.blocks:
        kind = block["block_type"]
        if kind == "tool_call":
            text = f"→ {block['tool_name']}({arguments_text(block)})"
        else:
            text = block["text"] if kind == "text" else f"[{kind}]"
        console.print(indented(plain(text)), style="" if kind == "text" else "yellow")
