"""Carries a turn's events to its reader. The reader stores the reply, so what it read is kept."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from llamamem.agent.runner import Runner
from llamamem.agent.turn import STEP_ENDED, Turn
from llamamem.errors import ErasedError, LlamaMemError
from llamamem.records.convert import to_message
from llamamem.records.message import Block, Message
from llamamem.repository.open_turn import Superseded
from llamamem.runtime.loops import HOME
from llamamem.runtime.pools import QUICK
from llamamem.runtime.waking import Waker

# After the last event.
END = object()
# How long a repeat of the turn is held back for this stream's reader, once the model is done.
READER_SECONDS = 2.0

_registry_lock = threading.Lock()
# Reading a token takes microseconds, so many readers can be woken at once.
_readers = Waker(batch=256)


class TurnStream:
    """The turn runs on `loop` from the start, whether or not anybody reads."""

    def __init__(
        self,
        runner: Runner,
        make_turn: Callable[[Callable[[object], None]], Turn],
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        self._runner, self.loop = runner, loop
        self.turn = make_turn(self._put)
        self.is_unread = True
        self._events: deque[object] = deque()
        self._wake: Callable[[], object] | None = None
        # The pieces of the current step's text that were read, and whether any has been sent.
        self._read: list[str] = []
        self._has_sent_text = False
        self._lock = threading.Lock()
        self._has_ended = False
        self._reader_done: Future[None] = Future()
        self.turn.lease.keep_until(self._reader_done)
        with _registry_lock:
            runner.streams.setdefault(self.turn.stored.log.key, []).append(self)
        self._outcome = asyncio.run_coroutine_threadsafe(self.turn.run(), loop)
        self._outcome.add_done_callback(self._after_turn)

    def next(self) -> object:
        """The next event, or `END`."""
        while not self._events:
            arrived = threading.Event()
            self._wake = arrived.set
            if not self._events:
                arrived.wait()
        return self._take()

    async def anext(self) -> object:
        """As `next`."""
        while not self._events:
            arrived = asyncio.get_running_loop().create_future()
            self._wake = partial(_readers.wake, arrived)
            if not self._events:
                await arrived
        return self._take()

    def finish(self) -> Message | None:
        """Once all is read: store the reply, or raise what broke the stream."""
        if self._outcome.cancelled():
            self.abandon()
            raise LlamaMemError("the turn was stopped: its engine or its event loop has closed")
        if error := self._outcome.exception():
            self._end(self._partial() if self._read else None)
            raise error
        self._end(reply := self._outcome.result())
        return reply

    def abandon(self) -> None:
        """Stop the turn, and store what was read of its reply as cut."""
        is_running = self.stop() or self._outcome.cancelled()
        has_reply = is_running or self._read or not self._outcome.exception()
        with suppress(ErasedError):
            self._end(self._partial() if has_reply and not self.turn.pending else None)

    def stop(self) -> bool:
        """Close the model's request. False if the turn had ended already."""
        return self._outcome.cancel()

    def abandon_soon(self) -> None:
        """For the garbage collector, which may be running inside one of our own locks."""
        if not self._has_ended:
            HOME.loop.call_soon_threadsafe(QUICK.submit, self.abandon)

    def keep_place(self) -> None:
        """Store the question now, so that later turns come after it."""
        with self._lock, suppress(ErasedError, Superseded):
            if not self._has_ended:
                self.turn.stored.keep_place()

    def _put(self, event: object) -> None:
        if isinstance(event, str) or event is STEP_ENDED:
            self._has_sent_text = event is not STEP_ENDED
        self._events.append(event)
        if wake := self._wake:
            self._wake = None
            wake()

    def _take(self) -> object:
        self.is_unread = False
        event = self._events[0] if self._events[0] is END else self._events.popleft()
        if isinstance(event, str):
            self._read.append(event)
        elif event is STEP_ENDED:
            self._read = []  # Text before a tool call is stored with that call.
        return event

    def _after_turn(self, outcome: Future[Message | None]) -> None:
        reply = None if outcome.cancelled() or outcome.exception() else outcome.result()
        if reply and reply.text and not self._has_sent_text:
            self._put(reply.text)  # It was stored before, or validated, or is a tool's own result.
        self._put(END)
        if self.turn.lease.is_held:
            HOME.loop.call_soon_threadsafe(
                HOME.loop.call_later, READER_SECONDS, self._reader_done.cancel
            )

    def _partial(self) -> Message:
        return to_message({"role": "assistant", "content": "".join(self._read)}, cut=True)

    def _end(self, reply: Message | None) -> None:
        with self._lock:
            if self._has_ended:
                return
            self._has_ended = True
            try:
                if reply and self.turn.has_begun:
                    self._store(reply)
            finally:
                self._reader_done.cancel()
                self._unregister()

    def _store(self, reply: Message) -> None:
        """Store it, unless a repeat of this `turn_id` has answered the turn or taken it further."""
        turn = self.turn.stored
        answered = _whole_parts(turn.messages)
        while _whole_parts(turn.messages) == answered:
            try:
                self.turn.store(reply)
                return
            except Superseded:  # The repeat may have stored only the question, or a cut reply.
                if reply.cut:
                    return
                turn.reload()

    def _unregister(self) -> None:
        streams, key = self._runner.streams, self.turn.stored.log.key
        with _registry_lock:
            streams[key] = [stream for stream in streams.get(key, ()) if stream is not self]
            if not streams[key]:
                del streams[key]


def _whole_parts(turn: Sequence[Message]) -> list[list[Block]]:
    return [message.blocks for message in turn if not message.cut]
