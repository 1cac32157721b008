"""What a tool's author can declare: `@tool(...)`, and parameters of the type `CallId`."""

import copy
import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, overload

from llamamem.errors import InputError

_ATTRIBUTE = "_llamamem_marks"


class CallId(str):
    """A parameter of this type gets a name for the call, which is the same in every retry.

    Pass it on as an idempotency key. The model can neither see nor set it.
    """

    @classmethod
    def __get_pydantic_core_schema__(cls, _: object, handler: Callable[[type], Any]) -> Any:
        """Lets `FunctionTool.from_defaults` read a tool that takes one."""
        return handler(str)


class Marks(NamedTuple):
    """The arguments of `tool`."""

    approval: bool = False
    repeatable: bool = False


@overload
def tool[T](target: T, /, *, approval: bool = False, repeatable: bool = False) -> T: ...
@overload
def tool[T](*, approval: bool = False, repeatable: bool = False) -> Callable[[T], T]: ...
def tool(target: Any = None, /, *, approval: bool = False, repeatable: bool = False) -> Any:
    """Mark a function or a LlamaIndex tool. The original stays unmarked.

    With `approval`, each call waits in the store until somebody approves it. A `repeatable` tool
    may be run again when a crash has left a call's outcome unknown. Marks that it has already stay.
    """

    def mark(target: Any) -> Any:
        if not callable(target):
            kind = type(target).__name__
            raise InputError(f"`tool` marks a function or a LlamaIndex tool, not {kind}")
        had = marks_of(target)
        marks = Marks(approval or had.approval, repeatable or had.repeatable)
        marked = _wrapped(target) if inspect.isroutine(target) else copy.copy(target)
        object.__setattr__(marked, _ATTRIBUTE, marks)
        return marked

    return mark if target is None else mark(target)


def marks_of(target: object) -> Marks:
    """A tool's marks, or those of the function that it wraps."""
    while target is not None:
        if isinstance(marks := getattr(target, _ATTRIBUTE, None), Marks):
            return marks
        inner = (getattr(target, name, None) for name in ("real_fn", "func", "base_tool"))
        target = next(filter(None, inner), None)
    return Marks()


def _wrapped(function: Callable[..., Any]) -> Callable[..., Any]:
    async def awaiting(*args: Any, **kwargs: Any) -> Any:
        return await function(*args, **kwargs)

    def calling(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return wraps(function)(awaiting if inspect.iscoroutinefunction(function) else calling)
