"""Stand-ins for an agent's tools, which answer with the results that a transcript recorded."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from llama_index.core.tools import FunctionTool, ToolMetadata

from llamamem.agent.tools import Toolbox, ToolLike
from llamamem.dialects.chat_dicts import Json
from llamamem.records.convert import plain_tool_name
from llamamem.records.message import Block, Message
from llamamem.session import Session
from llamamem.transcripts.conversations import Conversation

NO_RESULT = "This call has no recorded result."


class _Call(NamedTuple):
    turn: int
    name: str
    arguments: Json
    result: str


class Tape:
    """One conversation's recorded calls."""

    def __init__(self, turns: Sequence[Sequence[Message]]) -> None:
        self._calls = [call for number, it in enumerate(turns) for call in _answered(number, it)]
        self.cue(0)

    def cue(self, turn: int) -> None:
        """Start playing the turn with this index."""
        self._unplayed = [call for call in self._calls if call.turn == turn]
        self._earlier = [call for call in reversed(self._calls) if call.turn <= turn]
        # For each call that found no result for its own arguments: the tool's name.
        self.inexact: list[str] = []

    def play(self, name: str, arguments: Json) -> str:
        """The result for the same arguments, or else this turn's next one from that tool."""
        unplayed = [call for call in self._unplayed if call.name == name]
        known = (*unplayed, *self._earlier)
        call = next((it for it in known if (it.name, it.arguments) == (name, arguments)), None)
        if call is None:
            self.inexact.append(name)
            call = next(iter(unplayed), None)
        if call is None:
            return NO_RESULT
        with suppress(ValueError):
            self._unplayed.remove(call)
        return call.result


@dataclass
class _Definition(ToolMetadata):
    """Shows the model the recorded JSON schema as it is."""

    parameters: Json = field(default_factory=dict)

    def get_parameters_dict(self) -> Json:
        return self.parameters


def stand_ins(
    tools: Sequence[ToolLike], conversations: Iterable[Conversation], tapes: dict[str, Tape]
) -> list[FunctionTool]:
    """One for each of `tools`, or with none, for each that the conversations define or call."""
    shown = [tool.metadata for tool in Toolbox(tools).shown]
    definitions = [
        _Definition(it.description, it.get_name(), parameters=it.get_parameters_dict())
        for it in shown
    ]
    return [_stand_in(it, tapes) for it in definitions or _recorded_definitions(conversations)]


def _stand_in(definition: _Definition, tapes: dict[str, Tape]) -> FunctionTool:
    def play(replayed_session: Session, **arguments: Any) -> str:
        return tapes[replayed_session.session_id].play(plain_tool_name(definition.name), arguments)

    return FunctionTool(play, definition)


def _recorded_definitions(conversations: Iterable[Conversation]) -> list[_Definition]:
    defined: dict[str, _Definition] = {}
    called: dict[str, Json] = {}
    for conversation in conversations:
        defined |= {it.get_name(): it for it in _defined(conversation.tools)}
        for entry in conversation.entries:
            for call in entry.message.tool_calls:
                properties = called.setdefault(plain_tool_name(call["tool_name"]), {})
                properties |= {key: {} for key in _arguments(call)}
    guessed = {
        name: _Definition(name, name, parameters={"type": "object", "properties": properties})
        for name, properties in called.items()
    }
    return list((guessed | defined).values())


def _defined(tools: object) -> Iterator[_Definition]:
    """As OpenAI, Anthropic and ShareGPT files list them."""
    listed = _parsed(tools)
    for tool in listed if isinstance(listed, list) else ():
        match tool:
            case {"function": {"name": str(name)} as it} | ({"name": str(name)} as it):
                schema = it.get("parameters") or it.get("input_schema")
                schema = schema if isinstance(schema, dict) else {}
                parameters = {"type": "object", "properties": {}, **schema}
                description = str(it.get("description") or name)[:1024]  # LlamaIndex's limit.
                yield _Definition(description, plain_tool_name(name), parameters=parameters)


def _answered(number: int, turn: Sequence[Message]) -> Iterator[_Call]:
    calls: list[tuple[Block, list[str]]] = []
    results: dict[str | None, list[str]] = {}
    for message in turn:
        for call in message.tool_calls:
            results[call["tool_call_id"]] = []
            calls.append((call, results[call["tool_call_id"]]))
        if message.role == "tool":
            results.get(message.tool_call_id, []).append(message.text)
    for call, texts in calls:
        if texts:
            yield _Call(
                number, plain_tool_name(call["tool_name"]), _arguments(call), "\n".join(texts)
            )


def _arguments(call: Block) -> Json:
    arguments = _parsed(call["tool_kwargs"])
    return arguments if isinstance(arguments, dict) else {}


def _parsed(value: object) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return None
