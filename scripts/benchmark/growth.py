"""The same turn and the same question, as the store grows."""

from collections.abc import Iterator

from llamamem import Engine
from scripts.benchmark.bench import USER, WINDOW_ONLY, Bench
from scripts.benchmark.footprint import disk_bytes, private_bytes, resident_bytes
from scripts.benchmark.recall import MESSAGES, SESSION_MESSAGES, SITUATIONS, preview_cases
from scripts.benchmark.report import Cell, Table
from scripts.benchmark.timing import Case
from scripts.benchmark.window_case import memory_case

PAGE = 20
OTHER_USERS = 1000
OTHERS_MESSAGES = 20


def window(bench: Bench) -> Iterator[Table]:
    cases = []
    for size in (200, bench.size(20_000, least=400)):
        engine = bench.engine(f"window-{size}", **WINDOW_ONLY)
        bench.fill(engine, size)
        cases.append(memory_case(bench, f"{size:,}", engine.session(USER, "past-0").memory))
    bench.race(cases, calls=10)
    yield Table(
        "Window turn on a file, as the session grows",
        ["Messages at the start", "ms", "Times the first"],
        [[case.name, case.ms, case.ms / cases[0].ms] for case in cases],
        f"Medians of {len(cases[0].seconds)} turns, each size in a store of its own.",
    )


def paging(bench: Bench) -> Iterator[Table]:
    sizes = 100, bench.size(20_000, least=200)
    small, large = (_paging_cases(bench, size) for size in sizes)
    bench.race([case for pair in zip(small, large, strict=True) for case in pair])
    yield Table(
        f"A page of {PAGE} sessions or messages",
        ["Page", *(f"Out of {size:,}, ms" for size in sizes), "Ratio"],
        [[a.name, a.ms, b.ms, b.ms / a.ms] for a, b in zip(small, large, strict=True)],
        "Medians, on a file, in an engine that has paged through this user before. Its first page"
        " of sessions, and its first page before a message, read the whole list once.",
    )


def _paging_cases(bench: Bench, size: int) -> list[Case]:
    engine = bench.engine(f"paging-{size}", **WINDOW_ONLY)
    bench.fill(engine, size, sessions=size)
    bench.fill(engine, size, user_id="talker")
    session = engine.session("talker", "past-0")
    middle_session, middle_message = f"past-{size // 2}", session.messages()[size // 2].id

    async def newest_sessions(_: None) -> object:
        return await engine.asessions(USER, PAGE)

    async def newest_messages(_: None) -> object:
        return await session.amessages(PAGE)

    def write() -> None:
        engine.add(bench.chatter.messages(2), USER, "past-0")

    return [
        Case("Newest sessions", lambda _: engine.sessions(USER, PAGE)),
        Case("Newest sessions, async", newest_sessions),
        Case("Newest sessions, after a write", lambda _: engine.sessions(USER, PAGE), write),
        Case(
            "Sessions from the middle", lambda _: engine.sessions(USER, PAGE, before=middle_session)
        ),
        Case("Newest messages", lambda _: session.messages(PAGE)),
        Case("Newest messages, async", newest_messages),
        Case("Messages from the middle", lambda _: session.messages(PAGE, middle_message)),
    ]


def recall(bench: Bench) -> Iterator[Table]:
    usual = bench.size(MESSAGES, least=20)
    others, sessions = bench.size(OTHER_USERS), bench.size(1000)
    engines = {f"{usual:,} messages": _indexed(bench, "usual", usual)}

    before = resident_bytes(), private_bytes()
    large = engines[f"{usual * 10:,} messages"] = _indexed(bench, "large", usual * 10)
    large.search("anything", USER)
    resident, private = resident_bytes() - before[0], private_bytes() - before[1]

    engines[f"{usual:,} messages in {sessions:,} sessions"] = _indexed(
        bench, "sessions", usual, sessions
    )
    crowded = _indexed(bench, "crowded", usual)
    engines[f"{usual:,} messages, beside {others:,} other users"] = crowded
    for number in range(others):
        bench.fill(crowded, OTHERS_MESSAGES, user_id=f"other-{number}")
    crowded.flush()

    ask = bench.chatter.question
    cases = {name: preview_cases(bench, engine, ask) for name, engine in engines.items()}
    bench.race([case for row in cases.values() for case in row], calls=10)
    first = next(iter(cases.values()))
    rows: list[list[Cell]] = [
        [name, *(it.ms for it in row), max(a.ms / b.ms for a, b in zip(row, first, strict=True))]
        for name, row in cases.items()
    ]
    yield Table(
        "Question to finished prompt, as the store grows",
        ["One user with", *(f"{name.capitalize()}, ms" for name in SITUATIONS), "Worst ratio"],
        rows,
        f"Medians, each row in a store of its own; ratios are to the first row. Each other user has"
        f" {OTHERS_MESSAGES} messages, embedded and indexed like the rest.",
    )

    large.close()
    folder = bench.folder / "large"
    index = disk_bytes(folder / "index")
    totals = {
        "Resident memory": resident,
        "Of that, not mapped files": private,
        "Store on disk": disk_bytes(folder) - index,
        "Index on disk": index,
    }
    yield Table(
        f"Bytes per message, one user with {usual * 10:,} messages",
        ["Where", "Bytes"],
        [[name, total // (usual * 10)] for name, total in totals.items()],
        "Memory is what the process gained by storing, indexing and searching them, with the"
        " embedding model already loaded. Disk is allocated blocks, after closing.",
    )


def _indexed(bench: Bench, name: str, messages: int, sessions: int | None = None) -> Engine:
    engine = bench.engine(name)
    bench.fill(engine, messages, sessions or max(2, messages // SESSION_MESSAGES))
    engine.flush()
    return engine
