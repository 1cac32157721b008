"""`llamamem replay`."""

import json
import os
import pkgutil
import sys
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Any

import typer

from llamamem.cli.common import (
    ConfigOption,
    JsonOption,
    actor_or_login,
    console,
    errors,
    print_json,
    table,
    warn,
)
from llamamem.cli.replay_output import (
    print_answer,
    print_counts,
    print_loaded,
    print_problems,
    showing_progress,
)
from llamamem.errors import InputError, RecallError

if TYPE_CHECKING:
    from llamamem import Config, Engine
    from llamamem.transcripts.run_report import ReadOptions, Report


def _reading(help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel="Reading")


def _rerunning(help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel="Running again")


def replay(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="PATH...", help="Files, folders, zips, or - for standard input."),
    ],
    user: Annotated[
        str | None, typer.Option("--user", "-u", help="Whose they are. Default: as the file says.")
    ] = None,
    ask: Annotated[
        str | None, typer.Option(metavar="QUESTION", help="Then ask this in a new session.")
    ] = None,
    distill: Annotated[
        bool, typer.Option("--distill", help="Also have the model write summaries and facts.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Count, and estimate --distill. Store nothing.")
    ] = False,
    user_per_conversation: Annotated[
        bool, _reading("Each conversation is another person's.", "--user-per-conversation")
    ] = False,
    format: Annotated[str | None, _reading("Default: recognised from the content.")] = None,
    encoding: Annotated[str | None, _reading("For files that are not UTF-8 or UTF-16.")] = None,
    column: Annotated[
        list[str] | None,
        _reading("A column or JSON key, as in question=Asked.", metavar="FIELD=HEADER"),
    ] = None,
    role: Annotated[
        list[str] | None, _reading("A speaker's role, as in Dana=user.", metavar="NAME=ROLE")
    ] = None,
    date_order: Annotated[str | None, _reading("dmy or mdy, for dates like 01/02/2025.")] = None,
    timezone: Annotated[
        str | None, _reading("Of times that name none. Default: the config's.")
    ] = None,
    rerun: Annotated[
        bool, _rerunning("Ask the agent again, in a scratch store.", "--rerun")
    ] = False,
    output: Annotated[
        Path | None, _rerunning("For the JSONL. Default: standard output.", "--output", "-o")
    ] = None,
    concurrency: Annotated[int, _rerunning("How many users run at once.")] = 4,
    tools: Annotated[
        list[str] | None, _rerunning("A tool, or a list of them.", metavar="MODULE:NAME")
    ] = None,
    real_tools: Annotated[bool, _rerunning("Really run --tools.", "--real-tools")] = False,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Load transcripts into memory, or run them through the agent again."""
    from llamamem.config import load_config

    if rerun and (ask is not None or distill or dry_run):
        raise InputError("--rerun stores nothing, so --ask, --distill and --dry-run do not apply")
    if not rerun and (output or tools or real_tools):
        raise InputError("--output, --tools and --real-tools need --rerun")
    if dry_run and ask is not None:
        raise InputError("--dry-run stores nothing to --ask about")
    options: ReadOptions = {
        "user_id": user,
        "user_per_conversation": user_per_conversation,
        "format": format,
        "encoding": encoding,
        "columns": _pairs("--column", column),
        "roles": _pairs("--role", role),
        "date_order": date_order,
        "timezone": timezone,
    }
    settings = load_config(config)
    if rerun:
        running = {"concurrency": concurrency, "tools": _import(tools), "real_tools": real_tools}
        report = _rerun(settings, paths, output, as_json, running | options)
    else:
        report = _load(settings, paths, options, ask, distill, dry_run, as_json)
    if report.problem_count:
        raise typer.Exit(1)


def _load(
    config: Config,
    paths: list[str],
    options: ReadOptions,
    question: str | None,
    distill: bool,
    dry_run: bool,
    as_json: bool,
) -> Report:
    from llamamem import create_engine, replay

    if dry_run or (question is None and not distill):  # Not even for work left by other runs.
        config = config.model_copy(update={"llm": None})
    if dry_run and config.store.type == "file" and not config.store.path.expanduser().exists():
        config = config.with_changes(store={"type": "simple"})
    with create_engine(config) as engine:
        with showing_progress("Reading (kB)", 1000) as options["progress"]:
            report = replay(
                engine, *paths, distill=distill, dry_run=dry_run, actor=actor_or_login(), **options
            )
        print_problems(report)
        if not as_json:
            print_loaded(report)
        if config.recall.enabled and report.users and not dry_run:
            _index(engine)
        answer = {}
        if question is not None and (report.users or not report.problem_count):
            answer = _ask(engine, question, options["user_id"], report.users)
    if as_json:
        print_json(vars(report) | answer)
    elif answer:
        print_answer(**answer)
    return report


def _index(engine: Engine) -> None:
    try:
        with showing_progress("Indexing", 1) as progress:
            engine.recall.flush(progress)
    except RecallError as error:
        warn(f"all is stored, but not yet indexed: {error}")


def _ask(engine: Engine, question: str, user: str | None, users: list[str]) -> dict[str, Any]:
    from llamamem.records.codec import new_id

    if user is None and len(users) > 1:
        raise InputError("the input has several users, so --ask needs --user to say who asks")
    session = engine.session(users[0] if user is None else user, f"ask-{new_id()}")
    reply = session.chat(question) if engine.model.is_set else None
    recalled = (reply.explanation if reply else session.preview(question)).recalled
    for warning in recalled.warnings:
        warn(warning)
    return {"response": reply and reply.response, "recalled": recalled.hits}


def _rerun(
    config: Config, paths: list[str], output: Path | None, as_json: bool, options: dict[str, Any]
) -> Report:
    import msgspec

    from llamamem.transcripts.rerun import rerun

    if output and any(
        output.resolve().is_relative_to(Path(it).resolve()) for it in paths if it != "-"
    ):
        raise InputError("--output must lie outside the input")
    stdout = sys.stdout  # A progress bar takes its place.
    with ExitStack() as stack:
        if output or not console.is_terminal:
            options["progress"] = stack.enter_context(showing_progress("Reading (kB)", 1000))

        @cache
        def results() -> IO[str]:  # Opened late, so that a failed start keeps the last results.
            if output is None:
                return stdout
            private = partial(os.open, mode=0o600)
            return stack.enter_context(open(output, "w", encoding="ascii", opener=private))

        def write(turn: object) -> None:
            print(json.dumps(msgspec.to_builtins(turn)), file=results(), flush=True)

        report = rerun(config, *paths, on_turn=write, **options)
    print_problems(report)
    if as_json and output:
        print_json(vars(report))
        return report
    screen = console if output else errors
    print_counts(report, screen)
    summary = table("Rerun", "")
    for name, value in report.figures().items():
        summary.add_row(name, "none" if value is None else f"{value:,}")
    screen.print(summary)
    return report


def _pairs(option: str, given: list[str] | None) -> dict[str, str]:
    if wrong := [text for text in given or () if "=" not in text]:
        raise InputError(f"{option} takes NAME=VALUE, not {wrong[0]!r}")
    pairs = (text.partition("=") for text in given or ())
    return {name.strip(): value.strip() for name, _, value in pairs}


def _import(names: list[str] | None) -> list[Any]:
    tools: list[Any] = []
    for name in names or ():
        sys.path.append(str(Path.cwd()))
        try:
            found = pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"--tools {name}: {error}") from None
        tools += found if isinstance(found, list | tuple) else [found]
    return tools
