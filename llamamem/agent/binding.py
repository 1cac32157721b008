"""Tools for stock agents, which tell the memory of their steps only when the turn ends."""

import asyncio
from collections.abc import Iterable
from typing import Any

from llama_index.core.base.llms.types import ChatMessage
from llama_index.core.tools import BaseTool, FunctionTool, ToolOutput
from llama_index.core.workflow import Context
from workflows.runtime.types.results import WaitingForEvent

from llamamem.agent.call_runner import CallRunner
from llamamem.agent.runner import Runner
from llamamem.agent.tools import Tool, Toolbox, ToolLike, ToolSupplies, failed_output
from llamamem.errors import ConfigError, InputError
from llamamem.memory.buffer import SessionMemory
from llamamem.memory.stock_turns import CallerState, not_among
from llamamem.records.calls import StoredCall, calls_with_results
from llamamem.records.codec import new_id, storable_json
from llamamem.records.convert import to_message
from llamamem.records.message import call_block, new_message, parsed_arguments
from llamamem.repository.open_turn import OpenTurn
from llamamem.runtime.pools import QUICK

_CONTEXT = "llamamem_context"


def bind(
    tools: Iterable[ToolLike], session: object, memory: SessionMemory, runner: Runner
) -> list[BaseTool]:
    """The tools, each wrapped so that it gets `session` and its steps are stored as they run."""
    if not isinstance(tools, Iterable):
        raise InputError("`bind` takes a list of tools")
    try:
        return [BoundTool(Tool(it), session, memory, runner) for it in tools]
    except ConfigError as error:
        raise InputError(str(error)) from None


class BoundTool(FunctionTool):
    """Agents hand their `Context` to a `FunctionTool` only, and it has the call's own message."""

    def __init__(self, tool: Tool, session: object, memory: SessionMemory, runner: Runner) -> None:
        if tool.marks.approval:
            raise InputError(
                f"{tool.name} needs approval, which a stock agent cannot wait for: "
                "pass it to `session.chat(tools=...)` instead"
            )
        super().__init__(async_fn=self._run, metadata=tool.shown.metadata)
        self._tool, self._session, self._memory, self._runner = tool, session, memory, runner

    def call(self, *args: Any, **kwargs: Any) -> ToolOutput:
        """As `acall`."""
        output: ToolOutput = self.fn(kwargs.pop(_CONTEXT, None), **kwargs)
        return output

    async def acall(self, *args: Any, **kwargs: Any) -> ToolOutput:
        """Store the call, run the tool, and store its result."""
        return await self._run(kwargs.pop(_CONTEXT, None), **kwargs)

    async def _run(self, llamamem_context: Context, /, **arguments: Any) -> ToolOutput:
        context, loop = llamamem_context, asyncio.get_running_loop()
        caller = ToolSupplies(self._session, lambda: context, lambda: loop)
        if context is None:  # It is called by hand, outside any turn.
            return await self._tool.run(arguments, new_id(), caller)
        memory = await context.store.get("memory", default=None)
        is_ours = isinstance(memory, SessionMemory)
        progress = memory.turns.current() if is_ours else CallerState()
        if progress.turn is None or memory.chat_store_key != self._memory.chat_store_key:
            raise InputError("run the agent with `memory=session.memory` of the tool's own session")
        held = await context.store.get("scratchpad", default=[])
        call = await QUICK.run(self._store_call, progress, progress.turn, held, arguments)
        work = self._run_and_record(call, arguments, progress, progress.turn, caller)
        return await asyncio.shield(asyncio.wrap_future(self._runner.detach(work)))

    def _store_call(
        self,
        progress: CallerState,
        turn: OpenTurn,
        held: list[ChatMessage],
        arguments: dict[str, Any],
    ) -> StoredCall:
        """Store the steps that the agent holds, and find this call among them."""
        with progress.lock:
            new = not_among(progress.early_steps, list(map(to_message, held)))
            calls = calls_with_results([*progress.early_steps, *new])
            candidates = [
                call
                for call, result in calls
                if not result and call.name == self._tool.name and call.key not in progress.running
            ]
            same = [it for it in candidates if parsed_arguments(it.block) == arguments]
            if (call := next(iter(same or candidates), None)) is None:  # ReAct keeps no messages.
                block = call_block(f"call_{new_id()}", self._tool.name, storable_json(arguments))
                call = StoredCall(new_message("assistant", [block]), 0)
                new.append(call.step)
            if new:
                turn.save(new, is_exclusive=False)
            progress.early_steps.extend(new)
            progress.running.add(call.key)
            return call

    async def _run_and_record(
        self,
        call: StoredCall,
        arguments: dict[str, Any],
        progress: CallerState,
        turn: OpenTurn,
        caller: ToolSupplies,
    ) -> ToolOutput:
        try:
            with turn.fence.around():
                output = await self._tool.run(arguments, call.key, caller)
        except WaitingForEvent:  # The agent pauses, and calls the tool again with the answer.
            progress.running.discard(call.key)
            raise
        except Exception as error:
            output = failed_output(call, str(error) or type(error).__name__, error)
        recorder = CallRunner(turn, Toolbox([]), caller, self._runner.detach)
        progress.early_steps.append(await recorder.record(call, output))
        return output
