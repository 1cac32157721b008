"""Asks a model for JSON of a given shape."""

import json
import sys
from typing import Any

from llama_index.core.base.llms.types import ChatMessage
from llama_index.core.llms import LLM
from pydantic import BaseModel

from llamamem.errors import ModelError

# A class, which is described to the model; or a JSON schema, which the prompt describes already.
Schema = type[BaseModel] | dict[str, Any]

# The server understood the request and will not take it.
REJECTED = (400, 413, 415, 422)


def with_instruction(messages: list[ChatMessage], schema: Schema) -> list[ChatMessage]:
    """`messages`, with a system prompt that asks for `schema`."""
    if isinstance(schema, dict):
        return messages
    instruction = (
        "Give your final answer as one JSON object and no other text. It must fit this schema:\n"
        + json.dumps(schema.model_json_schema(), ensure_ascii=False)
    )
    if messages[0].role == "system":
        instruction, messages = f"{messages[0].content}\n\n{instruction}", messages[1:]
    return [ChatMessage(role="system", content=instruction), *messages]


def native_options(llm: LLM, schema: Schema) -> dict[str, Any]:
    """The arguments that make this model's provider enforce `schema`. Empty if it has none."""
    module = sys.modules.get("llama_index.llms.openai")  # Slow to import for nothing.
    if module is None or not isinstance(llm, module.OpenAI):
        return {}
    is_strict = isinstance(schema, dict)
    shape = schema if isinstance(schema, dict) else schema.model_json_schema()
    spec = {"name": "result", "strict": is_strict, "schema": shape}
    return {"response_format": {"type": "json_schema", "json_schema": spec}}


def refuses_schema(error: ModelError) -> bool:
    """Whether the schema may be the cause. Some servers answer 500 to what they cannot parse."""
    names_it = any(word in str(error).lower() for word in ("schema", "response_format", "grammar"))
    return error.status in (*REJECTED, 501) or (error.status == 500 and names_it)
