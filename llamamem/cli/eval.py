"""`llamamem eval`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from llamamem.cli.common import (
    ConfigOption,
    JsonOption,
    console,
    one_line,
    print_json,
    progress_bar,
    table,
)

if TYPE_CHECKING:
    from llamamem.evaluation.run import Result

BUDGETS = (250, 500, 1000, 2000)


def evaluate(
    files: Annotated[list[Path], typer.Argument(help="Labelled conversations: .jsonl or .gz.")],
    budget: Annotated[
        list[int] | None,
        typer.Option("--budget", "-b", min=1, help="Tokens; repeat it. Default: 250 to 2,000."),
    ] = None,
    answers: Annotated[
        bool, typer.Option("--answers", help="Also score the model's replies: two calls each.")
    ] = False,
    unrelated: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Questions that need no memory, one a line."),
    ] = None,
    questions: Annotated[
        int | None, typer.Option(min=1, help="Ask only this many of each file's questions.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="A PNG, SVG or PDF.")] = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure how much labelled evidence reaches the prompt. Uses a scratch store."""
    from llamamem.config import load_config
    from llamamem.evaluation import plot as plotting
    from llamamem.evaluation import run
    from llamamem.evaluation.dataset import read_questions, read_sets, sampled

    if plot:
        plotting.check_plot(plot)
    settings, sets = load_config(config), read_sets(files)
    if questions:
        sets = {name: sampled(users, questions) for name, users in sets.items()}
    general = read_questions(unrelated) if unrelated else []
    # Replies cost money, so they are asked for at one budget unless more are named.
    budgets = budget or [settings.recall.token_limit, *(() if answers else BUDGETS)]
    with progress_bar() as bar:
        task = bar.add_task("Storing", total=None)

        def progress(doing: str, done: int, total: int) -> None:
            bar.update(task, description=doing, completed=done, total=total)

        results = run.evaluate(
            sets, settings, budgets, answers=answers, unrelated=general, progress=progress
        )
    if as_json:
        print_json(results)
    else:
        for name in sets:
            _print_set([result for result in results if result.set == name], run.OURS)
    if plot:
        plotting.plot(results, plot)


def _print_set(results: Sequence[Result], our_name: str) -> None:
    ours = [result for result in results if result.system == our_name]
    heading = f"{one_line(ours[0].set)}: evidence recall on {ours[0].questions:,} questions"
    rows = table("Budget", *[f"{result.budget:,}" for result in ours])
    rows.add_row(our_name, *[f"{it.evidence_recall:.3f}" for it in ours], style="bold")
    for kind in ours[0].by_kind:
        rows.add_row(f"  {one_line(kind)}", *[f"{it.by_kind[kind]:.3f}" for it in ours])
    for system in dict.fromkeys(it.system for it in results if it.system != our_name):
        line = [f"{it.evidence_recall:.3f}" for it in results if it.system == system]
        rows.add_row(f"{system} (baseline)", *line)
    rows.add_row("tokens used", *[f"{it.tokens:,.0f}" for it in ours])
    rows.add_row("p50 / p95 ms", *[f"{it.p50_ms:.1f} / {it.p95_ms:.1f}" for it in ours])
    if ours[0].unrelated_tokens is not None:
        rows.add_row("tokens, unrelated", *[f"{it.unrelated_tokens:,.0f}" for it in ours])
    if ours[0].overruled:
        alone = [f"{it.overruled_alone} of {it.overruled}" for it in ours]
        rows.add_row("overruled, shown alone", *alone)
    for system in dict.fromkeys(it.system for it in results if it.replies):
        answered = [it for it in results if it.system == system]
        scores = [f"{it.answer_f1:.3f} / {it.answer_found:.3f}" for it in answered]
        rows.add_row(f"answer F1 / found, {system}", *scores)
    console.print(heading, style="bold")
    console.print(rows, "")
