"""Spans and events for LlamaIndex's instrumentation. They carry counts, never text or ids."""

import inspect
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llama_index_instrumentation import get_dispatcher
from llama_index_instrumentation.base import BaseEvent
from llama_index_instrumentation.dispatcher import (
    DISPATCHER_SPAN_DECORATED_ATTR,
    active_instrument_tags,
)
from llama_index_instrumentation.event_handlers import NullEventHandler
from llama_index_instrumentation.span import active_span_id
from llama_index_instrumentation.span_handlers import NullSpanHandler

from llamamem.errors import LlamaMemError

_dispatcher = get_dispatcher("llamamem")
_NO_ARGUMENTS = inspect.Signature().bind()


class MemoryEvent(BaseEvent):
    """Sent at the end of each of our spans."""

    operation: str
    counts: dict[str, int]

    @classmethod
    def class_name(cls) -> str:
        """The name that LlamaIndex's dumps give it."""
        return "MemoryEvent"


@contextmanager
def span(operation: str) -> Iterator[dict[str, int]]:
    """Trace a block as `llamamem.<operation>`. Counts put in the yielded dict go in its event."""
    if not _is_traced():
        yield {}
        return
    span_id, parent_id = f"llamamem.{operation}-{uuid.uuid4()}", active_span_id.get()
    token = active_span_id.set(span_id)
    tags = active_instrument_tags.get()
    _dispatcher.span_enter(span_id, _NO_ARGUMENTS, parent_id=parent_id, tags=tags)
    counts: dict[str, int] = {}
    try:
        yield counts
    except BaseException as error:
        _dispatcher.span_drop(span_id, _NO_ARGUMENTS, err=LlamaMemError(type(error).__name__))
        raise
    else:
        _dispatcher.event(MemoryEvent(operation=operation, counts=counts))
        _dispatcher.span_exit(span_id, _NO_ARGUMENTS, result=counts)
    finally:
        active_span_id.reset(token)


def _is_traced() -> bool:
    """LlamaIndex's default handlers do nothing, and even that takes time on every turn."""
    root = _dispatcher.root
    handlers = (*root.span_handlers, *root.event_handlers)
    own = _dispatcher.span_handlers or _dispatcher.event_handlers
    return bool(own) or any(type(it) not in (NullSpanHandler, NullEventHandler) for it in handlers)


def untraced[F: Callable[..., object]](method: F) -> F:
    """Keep LlamaIndex from wrapping `method` in a span that would record its arguments."""
    setattr(method, DISPATCHER_SPAN_DECORATED_ATTR, True)
    return method


def workflow_run_id() -> str | None:
    """The run of the LlamaIndex agent or workflow that is calling, if one is."""
    return active_instrument_tags.get().get("llamaindex.run_id")
