"""What `llamamem replay` prints."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.console import Console

from llamamem.cli.common import console, errors, one_line, plain, progress_bar
from llamamem.cli.search import print_hits

if TYPE_CHECKING:
    from llamamem.records.prompt_record import Hit
    from llamamem.transcripts.replay import ReplayReport
    from llamamem.transcripts.run_report import Report

SHOWN_PROBLEMS = 50


def print_answer(response: str | None, recalled: Sequence[Hit]) -> None:
    """The reply to `--ask`, or with no model, what was recalled for it."""
    if response is not None:
        print(f"\n{plain(response)}")
        return
    console.print("\nNo model is set, so there is no answer. Set OPENAI_API_KEY to get one.")
    console.print("This was recalled for the question:\n" if recalled else "Nothing was recalled.")
    print_hits(recalled)


def counted(count: int, noun: str) -> str:
    """A number with its noun, in the plural where needed."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def print_counts(report: Report, screen: Console) -> None:
    """What was read, and what was left out on purpose."""
    counts = (
        counted(report.user_messages, "user message"),
        counted(report.assistant_messages, "assistant message"),
        counted(report.tool_calls, "tool call"),
        counted(report.tool_results, "tool result"),
    )
    read = counted(report.conversations, "conversation")
    screen.print(f"Read {read}: {', '.join(counts)}.", soft_wrap=True)
    if report.skipped:
        kinds = (
            f"{one_line(kind, 40)} ({count:,})" for kind, count in report.skipped.most_common()
        )
        screen.print(f"Skipped: {', '.join(kinds)}.", soft_wrap=True)


def print_loaded(report: ReplayReport) -> None:
    """What was read and stored."""
    print_counts(report, console)
    added, held = counted(report.added, "message"), f"{report.already_stored:,} already stored"
    if report.facts:
        held += f"; {report.facts_added:,} of {counted(report.facts, 'fact')} new"
    if report.distill_tokens is None:
        console.print(f"Added {added}; {held}.")
    else:
        console.print(f"Would add {added}; {held}.")
        console.print(f"--distill would send the model about {report.distill_tokens:,} tokens.")


def print_problems(report: Report) -> None:
    """The first notes and errors, on standard error."""
    for label, texts, count, style in (
        ("note", report.notes, report.note_count, "yellow"),
        ("error", report.problems, report.problem_count, "red"),
    ):
        for text in texts[:SHOWN_PROBLEMS]:
            errors.print(f"{label}: {one_line(text, 1000)}", style=style, soft_wrap=True)
        if count > SHOWN_PROBLEMS:
            errors.print(f"and {count - SHOWN_PROBLEMS:,} more; --json lists more", style=style)


@contextmanager
def showing_progress(title: str, unit: int) -> Iterator[Callable[[int, int], None]]:
    """A progress bar, and the function that moves it. It counts in `unit`s."""
    with progress_bar() as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done // unit, total=total // unit)
