"""Builds models from their config sections."""

import importlib
import inspect
import os
from typing import Any
from urllib.parse import urlsplit

from llama_index.core.base.embeddings.base import BaseEmbedding
from llama_index.core.llms import LLM
from pydantic import BaseModel, SecretStr

from llamamem.config.schema import EmbeddingConfig, LLMConfig, ModelConfig
from llamamem.errors import ConfigError
from llamamem.models.model import Model

OPENAI_URL = "https://api.openai.com/v1"


def build_model(config: LLMConfig | None) -> Model:
    if config is None:
        return Model(None, why_unset="the config says `llm: null`")
    if config.class_path:
        given = config.model_fields_set & {"temperature", "max_tokens", "timeout", "max_retries"}
        settings = config.model_dump(include=given, exclude_none=True)
        llm = _instantiate(config, "llm", LLM, settings)  # type: ignore[type-abstract]
        return Model(lambda: llm, config.model, _secrets(config))

    environment = os.environ
    api_key = _reveal(config.api_key) or environment.get("OPENAI_API_KEY", "")
    base_url = (
        _reveal(config.base_url)
        or environment.get("OPENAI_BASE_URL")
        or environment.get("OPENAI_API_BASE")  # LlamaIndex's name for it.
    )
    if not api_key and not base_url:
        return Model(None, why_unset="set OPENAI_API_KEY, or llm.base_url for a server of your own")

    def build() -> LLM:
        from llamamem.models.openai_chat import OpenAIChat

        return OpenAIChat.from_config(config, base_url or OPENAI_URL, api_key.strip())

    url = urlsplit(base_url or OPENAI_URL)
    name = f"{config.model} at {url.netloc.rpartition('@')[2]}"
    return Model(build, name, [api_key.strip(), url.password or "", url.query, *_secrets(config)])


def build_embedding(config: EmbeddingConfig) -> BaseEmbedding | None:
    """None for a local model, which recall loads itself."""
    if not config.class_path:
        return None
    return _instantiate(config, "recall.embedding", BaseEmbedding, {})  # type: ignore[type-abstract]


def _instantiate[M: BaseModel](
    config: ModelConfig, key: str, base: type[M], settings: dict[str, Any]
) -> M:
    model_class = _import_class(config.class_path or "", key, base)
    # These classes ignore what they do not know. A lost URL would send text to the wrong server.
    constructors = [vars(c)["__init__"] for c in model_class.__mro__ if "__init__" in vars(c)]
    known = [name for init in constructors for name in inspect.signature(init).parameters]
    known += model_class.model_fields

    def parameter(*names: str) -> str:
        return next((name for name in known if name in names), names[0])

    arguments = {parameter("model", "model_name"): config.model, **settings, **config.options}
    if config.api_key:
        arguments["api_key"] = _reveal(config.api_key)
    if config.base_url:
        arguments[parameter("base_url", "api_base")] = _reveal(config.base_url)
    if unknown := sorted(arguments.keys() - known):
        raise ConfigError(f"{key}: {model_class.__name__} takes no {', '.join(unknown)}")
    try:
        return model_class(**arguments)
    except Exception as error:  # Its own text may quote any argument.
        problems = getattr(error, "errors", None)
        cause = "; ".join(f"{p['loc']}: {p['msg']}" for p in problems()) if problems else str(error)
        for secret in _secrets(config):
            cause = cause.replace(secret, "***")
        raise ConfigError(f"{key}: cannot create {model_class.__name__}: {cause}") from None


def _import_class[M: BaseModel](path: str, key: str, base: type[M]) -> type[M]:
    module, _, name = path.rpartition(".")
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        package = "-".join(module.replace("_", "-").split(".")[:3])
        is_missing = isinstance(error, ImportError) and module.startswith("llama_index.")
        hint = f"; try `pip install {package}`" if is_missing else ""
        raise ConfigError(f"{key}.class: cannot import {path}: {error}{hint}") from None
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ConfigError(f"{key}.class: {path} is not a LlamaIndex {base.__name__}")
    return found


def _secrets(config: ModelConfig) -> list[str]:
    options = [value for value in config.options.values() if isinstance(value, str)]
    return [text for text in (_reveal(config.api_key), *options) if len(text) > 3]


def _reveal(secret: SecretStr | None) -> str:
    return secret.get_secret_value() if secret else ""
