"""Finds the JSON in a model's reply, or says why the reply cannot be used."""

import json
import re

import msgspec

from llamamem.errors import InputError
from llamamem.models import ModelReply
from llamamem.records.codec import storable_json

MAX_REPLY_CHARS = 200_000
_MAX_OBJECTS = 200
# Some chat templates open the tag themselves, so that only its end is in the reply.
_THINKING = re.compile(r"\A(?:\s*<think>.*?(?:</think>|\Z)|.*?</think>\n)", re.DOTALL)


class BadReply(Exception):
    """The reason is logged and stored, so it quotes nothing. The hint is for the model alone."""

    def __init__(self, reason: str, hint: str = "") -> None:
        super().__init__(reason)
        self.hint = hint


def read_reply[T](reply: ModelReply, shape: type[T]) -> T:
    """The JSON in a whole reply. Raises `BadReply` if it was refused, cut or of another shape."""
    if reply.refused:
        raise BadReply("the model refused")
    if reply.message.cut:
        raise BadReply("the reply was cut off", "Be briefer.")
    return parse(reply.message.text, shape)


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
