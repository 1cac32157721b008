"""The prompts of one turn: the memory's, after the system prompt and with any documents."""

from collections.abc import Sequence
from datetime import datetime

from llama_index.core.base.llms.types import ChatMessage

from llamamem.agent.runner import TurnSettings
from llamamem.config import Config
from llamamem.memory.buffer import SessionMemory
from llamamem.memory.builder import PromptRequest
from llamamem.memory.documents import Retrieved, retrieve
from llamamem.memory.explanation import Explanation
from llamamem.privacy.masking import without_secrets
from llamamem.records.convert import to_message
from llamamem.records.message import count_blocks, text_block, total_tokens
from llamamem.repository.open_turn import OpenTurn


class TurnPrompts:
    """Recall and retrieval are done for the first prompt, and serve the later ones."""

    def __init__(self, memory: SessionMemory, settings: TurnSettings, config: Config) -> None:
        self._memory, self._settings = memory, settings
        self._limits = {"window": memory.token_limit, "recall": config.recall.token_limit}
        if settings.retriever:
            self._limits["documents"] = config.documents.token_limit
        self._retrieved = Retrieved()
        self.last: Explanation | None = None

    def build(
        self, turn: OpenTurn, extra: Sequence[ChatMessage] = (), now: datetime | None = None
    ) -> Explanation:
        """The prompt for the turn's next model call, with room left for `extra`."""
        retriever, system_prompt = self._settings.retriever, self._settings.system_prompt
        if retriever and not self.last:
            self._retrieved = retrieve(
                retriever, without_secrets(turn.question.text), self._limits["documents"]
            )
        request = PromptRequest(
            tail=turn.before,
            fences=[turn.fence],
            turn=turn.messages,
            # A turn that is tried again starts its reply afresh.
            left_out={message.id for message in turn.messages if message.cut},
            recalled=self.last.recalled if self.last else None,
            other_tokens=total_tokens([to_message(message) for message in extra]),
            now=now,
            documents=self._retrieved.section,
        )
        prompt = self._memory.build_prompt(request)
        messages = prompt.chat_messages()
        if system_prompt:
            messages.insert(0, ChatMessage(role="system", content=system_prompt))
        self.last = Explanation.of(
            prompt,
            turn.log.session_id,
            messages,
            _tokens(system_prompt),
            self._limits,
            self._retrieved.nodes,
        )
        return self.last


def _tokens(system_prompt: str) -> int:
    return count_blocks([text_block(system_prompt)]) if system_prompt else 0
