"""`llamamem chat`."""

import json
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
    actor_or_login,
    console,
    errors,
    import_tools,
    one_line,
    open_engine,
    plain,
    print_json,
    user_or_login,
    warn,
)
from llamamem.errors import InputError, LlamaMemError

if TYPE_CHECKING:
    from llamamem import Decision, PendingCall, Session
    from llamamem.agent.opening import Asked

RESUME_MESSAGES = 4


type Send = Callable[[Session, Asked], list[PendingCall]]


def chat(
    message: Annotated[str | None, typer.Argument(help="Leave it out to keep talking.")] = None,
    user: LoginUserOption = None,
    session: SessionOption = "default",
    tools: Annotated[
        str | None, typer.Option(metavar="MODULE:NAME", help="A list of tools to import.")
    ] = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Send one message, or talk in a loop. It asks before a call that needs approval is run."""
    send = _print_whole if as_json else _stream
    with open_engine(config, tools=import_tools(tools)) as engine:
        conversation = engine.session(user_or_login(user), session)
        engine.llm  # noqa: B018  Says that no model is set before anything is typed.
        if message is None:
            _loop(conversation, send)
        else:
            _settle(conversation, send, send(conversation, message))


def _print_whole(session: Session, message: Asked) -> list[PendingCall]:
    reply = session.chat(message)
    recalled = () if reply.pending else reply.explanation.recalled.hits
    parts = {"response": reply.response, "recalled": recalled, "pending": reply.pending}
    print_json(parts | (reply.metadata or {}))
    return reply.pending


def _stream(session: Session, message: Asked) -> list[PendingCall]:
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
    return reply.pending


def _settle(session: Session, send: Send, pending: list[PendingCall]) -> None:
    """Ask about each waiting call, until the turn has its answer. With no input, they wait on."""
    while pending:
        try:
            decisions = [_ask(call) for call in pending]
        except EOFError:
            errors.print("\n(still waiting for approval)", style="dim")
            return
        pending = send(session, decisions)


def _ask(call: PendingCall) -> Decision:
    shown = plain(f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})")
    errors.print(f"Run {shown}? [y/N, or type a reason to refuse] ", style="bold yellow", end="")
    answer = input().strip()
    if answer.lower() in ("y", "yes"):
        return call.approve(actor=actor_or_login())
    return call.refuse("" if answer.lower() in ("n", "no") else answer, actor=actor_or_login())


def _loop(session: Session, send: Send) -> None:
    is_typed = sys.stdin.isatty()
    if is_typed:
        with suppress(ImportError):  # Windows' console edits lines by itself.
            import readline  # noqa: F401  Importing it gives input() line editing and history.
        _print_resume(session)
    _settle(session, send, session.pending())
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
                _settle(session, send, send(session, message))
        except KeyboardInterrupt:
            errors.print("(stopped)", style="dim")
        except LlamaMemError as error:
            if not is_typed:
                raise
            errors.print(plain(f"error: {error}"), style="red")


def _print_resume(session: Session) -> None:
    title = f"{session.user_id}, session {session.session_id}. Ctrl-D or `exit` ends it."
    console.print(plain(title), style="dim")
    spoken = [
        m
        for m in session.messages(20 * RESUME_MESSAGES)
        if m.role in ("user", "assistant") and m.text
    ]
    for message in spoken[-RESUME_MESSAGES:]:
        console.print(
            ("> " if message.role == "user" else "") + one_line(message.text), style="dim"
        )
