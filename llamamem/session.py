"""One conversation of one user."""

import asyncio
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

from llama_index.core.base.llms.types import ChatMessage
from llama_index.core.chat_engine.types import BaseChatEngine
from pydantic_core import core_schema

from llamamem.agent.replies import Reply, StreamingReply
from llamamem.agent.runner import Runner
from llamamem.agent.turn import Turn
from llamamem.errors import InputError
from llamamem.memory.buffer import MemorySource, SessionMemory
from llamamem.memory.explanation import Explanation, explain_turn
from llamamem.memory.merge import store_history
from llamamem.records.codec import encode
from llamamem.records.convert import to_history, to_message
from llamamem.records.derived import Summary
from llamamem.records.message import Message
from llamamem.runtime.threads import in_thread
from llamamem.runtime.tracing import untraced
from llamamem.stores import branching
from llamamem.stores.session_log import SessionLog
from llamamem.stores.state import SessionState

Question = str | ChatMessage
History = Sequence[ChatMessage] | None


class Session(BaseChatEngine):
    """Get one from `engine.session`. It keeps nothing itself, so threads and tasks can share it.

    A failed call stores nothing, except the tool steps that ran. Repeating a `turn_id` returns
    the stored reply, or goes on after the stored steps. Of a `chat_history`, what is new is stored.
    """

    def __init__(self, log: SessionLog, runner: Runner, memories: MemorySource) -> None:
        self.user_id, self.session_id = log.key
        self.state = SessionState(log)
        self._log, self._runner, self._memories = log, runner, memories

    def __repr__(self) -> str:
        return f"Session(user_id={self.user_id!r}, session_id={self.session_id!r})"

    @untraced
    def chat(
        self, message: Question, chat_history: History = None, turn_id: str | None = None
    ) -> Reply:
        return _reply(self._turn(message, chat_history, turn_id))

    @untraced
    async def achat(
        self, message: Question, chat_history: History = None, turn_id: str | None = None
    ) -> Reply:
        turn = await self._async_turn(message, chat_history, turn_id)
        try:
            return await asyncio.wrap_future(in_thread(lambda: _reply(turn)))
        except asyncio.CancelledError:
            turn.is_stopped = True
            raise

    @untraced
    def stream_chat(
        self, message: Question, chat_history: History = None, turn_id: str | None = None
    ) -> StreamingReply:
        return StreamingReply(self._runner, self._turn(message, chat_history, turn_id))

    @untraced
    async def astream_chat(
        self, message: Question, chat_history: History = None, turn_id: str | None = None
    ) -> StreamingReply:
        return StreamingReply(self._runner, await self._async_turn(message, chat_history, turn_id))

    def chat_repl(self) -> None:
        """Chat in the terminal, going on from where the session stands."""
        _repl(lambda message: print(self.chat(message), end=""))

    def streaming_chat_repl(self) -> None:
        _repl(lambda message: self.stream_chat(message).print_response_stream())

    @cached_property
    def memory(self) -> SessionMemory:
        return self._memories.memory(self._log)

    @property
    def chat_history(self) -> list[ChatMessage]:
        """Every stored message, exactly as said."""
        return to_history(self.messages())

    def messages(self) -> list[Message]:
        """The stored records, with their times and token counts."""
        return list(self._log.read().messages)

    def summaries(self) -> list[Summary]:
        return [summary for summary in self._log.summaries() if summary.text]

    def preview(self, message: Question) -> Explanation:
        """The prompt that `chat` would send. Calls no language model, and stores nothing."""
        return self._runner.prompt(self._log, self._log.tail(), [_question(message, None)])

    def explain(self, turn: int | str = -1) -> Explanation:
        """What a past turn's prompt held. `turn` counts from 1, back from -1, or is a `turn_id`."""
        return explain_turn(self._log, turn)

    def rewind(self, turns: int = 1) -> list[ChatMessage]:
        """Remove the last turns and all that was derived from them. `state` stays as it is."""
        return to_history(branching.rewind(self._log, turns))

    def fork(self, session_id: str) -> Session:
        """Copy this session, with its state, to a new one of the same user."""
        target = self._log.sessions.log(self.user_id, session_id)
        branching.fork(self._log, target)
        return Session(target, self._runner, self._memories)

    @untraced
    def reset(self) -> None:
        """Erase this session, with all that was derived from it."""
        self.memory.reset()

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        """Lets `FunctionTool.from_defaults` read a tool that takes a session."""
        return core_schema.any_schema()

    def _turn(
        self,
        message: Question,
        history: History,
        turn_id: str | None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> Turn:
        question = _question(message, turn_id)
        given = list(map(to_message, history or ()))
        if given and (given[-1].role, given[-1].blocks) == (question.role, question.blocks):
            given.pop()  # Chat UIs often add the question to their history before they ask it.
        if given:
            store_history(self._log, given, may_replace=False)
        return Turn(self._runner, self._log, question, self, loop)

    async def _async_turn(self, message: Question, history: History, turn_id: str | None) -> Turn:
        loop = asyncio.get_running_loop()
        make = partial(self._turn, message, history, turn_id, loop)
        return await asyncio.wrap_future(in_thread(make))


def _question(message: Question, turn_id: str | None) -> Message:
    if turn_id is not None and not (isinstance(turn_id, str) and turn_id.isprintable() and turn_id):
        raise InputError("turn_id must be a string of printable characters, and not empty")
    given = {"role": "user", "content": message} if isinstance(message, str) else message
    if not isinstance(message, str | ChatMessage):
        raise InputError(f"a message is a string or a ChatMessage, not {type(message).__name__}")
    question = to_message(given, turn_id=turn_id)
    if question.role != "user":
        raise InputError(f"`chat` takes a user message, not one with the role {question.role}")
    encode(question)  # Refuse one that is too large now, not after paying for its reply.
    return question


def _reply(turn: Turn) -> Reply:
    message = turn.complete()
    if message is None:
        raise asyncio.CancelledError
    return Reply(turn, message)


def _repl(answer: Callable[[str], None]) -> None:
    print('Type "exit" to exit.\n')
    while (message := input("Human: ")) != "exit":
        print("Assistant: ", end="", flush=True)
        answer(message)
        print("\n")
