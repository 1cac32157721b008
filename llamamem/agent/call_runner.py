"""Runs each tool call at most once: it is stored before it runs, and its result right after."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from llama_index.core.base.llms.types import ChatMessage
from llama_index.core.tools import ToolOutput
from msgspec.structs import replace

from llamamem.agent.marks import Marks
from llamamem.agent.tools import Toolbox, ToolSupplies
from llamamem.errors import InputError, StoreError
from llamamem.memory.documents import documents_in, seen
from llamamem.records.calls import StoredCall, calls_with_results
from llamamem.records.codec import encode
from llamamem.records.convert import to_chat_message, to_message
from llamamem.records.message import Message, parsed_arguments, text_block
from llamamem.repository.lists import Change
from llamamem.repository.open_turn import OpenTurn
from llamamem.runtime.pools import QUICK

UNKNOWN_OUTCOME = (
    "The outcome of this call is unknown: it was interrupted, and may or may not have taken "
    "effect. It was not run again. Do not repeat it; tell the user that it needs checking."
)
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.1, 2.0

# Begins work that goes on even if the turn is cancelled.
type Detach = Callable[[Coroutine[Any, Any, None]], Future[None]]


class CallRunner:
    """The tool calls of one turn. Its coroutines must not be cancelled."""

    def __init__(
        self,
        turn: OpenTurn,
        tools: Toolbox,
        caller: ToolSupplies,
        detach: Detach,
        emit: Callable[[object], None] | None = None,
    ) -> None:
        self._turn, self._tools, self._caller = turn, tools, caller
        self._detach, self._emit = detach, emit
        # What the tools returned in this process, by call.
        self._outputs: dict[str, ToolOutput] = {}

    def marked(self, step: Message) -> Message:
        """`step`, noting which of its calls need approval."""
        waiting = [
            number
            for number, call in enumerate(step.tool_calls)
            if (tool := self._tools.get(call["tool_name"])) and tool.marks.approval
            if parsed_arguments(call) is not None
        ]
        return replace(step, waiting=tuple(waiting))

    async def run_step(self, step: Message, *also: Change) -> None:
        """Store a new step with `also`, then run its calls that need no approval."""
        await QUICK.run(self._turn.save, [step], *also)
        await self.run([call for call, _ in calls_with_results([step]) if not call.needs_approval])

    async def resume(self, approved: Sequence[StoredCall]) -> None:
        """Run the calls that were just approved, and settle any that an earlier try left open."""
        await self.run([*approved, *await QUICK.run(self._settle_interrupted, approved)])

    async def run(self, calls: Sequence[StoredCall]) -> None:
        """Run stored calls side by side. All end before any failure is raised."""
        for outcome in await asyncio.gather(*map(self._run, calls), return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    async def record(self, call: StoredCall, output: ToolOutput) -> Message:
        """Store a call's result. If the store is down, that is raised, and tried until it works."""
        self._outputs[call.key] = output
        nodes = documents_in(output)
        result = await QUICK.run(_result, call, output, is_from_documents=nodes is not None)
        also = [seen(self._turn, nodes, result.id)] if nodes else []
        save = partial(self._turn.save, [result], *also, is_exclusive=False)
        try:
            await QUICK.run(save)
        except StoreError:
            self._detach(_keep_trying(save))
            raise
        return result

    @property
    def sources(self) -> list[ToolOutput]:
        """The output of each of the turn's calls, those of earlier tries too."""
        return [
            self._outputs.get(call.key) or _stored_output(call, result)
            for call, result in calls_with_results(self._turn.messages)
            if result
        ]

    def direct_reply(self) -> Message | None:
        """The reply, if the last step called a tool whose result is to be the reply."""
        calls = calls_with_results(self._turn.messages)
        for call, result in calls:
            is_last = call.step is calls[-1][0].step
            if is_last and result and not result.outcome and self._tools.ends_turn(call.name):
                reply = to_message({"role": "assistant", "content": result.text})
                return replace(reply, is_from_documents=result.is_from_documents)
        return None

    def _settle_interrupted(self, approved: Sequence[StoredCall]) -> list[StoredCall]:
        """Record the unknown outcomes, and return the calls that may be run again instead."""
        log, repeats = self._turn.log, []
        granted = {it.call for it in log.approvals().records if it.is_granted}
        not_begun = {call.key for call in (*approved, *log.waiting(log.tail())[0])}
        for call, result in calls_with_results(self._turn.messages):
            if result or call.key in not_begun:
                continue
            marks = tool.marks if (tool := self._tools.get(call.name)) else Marks()
            is_allowed = call.key in granted or not (call.needs_approval or marks.approval)
            if marks.repeatable and is_allowed and not call.is_masked:
                repeats.append(call)
            else:
                self._turn.save([call.result([text_block(UNKNOWN_OUTCOME)], outcome="unknown")])
        return repeats

    async def _run(self, call: StoredCall) -> None:
        self._tell(call)
        with self._turn.fence.around():
            output = await self._tools.run(call, self._caller)
        await self.record(call, output)
        self._tell(call, output)

    def _tell(self, call: StoredCall, output: ToolOutput | None = None) -> None:
        if self._emit:
            from llama_index.core.agent.workflow import ToolCall, ToolCallResult

            fields: dict[str, Any] = {"tool_name": call.name, "tool_id": call.block["tool_call_id"]}
            fields["tool_kwargs"] = parsed_arguments(call.block) or {}
            if output is None:
                self._emit(ToolCall(**fields))
            else:
                is_direct = self._tools.ends_turn(call.name)
                self._emit(ToolCallResult(**fields, tool_output=output, return_direct=is_direct))


async def _keep_trying(save: Callable[[], None]) -> None:
    """It ends with the engine, whose repository then raises another error."""
    pause = FIRST_RETRY_SECONDS
    while True:
        await asyncio.sleep(pause)
        try:
            return await QUICK.run(save)
        except StoreError:
            pause = min(pause * 2, LONGEST_RETRY_SECONDS)


def _result(call: StoredCall, output: ToolOutput, is_from_documents: bool) -> Message:
    """The tool has run, so that must be recorded even if what it returned cannot be."""
    fields = {"outcome": "failed" if output.is_error else None}
    try:
        blocks = to_message(ChatMessage(role="tool", blocks=output.blocks)).blocks
        result = call.result(blocks, is_from_documents=is_from_documents, **fields)
        encode(result)
    except (InputError, OSError) as error:
        note = f"The tool ran, but its result was not kept: {error}"
        return call.result([text_block(note)], **fields)
    return result


def _stored_output(call: StoredCall, result: Message) -> ToolOutput:
    return ToolOutput(
        tool_name=call.name,
        blocks=to_chat_message(result).blocks,
        raw_input={"args": (), "kwargs": parsed_arguments(call.block) or {}},
        raw_output=result.text,
        is_error=result.outcome is not None,
    )
