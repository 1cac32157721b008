"""Asks a model for JSON of a given shape."""

import json
from typing import Any

from llama_index.core.base.llms.types import ChatMessage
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


def json_schema(schema: Schema) -> dict[str, Any]:
    """`schema` as a JSON schema."""
    return schema if isinstance(schema, dict) else schema.model_json_schema()


def strict_format(schema: Schema) -> dict[str, Any]:
    """`schema` for OpenAI's strict mode, in which every field is required."""
    from openai import pydantic_function_tool

    if not isinstance(schema, dict):
        schema = pydantic_function_tool(schema)["function"]["parameters"]
    return {"name": "result", "strict": True, "schema": schema}


def refuses_schema(error: ModelError) -> bool:
    """Whether the schema may be the cause. Some servers answer 500 to what they cannot parse."""
    names_it = any(word in str(error).lower() for word in ("schema", "response_format", "grammar"))
    return error.status in (*REJECTED, 501) or (error.status == 500 and names_it)
