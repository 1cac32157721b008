"""The record that says a store is encrypted, and with which keys. Every engine checks it.

Records are encrypted under the caller's keys. Names are encrypted under a random secret of the
store's own, so that a user's lists stay where they are while keys change. The keyring holds that
secret once for each key in use, sealed with that key.
"""

import os
import time
from base64 import b64decode, b64encode
from collections.abc import Sequence
from hashlib import sha256
from typing import NamedTuple

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from llamamem.errors import ConfigError, StoreError
from llamamem.records.codec import decode, encode
from llamamem.stores.contract import Lists, Read, Version, Write

KEY_BYTES, KEY_ID_BYTES = 32, 4
KEEPER, KEYRING = "!encryption", "keys"
# A running engine looks at the keyring again after this long.
RECHECK_SECONDS = 2.0


def new_key() -> str:
    """A random value for `privacy.key`."""
    return b64encode(os.urandom(KEY_BYTES)).decode()


def derive(secret: bytes, purpose: str, owner: str = "", size: int = KEY_BYTES) -> bytes:
    """A key of its own for each purpose and owner."""
    info = b"llamamem %b %b" % (purpose.encode(), sha256(owner.encode()).digest())
    return HKDF(SHA256(), size, None, info).derive(secret)


class MasterKey:
    """One of the keys in the config."""

    def __init__(self, text: str) -> None:
        self.secret = b64decode(text.strip(), b"-_")
        self.id = derive(self.secret, "key id", size=KEY_ID_BYTES)
        self._cipher = AESSIV(derive(self.secret, "keyring", size=64))

    def seal(self, name_secret: bytes) -> bytes:
        """The store's secret, as the keyring holds it for this key."""
        return self._cipher.encrypt(name_secret, None)

    def unseal(self, sealed: bytes) -> bytes:
        """The secret that `seal` was given."""
        try:
            return self._cipher.decrypt(sealed, None)
        except InvalidTag:
            raise StoreError("the store's keyring is damaged") from None


class Keyring(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a store notes of its keys. It holds none of them."""

    # By the id of each key that records may be under: the store's secret, sealed.
    sealed: dict[str, bytes]
    # The ids of keys that were rotated out. Nothing more is written under them.
    retired: tuple[str, ...] = ()
    # Some users are still in the clear.
    is_unfinished: bool = False

    @classmethod
    def new(cls, key: MasterKey, is_unfinished: bool = False) -> Keyring:
        """The keyring of a store that had none."""
        return cls({key.id.hex(): key.seal(os.urandom(KEY_BYTES))}, (), is_unfinished)

    def name_secret(self, keys: Sequence[MasterKey]) -> bytes:
        """The store's secret. It raises `ConfigError` unless `keys` can read every record."""
        by_id = {key.id.hex(): key for key in keys}
        if missing := sorted(self.sealed.keys() - by_id.keys()):
            raise ConfigError(
                f"the store is encrypted with a key (id {missing[0]}) that is neither privacy.key "
                "nor among privacy.old_keys"
            )
        if keys[0].id.hex() in self.retired:
            raise ConfigError("privacy.key has been rotated out of this store; use the newer key")
        return next(by_id[name].unseal(sealed) for name, sealed in self.sealed.items())


class FoundKeyring(NamedTuple):
    """A store's keyring as it was read. It is None if the store is not encrypted."""

    keyring: Keyring | None
    version: Version


def read_keyring(store: Lists) -> FoundKeyring:
    """The store's keyring."""
    ((version, items),) = store.read(KEEPER, [Read(KEYRING)])
    return FoundKeyring(next(iter(decode(items, Keyring)), None), version)


def write_keyring(store: Lists, keyring: Keyring, expect: Version) -> None:
    """Replace the store's keyring, or raise `Conflict`."""
    store.commit(KEEPER, [Write(KEYRING, [encode(keyring)], 0, expect)])


def next_check() -> float:
    """When a look at the keyring that begins now must be repeated."""
    return time.monotonic() + RECHECK_SECONDS
