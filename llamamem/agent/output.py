"""Checks a reply against the caller's `output_cls`."""

import json
import re

from llama_index.core.base.llms.types import ChatMessage
from pydantic import BaseModel, ValidationError

from llamamem.records.codec import storable_text
from llamamem.records.message import Message, text_block, with_blocks

_THOUGHTS = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)


class InvalidOutput(Exception):
    """What is wrong with a reply, in words that quote none of its values."""


def validated(reply: Message, output_cls: type[BaseModel]) -> tuple[Message, BaseModel]:
    """The reply as bare JSON that recall can read, and the object that it stands for."""
    text = _THOUGHTS.sub("", reply.text)
    starts = [index for mark in "{[" if (index := text.find(mark)) >= 0]
    try:
        data, _ = json.JSONDecoder().raw_decode(text, min(starts, default=0))
        text = storable_text(json.dumps(data, ensure_ascii=False))
        output = output_cls.model_validate_json(text)
    except ValidationError as error:
        problems = [f"{'.'.join(map(str, it['loc']))}: {it['msg']}" for it in error.errors()[:10]]
        raise InvalidOutput("; ".join(problems)) from None
    except ValueError, RecursionError:
        raise InvalidOutput("it was cut off" if reply.cut else "it is not JSON") from None
    others = [block for block in reply.blocks if block["block_type"] != "text"]
    return with_blocks(reply, [*others, text_block(text)]), output


def second_chance(reply: Message, problem: InvalidOutput) -> list[ChatMessage]:
    """What to add to the prompt for one more try. It is never stored."""
    correction = f"That reply does not fit the schema: {problem}. Reply again, with only the JSON."
    return [ChatMessage(reply.text or "(nothing)", role="assistant"), ChatMessage(correction)]
