"""Tools for a model without function calling, in the text form of LlamaIndex's `ReActAgent`."""

from collections.abc import Sequence
from itertools import groupby

from llama_index.core.base.llms.types import ChatMessage, ToolCallBlock
from llama_index.core.tools import BaseTool

from llamamem.models.reply import OnDelta
from llamamem.records.codec import new_id, storable_json
from llamamem.records.message import Message, arguments_text, call_block, new_message, text_block

_FORMAT_REMINDER = (
    "Error while parsing the output. To call a tool, write:\n"
    "Thought: <thought>\nAction: <tool name>\nAction Input: <a JSON object>\n\n"
    "To answer, write:\nThought: <thought>\nAnswer: <answer>"
)


def react_prompt(messages: Sequence[ChatMessage], tools: Sequence[BaseTool]) -> list[ChatMessage]:
    """`messages` with tool steps as text, and a system prompt that describes `tools`, if any."""
    history = []
    for is_result, group in groupby(messages, lambda message: message.role == "tool"):
        if is_result:
            history.append(ChatMessage("\n".join(f"Observation: {m.content or ''}" for m in group)))
        else:
            history += map(_as_text, group)
    if not tools:
        return history
    from llama_index.core.agent.react.formatter import ReActChatFormatter

    context = history.pop(0).content if history[0].role == "system" else None
    return ReActChatFormatter.from_defaults(context=context).format(tools, history)


def read_step(written: Message) -> tuple[Message, list[ChatMessage]]:
    """The answer or the call in what the model wrote, and what to send if it is neither."""
    from llama_index.core.agent.react.output_parser import ReActOutputParser
    from llama_index.core.agent.react.types import ActionReasoningStep

    text = written.text
    try:
        step = ReActOutputParser().parse(text) if text.strip() else None
    except ValueError:
        step = None
    if isinstance(step, ActionReasoningStep):
        block = call_block(f"call_{new_id()}", step.action, storable_json(step.action_input))
    elif step or written.cut:
        block = text_block(text.split("Answer:", 1)[-1].strip())
    else:
        said = ChatMessage(role="assistant", content=text.strip() or "[no text]")
        return written, [said, ChatMessage(_FORMAT_REMINDER)]
    return new_message("assistant", [block], cut=written.cut), []


def answer_only(on_delta: OnDelta) -> OnDelta:
    """Stream what follows `Answer:`, and none of the thoughts and actions before it."""
    held, is_answer = "", False

    def forward(delta: str) -> None:
        nonlocal held, is_answer
        held += delta
        if not is_answer:
            before, _, answer = held.partition("Answer:")
            if "Action:" in before or not answer.strip():
                return
            held, is_answer = answer.lstrip(), True
        if ready := held.rstrip():  # The stored reply has no space at its end.
            held = held[len(ready) :]
            on_delta(ready)

    return forward


def _as_text(message: ChatMessage) -> ChatMessage:
    actions = [
        f"Action: {block.tool_name}\nAction Input: {arguments_text(block.model_dump())}"
        for block in message.blocks
        if isinstance(block, ToolCallBlock)
    ]
    if not actions:
        return message
    thought = f"Thought: {message.content or 'I need a tool.'}"
    return ChatMessage(role="assistant", content="\n".join([thought, *actions]))
