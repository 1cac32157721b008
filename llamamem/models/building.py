"""Builds models from their config sections."""

import importlib
import inspect
import os
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from llama_index.core.base.embeddings.base import BaseEmbedding
from llama_index.core.llms import LLM
from pydantic import BaseModel, SecretStr

from llamamem.config.schema import EmbeddingConfig, LLMConfig, ModelConfig
from llamamem.errors import ConfigError
from llamamem.models.model import Model, provider_class
from llamamem.models.providers import ChatCompletions, has_own_chat

OPENAI_URL = "https://api.openai.com/v1"
# Anthropic and Bedrock demand a limit, and their integrations' 512 tokens would cut many replies.
REQUIRED_MAX_TOKENS = 4096
# What integrations call a setting.
_NAMES = {
    "base_url": ("base_url", "azure_endpoint", "api_base", "endpoint_url"),
    "max_tokens": ("max_tokens", "max_output_tokens"),
    "timeout": ("timeout", "request_timeout"),
}


def build_model(config: LLMConfig | None) -> Model:
    """The model that an `llm` section names. It is unset if there is no key and no server."""
    if config is None:
        return Model(None, why_unset="the config says `llm: null`")
    if config.class_path:
        llm = _instantiate(config, "llm", LLM)  # type: ignore[type-abstract]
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
    in_url = [url.password or "", *(v for k, v in parse_qsl(url.query) if k != "api-version")]
    return Model(build, name, [api_key.strip(), url.query, *in_url, *_secrets(config)])


def build_embedding(config: EmbeddingConfig) -> BaseEmbedding | None:
    """None for a local model, which recall loads itself."""
    if not config.class_path:
        return None
    return _instantiate(config, "recall.embedding", BaseEmbedding)  # type: ignore[type-abstract]


def _instantiate[M: BaseModel](config: ModelConfig, key: str, base: type[M]) -> M:
    model_class = _import_class(config.class_path or "", key, base)
    known = _parameters(model_class)
    arguments = _arguments(config, known)
    # These classes ignore what they do not know. A lost URL would send text to the wrong server.
    if unknown := sorted(arguments.keys() - known):
        raise ConfigError(f"{key}: {model_class.__name__} takes no {', '.join(unknown)}")
    if provider_class(model_class) is ChatCompletions and not (
        has_own_chat(model_class) or arguments.keys() & {"http_client", "openai_client"}
    ):
        from llamamem.models.openai_chat import mended

        model_class = mended(model_class)  # So that LlamaIndex's own runners gain from it too.
    try:
        return model_class(**arguments)
    except Exception as error:  # Its own text may quote any argument.
        problems = getattr(error, "errors", None)
        cause = "; ".join(f"{p['loc']}: {p['msg']}" for p in problems()) if problems else str(error)
        for secret in _secrets(config):
            cause = cause.replace(secret, "***")
        raise ConfigError(f"{key}: cannot create {model_class.__name__}: {cause}") from None


def _parameters(model_class: type[BaseModel]) -> dict[str, Any]:
    """What the class can be given, with each default. Its own constructor's come first."""
    found: dict[str, Any] = {}
    for base in model_class.__mro__:
        if "__init__" in vars(base):
            for name, parameter in inspect.signature(vars(base)["__init__"]).parameters.items():
                found.setdefault(name, parameter.default)
    for name, field in model_class.model_fields.items():
        found.setdefault(name, field.default)
    return found


def _arguments(config: ModelConfig, known: dict[str, Any]) -> dict[str, Any]:
    """The config's settings, under the names that a class with these parameters has for them."""

    def name_of(setting: str) -> str:
        return next((name for name in _NAMES.get(setting, ()) if name in known), setting)

    model_name = next((name for name in known if name in ("model", "model_name")), "model")
    arguments: dict[str, Any] = {model_name: config.model}
    if isinstance(config, LLMConfig):
        for setting in ("temperature", "max_tokens", "timeout", "max_retries"):
            value, name = getattr(config, setting), name_of(setting)
            # A class that lacks a setting is refused only if the config asks for something.
            if value is not None and (
                name in known or (value and setting in config.model_fields_set)
            ):
                arguments[name] = value
        if "botocore_config" in known:  # Bedrock's integration refuses 0.
            arguments["max_retries"] = max(config.max_retries, 1)
        if known.get("max_tokens") == 512:
            arguments.setdefault("max_tokens", REQUIRED_MAX_TOKENS)
        if "is_function_calling_model" in known:
            arguments["is_function_calling_model"] = config.function_calling
        if {"is_chat_model", "api_base"} <= known.keys():
            arguments["is_chat_model"] = True  # `OpenAILike` would use the old completions API.
    if config.api_key:
        arguments["api_key"] = _reveal(config.api_key)
    if config.base_url:
        arguments[name_of("base_url")] = _reveal(config.base_url)
    given = config.options
    if "http_options" in known and isinstance(options := given.get("http_options", {}), dict):
        # Google's client takes these two there, and counts in milliseconds.
        arguments.pop("timeout", None)
        ours = {"base_url": arguments.pop("base_url", None)}
        timeout = {"timeout": int(config.timeout * 1000)} if isinstance(config, LLMConfig) else {}
        given = given | {"http_options": ours | timeout | options}
    return arguments | given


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
