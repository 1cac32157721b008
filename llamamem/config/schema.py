"""Every setting, with its default. docs/configuration.md is checked against this file."""

import re
from base64 import b64decode
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    field_serializer,
    model_validator,
)

from llamamem.errors import InputError

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def _to_seconds(value: object) -> object:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, str):
        if not (found := re.fullmatch(r"(\d*\.?\d+) ?([smhd]?)", value.strip())):
            raise ValueError("should be seconds, or a number with s, m, h or d, as in 30d")
        return float(found[1]) * _SECONDS_PER_UNIT[found[2] or "s"]
    return _not_boolean(value)


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):  # YAML reads `on` as true, and pydantic would read true as 1.
        raise ValueError("should be a number")
    return value


def _known_zone(name: str) -> str:
    time_zone(name)
    return name


def time_zone(name: str) -> ZoneInfo:
    """The zone with this IANA name, or else an `InputError`."""
    try:
        return ZoneInfo(name)
    except KeyError, ValueError, TypeError, OSError:
        raise InputError(f"{str(name)[:60]!r} is not a time zone such as America/Denver") from None


Seconds = Annotated[float, BeforeValidator(_to_seconds), Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, BeforeValidator(_not_boolean), Field(gt=0)]


class Section(BaseModel):
    """A group of settings. It is frozen, and refuses unknown keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, hide_input_in_errors=True, validate_by_name=True
    )


class ModelConfig(Section):
    """What language and embedding models have in common."""

    model: str
    base_url: SecretStr | None = None
    api_key: SecretStr | None = None
    class_path: str | None = Field(default=None, alias="class")
    options: dict[str, Any] = Field(default_factory=dict, repr=False)

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.class_path and "model" not in self.model_fields_set:
            raise ValueError("`class` also needs `model`")
        url = self.base_url
        if url is not None and urlsplit(url.get_secret_value()).scheme not in ("http", "https"):
            raise ValueError("`base_url` must start with http:// or https://")
        return self

    @field_serializer("options", when_used="json")
    def _hide_options(self, options: dict[str, Any]) -> dict[str, str]:
        return dict.fromkeys(options, "**********")  # They may hold credentials.


class LLMConfig(ModelConfig):
    """The language model that writes replies."""

    model: str = "gpt-6-luna"
    temperature: Annotated[float, BeforeValidator(_not_boolean), Field(ge=0)] | None = None
    max_tokens: Count | None = None
    timeout: Seconds = 60
    max_retries: int = Field(default=2, ge=0)
    function_calling: bool = True


class EmbeddingConfig(ModelConfig):
    """The model that turns text into vectors."""

    model: str = "Xenova/all-MiniLM-L6-v2"
    multilingual_model: str | None = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

    @model_validator(mode="after")
    def _is_local_or_has_class(self) -> Self:
        if not self.class_path and (self.base_url or self.api_key or self.options):
            raise ValueError("`base_url`, `api_key` and `options` need `class`")
        return self


class StoreConfig(Section):
    """Where everything is kept, and for how long."""

    type: Literal["simple", "file", "redis", "postgres"] = "file"
    path: Path = Path(".llamamem")
    url: SecretStr | None = None
    prefix: str = Field(default="llamamem", pattern=r"^[A-Za-z][A-Za-z0-9_.:-]{0,39}$")
    timeout: Seconds = 5
    ttl: Seconds | None = None

    @model_validator(mode="after")
    def _url_matches_type(self) -> Self:
        is_server = self.type in ("redis", "postgres")
        if is_server and self.url is None:
            raise ValueError(f"type {self.type} needs `url`")
        if not is_server and self.url is not None:
            raise ValueError(f"`url` needs `type: redis` or `type: postgres`, not {self.type}")
        return self


class WindowConfig(Section):
    """How much of the current session a prompt holds."""

    token_limit: Count = 3000
    max_turns: Count | None = None
    state_keys: tuple[str, ...] = ()


class RecallConfig(Section):
    """How older text is indexed, and how much of it a prompt holds."""

    enabled: bool = True
    token_limit: Count = 1000
    path: Path | None = None
    url: SecretStr | None = None
    api_key: SecretStr | None = None
    collection: str = Field(default="llamamem", pattern=r"^[A-Za-z0-9_-]{1,200}$")
    shards: Count | None = None
    replicas: Count | None = None
    timeout: Seconds = 5
    wait: Seconds = 1
    embedding: EmbeddingConfig = EmbeddingConfig()
    search_tool: bool = False

    @model_validator(mode="after")
    def _one_back_end(self) -> Self:
        if self.path and self.url:
            raise ValueError("set `path` (embedded) or `url` (a Qdrant server), not both")
        return self


class SummariesConfig(Section):
    """The summaries that are written in the background."""

    enabled: bool = True
    token_limit: Count = 300
    concurrency: Count = 300
    model: str | None = None
    prompt: str | None = None


class FactsConfig(Section):
    """The facts that are collected in the background."""

    enabled: bool = True
    max_facts: Count = 5
    idle: Seconds = 60
    concurrency: Count = 100
    model: str | None = None
    prompt: str | None = None


class DocumentsConfig(Section):
    """The passages of a `retriever`."""

    token_limit: Count = 1500


class TokenConfig(BaseModel):
    """One bearer token of `llamamem serve`, and what it is limited to."""

    model_config = Section.model_config

    token: SecretStr
    tenant: str | None = None
    user: str | None = None
    # With `user`: the other users whose memories that user may also recall from.
    shared: tuple[str, ...] = ()
    read_only: bool = False

    @model_validator(mode="before")
    @classmethod
    def _has_known_keys(cls, given: object) -> object:
        if not isinstance(given, dict) or given.keys() - cls.model_fields.keys():
            raise ValueError(f"takes the keys {', '.join(cls.model_fields)}")
        return given

    @model_validator(mode="after")
    def _fits_a_header(self) -> Self:
        if not re.fullmatch(r"[!-~]+", self.token.get_secret_value()):
            raise ValueError("`token` must be printable ASCII without spaces, and not empty")
        return self


class ServerConfig(Section):
    """The HTTP service. Each token's name is its actor in the audit log."""

    tokens: dict[str, TokenConfig] = Field(default_factory=dict)
    max_request_bytes: Count = 10_000_000


def _is_key(key: SecretStr) -> SecretStr:
    with suppress(ValueError):
        if len(b64decode(key.get_secret_value().strip(), b"-_", validate=True)) == 32:
            return key
    raise ValueError("should be 32 bytes in base64; `llamamem keygen` makes such a key")


def _is_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.PatternError as error:
        raise ValueError(f"is not a regular expression: {error}") from None
    return pattern


Key = Annotated[SecretStr, AfterValidator(_is_key)]


class PrivacyConfig(Section):
    """What is masked before it is stored, and how the store is encrypted."""

    redact: tuple[Literal["card", "ssn", "iban", "secret", "email", "phone"], ...] = ()
    patterns: tuple[Annotated[str, AfterValidator(_is_pattern)], ...] = ()
    key: Key | None = None
    old_keys: tuple[Key, ...] = ()
    forget_tool: bool = False

    @model_validator(mode="after")
    def _has_a_current_key(self) -> Self:
        if self.old_keys and not self.key:
            raise ValueError("`old_keys` needs `key`")
        return self

    @property
    def keys(self) -> list[str]:
        """The key that is written with, then those that are only read."""
        return [key.get_secret_value() for key in (self.key, *self.old_keys) if key]


class Config(Section):
    """All the settings of an engine."""

    llm: LLMConfig | None = LLMConfig()
    system_prompt: str | None = "You are a helpful assistant."
    max_tool_steps: Count = 20
    timezone: Annotated[str, AfterValidator(_known_zone)] = "UTC"
    store: StoreConfig = StoreConfig()
    window: WindowConfig = WindowConfig()
    recall: RecallConfig = RecallConfig()
    summaries: SummariesConfig = SummariesConfig()
    facts: FactsConfig = FactsConfig()
    documents: DocumentsConfig = DocumentsConfig()
    privacy: PrivacyConfig = PrivacyConfig()
    server: ServerConfig = ServerConfig()

    def with_changes(self, **sections: dict[str, Any]) -> Self:
        """A copy in which the named sections have these values. They are not checked."""
        changed = {n: getattr(self, n).model_copy(update=v) for n, v in sections.items()}
        return self.model_copy(update=changed)
