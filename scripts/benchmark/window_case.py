"""The window turn on any LlamaIndex memory."""

from llama_index.core.base.llms.types import ChatMessage
from llama_index.core.memory import BaseMemory

from scripts.benchmark.bench import Bench
from scripts.benchmark.timing import Case


def memory_case(bench: Bench, name: str, memory: BaseMemory, is_async: bool = False) -> Case:
    """Read the window, then store a question and its reply."""

    def turn(new: list[ChatMessage]) -> list[ChatMessage]:
        window = memory.get()
        memory.put_messages(new)
        return window

    async def async_turn(new: list[ChatMessage]) -> list[ChatMessage]:
        window = await memory.aget()
        await memory.aput_messages(new)
        return window

    def new_turn() -> list[ChatMessage]:
        return [ChatMessage(**said) for said in bench.chatter.messages(2)]

    if is_async:
        return Case(f"{name}, async", async_turn, new_turn, keep=len)
    return Case(name, turn, new_turn, keep=len)
