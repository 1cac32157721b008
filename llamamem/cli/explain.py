"""`llamamem explain`."""

from typing import TYPE_CHECKING, Annotated

import typer
from rich.columns import Columns
from rich.text import Text

from llamamem.cli.common import (
    ConfigOption,
    JsonOption,
    LoginUserOption,
    SessionOption,
    console,
    indented,
    one_line,
    open_engine,
    plain,
    print_json,
    user_or_login,
    warn,
    when,
)
from llamamem.cli.search import print_hits
from llamamem.errors import InputError

if TYPE_CHECKING:
    from llamamem.memory.explanation import Explanation

# Each part has its own shade as well, for terminals without colour.
_PARTS = {
    "summary": ("▓", "magenta"),
    "turns": ("█", "cyan"),
    "state": ("▚", "yellow"),
    "recalled": ("▒", "green"),
    "documents": ("░", "blue"),
    "free": ("·", "dim"),
}
MAX_BAR_WIDTH = 80


def explain(
    question: Annotated[
        str | None, typer.Argument(help="Preview this; no model is called.")
    ] = None,
    user: LoginUserOption = None,
    session: SessionOption = "default",
    turn: Annotated[int | None, typer.Option(help="As `show` counts. Default: the last.")] = None,
    turn_id: Annotated[str | None, typer.Option(help="The turn_id that `chat` was given.")] = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what a past turn's prompt held, or what a new question's would."""
    if sum(value is not None for value in (question, turn, turn_id)) > 1:
        raise InputError("give only one of QUESTION, --turn and --turn-id")
    with open_engine(config) as engine:
        conversation = engine.session(user_or_login(user), session)
        past = turn_id or (-1 if turn is None else turn)
        found = conversation.explain(past) if question is None else conversation.preview(question)
    if as_json:
        recalled = {"recalled": found.recalled.hits, "missed": found.recalled.missed}
        documents = [
            {"id": it.node_id, "score": it.score, "text": it.text} for it in found.documents
        ]
        parts = {"summary": found.summary, "turns": found.turns, **recalled, "documents": documents}
        print_json(
            {"tokens": found.tokens, "limits": found.limits, **parts, "warnings": found.warnings}
        )
    else:
        _print_explanation(found)


def _print_explanation(found: Explanation) -> None:
    _print_budget(found)
    for warning in found.warnings:
        warn(warning)
    if found.summary:
        console.rule("Summary", align="left")
        console.print(indented(plain(found.summary.text)))
    console.rule("Turns in the window", align="left")
    for turn in found.turns:
        label = Text(f"{when(turn.timestamp)} {turn.tokens:>5} tokens ", style="dim")
        console.print(Text.assemble(label, one_line(turn.text)), no_wrap=True, overflow="ellipsis")
    for title, hits in (("Recalled", found.recalled.hits), ("Did not fit", found.recalled.missed)):
        if hits:
            console.rule(title, align="left")
            print_hits(hits)
    if found.documents:
        console.rule("Documents", align="left")
    for number, document in enumerate(found.documents, 1):
        console.print(indented(f"[{number}] {one_line(document.text)}"))


def _print_budget(found: Explanation) -> None:
    budget = sum(found.limits.values())
    spent = {part: found.tokens.get(part, 0) for part in _PARTS}
    used = sum(spent.values())
    spent["free"] = max(0, budget - used)
    per_cell = max(budget, used) / (min(console.width, MAX_BAR_WIDTH) - len(_PARTS))
    bar, legend = Text(), []
    for part, tokens in spent.items():
        shade, style = _PARTS[part]
        if tokens:
            bar.append(shade * max(1, round(tokens / per_cell)), style)
            legend.append(Text.assemble((shade, style), f" {part} {tokens:,}"))
    system = found.tokens["system"]
    console.print(
        f"{used:,} of {budget:,} tokens, and {system:,} for the system prompt", style="bold"
    )
    console.print(bar)
    console.print(Columns(legend, padding=(0, 2)))
