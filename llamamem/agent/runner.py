"""What all of an engine's turns share: the defaults for a call, and the work that is under way."""

from collections.abc import Coroutine, Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypedDict

from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.llms import LLM
from pydantic import BaseModel

from llamamem.agent.tools import Tool, Toolbox, ToolLike
from llamamem.config import Config
from llamamem.errors import ConfigError, InputError
from llamamem.models import Model
from llamamem.repository.leases import Leases
from llamamem.runtime.forking import restart_after_fork
from llamamem.runtime.loops import HOME

if TYPE_CHECKING:
    from llamamem.agent.stream import TurnStream

# How long `close` waits for running tools, whose results would otherwise go unrecorded.
TOOL_WAIT_SECONDS = 30


class ChatOptions(TypedDict, total=False):
    """What a chat method takes for one call, in place of the engine's. None keeps the engine's."""

    # An empty one sends none.
    system_prompt: str | None
    tools: Iterable[ToolLike] | None
    llm: LLM | None
    retriever: BaseRetriever | None
    # The reply must be JSON for this pydantic class, and `reply.output` is an instance of it.
    output_cls: type[BaseModel] | None


@dataclass(frozen=True)
class TurnSettings:
    """`ChatOptions`, checked, and filled in from the engine."""

    system_prompt: str
    tools: Toolbox
    model: Model
    retriever: BaseRetriever | None
    output_cls: type[BaseModel] | None = None


_OPTION_TYPES: dict[str, tuple[type, str]] = {
    "system_prompt": (str, "a string"),
    "tools": (Iterable, "a list of tools"),
    "llm": (LLM, "a LlamaIndex LLM"),
    "retriever": (BaseRetriever, "a LlamaIndex retriever"),
    "output_cls": (type(BaseModel), "a pydantic model class"),
}


class Runner:
    """One for each engine."""

    def __init__(
        self,
        config: Config,
        leases: Leases,
        model: Model,
        tools: Iterable[ToolLike],
        own_tools: Sequence[ToolLike],
        retriever: BaseRetriever | None,
    ) -> None:
        """`own_tools` are those that the config switches on. Every turn has them."""
        self.config, self.leases = config, leases
        self._own_tools = list(map(Tool, own_tools))
        toolbox = Toolbox([*tools, *self._own_tools])
        self._defaults = TurnSettings(config.system_prompt or "", toolbox, model, retriever)
        self.after_fork()
        restart_after_fork(self)

    def after_fork(self) -> None:
        """A child has none of its parent's turns."""
        self._detached: set[Future[Any]] = set()
        # The streams that have not ended, by session, oldest first.
        self.streams: dict[tuple[str, str], list[TurnStream]] = {}

    def settings(self, options: ChatOptions) -> TurnSettings:
        """The settings for one call. A wrong option is an `InputError`."""
        given: dict[str, Any] = {name: it for name, it in options.items() if it is not None}
        if unknown := options.keys() - _OPTION_TYPES.keys():
            raise InputError(f"there is no option {min(unknown)}; use {', '.join(_OPTION_TYPES)}")
        for name, value in given.items():
            kind, wanted = _OPTION_TYPES[name]
            if not isinstance(value, kind):
                raise InputError(f"`{name}` must be {wanted}, not {type(value).__name__}")
        if "llm" in given:
            given["model"] = Model.of(given.pop("llm"))
        if "tools" in given:
            try:
                given["tools"] = Toolbox([*given["tools"], *self._own_tools])
            except ConfigError as error:
                raise InputError(str(error)) from None
        return replace(self._defaults, **given) if given else self._defaults

    def detach[T](self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Begin work that outlives a cancelled turn, and that `close` waits for."""
        future = HOME.start(work)
        self._detached.add(future)
        future.add_done_callback(self._detached.discard)
        return future

    def close(self) -> None:
        """End the open streams, and wait for running tools and for results that are not stored."""
        for streams in list(self.streams.values()):
            for stream in list(streams):
                stream.abandon()
        wait(list(self._detached), TOOL_WAIT_SECONDS)
