"""One conversation of one user."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from functools import cached_property, partial
from typing import Any, Unpack

from llama_index.core.base.llms.types import ChatMessage
from llama_index.core.chat_engine.types import BaseChatEngine
from llama_index.core.tools import BaseTool
from pydantic_core import core_schema

from llamamem.agent.decisions import PendingCall, pending_calls
from llamamem.agent.opening import Asked, GivenHistory, Opening, open_turn, to_question
from llamamem.agent.prompting import TurnPrompts
from llamamem.agent.replies import Reply, StreamingReply
from llamamem.agent.runner import ChatOptions, Runner
from llamamem.agent.stream import TurnStream
from llamamem.agent.tools import ToolLike
from llamamem.agent.turn import Turn
from llamamem.errors import InputError
from llamamem.memory.buffer import SessionMemory
from llamamem.memory.explanation import Explanation, explain_turn
from llamamem.memory.session_view import SessionView
from llamamem.records.codec import storable_json, storable_text, to_timestamp
from llamamem.records.convert import to_history
from llamamem.records.derived import Summary
from llamamem.records.message import Message
from llamamem.repository import branching, directory
from llamamem.repository.names import check_id, check_limit, user_id_of
from llamamem.repository.open_turn import OpenTurn
from llamamem.repository.state import SessionState
from llamamem.runtime.loops import HOME
from llamamem.runtime.pools import QUICK
from llamamem.runtime.tracing import untraced
from llamamem.runtime.twins import async_twin


class Session(BaseChatEngine):
    """Get one from `engine.session`. It keeps nothing itself, so threads and tasks can share it.

    Each method that can wait has an async twin, whose name starts with `a`.
    """

    def __init__(self, view: SessionView, runner: Runner) -> None:
        self._view, self._log, self._runner = view, view.log, runner
        # `owner` is the user's name in the repository, which includes their tenant.
        self.owner, self.session_id = view.log.key
        self.user_id = user_id_of(self.owner)
        self.state = SessionState(view.log)

    def __repr__(self) -> str:
        return f"Session(user_id={self.user_id!r}, session_id={self.session_id!r})"

    @untraced
    def chat(
        self,
        message: Asked,
        chat_history: GivenHistory = None,
        turn_id: str | None = None,
        **options: Unpack[ChatOptions],
    ) -> Reply:
        """Answer a message, or carry on after a list of decisions on pending calls.

        A failed call stores nothing but its tool steps. Repeating a `turn_id` gives the stored
        reply, or goes on after the stored steps. Of a `chat_history`, what is new is stored, and
        system messages are sent with this call.
        """
        return HOME.wait_for(self._answer(self._open(message, chat_history, turn_id, options)))

    @untraced
    async def achat(
        self,
        message: Asked,
        chat_history: GivenHistory = None,
        turn_id: str | None = None,
        **options: Unpack[ChatOptions],
    ) -> Reply:
        """As `chat`. Cancelling closes the model's request, and lets running tools finish."""
        return await self._answer(
            await QUICK.run(self._open, message, chat_history, turn_id, options)
        )

    @untraced
    def stream_chat(
        self,
        message: Asked,
        chat_history: GivenHistory = None,
        turn_id: str | None = None,
        **options: Unpack[ChatOptions],
    ) -> StreamingReply:
        """As `chat`, but it returns at once. Read `response_gen` or `events()` to the end."""
        return self._stream(self._open(message, chat_history, turn_id, options), HOME.loop)

    @untraced
    async def astream_chat(
        self,
        message: Asked,
        chat_history: GivenHistory = None,
        turn_id: str | None = None,
        **options: Unpack[ChatOptions],
    ) -> StreamingReply:
        """As `stream_chat`. Read `async_response_gen()` or `stream_events()` to the end."""
        opening = await QUICK.run(self._open, message, chat_history, turn_id, options)
        return self._stream(opening, asyncio.get_running_loop())

    def chat_repl(self) -> None:
        """Chat in the terminal, going on from where the session stands."""
        _repl(lambda message: print(self.chat(message), end=""))

    def streaming_chat_repl(self) -> None:
        """As `chat_repl`, with replies printed as they come."""
        _repl(lambda message: self.stream_chat(message).print_response_stream())

    def pending(self) -> list[PendingCall]:
        """The calls that wait for approval, whichever process made them."""
        return pending_calls(self._log)

    def bind(self, tools: Iterable[ToolLike]) -> list[BaseTool]:
        """The tools for a stock agent: they get this session, and each step is stored as it runs.

        Run the agent with `memory=session.memory`.
        """
        from llamamem.agent.binding import bind

        return bind(tools, self, self.memory, self._runner)

    @property
    def view(self) -> SessionView:
        """The session's log, shared owners and zone, for adapters to other frameworks."""
        return self._view

    @cached_property
    def memory(self) -> SessionMemory:
        """This session as a `ChatMemoryBuffer`, for any LlamaIndex agent or chat engine."""
        return SessionMemory.of(self._view)

    @property
    def chat_history(self) -> list[ChatMessage]:
        """Every stored message, exactly as said."""
        return to_history(self.messages())

    def messages(self, limit: int | None = None, before: str | None = None) -> list[Message]:
        """The stored messages, oldest first: the newest `limit`, before the one with that id."""
        check_limit(limit)
        if before is not None:
            check_id(before, "before")
        return self._log.page(limit, before)

    def describe(self, title: str | None = None, metadata: Mapping[str, Any] | None = None) -> None:
        """Set what `engine.sessions` shows, without moving the session in that list.

        Keys that `metadata` leaves out stay. An empty title, or a value of None, removes one.
        """
        if not isinstance(title, str | None):
            raise InputError(f"a title is a string, not {type(title).__name__}")
        if not isinstance(metadata, Mapping | None) or any(
            type(it) is not str for it in metadata or ()
        ):
            raise InputError("metadata is a dict whose keys are strings")
        title = title and storable_text(title)
        directory.describe(self._log, title, storable_json(dict(metadata or {})))

    def summaries(self) -> list[Summary]:
        """The summaries of the session's older parts, and last that of the whole, if it has one."""
        return self._log.shown_summaries()

    def preview(
        self,
        message: str | ChatMessage,
        now: datetime | str | None = None,
        **options: Unpack[ChatOptions],
    ) -> Explanation:
        """The prompt that `chat` would send at `now`. Calls no language model; stores nothing."""
        question = to_question(message, self._view.zone)
        prompts = TurnPrompts(self.memory, self._runner.settings(options), self._runner.config)
        moment = None if now is None else to_timestamp(now, self._view.zone)
        return prompts.build(OpenTurn(self._log, *self._log.fenced_tail(), question), now=moment)

    def explain(self, turn: int | str | Message = -1) -> Explanation:
        """What a past turn's prompt held.

        `turn` counts from 1 or back from -1, or is a `turn_id` or the turn's stored question.
        """
        return explain_turn(self._log, turn)

    def rewind(self, turns: int = 1) -> list[ChatMessage]:
        """Remove the last turns and all that was derived from them. `state` stays as it is."""
        return to_history(branching.rewind(self._log, turns))

    def fork(self, session_id: str) -> Session:
        """Copy this session, with its state, to a new one of the same user."""
        target = self._log.logs.log(self.owner, session_id)
        branching.fork(self._log, target)
        return Session(self._view._replace(log=target), self._runner)

    @untraced
    def reset(self) -> None:
        """Erase this session, with all that was derived from it."""
        self.memory.reset()

    apending = async_twin(pending)
    amessages = async_twin(messages)
    adescribe = async_twin(describe)
    asummaries = async_twin(summaries)
    apreview = async_twin(preview, is_slow=True)
    aexplain = async_twin(explain)
    arewind = async_twin(rewind)
    afork = async_twin(fork)
    areset = async_twin(reset, is_slow=True)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        """Lets `FunctionTool.from_defaults` read a tool that takes a session."""
        return core_schema.any_schema()

    def _open(
        self, message: Asked, history: GivenHistory, turn_id: str | None, options: ChatOptions
    ) -> Opening:
        return open_turn(self._view, message, history, turn_id, self._runner.settings(options))

    async def _answer(self, opening: Opening) -> Reply:
        turn = Turn(self._runner, opening, self, self.memory)
        return Reply(turn, await turn.run())

    def _stream(self, opening: Opening, loop: asyncio.AbstractEventLoop) -> StreamingReply:
        make_turn = partial(Turn, self._runner, opening, self, self.memory)
        return StreamingReply(TurnStream(self._runner, make_turn, loop))


def _repl(answer: Callable[[str], None]) -> None:
    print('Type "exit" to exit.\n')
    while (message := input("Human: ")) != "exit":
        print("Assistant: ", end="", flush=True)
        answer(message)
        print("\n")
