"""The window turn in other libraries. `last` is how many messages to read, if not by tokens."""

import json
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any

import redis
from agents import SQLiteSession
from agents.extensions.memory import RedisSession
from langchain_core.messages.utils import count_tokens_approximately, trim_messages
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from llama_index.core.base.llms.types import ChatMessage
from llama_index.core.memory import ChatMemoryBuffer, Memory
from sqlalchemy.ext.asyncio import create_async_engine

from llamamem.config.schema import WindowConfig
from scripts.benchmark.bench import USER, Bench
from scripts.benchmark.chatter import Said
from scripts.benchmark.timing import Case
from scripts.benchmark.window_case import memory_case

TOKEN_LIMIT = WindowConfig().token_limit


def file_cases(bench: Bench, size: int, last: int) -> list[Case]:
    history = bench.chatter.messages(size)
    session = bench.enter_context(closing(SQLiteSession(USER, bench.folder / "agents.db")))
    return [
        _agents(bench, session, history, last),
        _llamaindex_memory(bench, history),
        _langgraph(bench, history),
        _chat_memory_buffer(bench, history),
        _raw_sqlite(bench, history, last),
    ]


def redis_cases(bench: Bench, url: str, size: int, last: int) -> list[Case]:
    history = bench.chatter.messages(size)
    session = RedisSession.from_url(USER, url=url)
    bench.callback(lambda: bench.loop.run(session.close()))
    return [_agents(bench, session, history, last), _raw_redis(bench, url, history, last)]


def _new_dicts(bench: Bench) -> partial[list[Said]]:
    return partial(bench.chatter.messages, 2)


def _agents(bench: Bench, session: Any, history: list[Said], last: int) -> Case:
    bench.loop.run(session.add_items(history))

    async def turn(new: list[Said]) -> Any:
        window = await session.get_items(limit=last)
        await session.add_items(new)
        return window

    name = f"OpenAI Agents `{type(session).__name__}`, async"
    return Case(name, turn, _new_dicts(bench), keep=len)


def _llamaindex_memory(bench: Bench, history: list[Said]) -> Case:
    database = create_async_engine(f"sqlite+aiosqlite:///{bench.folder}/llamaindex.db")
    bench.callback(lambda: bench.loop.run(database.dispose()))
    memory = Memory.from_defaults(USER, token_limit=TOKEN_LIMIT, async_engine=database)
    for start in range(0, len(history), 20):
        batch = [ChatMessage(**said) for said in history[start : start + 20]]
        bench.loop.run(memory.aput_messages(batch))
    return memory_case(bench, "LlamaIndex `Memory`", memory, is_async=True)


def _chat_memory_buffer(bench: Bench, history: list[Said]) -> Case:
    messages = [ChatMessage(**said) for said in history]
    memory = ChatMemoryBuffer.from_defaults(messages, token_limit=TOKEN_LIMIT)
    return memory_case(bench, "LlamaIndex `ChatMemoryBuffer`", memory)


def _langgraph(bench: Bench, history: list[Said]) -> Case:
    window: list[Any] = []

    def answer(state: MessagesState) -> dict[str, Any]:
        window[:] = trim_messages(
            state["messages"],
            strategy="last",
            token_counter=count_tokens_approximately,
            max_tokens=TOKEN_LIMIT,
            start_on="human",
        )
        return {"messages": [{"role": "assistant", "content": bench.chatter.response()}]}

    saver = bench.enter_context(SqliteSaver.from_conn_string(str(bench.folder / "langgraph.db")))
    graph: Any = StateGraph(MessagesState).add_node(answer).add_edge(START, "answer").compile(saver)
    thread = {"configurable": {"thread_id": USER}}
    graph.update_state(thread, {"messages": history}, as_node="answer")

    def turn(question: str) -> list[Any]:
        graph.invoke({"messages": [{"role": "user", "content": question}]}, thread)
        return window

    return Case("LangGraph `SqliteSaver`", turn, bench.chatter.statement, keep=len)


def _raw_sqlite(bench: Bench, history: list[Said], last: int) -> Case:
    database = bench.enter_context(closing(sqlite3.connect(bench.folder / "raw.db")))
    database.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
        "CREATE TABLE messages (id INTEGER PRIMARY KEY, body TEXT)"
    )

    def turn(new: Sequence[Said]) -> list[Said]:
        rows = database.execute("SELECT body FROM messages ORDER BY id DESC LIMIT ?", [last])
        window = [json.loads(body) for (body,) in rows][::-1]
        with database:
            bodies = [[json.dumps(said)] for said in new]
            database.executemany("INSERT INTO messages (body) VALUES (?)", bodies)
        return window

    turn(history)
    return Case("Raw SQLite", turn, _new_dicts(bench), keep=len)


def _raw_redis(bench: Bench, url: str, history: list[Said], last: int) -> Case:
    client: Any = bench.enter_context(redis.Redis.from_url(url))

    def turn(new: Sequence[Said]) -> list[Said]:
        window = list(map(json.loads, client.lrange("raw", -last, -1)))
        client.rpush("raw", *map(json.dumps, new))
        return window

    turn(history)
    return Case("Raw Redis", turn, _new_dicts(bench), keep=len)
