"""LlamaIndex's response types, with what the turn knows about its prompt."""

import asyncio
import queue
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property

from llama_index.core.chat_engine.types import AgentChatResponse, StreamingAgentChatResponse

from llamamem.agent.runner import Runner
from llamamem.agent.turn import Turn
from llamamem.errors import ErasedError, InputError
from llamamem.memory.explanation import Explanation
from llamamem.records.convert import to_message
from llamamem.records.message import Message
from llamamem.runtime.threads import in_thread
from llamamem.stores.turns import Superseded


class _Explained:
    _turn: Turn
    # True if the reply broke off: at the model's length limit, or with its stream.
    cut = False

    @cached_property
    def explanation(self) -> Explanation:
        return self._turn.explanation

    @property
    def warnings(self) -> tuple[str, ...]:
        """Why the model may have seen less than is stored, such as a failed index."""
        return self._turn.warnings


class Reply(_Explained, AgentChatResponse):
    def __init__(self, turn: Turn, message: Message) -> None:
        self._turn, self.cut = turn, message.cut
        metadata = {"warnings": list(turn.warnings), "cut": message.cut}
        super().__init__(response=message.text, sources=turn.sources, metadata=metadata)


class _Stream:
    """The model writes on a thread. The reader stores the reply, so only what it read is kept."""

    def __init__(self, runner: Runner, turn: Turn) -> None:
        self._runner, self._turn = runner, turn
        self.deltas: queue.SimpleQueue[str | None] = queue.SimpleQueue()  # None ends it.
        self.wake: Callable[[], object] = lambda: None
        self.read = ""
        self._written = self._step_start = 0
        self._lock = threading.Lock()
        self._has_ended = False
        runner.open_streams.add(self.abandon)
        self._reply: Future[Message | None] = in_thread(self._write)
        self._reply.add_done_callback(lambda _: self._put(None))

    def finish(self) -> Message:
        """Once all is read: store the reply, or raise what broke the stream."""
        if self._reply.exception() is not None:
            self._end(self._partial() if self.read[self._step_start :] else None)
        reply = self._reply.result() or self._partial()
        self._end(reply)
        return reply

    def abandon(self) -> None:
        self._turn.is_stopped = True
        has_failed = self._reply.done() and self._reply.exception() is not None
        with suppress(ErasedError):
            self._end(None if has_failed and not self.read else self._partial())

    def abandon_soon(self) -> None:
        """For the garbage collector, which may be running inside one of our own locks."""
        if not self._has_ended:
            threading.Thread(target=self.abandon, name="llamamem stream").start()

    def _write(self) -> Message | None:
        reply = self._turn.stream(self._put, self._start_step)
        if reply and self._written == self._step_start:
            self._put(reply.text)  # It was stored before, or is a tool's own result.
        return reply

    def _put(self, delta: str | None) -> None:
        if delta != "":
            self._written += len(delta or "")
            self.deltas.put(delta)
            with suppress(RuntimeError):  # The reader's loop has closed.
                self.wake()

    def _start_step(self) -> None:
        self._step_start = self._written  # Text before a tool call is stored with that call.

    def _partial(self) -> Message:
        return to_message({"role": "assistant", "content": self.read[self._step_start :]}, cut=True)

    def _end(self, reply: Message | None) -> None:
        with self._lock:
            has_ended, self._has_ended = self._has_ended, True
            self._runner.open_streams.discard(self.abandon)
            if reply and not has_ended:
                with suppress(Superseded):  # A repeat of this turn_id has answered it.
                    self._turn.store(reply)


class StreamingReply(_Explained, StreamingAgentChatResponse):
    """Read it to its end. If you stop early, what you read is stored and marked as cut."""

    def __init__(self, runner: Runner, turn: Turn) -> None:
        super().__init__()
        self._turn, self.sources = turn, turn.sources
        self._stream = _Stream(runner, turn)
        weakref.finalize(self, self._stream.abandon_soon).atexit = False

    @property
    def response_gen(self) -> Generator[str]:
        if self._turn.loop:  # Blocking that loop would stop the turn's async tools.
            raise InputError("read what `astream_chat` returns with `async_response_gen()`")
        try:
            while not self.is_done and (delta := self._stream.deltas.get()) is not None:
                yield self._count(delta)
            self._finish()
        finally:
            self.close()

    async def async_response_gen(self) -> AsyncGenerator[str]:
        stream, arrived, loop = self._stream, asyncio.Event(), asyncio.get_running_loop()
        stream.wake = lambda: loop.call_soon_threadsafe(arrived.set)
        try:
            while not self.is_done:
                if stream.deltas.empty():
                    await arrived.wait()
                    arrived.clear()
                elif (delta := stream.deltas.get()) is not None:
                    yield self._count(delta)
                else:
                    await asyncio.shield(asyncio.wrap_future(in_thread(self._finish)))
        finally:
            if not self.is_done:
                await asyncio.shield(asyncio.wrap_future(in_thread(self.close)))

    def close(self) -> None:
        """Stop reading. The turn is stored by the time this returns."""
        if not self.is_done:
            self.is_done = self.cut = True
            self._stream.abandon()

    def __str__(self) -> str:
        return self.response

    def _count(self, delta: str) -> str:
        self._stream.read += delta
        self.response = self.unformatted_response = self._stream.read
        return delta

    def _finish(self) -> None:
        if not self.is_done:
            self.is_done = self.cut = True
            reply = self._stream.finish()
            self.response, self.cut = reply.text, reply.cut
            self.set_source_nodes()
