"""Runs tools, and hands the session and the call's id to those that ask for them."""

import asyncio
import copy
import inspect
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any

from llama_index.core.tools import (
    AsyncBaseTool,
    BaseTool,
    FunctionTool,
    QueryEngineTool,
    RetrieverTool,
    ToolOutput,
)

from llamamem.agent.marks import CallId, marks_of
from llamamem.agent.tool_schemas import (
    Supplied,
    function_tool,
    supplied_parameters,
    without_parameters,
)
from llamamem.errors import ConfigError
from llamamem.records.calls import StoredCall
from llamamem.records.message import parsed_arguments
from llamamem.runtime.loops import run_on
from llamamem.runtime.pools import SLOW

type ToolLike = BaseTool | Callable[..., Any]


@dataclass(frozen=True)
class ToolSupplies:
    """What a turn has to offer its tools."""

    session: object
    # Makes what a tool gets for a `Context` parameter.
    context: Callable[[], object]
    # Where async tools run.
    loop: Callable[[], asyncio.AbstractEventLoop]


class Tool:
    """A function or a LlamaIndex tool, ready to be shown to a model and run."""

    def __init__(self, given: ToolLike) -> None:
        if not callable(given):
            raise ConfigError(
                f"a tool is a function or a LlamaIndex tool, not {type(given).__name__}"
            )
        self.marks = marks_of(given)
        self._supplied: Supplied = {}
        self._tool: BaseTool
        if isinstance(given, FunctionTool):
            self._supplied = supplied_parameters(given.real_fn)
            for name in given.partial_params:
                self._supplied.pop(name, None)
            self._tool = given
            self.shown: BaseTool = FunctionTool(given.fn, without_parameters(given, self._supplied))
        elif isinstance(given, BaseTool):
            self._tool = self.shown = given
        else:
            self._supplied = supplied_parameters(given)
            self._tool = self.shown = function_tool(given, self._supplied)
        self.name = self.shown.metadata.get_name()

    async def run(self, given: dict[str, Any], call_key: str, caller: ToolSupplies) -> ToolOutput:
        """Call it with the model's arguments. Whatever it raises is raised."""
        tool, supplied = self._tool, {"Session": caller.session, "CallId": CallId(call_key)}
        hidden = {name: supplied[kind] for name, kind in self._supplied.items()}
        if isinstance(tool, FunctionTool):
            hidden = tool.partial_params | hidden
            hidden |= {tool.ctx_param_name: caller.context()} if tool.ctx_param_name else {}
        arguments = given | hidden  # The model cannot set these, even if it guesses their names.
        if isinstance(tool, AsyncBaseTool) and _is_async(tool):
            output = await run_on(caller.loop(), tool.acall(**arguments))
        else:
            output = await SLOW.run(tool, **arguments)
        if inspect.isawaitable(output.raw_output):  # An async function behind a plain wrapper.
            output.raw_output = await run_on(caller.loop(), _awaited(output.raw_output))
            output.content = str(output.raw_output)
        output.raw_input = {"args": (), "kwargs": {k: given[k] for k in given if k not in hidden}}
        return output


class Toolbox:
    """The tools of one turn, by name."""

    def __init__(self, tools: Iterable[ToolLike | Tool]) -> None:
        self._by_name: dict[str, Tool] = {}
        for tool in (it if isinstance(it, Tool) else Tool(it) for it in tools):
            if self._by_name.setdefault(tool.name, tool) is not tool:
                raise ConfigError(f"two tools are named {tool.name}")
        self.shown = [tool.shown for tool in self._by_name.values()]

    def get(self, name: str) -> Tool | None:
        """The tool of that name, if there is one."""
        return self._by_name.get(name)

    def ends_turn(self, name: str) -> bool:
        """Whether this tool's result is itself the reply."""
        return name in self._by_name and self._by_name[name].shown.metadata.return_direct

    async def run(self, call: StoredCall, caller: ToolSupplies) -> ToolOutput:
        """Run a call. A failure becomes the result, for the model to act on."""
        if (tool := self.get(call.name)) is None:
            return failed_output(call, f"There is no tool named {call.name}.")
        if (arguments := parsed_arguments(call.block)) is None:
            return failed_output(call, "The tool was not run: its arguments are not a JSON object.")
        try:
            return await tool.run(copy.deepcopy(arguments), call.key, caller)
        except Exception as error:
            return failed_output(call, str(error) or type(error).__name__, error)


def failed_output(call: StoredCall, text: str, error: Exception | None = None) -> ToolOutput:
    """The output of a call that gave no result of its own."""
    return ToolOutput(
        content=text,
        tool_name=call.name,
        raw_input={"args": (), "kwargs": parsed_arguments(call.block) or {}},
        raw_output=text,
        is_error=True,
        exception=error,
    )


def _is_async(tool: AsyncBaseTool) -> bool:
    if isinstance(tool, FunctionTool):
        return inspect.iscoroutinefunction(tool.real_fn)
    # The async methods of these block, or fail, on a vector store that has no async client.
    return not isinstance(tool, RetrieverTool | QueryEngineTool)


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result
