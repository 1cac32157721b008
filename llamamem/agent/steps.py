"""One step of a turn, taken by LlamaIndex's `FunctionAgent` or `ReActAgent`.

The turn drives the agent a step at a time, not through `run`. That way it can budget every
prompt and store every tool result at once.
"""

from collections.abc import Coroutine
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from llama_index.core.base.llms.types import ChatMessage, TextBlock, ToolCallBlock
from llama_index.core.llms.llm import ToolSelection
from msgspec.structs import replace

from llamamem.agent.model_call import ModelCall, OnDelta
from llamamem.agent.tools import Toolbox
from llamamem.errors import ModelError
from llamamem.models import Model
from llamamem.records.codec import new_id, storable_json
from llamamem.records.convert import to_message
from llamamem.records.message import (
    Message,
    arguments_text,
    call_block,
    parsed_arguments,
    with_blocks,
)

if TYPE_CHECKING:
    from llama_index.core.agent.workflow import AgentOutput, BaseWorkflowAgent


@dataclass
class Step:
    """The model's message: a reply, or calls. With `retry`, send those too and ask again."""

    message: Message
    retry: list[ChatMessage] = field(default_factory=list)


class Stepper:
    def __init__(self, model: Model, toolbox: Toolbox, system_prompt: str | None) -> None:
        self._model, self._tools, self._system_prompt = model, toolbox.tools, system_prompt

    def take(self, messages: list[ChatMessage], on_delta: OnDelta | None) -> Step:
        """`messages` start with the system prompt, if there is one."""
        call = ModelCall(self._model.llm, on_delta)
        with self._model.calling():
            if not self._calls_functions:
                messages = [_as_react_text(message) for message in messages]
            if not self._tools:
                step = Step(_as_assistant(call.ask("chat", messages).message))
            elif self._calls_functions:
                output = self._agent_step(call, messages)
                step = Step(_with_calls(_as_assistant(output.response), output.tool_calls))
            else:
                step = self._react_step(call, messages)
        if call.is_cut and step.message.tool_calls:
            raise ModelError("the model's tool call was cut off, so it was not run")
        step.message = replace(step.message, cut=call.is_cut)
        return step

    @cached_property
    def _calls_functions(self) -> bool:
        return self._model.llm.metadata.is_function_calling_model

    @cached_property
    def _agent(self) -> BaseWorkflowAgent:
        from llama_index.core.agent.workflow import FunctionAgent, ReActAgent

        kind = FunctionAgent if self._calls_functions else ReActAgent
        return kind(llm=self._model.llm, system_prompt=self._system_prompt, streaming=False)

    def _agent_step(self, call: ModelCall, messages: list[ChatMessage]) -> AgentOutput:
        agent = self._agent.model_copy(update={"llm": call})
        blank: Any = _BlankContext()
        return _finish(agent.take_step(blank, messages, self._tools, memory=blank))

    def _react_step(self, call: ModelCall, messages: list[ChatMessage]) -> Step:
        if call.on_delta:
            call.on_delta = _answer_only(call.on_delta)
        output = self._agent_step(call, messages)
        if output.retry_messages and not call.is_cut:
            return Step(_as_assistant(output.response), output.retry_messages)
        text = output.response.content or ""
        answer = "" if output.tool_calls else text.split("Answer:", 1)[-1].strip()
        message = to_message({"role": "assistant", "content": answer or None})
        return Step(_with_calls(message, output.tool_calls))


class _BlankContext:
    """An agent context that keeps nothing: the steps so far are in the prompt already."""

    is_running = False

    @property
    def store(self) -> _BlankContext:
        return self

    async def get(self, path: str, default: object = None) -> object:
        return default

    async def set(self, path: str, value: object) -> None: ...

    def write_event_to_stream(self, event: object) -> None: ...


def _finish[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never waits. All that a step awaits is `ModelCall`, which blocks."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    coroutine.close()
    raise RuntimeError("an agent step waited for the event loop")


def _as_assistant(message: ChatMessage) -> Message:
    return replace(to_message(message), role="assistant")


def _with_calls(message: Message, calls: list[ToolSelection]) -> Message:
    """`message` with the calls as the agent parsed them, each with an id."""
    if not calls:
        return message
    blocks = [b for b in message.blocks if b["block_type"] != "tool_call" and b.get("text") != ""]
    # LlamaIndex guesses at broken JSON. A tool must not run on a guess, so those stay as they are.
    sent = message.tool_calls if len(message.tool_calls) == len(calls) else []
    for call, block in zip_longest(calls, sent):
        is_broken = block and parsed_arguments(block) is None
        arguments = block["tool_kwargs"] if is_broken else storable_json(call.tool_kwargs)
        blocks.append(call_block(call.tool_id or f"call_{new_id()}", call.tool_name, arguments))
    return with_blocks(message, blocks)


def _as_react_text(message: ChatMessage) -> ChatMessage:
    """Tool steps as ReAct writes them, for a model that knows no tool messages."""
    if message.role == "tool":
        blocks = [TextBlock(text=f"Observation: {message.content or ''}")]
        return ChatMessage(role="user", blocks=blocks)
    actions = [
        f"Action: {block.tool_name}\nAction Input: {arguments_text(block.model_dump())}"
        for block in message.blocks
        if isinstance(block, ToolCallBlock)
    ]
    if not actions:
        return message
    thought = f"Thought: {message.content or 'I need a tool.'}"
    return ChatMessage(role="assistant", content="\n".join([thought, *actions]))


def _answer_only(on_delta: OnDelta) -> OnDelta:
    """Stream what follows `Answer:`, and none of the thoughts and actions before it."""
    held, is_answer = "", False

    def forward(delta: str) -> bool:
        nonlocal held, is_answer
        held += delta
        if not is_answer:
            before, _, answer = held.partition("Answer:")
            if "Action:" in before or not answer.strip():
                return on_delta("")
            held, is_answer = answer.lstrip(), True
        ready = held.rstrip()  # The stored reply has no space at its end.
        held = held[len(ready) :]
        return on_delta(ready)

    return forward
