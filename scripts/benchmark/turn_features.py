"""What each option of a turn costs, through each interface, and what encryption costs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.schema import NodeWithScore, QueryBundle, TextNode
from pydantic import BaseModel

from llamamem import Engine, Session, new_key, tool
from llamamem.records.codec import new_id
from scripts.benchmark.bench import USER, Bench
from scripts.benchmark.chatter import Chatter
from scripts.benchmark.model_server import USE_JSON, USE_TOOL
from scripts.benchmark.recall import recalled_hits
from scripts.benchmark.report import Cell, Table
from scripts.benchmark.timing import Case
from scripts.benchmark.turn import TOOLS

SIZES = 200, 2000
SESSION_MESSAGES = 100
DOCUMENTS = 3


class Form(BaseModel):
    """The structured reply."""

    advice: str
    amount: int


class InstantRetriever(BaseRetriever):
    """Finds new documents at no cost, so that only llamamem's handling of them is timed."""

    def __init__(self, chatter: Chatter) -> None:
        super().__init__()
        self._chatter = chatter

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        nodes = [TextNode(text=self._chatter.summary()) for _ in range(DOCUMENTS)]
        return [NodeWithScore(node=node, score=1) for node in nodes]


@tool(approval=True)
def pay_claim(claim_id: str) -> str:
    """Pay an insurance claim."""
    return f"{claim_id} was paid."


@dataclass
class Feature:
    """One way of taking a turn."""

    name: str
    # Something that the last reply has only if the feature did its work.
    proof: Callable[[Any], object] = lambda reply: reply.response
    options: dict[str, Any] = field(default_factory=dict)
    ending: str = ""
    has_turn_id: bool = False

    def case(self, bench: Bench, engine: Engine, ask: Callable[..., Any], is_async: bool) -> Case:
        """The feature through `ask`, which takes what `chat` does. Waiting calls are approved."""

        def turn(question: str) -> Any:
            reply = ask(question, turn_id=new_id() if self.has_turn_id else None, **self.options)
            decisions = [call.approve() for call in reply.pending]
            return ask(decisions, **self.options) if decisions else reply

        async def async_turn(question: str) -> Any:
            turn_id = new_id() if self.has_turn_id else None
            reply = await ask(question, turn_id=turn_id, **self.options)
            decisions = [call.approve() for call in reply.pending]
            return await ask(decisions, **self.options) if decisions else reply

        def question() -> str:
            return f"{bench.chatter.question()} {self.ending}".strip()

        def check(reply: Any) -> None:
            recalled_hits(reply.explanation)
            if not self.proof(reply):
                raise RuntimeError(f"the turn did not use its feature: {self.name}")

        return Case(self.name, async_turn if is_async else turn, question, engine.flush, check)


def through_each_interface(bench: Bench) -> Iterator[Table]:
    url, retriever = bench.model_server(), InstantRetriever(bench.chatter)
    features = [
        Feature("Plain"),
        Feature("`turn_id`", has_turn_id=True),
        Feature("`output_cls`", lambda it: it.output, {"output_cls": Form}, USE_JSON),
        Feature("`retriever`", lambda it: it.source_nodes, {"retriever": retriever}),
        Feature("A tool step", lambda it: it.sources, {"tools": TOOLS}, USE_TOOL),
        Feature("A tool step, approved", lambda it: it.sources, {"tools": [pay_claim]}, USE_TOOL),
    ]
    sizes = [SIZES[0], bench.size(SIZES[1], least=300)]
    grid: dict[tuple[str, int], list[Case]] = {}
    for size in sizes:
        engine = _indexed(bench, f"turns-{size}", url, size)
        for feature in features:
            session = engine.session(USER, "past-0")
            grid[feature.name, size] = [
                feature.case(bench, engine, session.chat, is_async=False),
                feature.case(bench, engine, session.achat, is_async=True),
                feature.case(bench, engine, partial(_stream, session), is_async=False),
                feature.case(bench, engine, partial(_async_stream, session), is_async=True),
            ]
        grid["A tool step", size].append(_stock_case(bench, engine))
    bench.race([case for row in grid.values() for case in row], rounds=3, calls=4)
    interfaces = ["`chat`", "`achat`", "`stream_chat`", "`astream_chat`", "`FunctionAgent`"]
    rows: list[list[Cell]] = []
    for name in (feature.name for feature in features):
        for size in sizes:
            times = [case.ms for case in grid[name, size]]
            rows.append([name, size, *times, *[""] * (len(interfaces) - len(times))])
    yield Table(
        "A whole turn with each option, ms",
        ["Turn", "Messages at the start", *interfaces],
        rows,
        "Medians, with the default config and an instant model, whose calls are included: one, or"
        " two with a tool step. An approved step is two calls of the method. `FunctionAgent` has"
        " `session.memory` and tools from `session.bind`. The turns add to the stored messages.",
    )


def with_a_key(bench: Bench) -> Iterator[Table]:
    url, size, cases = bench.model_server(), bench.size(SIZES[1], least=200), []
    for name, privacy in {"In the clear": {}, "With `privacy.key`": {"key": new_key()}}.items():
        engine = _indexed(bench, f"keys-{len(privacy)}", url, size, privacy=privacy)
        cases.append(Feature(name).case(bench, engine, engine.session(USER, "past-0").chat, False))
    bench.race(cases, calls=15)
    yield Table(
        "Encryption",
        ["Store", "ms", "Times the first"],
        [[case.name, case.ms, case.ms / cases[0].ms] for case in cases],
        f"Medians of {len(cases[0].seconds)} calls of `chat` with recall, on a file that starts"
        f" with {size:,} messages, and with an instant model.",
    )


def _indexed(bench: Bench, name: str, url: str, size: int, **sections: Any) -> Engine:
    engine = bench.engine(name, url, **sections)
    bench.fill(engine, size, size // SESSION_MESSAGES)
    engine.flush()
    return engine


def _stream(session: Session, message: Any, **options: Any) -> Any:
    reply = session.stream_chat(message, **options)
    list(reply.response_gen)
    return reply


async def _async_stream(session: Session, message: Any, **options: Any) -> Any:
    reply = await session.astream_chat(message, **options)
    _ = [delta async for delta in reply.async_response_gen()]
    return reply


def _stock_case(bench: Bench, engine: Engine) -> Case:
    session = engine.session(USER, "past-0")
    agent = FunctionAgent(llm=engine.llm, tools=list(session.bind(TOOLS)), streaming=False)

    async def turn(question: str) -> None:
        if not (await agent.run(question, memory=session.memory)).tool_calls:
            raise RuntimeError("the agent called no tool")

    return Case("stock", turn, lambda: f"{bench.chatter.question()} {USE_TOOL}", engine.flush)
