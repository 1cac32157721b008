"""Time llamamem beside its peers, and print Markdown. Exits with 1 if a section fails."""

import argparse
import json
import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError
from pathlib import Path
from typing import Any

from scripts.benchmark.report import describe_machine
from scripts.benchmark.sections import (
    LONG_SECTIONS,
    SECTIONS,
    USUAL_SECTIONS,
    fetch_embedding_model,
    run_section,
)

QUICK_DIVISOR = 20


def in_new_process[T](work: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def main() -> int:
    parser = argparse.ArgumentParser("python -m scripts.benchmark", description=__doc__)
    names = f"by default {', '.join(USUAL_SECTIONS)}; only if named, {', '.join(LONG_SECTIONS)}"
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=names)
    parser.add_argument("--quick", action="store_true", help=f"1/{QUICK_DIVISOR} of each size")
    parser.add_argument("--no-peers", action="store_true", help="time llamamem alone")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    options = parser.parse_args()
    if unknown := [name for name in options.sections if name not in SECTIONS]:
        parser.error(f"no section is called {unknown[0]}; there are {', '.join(SECTIONS)}")
    divisor, with_peers = QUICK_DIVISOR if options.quick else 1, not options.no_peers
    try:
        machine = describe_machine(with_peers)
    except PackageNotFoundError as error:
        parser.error(f"{error.name} is missing: install the `bench` extra, or pass --no-peers")

    print(*(f"- {name}: {value}" for name, value in machine.items()), sep="\n", flush=True)
    if options.quick:
        print("- A quick run: its sizes are too small for its figures to be quoted.")
    in_new_process(fetch_embedding_model)
    results: dict[str, Any] = {"machine": machine, "quick": options.quick, "sections": {}}
    failed = []
    for name in options.sections or USUAL_SECTIONS:
        started = time.monotonic()
        try:
            tables = in_new_process(run_section, name, divisor, with_peers)
        except Exception:  # The other sections are still worth their figures.
            traceback.print_exc()
            failed.append(name)
            continue
        print(*(f"\n{table.markdown()}" for table in tables), sep="\n", flush=True)
        print(f"({name} took {time.monotonic() - started:.0f} s)", file=sys.stderr)
        if any(table.faults for table in tables):
            failed.append(name)
        results["sections"][name] = list(map(asdict, tables))
        if options.json:
            options.json.write_text(json.dumps(results, indent=1), encoding="utf-8")
    if failed:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
