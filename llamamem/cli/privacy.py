"""`llamamem export` and `llamamem erase`."""

import json
import re
import sys
from dataclasses import asdict, replace
from typing import Annotated

import typer

from llamamem.cli.common import (
    ConfigOption,
    JsonOption,
    UserOption,
    console,
    errors,
    one_line,
    open_engine,
    print_json,
    warn,
)
from llamamem.errors import InputError, RecallError

# Control codes and marks that reorder text, which JSON would leave unescaped.
_TERMINAL_CODES = re.compile("[\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def export(user: UserOption, config: ConfigOption = None, as_json: JsonOption = True) -> None:
    """Print all that is held on a user, as JSON. `replay` restores it."""
    with open_engine(config) as engine:
        data = engine.export(user)
    if not data["sessions"] and not data["fact_edits"]:
        errors.print(f"Nothing is held on the user {one_line(user)}.")
    text = json.dumps(data, indent=2, ensure_ascii=False)
    text = _TERMINAL_CODES.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
    sys.stdout.buffer.write(f"{text}\n".encode())  # UTF-8, whatever the terminal's encoding is.


def erase(
    user: UserOption,
    session: Annotated[str | None, typer.Option("--session", "-s", help="Only this one.")] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Erase a user, or one session, from every layer."""
    whose = f"the user {user!r}" if session is None else f"the session {session!r} of {user!r}"
    with open_engine(config) as engine:
        if not yes:
            count = sum(
                s.messages for s in engine.sessions(user) if session in (None, s.session_id)
            )
            errors.print(one_line(f"Erase {whose} ({count:,} messages) for good? [y/N]"), end=" ")
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                raise InputError("nothing was erased; answer y, or pass --yes")
        receipt = engine.erase(user, session)
        try:
            engine.recall.purge()  # This process is about to end, so the background cannot.
        except RecallError as error:
            warn(str(error))
        receipt = replace(receipt, index_pending=engine.recall.purge_pending)
    if as_json:
        print_json(receipt)
        return
    counts = {name: count for name, count in asdict(receipt).items() if name != "index_pending"}
    listed = ", ".join(f"{name.replace('_', ' ')} {count:,}" for name, count in counts.items())
    # A mistyped id, or the wrong folder, must not read as an erasure.
    outcome = "Erased" if any(counts.values()) else "Nothing is held on"
    console.print(one_line(f"{outcome} {whose}: {listed}."))
    if receipt.index_pending:
        console.print("Nothing can be recalled, but the index has yet to drop the deleted vectors.")
