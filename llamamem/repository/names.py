"""How ids become names in a store. Percent-encoding keeps any two ids apart.

Below the engine, a user is known by their *owner* name: the encoded user id, after the encoded name
of each tenant that they are in. No encoded id holds "/" or "!", so no id can reach into a tenant
or into the bookkeeping.
"""

from functools import lru_cache
from hashlib import blake2b
from urllib.parse import quote, unquote

from llamamem.errors import InputError

MAX_ID_CHARS = 65_536
# Owners that start with this hold records that belong to no user, such as leases.
BOOKKEEPING = "!"


def check_id(value: object, what: str) -> None:
    """Refuse what cannot be an id. `what` names the argument."""
    if not isinstance(value, str):
        raise InputError(f"{what} must be a string, not {type(value).__name__}")
    if len(value) > MAX_ID_CHARS:
        raise InputError(f"{what} is longer than {MAX_ID_CHARS:,} characters")


@lru_cache(maxsize=1024)
def encode_id(value: str) -> str:
    """An id as printable ASCII."""
    return quote(value, safe="", errors="surrogatepass")


def decode_id(name: str) -> str:
    """The id that `encode_id` was given."""
    return unquote(name, errors="surrogatepass")


def owner_of(user_id: str, scope: str = "") -> str:
    """A user's owner name. `scope` is empty outside any tenant."""
    check_id(user_id, "user_id")
    return scope + encode_id(user_id)


def tenant_scope(name: str, parent: str = "") -> str:
    """What the owner names of a tenant's users start with."""
    check_id(name, "a tenant's name")
    return f"{parent}{encode_id(name)}/"


def user_id_of(owner: str) -> str:
    """An owner's user id within their tenant."""
    return decode_id(owner.rpartition("/")[2])


def scope_of(owner: str) -> str:
    """The scope of an owner's tenant."""
    return owner[: owner.rfind("/") + 1]


def hashed(*parts: str) -> str:
    """Stands for ids in the bookkeeping, which outlives an erasure."""
    return blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


def shard(purpose: str, name: str) -> str:
    """The bookkeeping owner of a `hashed` name. There are 16, so writers seldom share a lock."""
    return f"{BOOKKEEPING}{purpose}-{name[0]}"


def check_limit(limit: object) -> None:
    """Refuse a page size that is not None or a positive whole number."""
    if limit is not None and (type(limit) is not int or limit < 1):
        raise InputError("limit must be a whole number, 1 or more")
