"""One turn: build the prompt, ask the model, run its tools, and store each part as it ends."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from functools import cache, partial
from itertools import count
from typing import Any

from llama_index.core.base.llms.types import ChatMessage
from llama_index.core.schema import NodeWithScore
from pydantic import BaseModel

from llamamem.agent.call_runner import CallRunner
from llamamem.agent.context import tool_context
from llamamem.agent.decisions import PendingCall, pending_calls, store_decisions
from llamamem.agent.opening import Opening, check_same_question
from llamamem.agent.output import InvalidOutput, second_chance, validated
from llamamem.agent.prompting import TurnPrompts
from llamamem.agent.runner import Runner
from llamamem.agent.tools import ToolSupplies
from llamamem.agent.turn_lease import TurnLease
from llamamem.errors import InputError, ModelError
from llamamem.memory.buffer import SessionMemory
from llamamem.memory.documents import as_node, documents_in, seen, stored_documents
from llamamem.models import TokenUsage
from llamamem.records.calls import calls_with_results
from llamamem.records.message import Message, is_reply
from llamamem.repository.lists import PROMPTS, Change
from llamamem.repository.open_turn import Superseded
from llamamem.runtime.loops import HOME
from llamamem.runtime.pools import QUICK, SLOW
from llamamem.runtime.tracing import span

# Given to `emit` when the text so far turns out not to be the reply.
STEP_ENDED = object()
_numbers = count()


class Turn:
    """`emit`, if given, gets each piece of text as a string, and each other event as it is."""

    def __init__(
        self,
        runner: Runner,
        opening: Opening,
        session: object,
        memory: SessionMemory,
        emit: Callable[[object], None] | None = None,
    ) -> None:
        self._runner, self._opening, self._emit = runner, opening, emit
        self.stored, self._settings = opening.turn, opening.settings
        self.lease = TurnLease(runner.leases, self.stored)
        self.prompts = TurnPrompts(memory, self._settings, runner.config)
        self._pool = SLOW if self._settings.retriever else memory.pool
        context = cache(partial(tool_context, emit))
        caller = ToolSupplies(session, context, self._tool_loop)
        self.calls = CallRunner(self.stored, self._settings.tools, caller, self._detach, emit)
        self._decisions = opening.decisions
        self.number = next(_numbers)
        self.usage = TokenUsage()
        self.output: BaseModel | None = None
        self.pending: list[PendingCall] = []
        self.source_nodes: list[NodeWithScore] = []
        self._had_earlier_try = False
        # False while it may still be waiting for another process that has the same turn.
        self.has_begun = not (self.stored.question.turn_id or self._decisions)

    async def run(self) -> Message | None:
        """The reply, or None if calls wait for approval. A stream's reader stores the reply."""
        self._loop = asyncio.get_running_loop()
        try:
            with span("turn") as counts:
                if not self.has_begun and not self._stored_reply():
                    await self.lease.acquire()
                    await QUICK.run(self.stored.reload)
                self.has_begun = True
                reply = await self._until_answered()
                counts.update(self.prompts.last.tokens if self.prompts.last else {})
            await self._collect_documents()
            return reply
        finally:
            self.lease.release()

    def store(self, reply: Message) -> None:
        """Store the reply, with the record of its prompt. It may raise `Superseded`."""
        if self._stored_reply():
            return
        also = []
        if prompt := self.prompts.last:
            record = prompt.record(self.stored.question, reply)
            also.append(Change(PROMPTS.of(self.stored.log.session_id), [record]))
        self._let_earlier_streams_go_first()
        self.stored.save([reply], *also, *self._seen_documents())

    async def _until_answered(self) -> Message | None:
        while True:
            try:
                check_same_question(self._opening)
                reply = await self._answer()
                if reply and not self._emit:
                    await QUICK.run(self.store, reply)
                return reply
            except Superseded:  # Another writer has taken the turn further: go on from there.
                await QUICK.run(self.stored.reload)
                self.prompts.last = None

    async def _answer(self) -> Message | None:
        if self.stored.question.has_lost_steps and not (self._decisions or self._stored_reply()):
            raise InputError("this turn's tool calls were forgotten, so it cannot be tried again")
        self._had_earlier_try = len(self.stored.messages) > 1
        if self._decisions or (self._had_earlier_try and not self._stored_reply()):
            await self._uncancelled(self._resume())
        if reply := self._stored_reply():
            return self._checked_again(reply)
        extra: list[ChatMessage] = []
        may_correct = True
        for steps_left in range(self._runner.config.max_tool_steps, -1, -1):
            if await self._is_waiting():
                return None
            reply = None if extra else self.calls.direct_reply()
            if reply is None:
                reply, extra = await self._ask(extra)
            if reply.tool_calls or extra:
                if steps_left and not extra:
                    await self._take_step(reply)
                continue
            try:
                return self._checked(reply)
            except InvalidOutput as problem:
                if not may_correct:
                    raise ModelError("the reply does not fit `output_cls`", str(problem)) from None
                extra, may_correct = second_chance(reply, problem), False
        raise ModelError(
            f"no reply after max_tool_steps ({self._runner.config.max_tool_steps}) steps"
        )

    async def _ask(self, extra: list[ChatMessage]) -> tuple[Message, list[ChatMessage]]:
        """The model's next message, and what to add to the prompt if it must try that again."""
        settings = self._settings
        prompt = await self._pool.run(self.prompts.build, self.stored, extra)
        answer = await settings.model.reply(
            prompt.messages + extra,
            tools=settings.tools.shown,
            schema=settings.output_cls,
            # JSON is held back until it is known to be valid.
            on_delta=None if settings.output_cls else self._emit,
        )
        self.usage += answer.usage
        if self._emit and (answer.retry or answer.message.tool_calls):
            self._emit(STEP_ENDED)
        return answer.message, answer.retry

    async def _take_step(self, step: Message) -> None:
        step = self.calls.marked(step)
        if step.waiting:  # Whoever decides must not take our running calls for interrupted ones.
            await self.lease.acquire()
        if self._runner.streams:
            await QUICK.run(self._let_earlier_streams_go_first)
        documents = self._seen_documents() if step.waiting else []
        await self._uncancelled(self.calls.run_step(step, *documents))

    async def _resume(self) -> None:
        """Carry on from the stored steps, after storing any decisions."""
        decisions, self._decisions, approved = self._decisions, (), []
        if decisions:
            turn_id, tools = self._opening.turn_id, self._settings.tools
            approved = await QUICK.run(store_decisions, self.stored, decisions, turn_id, tools)
        await self.calls.resume(approved)
        if approved:  # The forget tool may have removed some of what the turn had read.
            await QUICK.run(self.stored.reload)

    async def _is_waiting(self) -> bool:
        calls = calls_with_results(self.stored.messages)
        unanswered = {call.key: call for call, result in calls if not result}
        pending = await QUICK.run(pending_calls, self.stored.log) if unanswered else []
        # The turn's own copies have the values that storing may have masked.
        self.pending = [PendingCall.of(unanswered[it.id]) for it in pending if it.id in unanswered]
        if unanswered and not self.pending:  # Somebody has decided or refused them meanwhile.
            raise Superseded
        return bool(self.pending)

    def _stored_reply(self) -> Message | None:
        return next(filter(is_reply, self.stored.messages), None)

    def _checked(self, reply: Message) -> Message:
        if self._settings.output_cls:
            reply, self.output = validated(reply, self._settings.output_cls)
        return reply

    def _checked_again(self, stored_reply: Message) -> Message:
        try:
            self._checked(stored_reply)
        except InvalidOutput as problem:
            is_masked = bool(self.stored.log.repository.redactor)
            cause = " (`privacy.redact` may have masked a value in it)" if is_masked else ""
            raise InputError(
                f"the stored reply does not fit `output_cls`: {problem}{cause}"
            ) from None
        return stored_reply

    def _seen_documents(self) -> list[Change]:
        prompt = self.prompts.last
        return [seen(self.stored, prompt.documents)] if prompt and prompt.documents else []

    async def _collect_documents(self) -> None:
        """Those of this try as they came, and those of earlier tries from the store."""
        prompt, turn = self.prompts.last, self.stored
        stored = []
        if self._had_earlier_try:
            stored = await QUICK.run(stored_documents, turn.log, turn.question.id)
        retrieved = prompt.documents if prompt else ()
        self.source_nodes += retrieved or [as_node(it) for it in stored if not it.result_id]
        results = [result for _, result in calls_with_results(turn.messages) if result]
        for result, output in zip(results, self.calls.sources, strict=True):
            recorded = [as_node(it) for it in stored if it.result_id == result.id]
            self.source_nodes += documents_in(output) or recorded

    def _let_earlier_streams_go_first(self) -> None:
        """A stream that nobody reads yet was still asked before this turn."""
        for stream in list(self._runner.streams.get(self.stored.log.key, ())):
            if stream.is_unread and stream.turn.number < self.number:
                stream.keep_place()

    def _tool_loop(self) -> asyncio.AbstractEventLoop:
        return self._opening.tool_loop.loop if self._loop is HOME.loop else self._loop

    def _detach(self, work: Coroutine[Any, Any, None]) -> Future[None]:
        future = self._runner.detach(work)
        self.lease.keep_until(future)
        return future

    async def _uncancelled(self, work: Coroutine[Any, Any, None]) -> None:
        """A tool that has begun is run to its end and recorded, whatever becomes of the turn."""
        await asyncio.shield(asyncio.wrap_future(self._detach(work)))
