"""One turn: build the prompt, ask the model, run its tools, and store each part as it ends."""

import asyncio
from collections.abc import Callable
from concurrent.futures import wait
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from llama_index.core.base.llms.types import ChatMessage, TextBlock
from llama_index.core.tools import ToolOutput

from llamamem.errors import InputError, ModelError
from llamamem.memory.explanation import Explanation, explain_turn
from llamamem.memory.repair import results_after
from llamamem.models import ModelReply
from llamamem.records.codec import encode
from llamamem.records.convert import to_message
from llamamem.records.message import Block, Message, is_reply, total_tokens
from llamamem.runtime.loops import HOME
from llamamem.runtime.threads import in_thread
from llamamem.runtime.tracing import span
from llamamem.stores.session_log import SessionLog
from llamamem.stores.turns import OpenTurn, Superseded

if TYPE_CHECKING:
    from llamamem.agent.runner import Runner


class Turn:
    def __init__(
        self,
        runner: Runner,
        log: SessionLog,
        question: Message,
        session: object,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        """`session` is what tools are handed, and `loop` is where async tools run."""
        self._runner, self._log, self._question = runner, log, question
        self._session, self.loop = session, loop
        self._open: OpenTurn | None = None
        self._explanation: Explanation | None = None
        self.sources: list[ToolOutput] = []
        # Set from another thread, once nobody waits for the reply any more.
        self.is_stopped = False

    @property
    def explanation(self) -> Explanation:
        """Of the last prompt. A repeated `turn_id` built none, so its record is read."""
        return self._explanation or explain_turn(self._log, self._question.turn_id or -1)

    @property
    def warnings(self) -> tuple[str, ...]:
        return self._explanation.warnings if self._explanation else ()

    def complete(self) -> Message | None:
        """Get the reply and store it. None if the turn was stopped."""
        return self._run(None, lambda: None, store_reply=True)

    def stream(
        self, on_delta: Callable[[str], None], on_step: Callable[[], None]
    ) -> Message | None:
        """Get the reply, but leave it to the stream's reader to `store` what was really read."""

        def forward(delta: str) -> bool:
            on_delta(delta)
            return not self.is_stopped

        return self._run(forward, on_step, store_reply=False)

    def store(self, reply: Message) -> None:
        turn = self._open or self._begin()
        if not is_reply(turn.messages[-1]):
            record = self._explanation.record(turn.question, reply) if self._explanation else None
            with self._runner.on_a_core():
                turn.save([reply], record)

    def _begin(self) -> OpenTurn:
        self._open = OpenTurn(self._log, self._question, self._runner.turn_index)
        if self._open.question.blocks != self._question.blocks:
            raise InputError(f"turn_id {self._question.turn_id!r} was used for another message")
        return self._open

    def _run(
        self, on_delta: Callable[[str], bool] | None, on_step: Callable[[], None], store_reply: bool
    ) -> Message | None:
        with self._runner.one_at_a_time(self._log, self._question.turn_id), span("turn") as counts:
            while True:
                try:
                    reply = self._answer(self._begin(), on_delta, on_step)
                    counts.update(self._explanation.tokens if self._explanation else {})
                    if reply and store_reply and not self.is_stopped:
                        self.store(reply)
                    return reply
                except Superseded:  # Another process ran the same turn_id: go on from its work.
                    self._explanation = None

    def _answer(
        self, turn: OpenTurn, on_delta: Callable[[str], bool] | None, on_step: Callable[[], None]
    ) -> Message | None:
        if is_reply(turn.messages[-1]):
            return turn.messages[-1]
        direct = self._resume_calls(turn)
        retry: list[ChatMessage] = []
        for steps_left in range(self._runner.max_tool_steps, -1, -1):
            if direct or self.is_stopped:
                return direct
            self._explanation = self._runner.prompt(
                self._log,
                turn.before,
                turn.messages,
                self._explanation.recalled if self._explanation else None,
                total_tokens([to_message(message) for message in retry]),
            )
            ask: Any = partial(self._runner.model.reply, tools=self._runner.toolbox.tools)
            step: ModelReply = HOME.wait_for(
                ask(self._explanation.messages + retry, on_delta=on_delta)
            )
            if not step.retry and not step.message.tool_calls:
                return step.message
            on_step()
            retry = step.retry
            if steps_left and not retry and not self.is_stopped:
                direct = self._run_calls(turn, step.message.tool_calls, step.message)
        raise ModelError(f"no reply after max_tool_steps ({self._runner.max_tool_steps}) steps")

    def _resume_calls(self, turn: OpenTurn) -> Message | None:
        """Run the calls of the last stored step that have no result yet."""
        steps = [index for index, message in enumerate(turn.messages) if message.tool_calls]
        if not steps:
            return None
        calls, results = (
            turn.messages[steps[-1]].tool_calls,
            results_after(turn.messages, steps[-1]),
        )
        unanswered = [call for call, found in zip(calls, results, strict=True) if not found]
        return self._run_calls(turn, unanswered) if unanswered else None

    def _run_calls(
        self, turn: OpenTurn, calls: list[Block], step: Message | None = None
    ) -> Message | None:
        """Run the calls side by side. Returns the reply, if a tool's result is to be the reply."""

        def run(call: Block) -> ToolOutput:
            output = self._runner.toolbox.run(call, self._session, self._context, self.loop)
            extras = {"tool_call_id": call["tool_call_id"], "name": call["tool_name"]}
            result = ChatMessage(role="tool", blocks=output.blocks, additional_kwargs=extras)
            turn.save([*filter(None, [step]), _storable_result(result)])
            return output

        with self._runner.running_tools():
            others = [in_thread(partial(run, call)) for call in calls[1:]]
            try:
                outputs = [run(calls[0])]
            finally:
                wait(others)
            outputs += [other.result() for other in others]
        self.sources += outputs
        for output in outputs:
            if self._runner.toolbox.ends_turn(output.tool_name) and not output.is_error:
                return to_message({"role": "assistant", "content": output.content})
        return None

    @cached_property
    def _context(self) -> object:
        """For LlamaIndex tools that take a workflow `Context`. It lasts for the turn."""
        from llama_index.core.agent.workflow.agent_context import SimpleAgentContext
        from workflows.context.state_store import DictState, InMemoryStateStore

        return SimpleAgentContext(InMemoryStateStore(DictState(state={})))


def _storable_result(result: ChatMessage) -> Message:
    """The tool has run, so that must be recorded even if its result is past the size limit."""
    try:
        message = to_message(result)
        encode(message)
    except InputError as error:
        result.blocks = [TextBlock(text=f"The tool ran, but its result was not kept: {error}")]
        return to_message(result)
    return message
