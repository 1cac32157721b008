"""Finds the JSON in a model's reply, or says why the reply cannot be used."""

import json
import re
from typing import Any

import msgspec
from llama_index.core.llms import ChatResponse

from llamamem.errors import InputError
from llamamem.records.codec import storable_json
from llamamem.records.derived import Usage
from llamamem.records.tokens import count_tokens

MAX_REPLY_CHARS = 200_000
_MAX_OBJECTS = 200
# Some chat templates open the tag themselves, so that only its end is in the reply.
_THINKING = re.compile(r"\A(?:\s*<think>.*?(?:</think>|\Z)|.*?</think>\n)", re.DOTALL)
_CUT = ("length", "max_tokens")
_REFUSED = ("content_filter", "refusal", "safety")


class BadReply(Exception):
    """The reason is logged and stored, so it quotes nothing. The hint is for the model alone."""

    def __init__(self, reason: str, hint: str = "") -> None:
        super().__init__(reason)
        self.hint = hint


def read_reply[T](response: ChatResponse, shape: type[T]) -> T:
    choice = (_field(response.raw, "choices") or [response.raw])[0]
    ending = _field(choice, "finish_reason", "stop_reason", "done_reason")
    if ending in _CUT:
        raise BadReply("the reply was cut off", "Be briefer.")
    if ending in _REFUSED or _field(_field(choice, "message"), "refusal"):
        raise BadReply("the model refused")
    return parse(response.message.content or "", shape)


def parse[T](reply: str, shape: type[T]) -> T:
    """The last object of the right shape, whether bare, in a fence, in prose or after thinking."""
    if len(reply) > MAX_REPLY_CHARS:
        raise BadReply("the reply was too long", "Be briefer.")
    reply = _THINKING.sub("", reply)
    found, end = None, 0
    for _ in range(_MAX_OBJECTS):
        if (start := reply.find("{", end)) < 0:
            break
        try:
            value, end = json.JSONDecoder(strict=False).raw_decode(reply, start)
            found = msgspec.convert(storable_json(value), shape, strict=False)
        except msgspec.ValidationError, InputError:
            continue
        except ValueError, RecursionError:
            end = start + 1
            if reply[end:].lstrip().startswith('"'):
                found = None  # The answer broke off, and what came before was only a draft.
    if found is None:
        raise BadReply("the reply was not the JSON asked for")
    return found


def usage_of(response: ChatResponse, prompt_tokens: int) -> Usage:
    """The server's count where it gave one, and else ours."""
    usage = _field(response.raw, "usage")
    sent = _field(usage, "prompt_tokens", "input_tokens")
    received = _field(usage, "completion_tokens", "output_tokens")
    return Usage(1, sent or prompt_tokens, received or count_tokens(response.message.content or ""))


def _field(holder: object, *names: str) -> Any:
    """Each provider's raw response is a dict or an object, with its own names."""
    get = holder.get if isinstance(holder, dict) else lambda name: getattr(holder, name, None)
    return next(filter(None, map(get, names)), None)
