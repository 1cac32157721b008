"""What all of an engine's turns share: the model, the tools, and the prompt."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property

from llama_index.core.base.llms.types import ChatMessage

from llamamem.agent.tools import Toolbox
from llamamem.memory.builder import PromptBuilder
from llamamem.memory.explanation import Explanation
from llamamem.models import Model
from llamamem.records.message import Message, count_blocks, text_block
from llamamem.records.prompt import Recalled
from llamamem.runtime.fair_pool import FairPool
from llamamem.runtime.forking import restart_after_fork
from llamamem.stores.session_log import SessionLog, Tail
from llamamem.stores.turns import TurnIndex

# How long `close` waits for running tools, whose results would otherwise go unrecorded.
TOOL_WAIT_SECONDS = 30
CORE_WAIT_SECONDS = 0.5


class Runner:
    def __init__(
        self,
        model: Model,
        toolbox: Toolbox,
        builder: PromptBuilder,
        *,
        system_prompt: str | None,
        max_tool_steps: int,
        recall_limit: int,
    ) -> None:
        self.toolbox, self.max_tool_steps = toolbox, max_tool_steps
        self.model = model
        self.turn_index = TurnIndex()
        self._builder, self._system_prompt = builder, system_prompt
        self._limits = {"window": builder.window.token_limit, "recall": recall_limit}
        self.after_fork()
        restart_after_fork(self)

    def after_fork(self) -> None:
        self._running_tools: set[Future[None]] = set()
        self._cores = FairPool(range((os.cpu_count() or 1) + 1), CORE_WAIT_SECONDS)
        self._guard = threading.Lock()
        self._turn_locks: weakref.WeakValueDictionary[object, threading.Lock] = (
            weakref.WeakValueDictionary()
        )
        # For each stream that has not ended: how to end it.
        self.open_streams: set[Callable[[], None]] = set()

    def prompt(
        self,
        log: SessionLog,
        tail: Tail,
        turn: Sequence[Message],
        recalled: Recalled | None = None,
        other_tokens: int = 0,
    ) -> Explanation:
        """The prompt for the next model call of `turn`."""
        cut = {message.id for message in turn if message.cut}
        if cut:  # A turn that is tried again starts its reply afresh.
            tail = tail._replace(messages=[m for m in tail.messages if m.id not in cut])
            turn = [message for message in turn if not message.cut]
        with self.on_a_core():
            prompt = self._builder.build(
                log, tail, turn, recalled=recalled, other_tokens=other_tokens
            )
        messages = prompt.chat_messages()
        if self._system_prompt:
            messages.insert(0, ChatMessage(role="system", content=self._system_prompt))
        return Explanation.of(prompt, log.session_id, messages, self._system_tokens, self._limits)

    @contextmanager
    def on_a_core(self) -> Iterator[None]:
        """Where turns queue when the cores are full, so that background work need not join them."""
        with ExitStack() as held:
            if self._builder.recall.is_local:
                with suppress(TimeoutError):  # Those ahead are waiting for something, not working.
                    held.enter_context(self._cores.borrow())
            yield

    @contextmanager
    def running_tools(self) -> Iterator[None]:
        stored: Future[None] = Future()
        self._running_tools.add(stored)
        try:
            yield
        finally:
            self._running_tools.discard(stored)
            stored.set_result(None)

    def one_at_a_time(self, log: SessionLog, turn_id: str | None) -> AbstractContextManager[object]:
        """Makes a repeat of a running turn wait for it, so that its tools do not run twice."""
        if turn_id is None:
            return nullcontext()
        with self._guard:
            return self._turn_locks.setdefault((*log.key, turn_id), threading.Lock())

    def close(self) -> None:
        for end in list(self.open_streams):
            end()
        wait(list(self._running_tools), TOOL_WAIT_SECONDS)

    @cached_property
    def _system_tokens(self) -> int:
        return count_blocks([text_block(self._system_prompt)]) if self._system_prompt else 0
