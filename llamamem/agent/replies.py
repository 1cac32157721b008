"""LlamaIndex's response types, with what the turn knows about itself."""

import asyncio
import json
import weakref
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import aclosing, closing
from functools import cached_property
from typing import Any

from llama_index.core.chat_engine.types import AgentChatResponse, StreamingAgentChatResponse

from llamamem.agent.decisions import PendingCall
from llamamem.agent.stream import END, TurnStream
from llamamem.agent.turn import STEP_ENDED, Turn
from llamamem.errors import InputError
from llamamem.memory.explanation import Explanation, explain_turn
from llamamem.models import TokenUsage
from llamamem.records.calls import calls_with_results
from llamamem.records.message import Message
from llamamem.runtime.loops import HOME
from llamamem.runtime.pools import QUICK


class TurnResults:
    """What whole and streamed replies both tell. A stream has all of it once it is read."""

    _turn: Turn
    # True if the reply broke off: at the model's length limit, or with its stream.
    cut = False

    @cached_property
    def explanation(self) -> Explanation:
        """What the turn's last prompt held. A repeated turn built none, so its record is read."""
        stored = self._turn.stored
        return self._turn.prompts.last or explain_turn(stored.log, stored.question)

    @property
    def warnings(self) -> tuple[str, ...]:
        """Calls whose outcome is unknown, and why recall may have found less than is stored."""
        unknown = [
            f"the outcome of the call {call.key} to {call.name} is unknown; it was not run again"
            for call, result in calls_with_results(self._turn.stored.messages)
            if result and result.outcome == "unknown"
        ]
        prompt = self._turn.prompts.last
        return (*unknown, *(prompt.warnings if prompt else ()))

    @property
    def pending(self) -> list[PendingCall]:
        """The calls that wait for approval. If there are any, the turn has no answer yet."""
        return self._turn.pending

    @property
    def usage(self) -> TokenUsage:
        """The tokens of all the model calls that this request made."""
        return self._turn.usage

    @property
    def output(self) -> Any:
        """An instance of the call's `output_cls`, or None without one."""
        return self._turn.output

    def _text(self, reply: Message | None) -> str:
        """While calls wait, it is whatever the model said as it made them."""
        steps = [it for it in self._turn.stored.messages if it.waiting]
        return (reply or steps[-1]).text


class Reply(TurnResults, AgentChatResponse):
    """What `chat` returns. `response` is the text, and `sources` are the tools' outputs."""

    def __init__(self, turn: Turn, reply: Message | None) -> None:
        self._turn, self.cut = turn, bool(reply and reply.cut)
        metadata = {"warnings": list(self.warnings), "cut": self.cut}
        super().__init__(self._text(reply), turn.calls.sources, metadata=metadata)
        self.source_nodes = turn.source_nodes


class StreamingReply(TurnResults, StreamingAgentChatResponse):
    """Read it to its end, as text or events. If you stop early, what you read is stored as cut."""

    def __init__(self, stream: TurnStream) -> None:
        super().__init__()
        self._stream, self._turn = stream, stream.turn
        weakref.finalize(self, stream.abandon_soon).atexit = False

    @property
    def response_gen(self) -> Generator[str]:
        """The text, piece by piece."""
        with closing(self._read()) as events:
            yield from (event for event in events if isinstance(event, str))

    async def async_response_gen(self) -> AsyncGenerator[str]:
        """As `response_gen`."""
        async with aclosing(self._aread()) as events:
            async for event in events:
                if isinstance(event, str):
                    yield event

    def events(self) -> Generator[Any]:
        """`AgentStream`, `ToolCall`, `ToolCallResult`, `InputRequiredEvent`, and tools' own."""
        with closing(self._read()) as events:
            yield from map(self._as_event, events)
        yield from self._input_required()

    async def stream_events(self) -> AsyncGenerator[Any]:
        """As `events`."""
        async with aclosing(self._aread()) as events:
            async for event in events:
                yield self._as_event(event)
        for event in self._input_required():
            yield event

    def close(self) -> None:
        """Stop reading. The turn is stored by the time this returns."""
        if not self.is_done:
            self.is_done = self.cut = True
            self._stream.abandon()
            self.sources = self._turn.calls.sources

    async def aclose(self) -> None:
        """As `close`."""
        if not self.is_done:
            self._stream.stop()
            await asyncio.shield(asyncio.wrap_future(QUICK.submit(self.close)))

    def __str__(self) -> str:
        return self.response

    def _read(self) -> Generator[object]:
        if self._stream.loop is not HOME.loop:  # Blocking that loop would stop the turn.
            raise InputError("read what `astream_chat` returns with `async_response_gen()`")
        try:
            while not self.is_done and (event := self._stream.next()) is not END:
                if event is not STEP_ENDED:
                    yield self._noted(event)
            self._finish()
        finally:
            self.close()

    async def _aread(self) -> AsyncGenerator[object]:
        try:
            while not self.is_done and (event := await self._stream.anext()) is not END:
                if event is not STEP_ENDED:
                    yield self._noted(event)
            await asyncio.shield(asyncio.wrap_future(QUICK.submit(self._finish)))
        finally:
            await self.aclose()

    def _noted(self, event: object) -> object:
        if isinstance(event, str):
            self.response = self.unformatted_response = self.response + event
        return event

    def _finish(self) -> None:
        if not self.is_done:
            self.is_done = self.cut = True
            try:
                reply = self._stream.finish()
            finally:
                self.sources, self.source_nodes = self._turn.calls.sources, self._turn.source_nodes
            self.response, self.cut = self._text(reply), bool(reply and reply.cut)

    def _as_event(self, event: object) -> object:
        if not isinstance(event, str):
            return event
        from llama_index.core.agent.workflow import AgentStream

        return AgentStream(delta=event, response=self.response, current_agent_name="Agent")

    def _input_required(self) -> Iterator[object]:
        from llama_index.core.workflow import InputRequiredEvent

        for call in self.pending:
            prefix = f"Approve {call.name}({json.dumps(call.arguments, ensure_ascii=False)})? "
            fields: dict[str, Any] = {"prefix": prefix, "call": call}
            yield InputRequiredEvent(**fields)
