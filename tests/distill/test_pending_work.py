"""Finding pending and expired work without visiting every user."""

import itertools
import shutil
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamamem import ErasedError, StoreError, create_engine, retention
from llamamem.distill import distiller
from llamamem.repository import leases, pending_work
from llamamem.stores.contract import Read
from llamamem.stores.simple import SimpleStore
from llamamem.testing import ScriptedLLM
from tests.distill.kit import deductibles, turn, turns, wait_for
from tests.helpers import ROOT
from tests.stores.rig import run_children

SAID = turn("My deductible is $500")
OFF = {"enabled": False}
DAY = 86_400


class WatchedStore(SimpleStore):
    """Lists its calls as (method, user). `before(method, user)` may act or raise."""

    calls: list = []  # noqa: RUF012  Pydantic copies it.
    before: object = None

    def _note(self, method, user):
        self.calls.append((method, user))
        if self.before:
            self.before(method, user)

    def read(self, user, reads):
        self._note("read", user)
        return super().read(user, reads)

    def commit(self, user, writes):
        self._note("commit", user)
        return super().commit(user, writes)

    def lists(self, user):
        self._note("lists", user)
        return super().lists(user)

    def users(self):
        self._note("users", "!")
        return super().users()

    def visited(self):
        """The users who were read or written since the last look."""
        calls, self.calls = self.calls, []
        return {user for _, user in calls if not user.startswith("!")}

    def contents(self):
        """Every name and record in the store."""
        lists = [(user, name) for user in self.users() for name in self.lists(user)]
        return repr([(user, name, self.read(user, [Read(name)])) for user, name in lists])


@pytest.fixture
def store():
    return WatchedStore()


def engine_on(store, /, model=True, **config):
    llm = ScriptedLLM(background=deductibles) if model else None
    return create_engine({"llm": None, "recall": OFF, **config}, store=store, llm=llm)


@pytest.fixture
def start(store):
    engines = []
    yield lambda **options: engines.append(engine_on(store, **options)) or engines[-1]
    for engine in engines:
        engine.close()


@pytest.fixture
def pass_days(monkeypatch):
    real, passed = time.time, []
    monkeypatch.setattr(time, "time", lambda: real() + sum(passed) * DAY)
    return passed.append


def fill(engine, users):
    for number in range(users):
        engine.add(SAID, f"user-{number}")


def test_only_users_with_pending_work_are_visited(store, start, monkeypatch):
    first = start()
    fill(first, 30)
    first.flush()
    first.add(SAID, "ann")
    first.close()
    store.visited()

    monkeypatch.setattr(distiller, "FIRST_SWEEP_SECONDS", 0)
    second = start(facts={"idle": 0.01}, store={"ttl": "30d"})
    wait_for(
        lambda: second.facts("ann") and not second.repository.pending_work.pending.members()[1]
    )
    assert store.visited() == {"ann"}
    second.flush()
    assert second.status().ok
    assert store.visited() == set()


@pytest.mark.parametrize("model", [True, False])
def test_later_turns_cost_one_commit_each(store, start, model):
    engine = start(model=model)
    engine.add(SAID, "ann")
    store.calls.clear()
    for number in range(20):
        engine.add(SAID, "ann", f"session-{number % 3}")
    assert [user for method, user in store.calls if method == "commit"] == ["ann"] * 20


@pytest.mark.parametrize("users", [1, 1000])
def test_a_flush_costs_the_same_calls_for_each_session(users):
    def calls_each(sessions):
        store = WatchedStore()
        with engine_on(store) as engine:
            for number in range(sessions):
                engine.add(SAID, f"user-{number % users}", f"session-{number}")
            store.calls.clear()
            engine.flush()
            assert engine.status().facts.calls == sessions
            return len(store.calls) / sessions

    assert calls_each(80) <= 1.1 * calls_each(10)


def test_what_was_written_with_no_model_is_found_by_an_engine_that_has_one(start):
    writer, worker = start(model=False), start()
    for amount in (500, 750, 900):  # The writer's memory of having added her goes stale each time.
        writer.add(turn(f"My deductible is ${amount}"), "ann", str(amount))
        worker.flush()
        assert f"The user's deductible is ${amount}." in [it.text for it in worker.facts("ann")]


def test_a_kind_that_is_switched_on_later_catches_up_once(store, start):
    without_facts, without_summaries = start(facts=OFF), start(summaries=OFF)
    without_facts.add(SAID, "ann")
    without_facts.flush()
    without_summaries.flush()
    assert without_summaries.facts("ann")
    store.visited()
    without_facts.flush()
    without_summaries.flush()
    assert store.visited() == set()


def test_a_rewind_makes_its_session_pending_again(start):
    engine = start(facts=OFF, window={"token_limit": 400})
    engine.add(turns(30), "ann")
    engine.flush()
    engine.session("ann").rewind(1)
    start(facts=OFF, window={"token_limit": 400}).flush()
    assert engine.status("ann").summaries.pending == 0


def test_a_process_killed_at_any_store_call_leaves_its_work_to_be_found(monkeypatch):
    monkeypatch.setattr(leases, "LONG_DEAD_SECONDS", 0)
    for lives_for in itertools.count():
        store, calls = WatchedStore(), itertools.count()

        def die(method, user, lives_for=lives_for, calls=calls):
            if next(calls) >= lives_for:
                raise StoreError("killed")

        with engine_on(store, summaries=OFF) as doomed:
            store.before = die
            try:
                for _ in range(2):
                    doomed.add(SAID, "ann")
                    doomed.flush()
            except StoreError:
                pass
            else:
                assert lives_for > 20
                return
        store.before = None
        with engine_on(store, summaries=OFF) as heir:
            heir.flush()
            assert heir.status("ann").facts.pending == 0


@pytest.mark.parametrize("outer", ["flush", "add"])
def test_a_write_and_a_flush_in_any_order_lose_no_work(outer):
    for moment in itertools.count():
        store, calls = WatchedStore(), itertools.count()
        with engine_on(store, model=False) as writer, engine_on(store, summaries=OFF) as worker:
            writer.add(SAID, "ann")
            steps = {"flush": worker.flush, "add": lambda: writer.add(SAID, "ann", "other")}
            if outer == "add":
                worker.flush()
            (inner,) = (step for name, step in steps.items() if name != outer)

            def interrupt(method, user, moment=moment, calls=calls, inner=inner):
                if next(calls) == moment:
                    inner()

            store.before = interrupt
            steps[outer]()
            store.before = None
            if next(calls) <= moment:
                assert moment > 2
                return
            worker.flush()
            assert worker.status("ann").facts.pending == 0


_STEPS = st.tuples(
    st.sampled_from(["add", "add", "rewind", "erase", "erase session", "flush"]),
    st.integers(0, 2),
    st.sampled_from(["ann", "bob"]),
    st.sampled_from(["a", "b"]),
)


@settings(max_examples=30)
@given(st.lists(_STEPS, max_size=12))
def test_after_any_history_a_flush_leaves_nothing_pending_and_no_erased_id(steps):
    store = WatchedStore()
    with (
        engine_on(store, model=False) as writer,
        engine_on(store, facts=OFF) as partial,
        engine_on(store) as full,
    ):
        for action, which, user, name in steps:
            engine = (writer, partial, full)[which]
            session = engine.session(user, name)
            if action == "add":
                engine.add(SAID, user, name)
            elif action == "rewind" and session.messages():
                session.rewind(1)
            elif action.startswith("erase"):
                engine.erase(user, name if action == "erase session" else None)
            elif action == "flush":
                engine.flush()
            assert (user in store.contents()) == (user in engine.users())
        full.flush()
        assert [full.status(user).facts.pending for user in ("ann", "bob")] == [0, 0]
        assert full.repository.pending_work.pending.members() == ([], 0)


def test_an_erased_id_leaves_every_set_and_every_byte(tmp_path):
    config = {"store": {"path": tmp_path}, "recall": OFF, "summaries": OFF}
    with create_engine(config, llm=ScriptedLLM(background="no JSON")) as engine:
        engine.add(SAID, "zebedee")
        engine.flush()
        engine.add(SAID, "zebedee")
        assert engine.status().facts.failures
        engine.erase("zebedee")
        assert not [file for file in tmp_path.glob("chat.*") if b"zebedee" in file.read_bytes()]


def test_a_turn_that_an_erasure_overtakes_does_not_put_the_id_back(store, start):
    engine, other = start(), start()
    engine.add(SAID, "zebedee")
    engine.flush()

    def erase_just_before_the_entry(method, user):
        if method == "commit" and user.startswith("!pending"):
            store.before = None
            other.erase("zebedee")

    store.before = erase_just_before_the_entry
    with pytest.raises(ErasedError):
        engine.session("zebedee").chat("Hello")
    assert "zebedee" not in store.contents()


def test_the_entry_of_a_user_whose_first_commit_never_came_is_cleared(store, start, monkeypatch):
    engine = start()
    engine.repository.pending_work.pending.add("zebedee")
    engine.flush()
    assert "zebedee" in store.contents()
    monkeypatch.setattr(pending_work, "FIRST_COMMIT_SECONDS", 0)
    engine.flush()
    assert "zebedee" not in store.contents()


def test_a_store_in_format_1_is_swept_once_in_all(tmp_path):
    shutil.copy(ROOT / "tests/fixtures/store_v1/chat.sqlite3", tmp_path)
    config = {"store": {"path": tmp_path}, "recall": OFF}
    with create_engine({**config, "llm": None}) as engine:
        engine.add(SAID, "ann")
    kinds = [pending_work.SUMMARIES, pending_work.FACTS]
    with create_engine(config, llm=ScriptedLLM()) as engine:
        assert engine.repository.pending_work.owners(kinds)[1] == len(engine.users()) > 2
        engine.flush()
        assert not any(engine.status(user).facts.pending for user in engine.users())
    with create_engine(config, llm=ScriptedLLM()) as engine:
        assert engine.repository.pending_work.owners(kinds) == ([], 0)


def test_what_was_written_with_no_ttl_expires_and_only_due_users_are_visited(
    store, start, pass_days
):
    writer = start(model=False)
    writer.add(SAID, "zebedee")
    pass_days(10)
    writer.add(SAID, "older")
    pass_days(15)
    fill(writer, 20)

    def sweep():
        store.visited()
        start(model=False, store={"ttl": "30d"}).flush()
        return store.visited()

    assert sweep() == set()
    pass_days(6)
    assert len(sweep()) == 22
    assert "zebedee" not in store.contents()
    writer.add(SAID, "newcomer")
    assert sweep() == set()
    pass_days(10)
    assert sweep() == {"older"}
    pass_days(21)
    assert len(sweep()) == 21
    assert writer.users() == []


def test_sessions_expire_with_no_call_to_flush(store, start, monkeypatch):
    start(model=False).add(SAID, "zebedee")
    start(model=False, store={"ttl": 0.05})
    wait_for(lambda: "zebedee" not in store.contents())


def test_a_dead_process_leaves_no_lease_or_heartbeat_for_long(store, start, pass_days, monkeypatch):
    monkeypatch.setattr(leases, "BEAT_SECONDS", 0.01)
    dead = start(model=False)
    assert leases.Leases(dead.repository).try_acquire(("work",))
    wait_for(lambda: "heartbeat:" in store.contents())
    dead.repository.close()
    time.sleep(0.05)  # For a beat that was under way.
    pass_days(1)

    monkeypatch.setattr(retention, "FIRST_CLEARING_SECONDS", 0)
    alive = leases.Leases(start(model=False).repository)
    wait_for(lambda: "lease:" not in store.contents() and "heartbeat:" not in store.contents())
    assert alive.try_acquire(("work",))
    wait_for(lambda: "heartbeat:" in store.contents())
    alive.clear_dead()
    assert "lease:" in store.contents()


def test_a_forked_child_does_its_own_background_work(tmp_path):
    config = {"store": {"path": tmp_path}, "recall": OFF}
    with create_engine(config, llm=ScriptedLLM(background=deductibles)) as engine:

        def work(user):
            engine.add(SAID, user)
            engine.flush()

        work("ann")
        run_children(lambda: work("bob"))
        assert engine.facts("bob")
        assert engine.status().facts.calls == 2
