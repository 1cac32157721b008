"""`session.memory`: a `ChatMemoryBuffer` for any LlamaIndex agent or chat engine."""

import asyncio
import hashlib
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, Self

from llama_index.core.base.llms.types import ChatMessage
from llama_index.core.memory import ChatMemoryBuffer
from pydantic import PrivateAttr, model_serializer

from llamamem.errors import InputError
from llamamem.memory.builder import PromptBuilder
from llamamem.memory.merge import store_history
from llamamem.records.convert import to_history, to_message
from llamamem.records.message import Message, count_blocks, is_reply, split_turns, text_block
from llamamem.records.prompt import Recalled
from llamamem.runtime.cache import Cache
from llamamem.runtime.tracing import workflow_run_id
from llamamem.stores.base import Store
from llamamem.stores.names import parse_chat_key
from llamamem.stores.session_log import SessionLog, Sessions, Tail
from llamamem.stores.turns import OpenTurn

MAX_OPEN_RUNS = 1000


@dataclass
class _Run:
    """A stock runner stores the question first and the reply later. This ties the two together."""

    turn: OpenTurn
    was_asked: bool = False
    # Agents read the memory again after each tool step and after the reply. One recall serves all.
    recalled: Recalled | None = None


# Chat engines keep one context for a turn. Agents do not, but their steps share a run id.
_context_key: ContextVar[object] = ContextVar("llamamem_run", default=None)
_sources: weakref.WeakSet[MemorySource] = weakref.WeakSet()


@dataclass(eq=False)
class MemorySource:
    """Makes an engine's memories. A dumped memory names its store, and finds it again here."""

    store: Store
    logs: Sessions
    builder: PromptBuilder
    erase: Callable[[str, str], object]
    runs: Cache[tuple[str, str, object], _Run] = field(default_factory=lambda: Cache(MAX_OPEN_RUNS))

    def __post_init__(self) -> None:
        self.name = hashlib.sha256(
            f"{self.store.location} {self.store.prefix}".encode()
        ).hexdigest()
        _sources.add(self)

    def memory(self, log: SessionLog) -> SessionMemory:
        memory = SessionMemory(
            token_limit=self.builder.window.token_limit,
            chat_store=self.store,
            chat_store_key=self.store.key(log.user_id, log.session_id),
        )
        memory._parts = self, log
        return memory


class SessionMemory(ChatMemoryBuffer):
    _parts: tuple[MemorySource, SessionLog] = PrivateAttr()

    @classmethod
    def class_name(cls) -> str:
        return "SessionMemory"

    def get(
        self, input: str | ChatMessage | None = None, initial_token_count: int = 0, **kwargs: Any
    ) -> list[ChatMessage]:
        """The window, with what is recalled for `input` or else for the newest user message."""
        source, log = self._parts
        builder, tail = source.builder, log.tail(self.token_limit)
        if self.token_limit != builder.window.token_limit:
            builder = replace(builder, window=replace(builder.window, token_limit=self.token_limit))
        turn: Sequence[Message] = ()
        if run := self._run():
            run.was_asked = True
            turn = _unfinished(tail, run.turn.question)
        query = (input.content if isinstance(input, ChatMessage) else input) or None
        if query:
            newest = turn or _unfinished(tail)
            query = None if newest and newest[0].text == query else query
        reserved = initial_token_count + (count_blocks([text_block(query)]) if query else 0)
        is_answered = run and is_reply(run.turn.messages[-1])
        known = run.recalled if run and not query and (turn or is_answered) else None
        prompt = builder.build(log, tail, turn, query=query, recalled=known, other_tokens=reserved)
        if is_answered:
            source.runs.drop((*log.key, _run_key()))
        elif run and not query and workflow_run_id():
            run.recalled = prompt.recalled
        return prompt.chat_messages()

    def get_all(self) -> list[ChatMessage]:
        return to_history(self._parts[1].read().messages)

    def put(self, message: ChatMessage) -> None:
        self.put_messages([message])

    def put_messages(self, messages: list[ChatMessage]) -> None:
        """Store the messages in one commit."""
        self._follow(self._store(messages))

    def set(self, messages: list[ChatMessage]) -> None:
        """Store what is new in `messages`. An unrelated or empty list replaces the messages."""
        store_history(self._parts[1], list(map(to_message, messages)), may_replace=True)

    def reset(self) -> None:
        """Erase the session, with all that was derived from it."""
        source, log = self._parts
        source.erase(log.user_id, log.session_id)
        source.runs.drop((*log.key, _run_key()))

    # The inherited versions of these would go straight to the store.

    async def aget_all(self) -> list[ChatMessage]:
        return await asyncio.to_thread(self.get_all)

    async def aput(self, message: ChatMessage) -> None:
        await self.aput_messages([message])

    async def aput_messages(self, messages: list[ChatMessage]) -> None:
        self._follow(await asyncio.to_thread(self._store, messages))

    async def aset(self, messages: list[ChatMessage]) -> None:
        await asyncio.to_thread(self.set, messages)

    async def areset(self) -> None:
        await asyncio.to_thread(self.reset)

    def _store(self, messages: list[ChatMessage]) -> _Run | None:
        """Returns the run that a lone question opens."""
        log, run, new = self._parts[1], self._run(), list(map(to_message, messages))
        if len(new) == 1 and new[0].role == "user":
            turn = OpenTurn(log, new[0])
            last = turn.before.messages[-1] if turn.before.messages else None
            is_repeat = last and last.role == "user" and last.blocks == new[0].blocks
            if last and is_repeat and (run is None or run.was_asked):
                turn.adopt(last)  # The model call failed, and the caller is trying again.
            else:
                turn.save([])
            return _Run(turn)
        if run and new and new[0].role != "user":
            run.turn.save(new)
            if is_reply(new[-1]) and not run.recalled:
                self._parts[0].runs.drop((*log.key, _run_key()))
        elif new:
            log.append(new)
        return None

    def _follow(self, run: _Run | None) -> None:
        if run:
            source, log = self._parts
            key = workflow_run_id() or object()
            _context_key.set(key)
            source.runs.put((*log.key, key), run)

    def _run(self) -> _Run | None:
        """The caller's own unanswered turn in this session."""
        source, log = self._parts
        return source.runs.get((*log.key, _run_key()))

    # A copy or a dump is a handle on the same session: it holds no message and no secret.

    @model_serializer
    def custom_model_dump(self, *_: object) -> dict[str, Any]:
        return self.to_dict()

    def to_dict(self, **kwargs: Any) -> dict[str, Any]:
        return {
            "class_name": self.class_name(),
            "store": self._parts[0].name,
            "chat_store_key": self.chat_store_key,
            "token_limit": self.token_limit,
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any], **kwargs: Any) -> SessionMemory:
        for source in list(_sources):
            if source.name == data["store"] and not source.logs.ledger.closed:
                ids = parse_chat_key(source.store.prefix, data["chat_store_key"])
                memory = source.memory(source.logs.log(*ids))
                memory.token_limit = data["token_limit"]
                return memory
        raise InputError("to load this memory, first create an engine on the store that it used")

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_dict, (self.to_dict(),)

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        return self.__copy__()


def _run_key() -> object:
    return workflow_run_id() or _context_key.get()


def _unfinished(tail: Tail, question: Message | None = None) -> Sequence[Message]:
    """The stored turn of `question`, or else the newest, if it has no reply yet."""
    turns = reversed(split_turns(tail.messages))
    turn = next((turn for turn in turns if question is None or turn[0].id == question.id), ())
    return turn if turn and not is_reply(turn[-1]) else ()
