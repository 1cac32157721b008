"""The service's bearer tokens, and what each allows."""

import hashlib
import os
from dataclasses import dataclass

from pydantic import ValidationError

from llamamem.config.schema import ServerConfig, TokenConfig
from llamamem.errors import ConfigError

TOKEN_VARIABLE = "LLAMAMEM_TOKEN"
# The name of the token in that variable. It has no limits.
ADMIN = "admin"


@dataclass(frozen=True)
class Grant:
    """What the bearer of one token may do. None is no limit."""

    name: str
    tenant: str | None
    user: str | None
    shared: tuple[str, ...]
    read_only: bool


class TokenTable:
    """The tokens of a config, and the one in `LLAMAMEM_TOKEN`."""

    def __init__(self, config: ServerConfig) -> None:
        named = list(config.tokens.items())
        if given := os.environ.get(TOKEN_VARIABLE):
            try:
                named.append((ADMIN, TokenConfig.model_validate({"token": given})))
            except ValidationError:
                raise ConfigError(f"{TOKEN_VARIABLE} must be ASCII without spaces") from None
        self._grants: dict[bytes, Grant] = {}
        for name, it in named:
            if not (name.isprintable() and 0 < len(name) <= 100):
                raise ConfigError("a token's name takes 1 to 100 printable characters")
            key = _digest(it.token.get_secret_value())
            if key in self._grants:
                raise ConfigError(f"the tokens {self._grants[key].name} and {name} are the same")
            self._grants[key] = Grant(name, it.tenant, it.user, it.shared, it.read_only)

    def __len__(self) -> int:
        return len(self._grants)

    def find(self, token: str) -> Grant | None:
        """What `token` allows, or None if it is not one of ours."""
        return self._grants.get(_digest(token))


def _digest(token: str) -> bytes:
    """Tokens are looked up by their hashes, so the time that it takes tells nothing of them."""
    return hashlib.sha256(token.encode()).digest()
