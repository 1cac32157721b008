"""Encrypts a store that is in the clear, or moves an encrypted one to a new key.

Each step is one commit that can be made twice, so a run that is killed can simply be run again.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from llamamem.errors import ConfigError
from llamamem.privacy.audit import Action, AuditLog
from llamamem.privacy.encryption import ENCRYPTED, EncryptedLists, check_has_not_lost_keyring
from llamamem.privacy.keyring import (
    KEEPER,
    Keyring,
    MasterKey,
    next_check,
    read_keyring,
    write_keyring,
)
from llamamem.repository.core import Repository
from llamamem.repository.names import BOOKKEEPING
from llamamem.repository.retrying import until_committed
from llamamem.stores.contract import JOURNAL_NAME, Head, Lists, Read, Write

RECORDS_PER_COMMIT, LISTS_PER_COMMIT = 5000, 200

type RekeyProgress = Callable[[int, int], None]


@dataclass
class EncryptionReport:
    """What one run of `encrypt_store` did."""

    # It moved records off older keys, as opposed to encrypting a store that was in the clear.
    is_rotation: bool
    users: int = 0
    records: int = 0


def rekey(
    store: Lists, keys: Sequence[str], actor: str | None, progress: RekeyProgress
) -> EncryptionReport:
    """Bring every record under the first of `keys`. The others must cover what it is under now."""
    lists = EncryptedLists(store, keys, may_be_unfinished=True)
    keyring, own_id = until_committed(lambda: _begin(store, lists.keys)), lists.keys[0].id.hex()
    report = EncryptionReport(is_rotation=len(keyring.sealed) > 1)
    is_due = report.is_rotation or keyring.is_unfinished
    if is_due:  # By then, engines that would go on writing the old way have stopped.
        time.sleep(next_check() - time.monotonic())

    while clear := [it for it in store.users() if not it.startswith((ENCRYPTED, KEEPER))]:
        if not keyring.is_unfinished and any(map(lists.lists, clear)):
            raise ConfigError("the store holds a user both encrypted and in the clear")
        _visit(clear, partial(_encrypt, lists), report, progress)
    if report.is_rotation:
        _visit(lists.users(), partial(_rotate, lists), report, progress)

    store.scrub()
    if is_due or report.records:
        counts = {"users": report.users, "records": report.records}
        action: Action = "rotate_key" if report.is_rotation else "encrypt"
        AuditLog(Repository(lists)).record(action, None, actor, counts)
        until_committed(lambda: _finish(store, own_id))
        store.scrub()
    return report


def _begin(store: Lists, keys: Sequence[MasterKey]) -> Keyring:
    """Note in the keyring what is under way. Keys that do not fit change nothing."""
    (old, version), key = read_keyring(store), keys[0]
    if old is None:
        check_has_not_lost_keyring(store.users())
        keyring = Keyring.new(key, is_unfinished=True)
    else:
        sealed = old.sealed | {key.id.hex(): key.seal(old.name_secret(keys))}
        retired = sorted({*old.retired, *old.sealed} - {key.id.hex()})
        keyring = Keyring(sealed, tuple(retired), old.is_unfinished)
    if keyring != old:
        write_keyring(store, keyring, version)
    return keyring


def _finish(store: Lists, key_id: str) -> None:
    keyring, version = read_keyring(store)
    if keyring is None or keyring.sealed.keys() - keyring.retired != {key_id}:
        raise ConfigError("another key came into use meanwhile; run this again with the newest")
    write_keyring(store, Keyring({key_id: keyring.sealed[key_id]}, keyring.retired), version)


def _visit(
    owners: Sequence[str],
    rewrite: Callable[[str], int],
    report: EncryptionReport,
    progress: RekeyProgress,
) -> None:
    for done, owner in enumerate(owners, 1):
        records = until_committed(partial(rewrite, owner))
        report.records += records
        report.users += bool(records) and not owner.startswith(BOOKKEEPING)
        progress(done, len(owners))


def _encrypt(lists: EncryptedLists, owner: str) -> int:
    """Copy an owner's lists, with their times. Those in the clear go only once all are copied."""
    heads = lists.store.lists(owner)
    stale = lists.lists(owner).keys() - heads.keys()  # Of a copy that a late writer overtook.
    for names in _batches(heads):
        found = zip(names, lists.store.read(owner, list(map(Read, names))), strict=True)
        lists.commit(owner, [Write(it, got.items, 0, None, heads[it].written) for it, got in found])
    if stale:
        lists.commit(owner, [Write(name, keep=0) for name in stale])
    lists.store.commit(owner, [Write(name, (), 0, head.version) for name, head in heads.items()])
    return sum(head.version.length for name, head in heads.items() if name != JOURNAL_NAME)


def _rotate(lists: EncryptedLists, owner: str) -> int:
    """Rewrite an owner's lists in place. Engines that have both keys can go on meanwhile."""
    heads, records = lists.lists(owner), 0
    for batch in _batches(heads):
        if old := lists.under_old_keys(owner, batch):
            names = [name for name in old if name != JOURNAL_NAME]
            found = zip(names, lists.read(owner, list(map(Read, names))), strict=True)
            writes = [
                Write(it, got.items, 0, heads[it].version, heads[it].written) for it, got in found
            ]
            lists.commit(owner, writes + _new_journal(lists, owner))
            records += sum(len(write.items) for write in writes)
    return records


def _new_journal(lists: Lists, owner: str) -> list[Write]:
    """It has every cache look again. Bookkeeping has none, nor has a user who was just erased."""
    epoch = lists.read(owner, [Read(JOURNAL_NAME, 0, 0)])[0].version.epoch
    return [Write(JOURNAL_NAME, [JOURNAL_NAME.encode()], 0, epoch)] if epoch else []


def _batches(heads: Mapping[str, Head]) -> Iterator[list[str]]:
    """The lists' names, in groups that one commit can take."""
    batch: list[str] = []
    records = 0
    for name, head in heads.items():
        batch.append(name)
        records += head.version.length
        if records >= RECORDS_PER_COMMIT or len(batch) >= LISTS_PER_COMMIT:
            yield batch
            batch, records = [], 0
    if batch:
        yield batch
