"""`privacy.redact`: masks chosen kinds of text in records, before they are stored."""

import json
import re
from base64 import b64encode
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from llamamem.errors import ConfigError
from llamamem.privacy.masking import KINDS, Finder, masked
from llamamem.records.codec import storable_text
from llamamem.records.derived import Fact, FactBatch, FactEdit, Summary
from llamamem.records.message import Block, Message, attached_text, with_blocks
from llamamem.records.session_extras import Document, SeenDocuments, SessionDetails

type Redact = Callable[[str], str]

# The parts of a block, and of `additional_kwargs`, that are ids, media or a provider's signatures.
_NOT_TEXT = re.compile(
    r"block_type|tool_name|tool_call_id|data|image|audio|video|extra_content"
    r"|.*(?:mimetype|signature|encrypted_content)"
)
_KEY_CHARS = 60


class Redactor:
    """Masks the built-in `kinds` and the caller's `patterns`, then calls their `function`."""

    def __init__(
        self,
        kinds: Iterable[str] = (),
        patterns: Iterable[str] = (),
        function: Redact | None = None,
    ) -> None:
        self._finders = [KINDS[kind] for kind in kinds]
        self._patterns = [_finder(re.compile(pattern)) for pattern in patterns]
        self._function = function

    def __bool__(self) -> bool:
        """Whether it masks anything."""
        return bool(self._finders or self._patterns or self._function)

    def records[R](self, records: Sequence[R]) -> Sequence[R]:
        """The records as they may be stored."""
        return [self.record(it) for it in records] if self else records

    def record(self, record: Any) -> Any:
        """One record as it may be stored. Those of other types hold no text."""
        match record:
            case Message():
                return self.message(record)
            case dict():
                return self.value(record)
            case SessionDetails():
                return self._fields(record, "title", "metadata")
            case Document():
                return self._fields(record, "text", "metadata")
            case Summary():
                return self._fields(record, "text", "rolling")
            case Fact():
                return self._fields(record, "text", "quote", "subject")
            case SeenDocuments():
                return replace(record, documents=tuple(self.records(record.documents)))
            case FactBatch():
                facts = tuple(self.records(record.facts))
                return replace(record, facts=facts, recap=self.record(record.recap))
            case FactEdit():
                return replace(record, added=self.record(record.added))
        return record

    def message(self, message: Message) -> Message:
        """The message as it may be stored. It notes which of its calls' arguments were masked."""
        if not self:
            return message
        blocks = [self._block(block) for block in message.blocks]
        extras = self._text_parts(message.additional_kwargs)
        new = replace(message, additional_kwargs=extras, metadata=self.value(message.metadata))
        if blocks == message.blocks:
            return new
        new = with_blocks(new, blocks)
        calls = enumerate(zip(message.tool_calls, new.tool_calls, strict=True))
        changed = {n for n, (old, now) in calls if old.get("tool_kwargs") != now.get("tool_kwargs")}
        tokens = new.tokens if message.tokens else 0
        return replace(new, masked=tuple(sorted({*message.masked, *changed})), tokens=tokens)

    def like(self, stored: Sequence[Message], given: Sequence[Message]) -> Sequence[Message]:
        """`given`, to be compared with `stored`: masked, but for texts that are stored as said."""
        if not self:
            return given
        texts = {message.text for message in stored} - {""}
        return [it if it.text in texts else self.message(it) for it in given]

    def text(self, text: str, key: str = "") -> str:
        """A text as it may be stored. Its `key` may say what it is, as "ssn" or "password" do."""
        lead = f'{key[-_KEY_CHARS:]}: "' if key else ""
        text = masked(masked(text, self._patterns), [_after(lead, it) for it in self._finders])
        if self._function and text:
            if not isinstance(text := self._function(text), str):
                raise ConfigError(f"`redact` must return a string, not {type(text).__name__}")
            text = storable_text(text)
        return text

    def value(self, value: Any, key: str = "") -> Any:
        """JSON data as it may be stored. A number that is masked becomes a string."""
        if not self:
            return value
        if isinstance(value, str):
            return self.text(value, key)
        if isinstance(value, list):
            return [self.value(it, key) for it in value]
        if isinstance(value, dict):
            result: dict[str, Any] = {}
            for name, part in value.items():
                # Keys are mostly a program's words, which a function might take for names.
                shown = masked(name, [*self._patterns, *self._finders])
                while shown != name and (shown in result or shown in value):
                    shown += "*"
                result[shown] = self.value(part, name)
            return result
        if type(value) is int and (shown := self.text(str(value), key)) != str(value):
            return shown
        return value

    def _fields(self, record: Any, *names: str) -> Any:
        return replace(record, **{name: self.value(getattr(record, name)) for name in names})

    def _text_parts(self, parts: dict[str, Any]) -> dict[str, Any]:
        return {k: v if _NOT_TEXT.fullmatch(k) else self.value(v) for k, v in parts.items()}

    def _block(self, block: Block) -> Block:
        if isinstance(arguments := block.get("tool_kwargs"), str):
            with suppress(ValueError, RecursionError):  # They must stay valid JSON.
                shown = self.value(given := json.loads(arguments))
                return block if shown == given else block | {"tool_kwargs": json.dumps(shown)}
        if str(block.get("url")).startswith("data:"):
            return block
        new = self._text_parts(block)
        if (text := attached_text(block)) and (shown := self.text(text)) != text:
            new["data"] = b64encode(shown.encode()).decode()
        return new


def _finder(pattern: re.Pattern[str]) -> Finder:
    """A pattern masks all that it matches, or just its group named `secret`."""
    group = "secret" if "secret" in pattern.groupindex else 0
    return lambda text: [match.span(group) for match in pattern.finditer(text)]


def _after(lead: str, find: Finder) -> Finder:
    """Finds as if the text came after `lead`."""
    if not lead:
        return find
    return lambda text: [(a - len(lead), b - len(lead)) for a, b in find(lead + text)]
