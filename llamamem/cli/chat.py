"""`llamamem chat`."""

import sys
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from llamamem.cli.common import (
    ConfigOption,
    JsonOption,
    LoginUserOption,
    SessionOption,
    console,
    errors,
    one_line,
    open_engine,
    plain,
    print_json,
    user_or_login,
    warn,
)
from llamamem.errors import InputError, LlamaMemError

if TYPE_CHECKING:
    from llamamem import Session

RESUME_MESSAGES = 4


def chat(
    message: Annotated[str | None, typer.Argument(help="Leave it out to keep talking.")] = None,
    user: LoginUserOption = None,
    session: SessionOption = "default",
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Send one message, or talk in a loop. The session goes on from where it stands."""
    send = _print_whole if as_json else _stream
    with open_engine(config) as engine:
        conversation = engine.session(user_or_login(user), session)
        engine.llm  # noqa: B018  Says that no model is set before anything is typed.
        if message is None:
            _loop(conversation, send)
        else:
            send(conversation, message)


def _print_whole(session: Session, message: str) -> None:
    reply = session.chat(message)
    recalled = reply.explanation.recalled.hits
    print_json({"response": reply.response, "recalled": recalled, **(reply.metadata or {})})


def _stream(session: Session, message: str) -> None:
    with closing(session.stream_chat(message)) as reply:
        try:
            for delta in reply.response_gen:
                print(plain(delta), end="", flush=True)
        finally:
            print(end="\n" if reply.response else "")
    for warning in reply.warnings:
        warn(warning)
    if reply.cut:
        errors.print("(cut off)", style="dim")


def _loop(session: Session, send: Callable[[Session, str], None]) -> None:
    is_typed = sys.stdin.isatty()
    if is_typed:
        with suppress(ImportError):  # Windows' console edits lines by itself.
            import readline  # noqa: F401  Importing it gives input() line editing and history.
        _print_resume(session)
    while True:
        try:
            message = input("> " if is_typed else "").strip()
        except EOFError, KeyboardInterrupt:
            print(end="\n" if is_typed else "")
            return
        except UnicodeDecodeError as error:
            raise InputError(f"the input is not {error.encoding} text") from None
        if message in ("exit", "quit"):
            return
        try:
            if message:
                send(session, message)
        except KeyboardInterrupt:
            errors.print("(stopped)", style="dim")
        except LlamaMemError as error:
            if not is_typed:
                raise
            errors.print(plain(f"error: {error}"), style="red")


def _print_resume(session: Session) -> None:
    title = f"{session.user_id}, session {session.session_id}. Ctrl-D or `exit` ends it."
    console.print(plain(title), style="dim")
    spoken = [m for m in session.messages() if m.role in ("user", "assistant") and m.text]
    for message in spoken[-RESUME_MESSAGES:]:
        console.print(
            ("> " if message.role == "user" else "") + one_line(message.text), style="dim"
        )
