"""Makes a prompt start with the user and alternate, as Mistral's and Gemma's templates demand."""

from collections.abc import Sequence

from llama_index.core.base.llms.types import ChatMessage

from llamamem.records.message import Role

# What stands in a prompt for the side that said nothing.
FILLERS: dict[Role, str] = {"user": "[no message]", "assistant": "[no reply]"}


def missing_between(before: str | None, after: str) -> Role | None:
    """Whose message has to come between these two roles. `before` is None at the start."""
    if after == "user" and before in ("user", "tool"):
        return "assistant"
    if after == "assistant" and before in (None, "system", "assistant"):
        return "user"
    return None


def alternating(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """`messages` with fillers where a side is silent. The model's adjacent messages are joined."""
    kept: list[ChatMessage] = []
    before = None
    for message in messages:
        role = message.role.value
        if before == role == "assistant":
            kept[-1] = ChatMessage(role=role, blocks=[*kept[-1].blocks, *message.blocks])
            continue
        if missing := missing_between(before, role):
            kept.append(ChatMessage(role=missing, content=FILLERS[missing]))
        kept.append(message)
        before = role
    return kept
