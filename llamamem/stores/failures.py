"""What all stores say when they cannot be used."""

import re

from llamamem.errors import ConfigError, StoreError
from llamamem.stores.contract import FORMAT_VERSION


def failure(location: str, reason: str) -> StoreError:
    """Raise this after the `except` block: a chained driver error may quote data or secrets."""
    return StoreError(f"{location} failed: {reason}")


def refusal(location: str, reason: str) -> StoreError:
    """The error for a store that is damaged, or is not ours to use."""
    return StoreError(f"{location} {reason}. It was left untouched.")


def format_error(location: str, version: object) -> StoreError:
    """The error for a store whose format this release cannot read."""
    return refusal(
        location,
        f"has format version {str(version)[:20]}, and this llamamem reads up to version "
        f"{FORMAT_VERSION}. If a newer llamamem wrote it, upgrade",
    )


def check_prefix(prefix: str) -> None:
    """It becomes part of table names and key patterns."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_.:-]{0,39}", prefix):
        raise ConfigError("a store's prefix is a letter, then up to 39 letters, digits or _.:-")


def check_url(url: str) -> None:
    """Part of an unescaped password would be taken for a host or path, and shown in errors."""
    address = url.partition("://")[2]
    server = re.split(r"[/?#]", address)[0]
    if address.count("@") > min(server.count("@"), 1):
        raise ConfigError(
            "the store's URL is ambiguous: in a user name, password or option, write @ as %40, "
            "/ as %2F, ? as %3F and # as %23"
        )
