"""`session.memory`: a `ChatMemoryBuffer` for our runner and for any LlamaIndex agent or engine."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, Self

from llama_index.core.base.llms.types import ChatMessage
from llama_index.core.memory import ChatMemoryBuffer
from pydantic import PrivateAttr, model_serializer

from llamamem.memory.builder import PromptRequest
from llamamem.memory.prompt import Prompt
from llamamem.memory.session_view import SessionView, source_named
from llamamem.memory.stock_turns import CallerState, StockTurns
from llamamem.records.convert import to_history, to_message
from llamamem.records.message import Message, count_blocks, is_reply, split_turns, text_block
from llamamem.records.tokens import count_tokens
from llamamem.repository.names import scope_of
from llamamem.repository.tail import Tail
from llamamem.runtime.pools import QUICK, ThreadPool
from llamamem.runtime.tracing import workflow_run_id
from llamamem.stores.keys import chat_key, parse_chat_key


class SessionMemory(ChatMemoryBuffer):
    """One session's window and recall. Get it from `session.memory`."""

    _parts: tuple[SessionView, StockTurns] = PrivateAttr()

    @classmethod
    def of(cls, view: SessionView) -> Self:
        """The memory of one session."""
        source, log = view.source, view.log
        memory = cls(
            token_limit=source.builder.window.token_limit,
            chat_store=source.store.seen_through(source.logs, scope_of(log.owner)),
            chat_store_key=chat_key(source.store.prefix, *log.key),
            tokenizer_fn=_tokens,
        )
        memory._parts = view, StockTurns(log)
        return memory

    @classmethod
    def class_name(cls) -> str:
        """The name that LlamaIndex's dumps give it."""
        return "SessionMemory"

    @property
    def turns(self) -> StockTurns:
        """The turns that stock runners have open on this memory."""
        return self._parts[1]

    @property
    def pool(self) -> ThreadPool:
        """Where async callers build its prompts."""
        return self._parts[0].source.builder.pool

    def build_prompt(self, request: PromptRequest) -> Prompt:
        """The window and all that goes with it. Every runner's prompt is made here."""
        source, log, shared, zone = self._parts[0]
        builder = source.builder
        if self.token_limit != builder.window.token_limit:
            builder = replace(builder, window=replace(builder.window, token_limit=self.token_limit))
        now = request.now.astimezone(zone) if request.now else datetime.now(zone)
        return builder.build(log, request, shared, now)

    def get(
        self, input: str | ChatMessage | None = None, initial_token_count: int = 0, **kwargs: Any
    ) -> list[ChatMessage]:
        """The window, with what is recalled for `input` or else for the newest user message."""
        messages, progress = self._read(input, initial_token_count)
        self.turns.follow(progress)
        return messages

    async def aget(
        self, input: str | ChatMessage | None = None, initial_token_count: int = 0, **kwargs: Any
    ) -> list[ChatMessage]:
        """As `get`."""
        messages, progress = await self.pool.run(self._read, input, initial_token_count)
        self.turns.follow(progress)
        return messages

    def get_all(self) -> list[ChatMessage]:
        """Every stored message, exactly as said."""
        return to_history(self._parts[0].log.read().history)

    def put(self, message: ChatMessage) -> None:
        """Store a message at once."""
        self.put_messages([message])

    async def aput(self, message: ChatMessage) -> None:
        """As `put`."""
        await self.aput_messages([message])

    def put_messages(self, messages: list[ChatMessage]) -> None:
        """Store the messages in one commit."""
        if messages:
            self.turns.follow(self._store(messages))

    async def aput_messages(self, messages: list[ChatMessage]) -> None:
        """As `put_messages`."""
        if messages:
            self.turns.follow(await QUICK.run(self._store, messages))

    def set(self, messages: list[ChatMessage]) -> None:
        """Store what is new or edited in `messages`. An unrelated or empty list replaces them."""
        self.turns.hand_back(list(map(to_message, messages)))

    def reset(self) -> None:
        """Erase the session, with all that was derived from it."""
        view, turns = self._parts
        view.source.erase(*view.log.key)
        if progress := turns.own():
            progress.turn = progress.read_fence = None

    # The inherited versions of these would go straight to the store.

    async def aget_all(self) -> list[ChatMessage]:
        """As `get_all`."""
        return await QUICK.run(self.get_all)

    async def aset(self, messages: list[ChatMessage]) -> None:
        """As `set`."""
        await QUICK.run(self.set, messages)

    async def areset(self) -> None:
        """As `reset`."""
        await QUICK.run(self.reset)

    def _read(
        self, given: str | ChatMessage | None, reserved: int
    ) -> tuple[list[ChatMessage], CallerState]:
        view, turns = self._parts
        tail, fence = view.log.fenced_tail(self.token_limit)
        in_agent = workflow_run_id() is not None
        progress = (turns.current() if in_agent else turns.own()) or CallerState()
        open_turn = progress.turn if progress.is_open or in_agent else None
        turn = open_turn.as_said(_unfinished(tail, open_turn.question)) if open_turn else ()
        query = (given.content if isinstance(given, ChatMessage) else given) or None
        if query and (newest := turn or _unfinished(tail)) and newest[0].text == query:
            query = None
        request = PromptRequest(
            tail=tail,
            fences=[fence, open_turn.fence] if open_turn else [fence],
            turn=turn,
            left_out={message.id for message in progress.early_steps},
            query=query,
            recalled=progress.recalled if open_turn and not query else None,
            other_tokens=reserved + (count_blocks([text_block(query)]) if query else 0),
        )
        prompt = self.build_prompt(request)
        return prompt.chat_messages(), CallerState(
            turn=open_turn,
            was_asked=True,
            read_fence=fence,
            read_query=query,
            recalled=prompt.recalled if in_agent and progress.is_open and not query else None,
            early_steps=progress.early_steps,
        )

    def _store(self, messages: list[ChatMessage]) -> CallerState:
        return self.turns.store([to_message(message) for message in messages])

    # A copy or a dump is a handle on the same session: it holds no message and no secret.

    @model_serializer
    def custom_model_dump(self, *_: object) -> dict[str, Any]:
        """Makes pydantic's dumps the same as `to_dict`."""
        return self.to_dict()

    def to_dict(self, **kwargs: Any) -> dict[str, Any]:
        """What `from_dict` needs to find the session again, in any process."""
        view, turns = self._parts
        return {
            "class_name": self.class_name(),
            "store": view.source.name,
            "chat_store_key": self.chat_store_key,
            "token_limit": self.token_limit,
            "scope": scope_of(view.log.owner),
            "shared": list(view.shared),
            "timezone": view.zone.key,
            "open_turn": turns.dump(),
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any], **kwargs: Any) -> Self:
        """The memory that was dumped. An engine must be open on its store."""
        source = source_named(data["store"])
        ids = parse_chat_key(source.store.prefix, data["chat_store_key"], data.get("scope", ""))
        log = source.logs.log(*ids)
        memory = cls.of(source.view(log, data.get("shared", ()), data.get("timezone", "UTC")))
        memory.token_limit = data["token_limit"]
        if open_turn := data.get("open_turn"):
            memory.turns.load(open_turn)
        return memory

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_dict, (self.to_dict(),)

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        return self.__copy__()


def _tokens(text: str) -> list[None]:
    """For LlamaIndex's own counts, which take its length. The default loads a second encoder."""
    return [None] * count_tokens(text)


def _unfinished(tail: Tail, question: Message | None = None) -> Sequence[Message]:
    """The stored turn of `question`, or else the newest, if it has no reply yet."""
    turns = reversed(split_turns(tail.history))
    turn = next((turn for turn in turns if question is None or turn[0].id == question.id), ())
    return turn if turn and not is_reply(turn[-1]) else ()
