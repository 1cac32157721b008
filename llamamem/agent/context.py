"""What a tool gets for a workflow `Context` parameter. Importing LlamaIndex's agents is slow."""

from collections.abc import Callable


def tool_context(emit: Callable[[object], None] | None) -> object:
    """A context with a `store` that lasts for the turn. Events go to the turn's stream, if any."""
    from llama_index.core.agent.workflow.agent_context import SimpleAgentContext
    from workflows.context.state_store import DictState, InMemoryStateStore

    class ToolContext(SimpleAgentContext):
        def write_event_to_stream(self, event: object) -> None:
            if emit and not isinstance(event, str):  # A string would pass for the reply's text.
                emit(event)

    return ToolContext(InMemoryStateStore(DictState(state={})))
