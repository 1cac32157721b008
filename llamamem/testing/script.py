"""What a scripted model says, whether it is an object or a server."""

import inspect
import json
import re
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from llamamem.records.codec import new_id
from llamamem.runtime.loops import HOME
from llamamem.runtime.pools import SLOW

DEFAULT_REPLY = "OK."
# Fits the prompts for both summaries and facts.
DEFAULT_BACKGROUND_REPLY = '{"facts": [], "summary": "They talked.", "overall": "They talked."}'
_BACKGROUND_MARK = "Reply with JSON only"


@dataclass(frozen=True)
class Call:
    """A reply that calls a tool. `call(...)` is the short way to make one."""

    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: f"call_{new_id()}")


@dataclass(frozen=True)
class Cut:
    """A reply whose connection breaks after this text."""

    text: str


ScriptedReply = str | Call | list[Call] | Cut | BaseModel | dict[str, Any]


@dataclass(frozen=True)
class Billed:
    """A reply, with the token counts that the provider reports for it."""

    reply: ScriptedReply
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0


Line = ScriptedReply | Billed | Exception
Scripted = Line | Callable[[Any], Line | Awaitable[Line]]


@dataclass(frozen=True)
class PlayedLine:
    """A line of the script, in the one form that the scripted model and server send."""

    text: str = ""
    calls: list[Call] = field(default_factory=list)
    breaks: bool = False
    # As OpenAI reports it.
    usage: dict[str, Any] | None = None


def call(name: str, /, **arguments: Any) -> Call:
    """A reply that calls a tool. A list of them calls several at once."""
    return Call(name, arguments)


class Script:
    """Replies in order, then `default`. A function among them is given the prompt.

    Prompts for summaries and facts are kept apart, so that they never use up a reply.
    """

    def __init__(
        self, replies: Iterable[Scripted], default: Scripted, background: Scripted
    ) -> None:
        self.replies, self.default, self.background = deque(replies), default, background
        self.prompts: list[Any] = []
        self.background_prompts: list[Any] = []

    def answer(self, prompt: object, first_role: str, first_text: str) -> PlayedLine:
        """Record `prompt` and play the next line, from synchronous code."""
        scripted = self._next(prompt, first_role, first_text)
        line = scripted(prompt) if callable(scripted) else scripted
        return _play(HOME.wait_for(line) if inspect.iscoroutine(line) else line)

    async def aanswer(self, prompt: object, first_role: str, first_text: str) -> PlayedLine:
        """As `answer`. A plain function runs on a thread, so it may block."""
        line: Any = self._next(prompt, first_role, first_text)
        if callable(line):
            is_async = inspect.iscoroutinefunction(line)
            line = line(prompt) if is_async else await SLOW.run(line, prompt)
        return _play(await line if inspect.isawaitable(line) else line)

    def _next(self, prompt: object, first_role: str, first_text: str) -> Scripted:
        if first_role == "system" and _BACKGROUND_MARK in first_text:
            self.background_prompts.append(prompt)
            return self.background
        self.prompts.append(prompt)
        try:
            return self.replies.popleft()
        except IndexError:
            return self.default


def _play(line: object, usage: dict[str, Any] | None = None) -> PlayedLine:
    match line:
        case BaseException():
            raise line
        case Billed(reply, sent, received, cached):
            usage = {"prompt_tokens": sent, "completion_tokens": received}
            usage |= {"total_tokens": sent + received}
            return _play(reply, usage | {"prompt_tokens_details": {"cached_tokens": cached}})
        case Call() | list():
            return PlayedLine(calls=line if isinstance(line, list) else [line], usage=usage)
        case Cut(text):
            return PlayedLine(text, breaks=True)
        case BaseModel():
            return PlayedLine(line.model_dump_json(by_alias=True), usage=usage)
        case str() | dict():
            return PlayedLine(line if isinstance(line, str) else json.dumps(line), usage=usage)
    raise TypeError(f"a scripted reply cannot be a {type(line).__name__}")


def pieces(text: str) -> list[str]:
    """`text` as a stream would bring it, a word at a time."""
    return re.findall(r"\s*\S+|\s+", text)
