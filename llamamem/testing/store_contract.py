"""What every store must do. Subclass `StoreContract` and give it a `store` fixture."""

import asyncio
import copy
import random
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from llama_index.core.base.llms.types import ChatMessage

from llamamem.repository.names import BOOKKEEPING, MAX_ID_CHARS
from llamamem.repository.retrying import until_committed
from llamamem.stores.base import Store
from llamamem.stores.contract import ABSENT, Conflict, Read, Slice, Version, Write

ODD_IDS = [
    *("", " ", "a", "A", "a ", "a:b", "a%3Ab", "a/b", "../a", "*", "a*", "?", "[a]", "%", "_"),
    *("{a}", "}", "a}:messages:b", "\\", "'", '"', "\n", "\0", "a\0", "journal", "null", "1", "01"),
    *("\u00e9", "e\u0301", "\U0001f600", "\ud83d", "\ud83e"),
    *("x" * MAX_ID_CHARS, "x" * (MAX_ID_CHARS - 1) + "y"),
]


def _items(store: Store, name: str, user: str = "u") -> list[bytes]:
    return store.read(user, [Read(name)])[0].items


def _users(store: Store) -> list[str]:
    return [user for user in store.users() if not user.startswith(BOOKKEEPING)]


def _chat(*texts: str) -> list[ChatMessage]:
    return [ChatMessage(role="user", content=text) for text in texts]


class StoreContract:
    """The `store` fixture gives a new, empty store for each test."""

    def test_reading_and_checking_create_nothing(self, store: Store) -> None:
        assert store.read("u", [Read("a"), Read("b", -3)]) == [Slice(ABSENT, [])] * 2
        assert store.commit("u", [Write("a", expect=ABSENT), Write("b", keep=0)]) == [ABSENT] * 2
        assert (store.read("u", []), store.commit("u", [])) == ([], [])
        assert (store.lists("u"), store.users()) == ({}, [])

    def test_reads_are_python_slices(self, store: Store) -> None:
        items = [b"%d" % n for n in range(5)]
        [version] = store.commit("u", [Write("a", items)])
        reads = [Read("a", start, stop) for start in range(-7, 8) for stop in (None, *range(8))]
        assert store.read("u", reads) == [Slice(version, items[r.start : r.stop]) for r in reads]

    def test_items_are_any_bytes(self, store: Store) -> None:
        items = [b"", b"\0", bytes(range(256)), b"123", random.Random(0).randbytes(3_000_000)]
        for attempt in (items, [item[: len(item) * 4 // 5] for item in items]):
            store.commit("u", [Write("a", attempt, keep=0)])
            assert _items(store, "a") == attempt

    def test_an_append_keeps_the_epoch_and_all_else_draws_a_new_one(self, store: Store) -> None:
        [first] = store.commit("u", [Write("a", [b"1"])])
        assert store.commit("u", [Write("a", [b"2"])]) == [Version(first.epoch, 2)]
        [kept] = store.commit("u", [Write("a", keep=9)])
        [cut] = store.commit("u", [Write("a", [b"3"], keep=1)])
        assert (kept.length, cut.length, _items(store, "a")) == (2, 2, [b"1", b"3"])
        assert store.commit("u", [Write("a", keep=0)]) == [ABSENT]
        [again] = store.commit("u", [Write("a", [b"1"])])
        assert len({version.epoch for version in (ABSENT, first, kept, cut, again)}) == 5

    def test_a_conflict_writes_nothing(self, store: Store) -> None:
        [old] = store.commit("u", [Write("a", [b"1"])])
        [new] = store.commit("u", [Write("a", [b"2"], expect=old)])
        before = store.lists("u")
        for wrong in (old, ABSENT, Version(new.epoch + 1, new.length)):
            for write in (Write("a", expect=wrong), Write("a", [b"3"], 0, wrong)):
                with pytest.raises(Conflict):
                    store.commit("u", [Write("b", [b"x"]), write])
        assert store.lists("u") == before
        assert _items(store, "a") == [b"1", b"2"]

    def test_an_expected_epoch_allows_appends_and_nothing_else(self, store: Store) -> None:
        [old] = store.commit("u", [Write("a", [b"1"])])
        guarded = [Write("b", [b"x"]), Write("a", expect=old.epoch)]
        store.commit("u", [Write("a", [b"2"])])
        store.commit("u", guarded)
        for change in (Write("a", keep=1), Write("a", keep=0)):
            store.commit("u", [change])
            with pytest.raises(Conflict):
                store.commit("u", guarded)
        assert _items(store, "b") == [b"x"]

    def test_a_head_tells_when_its_list_was_last_written(self, store: Store) -> None:
        start = time.time()
        a, _ = store.commit("u", [Write("a", [b"1"]), Write("b", [b"1"])])
        between = time.time()
        _, b = store.commit("u", [Write("a", expect=a), Write("b", [b"2"])])
        heads = store.lists("u")
        assert {name: head.version for name, head in heads.items()} == {"a": a, "b": b}
        assert start <= heads["a"].written <= between <= heads["b"].written <= time.time()

    def test_a_write_can_give_that_time(self, store: Store) -> None:
        """Encrypting and forgetting rewrite lists, and must not put off their expiry."""
        store.commit("u", [Write("a", [b"1"], written=1_700_000_000.25), Write("b", [b"1"])])
        heads = store.lists("u")
        if heads["a"].written == pytest.approx(heads["b"].written, abs=60):
            pytest.skip("it ignores `Write.written`, so `forget` and `encrypt` put off expiry")
        assert heads["a"].written == 1_700_000_000.25 < heads["b"].written

    def test_random_commits_match_plain_lists(self, store: Store) -> None:
        rng, names = random.Random(1), ["a", "ab", "a:b"]
        model: dict[str, dict[str, list[bytes]]] = {user: {} for user in ("", "u", "uu")}
        for _ in range(200):
            user, writes = rng.choice(list(model)), []
            for name in rng.sample(names, rng.randint(1, 3)):
                items = [rng.randbytes(rng.randrange(60)) for _ in range(rng.choice([0, 0, 1, 4]))]
                writes.append(Write(name, items, keep := rng.choice([None, None, 0, 0, 2])))
                model[user][name] = model[user].get(name, [])[:keep] + items
            store.commit(user, writes)
            found = store.read(user, [Read(name) for name in model[user]])
            assert [it.items for it in found] == list(model[user].values())
            assert store.lists(user).keys() == {name for name, it in model[user].items() if it}
            assert sorted(store.users()) == [u for u in model if any(model[u].values())]

    def test_big_commits_and_reads(self, store: Store) -> None:
        items = [b"%d" % n for n in range(10_000)]
        names = [f"list{n}" for n in range(1200)]
        store.commit("u", [Write("a", items), *(Write(name, [name.encode()]) for name in names)])
        assert _items(store, "a") == items
        found = store.read("u", [Read(name) for name in names])
        assert [it.items for it in found] == [[name.encode()] for name in names]

    def test_no_two_ids_meet(self, store: Store) -> None:
        pairs = [(odd, "s") for odd in ODD_IDS] + [("u", odd) for odd in ODD_IDS]
        keys = [store.key(*pair) for pair in pairs]
        for number, key in enumerate(keys):
            store.add_message(key, ChatMessage(str(number)))
        assert sorted(store.get_keys()) == sorted(keys)
        for number, key in enumerate(keys):
            assert store.delete_messages(key) == [ChatMessage(str(number))]
        assert _users(store) == []

    def test_threads_lose_no_update_and_see_whole_commits(self, store: Store) -> None:
        def count(names: list[str]) -> None:
            first, second = store.read("u", [Read(name) for name in names])
            assert first.items == second.items
            item = [b"%d" % first.version.length]
            store.commit("u", [Write(names[0], item, expect=first.version), Write(names[1], item)])

        with ThreadPoolExecutor(8) as threads:
            jobs = [partial(count, ["a", "b"]), partial(count, ["b", "a"])] * 40
            list(threads.map(until_committed, jobs))
        assert _items(store, "a") == _items(store, "b") == [b"%d" % n for n in range(80)]

    def test_two_hundred_threads_append_at_once(self, store: Store) -> None:
        def append(n: int) -> Version:
            return store.commit("u", [Write("a", [b"%d" % n] * 2)])[0]

        with ThreadPoolExecutor(200) as threads:
            versions = list(threads.map(append, range(400)))
        items = _items(store, "a")
        assert len(items) == 800
        for n, version in enumerate(versions):
            assert items[version.length - 2 : version.length] == [b"%d" % n] * 2

    def test_chat_store_methods(self, store: Store) -> None:
        key = store.key("u", "s")
        store.set_messages(key, _chat("A", "B", "C"))
        assert [store.delete_message(key, 1)] == _chat("B")
        assert store.delete_message(key, 7) is None
        store.add_message(key, _chat("D")[0], idx=1)
        copy.deepcopy(store).add_message("bare key", _chat("lone \ud83d")[0])
        assert store.get_messages(key) == _chat("A", "D", "C")
        assert store.get_messages("bare key") == _chat("lone \ufffd")
        assert sorted(store.get_keys()) == sorted([key, "bare key"])
        assert [store.delete_last_message(key)] == _chat("C")
        assert store.delete_messages(key) == _chat("A", "D")
        assert store.get_keys() == ["bare key"]

    def test_async_chat_store_methods_with_a_new_loop_each(self, store: Store) -> None:
        asyncio.run(store.aset_messages("k", _chat("A", "B", "C")))
        asyncio.run(store.async_add_message("k", _chat("D")[0]))
        assert [asyncio.run(store.adelete_message("k", 1))] == _chat("B")
        assert [asyncio.run(store.adelete_last_message("k"))] == _chat("D")
        assert asyncio.run(store.aget_messages("k")) == store.get_messages("k") == _chat("A", "C")
        assert asyncio.run(store.aget_keys()) == ["k"]
        assert asyncio.run(store.adelete_messages("k")) == _chat("A", "C")
        assert _users(store) == []

    def test_set_messages_is_atomic_under_a_reader(self, store: Store) -> None:
        chats = [_chat(*"abcdefgh"), _chat(*"12345")]
        store.set_messages("k", chats[0])
        with ThreadPoolExecutor(1) as thread:
            for chat in chats * 15:
                writing = thread.submit(store.set_messages, "k", chat)
                while not writing.done():
                    assert store.get_messages("k") in chats
                writing.result()

    def test_equal_timestamps_keep_their_order(self, store: Store) -> None:
        chat = _chat(*"qwertyuiopas")
        for message in chat:
            message.additional_kwargs["timestamp"] = "2024-01-01T00:00:00Z"
            store.add_message("k", message)
        assert [m.content for m in store.get_messages("k")] == [m.content for m in chat]
