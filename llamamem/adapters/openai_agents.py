"""A session for the OpenAI Agents SDK. It needs the `agents` extra."""

from typing import Any, cast
from weakref import WeakKeyDictionary

from agents import RunContextWrapper, SessionSettings, TResponseInputItem
from agents.memory import SessionABC
from agents.memory.session_settings import resolve_session_limit
from agents.run import CallModelData, ModelInputData

from llamamem.adapters.responses_items import Item, from_chat_dict, to_items, to_records
from llamamem.client_context import openai_dicts
from llamamem.dialects.intake import to_messages
from llamamem.errors import ErasedError
from llamamem.memory.builder import PromptRequest
from llamamem.records.message import Message, is_reply, split_turns
from llamamem.repository.fence import Fence
from llamamem.repository.retrying import until_committed
from llamamem.runtime.pools import QUICK
from llamamem.session import Session

type Run = RunContextWrapper[Any] | None


class AgentsSession(SessionABC):
    """Pass it to `Runner.run` as `session=`, and its `recall` as the `call_model_input_filter`.

    A run that is under way when its user is erased raises `ErasedError` and stores nothing more.
    """

    def __init__(self, session: Session, session_settings: SessionSettings | None = None) -> None:
        self.session, self.session_settings = session, session_settings
        self.session_id = session.session_id
        self._log = session.view.log
        # The SDK passes each run's `wrapper` to the four methods, which tells the runs apart.
        self._fences: WeakKeyDictionary[RunContextWrapper[Any], Fence] = WeakKeyDictionary()

    async def get_items(
        self, limit: int | None = None, *, wrapper: Run = None
    ) -> list[TResponseInputItem]:
        """The newest `limit` items, or all of them, oldest first and as they were added."""
        await self._fence(wrapper)
        found = await QUICK.run(self._newest, resolve_session_limit(limit, self.session_settings))
        return cast(list[TResponseInputItem], found)

    async def add_items(self, items: list[TResponseInputItem], *, wrapper: Run = None) -> None:
        """Store the items in one commit."""
        if items:
            await QUICK.run(self._append, cast(list[Item], items), await self._fence(wrapper))

    async def pop_item(self, *, wrapper: Run = None) -> TResponseInputItem | None:
        """Remove the newest item, with all that was derived from it, and return it."""
        return cast(TResponseInputItem | None, await QUICK.run(until_committed, self._pop))

    async def clear_session(self, *, wrapper: Run = None) -> None:
        """Erase the session, with all that was derived from it."""
        await self.session.areset()
        if wrapper:
            self._fences.pop(wrapper, None)

    async def recall(self, data: CallModelData[Any]) -> ModelInputData:
        """The model's input as `chat` would build it. Nothing that this adds is stored.

        The turns before the newest user message give way to the summary and the window, and what
        is recalled goes in front of that message. The run's own steps follow, unchanged.
        """
        items = cast(list[Item], data.model_data.input)
        questions = [index for index, it in enumerate(items) if it.get("role") == "user"]
        if not questions:
            return data.model_data
        before, (question, *steps) = items[: questions[-1]], items[questions[-1] :]
        instructions = [it for it in before if it.get("role") in ("system", "developer")]
        fences = list(self._fences.values())
        prompt = await self.session.memory.pool.run(self._prompt, question, fences)
        sent = cast(list[TResponseInputItem], [*instructions, *prompt, *steps])
        return ModelInputData(sent, data.model_data.instructions)

    async def _fence(self, run: Run) -> Fence | None:
        if run is None:
            return None
        if run not in self._fences:
            log = self._log
            self._fences[run] = await QUICK.run(Fence, log.repository, log.owner, [log.session_id])
        return self._fences[run]

    def _newest(self, limit: int | None) -> list[Item]:
        if limit is not None and limit <= 0:
            return []
        count = limit
        while True:  # A message may stand for no item, so one page may not be enough.
            messages = self._log.page(count)
            items = [item for message in messages for item in to_items(message)]
            if limit is None or count is None or len(items) >= limit or len(messages) < count:
                return items[-limit:] if limit else items
            count *= 2

    def _append(self, items: list[Item], fence: Fence | None) -> None:
        records = to_records(items)
        is_going_on = fence and not any(it.role == "user" for it in records)
        if is_going_on and records[0].role == "tool" and not self._log.tail().messages:
            # A run that was paused for approval has a new fence when it resumes.
            raise ErasedError("the session was erased while the run was paused")
        self._log.append(records, fence)

    def _pop(self) -> Item | None:
        old = self._log.read()
        doomed: list[Message] = []
        for message in reversed(old.history):
            doomed.append(message)
            if items := to_items(message):
                ids = {it.id for it in doomed}
                kept = [it for it in old.messages if it.id not in ids]
                self._log.rewrite(old, [*kept, *to_records(items[:-1])])
                return items[-1]
        return None

    def _prompt(self, question: Item, fences: list[Fence]) -> list[Item]:
        memory = self.session.memory
        tail = self._log.tail(memory.token_limit)
        # The SDK has stored the question and the steps so far, and sends them itself.
        last = split_turns(tail.history)[-1] if tail.messages else []
        under_way = {it.id for it in last} if last and not is_reply(last[-1]) else set()
        turn = to_messages([question])
        request = PromptRequest(tail=tail, fences=fences, turn=turn, left_out=under_way)
        chats = openai_dicts(memory.build_prompt(request).chat_messages())
        return [item for chat in chats for item in from_chat_dict(chat)]
