"""`llamamem export`, `forget`, `erase` and `audit`."""

import json
import re
import sys
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table

from llamamem.cli.common import (
    ActorOption,
    ConfigOption,
    JsonOption,
    UserOption,
    actor_or_login,
    console,
    errors,
    one_line,
    open_engine,
    print_json,
    table,
    warn,
    when,
)
from llamamem.errors import InputError, RecallError

if TYPE_CHECKING:
    from llamamem import Engine
    from llamamem.privacy.forgetter import ForgetReceipt

YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
AnyUserOption = Annotated[str | None, typer.Option("--user", "-u", help="The user's id.")]

# Control codes and marks that reorder text, which JSON would leave unescaped.
_TERMINAL_CODES = re.compile("[\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def export(
    user: UserOption,
    config: ConfigOption = None,
    actor: ActorOption = None,
    as_json: JsonOption = True,
) -> None:
    """Print all that is held on a user, as JSON. `replay` restores it."""
    with open_engine(config) as engine:
        data = engine.export(user, actor=actor_or_login(actor))
    if not data["sessions"] and not data["fact_edits"]:
        errors.print(f"Nothing is held on the user {one_line(user)}.")
    text = json.dumps(data, indent=2, ensure_ascii=False)
    text = _TERMINAL_CODES.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    sys.stdout.buffer.write(f"{text}\n".encode())  # UTF-8, whatever the terminal's encoding is.


def forget(
    user: UserOption,
    subject: Annotated[str | None, typer.Argument(help="What to forget, in a few words.")] = None,
    about: Annotated[str | None, typer.Option(help="The same, as an option.")] = None,
    ids: Annotated[
        list[str] | None, typer.Option("--id", help="A message's or fact's id. It may be repeated.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")] = False,
    yes: YesOption = False,
    actor: ActorOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Forget what a user said about a subject, or chosen messages. It lists them and asks first."""
    if subject is not None and about is not None:
        raise InputError("give the subject once")
    about = subject if about is None else about
    if about is None and not ids:
        raise InputError("say what to forget: a subject, or --id")
    with open_engine(config) as engine:
        is_asked = not (yes or dry_run)
        receipt = engine.forget(
            user, about, ids or (), not yes or dry_run, actor=actor_or_login(actor)
        )
        if receipt.matches and (is_asked or not as_json):
            (errors if is_asked else console).print(_matches_table(receipt))
        if receipt.matches and is_asked:
            _confirm(f"Forget these {len(receipt.matches):,} for good?", "forgotten")
            receipt = engine.forget(user, about, ids or (), actor=actor_or_login(actor))
        _purge(engine)
    for unknown in receipt.unknown_ids:
        warn(f"the user has no message or fact with the id {one_line(unknown)}")
    for session_id in receipt.still_held_in:
        warn(f"the state, title or metadata of the session {one_line(session_id)} also holds it")
    if as_json:
        print_json(receipt)
    elif not receipt.matches:
        console.print("Nothing matches, so nothing was forgotten.")
    else:
        kinds = ("messages", "facts", "summaries", "prompts")
        listed = _listed({kind: getattr(receipt, kind) for kind in kinds})
        console.print(f"{'Would forget' if dry_run else 'Forgotten'}: {listed}.")


def erase(
    user: AnyUserOption = None,
    session: Annotated[str | None, typer.Option("--session", "-s", help="Only this one.")] = None,
    everyone: Annotated[bool, typer.Option("--all", help="Every user of the --tenant.")] = False,
    yes: YesOption = False,
    actor: ActorOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Erase a user, one session or a whole tenant, from every layer."""
    if everyone == (user is not None) or (everyone and session is not None):
        raise InputError("give --user, or else --tenant with --all")
    whose = f"the user {user!r}" if session is None else f"the session {session!r} of {user!r}"
    with open_engine(config) as engine:
        if user is None:
            if not engine.scope:
                raise InputError("--all needs --tenant")
            whose = "the whole tenant"
            if not yes:
                _confirm(f"Erase {whose} ({len(engine.users()):,} users) for good?", "erased")
            receipt = engine.erase_all(actor=actor_or_login(actor))
        else:
            if not yes:
                held = [it for it in engine.sessions(user) if session in (None, it.session_id)]
                count = sum(it.messages for it in held)
                _confirm(f"Erase {whose} ({count:,} messages) for good?", "erased")
            receipt = engine.erase(user, session, actor=actor_or_login(actor))
        _purge(engine)
        receipt = replace(receipt, index_pending=engine.recall.purge_pending)
    if as_json:
        print_json(receipt)
        return
    counts = {name: count for name, count in asdict(receipt).items() if name != "index_pending"}
    # A mistyped id, or the wrong folder, must not read as an erasure.
    outcome = "Erased" if any(counts.values()) else "Nothing is held on"
    console.print(one_line(f"{outcome} {whose}: {_listed(counts)}."))
    if receipt.index_pending:
        console.print("Nothing can be recalled, but the index has yet to drop the deleted vectors.")


def audit(
    user: AnyUserOption = None, config: ConfigOption = None, as_json: JsonOption = False
) -> None:
    """List who exported, removed or approved how much: for one user, even an erased one, or all."""
    with open_engine(config) as engine:
        entries = engine.audit(user)
    if as_json:
        print_json(entries)
        return
    rows = table("When (UTC)", "Action", "Actor", "User's pseudonym", "Counts")
    for it in entries:
        counts = _listed({name: count for name, count in it.counts.items() if count})
        rows.add_row(
            when(it.timestamp),
            it.action,
            one_line(it.actor or ""),
            (it.pseudonym or "")[:8],
            counts,
        )
    console.print(rows if entries else "The audit log has no such entries.")


def _matches_table(receipt: ForgetReceipt) -> Table:
    rows = table("Id", "When", "Session", "From", "Text")
    for hit in receipt.matches:
        cells = hit.source_id, when(hit.timestamp), hit.session_id or "", hit.speaker or hit.kind
        rows.add_row(*map(one_line, (*cells, hit.text)))
    return rows


def _confirm(question: str, undone: str) -> None:
    errors.print(one_line(f"{question} [y/N]"), end=" ")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise InputError(f"nothing was {undone}; answer y, or pass --yes")


def _purge(engine: Engine) -> None:
    """This process is about to end, so the background cannot."""
    try:
        engine.recall.purge()
    except RecallError as error:
        warn(str(error))


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {count:,}" for name, count in counts.items())
