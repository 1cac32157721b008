"""Stands between the repository and a store, and encrypts every name and record, or none."""

import os
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence
from contextlib import suppress

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, AESSIV
from msgspec.structs import replace

from llamamem.errors import ConfigError, StoreError
from llamamem.privacy.audit import AuditLog
from llamamem.privacy.keyring import (
    KEEPER,
    KEY_ID_BYTES,
    Keyring,
    MasterKey,
    derive,
    next_check,
    read_keyring,
    write_keyring,
)
from llamamem.repository.core import Repository
from llamamem.repository.retrying import until_committed
from llamamem.runtime.cache import Cache
from llamamem.stores.contract import JOURNAL_NAME, Head, Lists, Read, Slice, Version, Write

NONCE_BYTES = 12
# Names are padded to a multiple of this, so that their lengths say little.
NAME_STEP = 32
# Every encrypted name starts with this, and no percent-encoded id does.
ENCRYPTED = "="
CACHED_OWNERS = 10_000

_BODY = KEY_ID_BYTES + NONCE_BYTES


class _NameCipher:
    """Deterministic, since a name must be found again."""

    def __init__(self, key: bytes) -> None:
        self._cipher = AESSIV(key)

    def hide(self, name: str) -> str:
        padded = name.ljust((len(name) // NAME_STEP + 1) * NAME_STEP)  # No name has a space.
        sealed = self._cipher.encrypt(padded.encode(), None)
        return ENCRYPTED + urlsafe_b64encode(sealed).decode().rstrip("=")

    def show(self, hidden: str) -> str:
        try:
            return (
                self._cipher.decrypt(urlsafe_b64decode(f"{hidden[1:]}=="), None).decode().rstrip()
            )
        except InvalidTag, ValueError:
            raise StoreError("a stored name is damaged, or was moved from elsewhere") from None


class _OwnerCipher:
    """One owner's keys. A record is a key's id, a nonce and AES-GCM, bound to its list's name."""

    def __init__(self, owner: str, hidden: str, secret: bytes, keys: Sequence[MasterKey]) -> None:
        self.owner = hidden
        self._names = _NameCipher(derive(secret, "list names", owner, 64))
        self._ciphers = {key.id: AESGCM(derive(key.secret, "records", owner)) for key in keys}
        self._key_id = keys[0].id

    def hide(self, name: str) -> str:
        # Redis looks the journal up by its name when it repairs a user's keys.
        return name if name == JOURNAL_NAME else self._names.hide(name)

    def show(self, hidden: str) -> str:
        return hidden if hidden == JOURNAL_NAME else self._names.show(hidden)

    def encrypt(self, name: str, items: Sequence[bytes]) -> list[bytes]:
        cipher, bound = self._ciphers[self._key_id], name.encode()
        nonces = [os.urandom(NONCE_BYTES) for _ in items]
        return [
            self._key_id + nonce + cipher.encrypt(nonce, item, bound)
            for nonce, item in zip(nonces, items, strict=True)
        ]

    def decrypt(self, name: str, items: list[bytes]) -> list[bytes]:
        bound, ciphers = name.encode(), self._ciphers
        try:
            return [
                # That repair adds the journal's own name to it, which means nothing.
                it
                if it == bound and name == JOURNAL_NAME
                else ciphers[it[:KEY_ID_BYTES]].decrypt(it[KEY_ID_BYTES:_BODY], it[_BODY:], bound)
                for it in items
            ]
        except InvalidTag, KeyError, ValueError:
            raise StoreError("a stored record is damaged, or was moved from elsewhere") from None


class CheckedLists(Lists):
    """A store that is used without a key. It is refused once it turns out to be encrypted."""

    def __init__(self, store: Lists) -> None:
        self.store = store
        self._check_at = 0.0

    def check(self) -> None:
        """Raise `ConfigError` if the store's keyring does not fit the keys that we have."""
        if time.monotonic() >= self._check_at:
            check_at = next_check()
            self._check_keyring()
            self._check_at = check_at

    def _check_keyring(self) -> None:
        if read_keyring(self.store).keyring:
            raise ConfigError("the store is encrypted, so it needs an engine with privacy.key")

    def read(self, user: str, reads: Sequence[Read]) -> list[Slice]:
        """As the store's."""
        self.check()
        return self.store.read(user, reads)

    def commit(self, user: str, writes: Sequence[Write]) -> list[Version]:
        """As the store's."""
        self.check()
        return self.store.commit(user, writes)

    def lists(self, user: str) -> dict[str, Head]:
        """As the store's."""
        self.check()
        return self.store.lists(user)

    def users(self) -> list[str]:
        """As the store's."""
        self.check()
        return self.store.users()

    def scrub(self) -> None:
        """As the store's."""
        self.store.scrub()


class EncryptedLists(CheckedLists):
    """A store whose names and records are all encrypted. It writes under the first of `keys`."""

    def __init__(self, store: Lists, keys: Sequence[str], may_be_unfinished: bool = False) -> None:
        super().__init__(store)
        self.keys, self._may_be_unfinished = list(map(MasterKey, keys)), may_be_unfinished
        self._keyring: Keyring | None = None
        self._secret = b""
        self._owners: Cache[str, _OwnerCipher] = Cache(
            CACHED_OWNERS, lambda it: 1 + len(it.owner) // 1000
        )

    def read(self, user: str, reads: Sequence[Read]) -> list[Slice]:
        """Read and decrypt. A record that was changed or moved is a `StoreError`."""
        cipher = self._cipher(user)
        hidden = [Read(cipher.hide(name), start, stop) for name, start, stop in reads]
        found = zip(reads, self.store.read(cipher.owner, hidden), strict=True)
        try:
            return [Slice(it.version, cipher.decrypt(read.name, it.items)) for read, it in found]
        except StoreError:
            self._check_keyring()  # Another engine may just have begun to use a new key.
            raise

    def commit(self, user: str, writes: Sequence[Write]) -> list[Version]:
        """Encrypt and commit."""
        cipher = self._cipher(user)
        if self._keyring and self.keys[0].id.hex() not in self._keyring.sealed:
            until_committed(self._add_key)
        hidden = [
            it._replace(name=cipher.hide(it.name), items=cipher.encrypt(it.name, it.items))
            for it in writes
        ]
        return self.store.commit(cipher.owner, hidden)

    def lists(self, user: str) -> dict[str, Head]:
        """The owner's lists, by their real names."""
        cipher = self._cipher(user)
        return {cipher.show(name): head for name, head in self.store.lists(cipher.owner).items()}

    def users(self) -> list[str]:
        """Every owner's real name."""
        return [self._owner_names.show(it) for it in super().users() if it.startswith(ENCRYPTED)]

    def secret(self, user: str) -> bytes:
        """It stays the same when keys are rotated, so the user's points can still be found."""
        self.check()
        return derive(self._secret, "index", user)

    def under_old_keys(self, user: str, names: Sequence[str]) -> list[str]:
        """Those of the owner's lists that hold a record under a key other than the first."""
        cipher, own = self._cipher(user), (self.keys[0].id, JOURNAL_NAME.encode())
        found = self.store.read(cipher.owner, [Read(cipher.hide(name)) for name in names])
        return [
            name
            for name, (_, items) in zip(names, found, strict=True)
            if not all(item.startswith(own) for item in items)
        ]

    def _cipher(self, owner: str) -> _OwnerCipher:
        self.check()
        if (cipher := self._owners.get(owner)) is None:
            cipher = _OwnerCipher(owner, self._owner_names.hide(owner), self._secret, self.keys)
            self._owners.put(owner, cipher)
        return cipher

    def _check_keyring(self) -> None:
        keyring = until_committed(self._read_or_make_keyring)
        if keyring.is_unfinished and not self._may_be_unfinished:
            raise ConfigError(
                "the store is only partly encrypted; run `llamamem encrypt` to finish"
            )
        if keyring != self._keyring:
            secret = keyring.name_secret(self.keys)
            self._owner_names = _NameCipher(derive(secret, "owner names", size=64))
            self._secret, self._keyring = secret, keyring
            self._owners.drop_where(lambda owner: True)

    def _read_or_make_keyring(self) -> Keyring:
        keyring, version = read_keyring(self.store)
        if keyring:
            return keyring
        owners = [it for it in self.store.users() if it != KEEPER]
        if keyring := read_keyring(self.store).keyring:  # Another engine has just made it.
            return keyring
        if not self._keyring:  # Otherwise the store was emptied under this engine.
            check_has_not_lost_keyring(owners)
            if owners:
                raise ConfigError(
                    "privacy.key is set, but the store holds data that is not encrypted; "
                    "run `llamamem encrypt`"
                )
        keyring = self._keyring or Keyring.new(self.keys[0])
        write_keyring(self.store, keyring, version)
        return keyring

    def _add_key(self) -> None:
        """Before its first record is written, so that engines without it are refused."""
        key, (keyring, version) = self.keys[0], read_keyring(self.store)
        is_new = keyring and key.id.hex() not in keyring.sealed
        if keyring and is_new:
            sealed = keyring.sealed | {key.id.hex(): key.seal(keyring.name_secret(self.keys))}
            write_keyring(self.store, replace(keyring, sealed=sealed), version)
        self._check_keyring()
        if is_new:
            AuditLog(Repository(self)).record_done("add_key", None, None, {"keys": 1})


def check_has_not_lost_keyring(owners: Sequence[str]) -> None:
    """A new keyring would leave what the old one covered unreadable, and unseen."""
    if any(owner.startswith(ENCRYPTED) for owner in owners):
        raise StoreError(f"the store is encrypted, but its keyring ({KEEPER}) has gone; restore it")


def open_lists(store: Lists, keys: Sequence[str]) -> CheckedLists:
    """The store as an engine with these keys sees it. Keys that do not fit are refused at once."""
    lists = EncryptedLists(store, keys) if keys else CheckedLists(store)
    with suppress(StoreError):  # A store that is down is checked before its first use instead.
        lists.check()
    return lists
