"""Store and index one user's history, then go from a question to a finished prompt."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from llamamem import Engine
from llamamem.memory.explanation import Explanation
from scripts.benchmark.bench import USER, Bench
from scripts.benchmark.chatter import Said
from scripts.benchmark.report import Cell, Table
from scripts.benchmark.timing import Case, seconds_for

MESSAGES = 5000
SESSION_MESSAGES = 100
# For each situation, the session that gets a turn just before the question.
SITUATIONS = {
    "nothing new": None,
    "after a write in the same session": "past-0",
    "after a write in another session": "elsewhere",
}


def preview_cases(bench: Bench, engine: Engine, ask: Callable[[], str]) -> list[Case]:
    """A case for each situation. The question is always new, so no cache can answer it."""
    session = engine.session(USER, "past-0")

    def question(written: str | None) -> str:
        if written:
            engine.add(bench.chatter.messages(2), USER, written)
        return ask()

    def index_pending() -> None:
        engine.flush()
        engine.search("anything", USER)

    return [
        Case(name, session.preview, partial(question, written), index_pending, keep=recalled_hits)
        for name, written in SITUATIONS.items()
    ]


def recalled_hits(prompt: Explanation) -> int:
    """Recall that fails is quick, and must not pass for a good figure."""
    if prompt.warnings or not prompt.recalled.hits:
        raise RuntimeError(f"recall did not do its whole job: {prompt.warnings or 'no hits'}")
    return len(prompt.recalled.hits)


def beside_mem0(bench: Bench) -> Iterator[Table]:
    engine, sessions = bench.engine("ours"), bench.size(MESSAGES // SESSION_MESSAGES)
    size = sessions * SESSION_MESSAGES
    peers = {}
    if bench.with_peers:
        from scripts.benchmark.peers.mem0_memory import open_mem0

        url = bench.model_server()
        peers["Mem0, dense only"] = open_mem0(bench, url, with_bm25=False)
        peers["Mem0, with BM25"] = open_mem0(bench, url, with_bm25=True)

    def store(messages: list[Said], user_id: str, session_id: str) -> None:
        engine.add(messages, user_id, session_id)
        engine.flush()
        _find(engine, messages[-1]["content"], user_id)

    def store_for_keywords(messages: list[Said], user_id: str, session_id: str) -> None:
        by_keyword.add(messages, user_id, session_id)
        _find(by_keyword, messages[-1]["content"], user_id)

    by_keyword = bench.engine("by-keyword")
    writers = {"llamamem": store, "llamamem, until found by keyword": store_for_keywords}
    writers |= {name: partial(_add, it) for name, it in peers.items()}
    for write in writers.values():
        write(bench.chatter.messages(4), USER, "warm-up")
    seconds = dict.fromkeys(writers, 0.0)
    for number in range(sessions):
        messages = bench.chatter.messages(SESSION_MESSAGES)
        for name, write in writers.items():
            seconds[name] += seconds_for(write, messages, USER, f"past-{number}")
            by_keyword.flush()  # Its background embedding must not slow the others.
    yield Table(
        f"Store and index {size:,} messages",
        ["Memory", "Messages a second", "Time, times llamamem's"],
        [[name, size / spent, spent / seconds["llamamem"]] for name, spent in seconds.items()],
        f"In batches of {SESSION_MESSAGES}, each searchable and on disk before the next, with the"
        " same embedding model file and no language model (Mem0: `infer=False`). llamamem's time"
        " ends with a search that finds the batch's last message: in the first row once all have"
        " vectors, and in the second at once. It does not embed the punctuation around words. Mem0"
        " is on its default embedded Qdrant, without its optional spaCy.",
    )

    # Embedding the question is the largest part, so its length matters.
    chatter = bench.chatter
    lengths = {
        15: chatter.short_question,
        32: chatter.question,
        128: lambda: " ".join([*(chatter.statement() for _ in range(3)), chatter.question()]),
    }
    columns = [_question_cases(bench, engine, peers, ask) for ask in lengths.values()]
    bench.race([case for column in columns for case in column], rounds=5, calls=10, budget=1)
    rows: list[list[Cell]] = [[case.name] for case in columns[0]]
    for column in columns:
        for row, case in zip(rows, column, strict=True):
            row += [case.ms, case.ms / column[0].ms]
    yield Table(
        f"Question to finished prompt, one user with {size:,} messages",
        ["Memory", *(it for n in lengths for it in (f"{n} tokens, ms", "Times the first"))],
        rows,
        "Medians, with a new question of about that length each time. llamamem"
        " (`session.preview`) embeds the question, searches by meaning and by keyword, reads the"
        " window and builds the prompt. After a write it first indexes the new text's keywords."
        " Mem0 only searches.",
    )


def _question_cases(
    bench: Bench, engine: Engine, peers: dict[str, Any], ask: Callable[[], str]
) -> list[Case]:
    cases = preview_cases(bench, engine, ask)
    for case in cases:
        case.name = f"llamamem, {case.name}"
    return cases + [Case(name, partial(_search, memory), ask) for name, memory in peers.items()]


def _find(engine: Engine, text: str, user_id: str) -> None:
    if text not in [hit.text for hit in engine.search(text, user_id)]:
        raise RuntimeError("a message was not found right after it was stored")


def _add(memory: Any, messages: list[Said], user_id: str, session_id: str) -> None:
    memory.add(messages, user_id=user_id, run_id=session_id, infer=False)


def _search(memory: Any, question: str) -> None:
    if not memory.search(question, filters={"user_id": USER})["results"]:
        raise RuntimeError("Mem0 found nothing")
