"""What the provider tests share."""

import asyncio
import base64

from llama_index.core.llms import ChatMessage

from llamamem.config.schema import LLMConfig
from llamamem.models.building import build_model
from tests.helpers import user

PNG = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADU"
    "lEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
)
PDF = base64.b64encode(b"%PDF-1.4 a policy").decode()
PNG_PART = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}
PDF_PART = {
    "type": "file",
    "file": {"filename": "my.policy", "file_data": f"data:application/pdf;base64,{PDF}"},
}


def with_part(text, part):
    return user([{"type": "text", "text": text}, part])


def weather(city: str) -> str:
    """The weather in a city."""
    return f"Sunny in {city}"


def model_for(server, **settings):
    return build_model(LLMConfig.model_validate({"max_retries": 0, **server.llm, **settings}))


def ask(model, text="Hi", *, streamed=False, **options):
    """One call, on a loop of its own."""
    deltas = []
    on_delta = deltas.append if streamed else None
    reply = asyncio.run(model.reply([ChatMessage(text)], on_delta=on_delta, **options))
    assert not streamed or ("".join(deltas) == reply.message.text and all(deltas))
    return reply
