"""Titles, metadata and paging, as a list of chats needs them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from llamamem import InputError, create_engine
from llamamem.records.convert import to_message
from llamamem.stores.simple import SimpleStore
from tests.helpers import WINDOW_ONLY, assistant, turns, user


def names(infos):
    return "".join(info.session_id for info in infos)


def test_titles_and_metadata_do_not_reorder_the_list(open_on_store):
    engine, other = open_on_store(WINDOW_ONLY), open_on_store(WINDOW_ONLY)
    for name in "abcde":
        engine.add(turns(1), "u", name)
    assert names(other.sessions("u")) == "abcde"
    engine.session("u", "b").describe(title="Hail", metadata={"claim": 7, "tags": ["roof"]})
    engine.session("u", "b").describe(metadata={"open": True, "tags": None})
    engine.session("u", "d").describe(metadata={"open": True})
    engine.add(turns(1), "u", "a")
    engine.session("u", "f").describe(title="New chat")
    for reader in (other, open_on_store(WINDOW_ONLY)):
        assert names(reader.sessions("u")) == "bcdeaf"
        assert names(reader.sessions("u", limit=2)) == "af"
        assert names(reader.sessions("u", limit=2, before="a")) == "de"
        assert names(reader.sessions("u", where={"open": True})) == "bd"
        (hail,) = reader.sessions("u", where={"claim": 7})
        assert (hail.title, hail.metadata, hail.messages) == ("Hail", {"claim": 7, "open": True}, 2)
    exported = engine.export("u")
    engine.erase("u", "b")
    assert names(other.sessions("u")) == "cdeaf"
    engine.restore(exported)
    assert other.sessions("u", where={"claim": 7})[0].title == "Hail"


def test_message_metadata_filters_a_search_and_is_never_sent(memory_engine, scripted_llm):
    said = [user(f"My boat, by {it}", metadata={"channel": f"via-{it}"}) for it in ("post", "web")]
    memory_engine.add(said, "u")
    (hit,) = memory_engine.search("boat", "u", where={"channel": "via-web"})
    assert hit.text == "My boat, by web"
    memory_engine.session("u").chat("Hi")
    assert memory_engine.session("u").messages()[0].metadata == {"channel": "via-post"}
    assert "via-" not in repr(scripted_llm.prompts[0].messages)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 40), st.booleans()), max_size=40), st.integers(1, 9))
def test_pages_add_up_to_the_history_however_turns_overlap(steps, limit):
    with pytest.MonkeyPatch.context() as patch, create_engine(CONFIG) as engine:
        patch.setattr("llamamem.repository.session_log.FIRST_READ", 2)
        questions, stored = [], []
        for turn, in_place in steps:
            if turn >= 3 * len(questions):
                questions.append(to_message(user("?")))
                stored.append(questions[-1])
            else:
                answer = to_message(assistant("!"))
                stored.append(replace(answer, turn=questions[turn // 3].id, in_place=in_place))
        engine.add(stored, "u")
        session, paged = engine.session("u"), []
        while page := session.messages(limit, paged[0].id if paged else None):
            paged = page + paged
        assert paged == session.messages() and len(paged) == len(stored)


CONFIG = {**WINDOW_ONLY, "store": {"type": "simple"}}


def test_a_page_reads_as_much_in_a_long_history_as_in_a_short_one():
    items = []

    class Counting(SimpleStore):
        def read(self, user, reads):
            found = super().read(user, reads)
            items.extend(item for part in found for item in part.items)
            return found

        def lists(self, user):
            items.extend(found := super().lists(user))
            return found

    def cost(size):
        with create_engine(CONFIG, store=Counting()) as engine:
            engine.add(turns(size), "u")
            for number in range(size):
                engine.add(turns(1), "u", str(number))
            session = engine.session("u")
            middle = session.messages()[size].id
            for _ in range(2):  # The first time builds this process's outline.
                engine.add(turns(1), "u")
                items.clear()
                (
                    session.messages(20),
                    session.messages(20, middle),
                    engine.sessions("u", 20, before="50"),
                )
            return len(items)

    assert cost(100) == cost(2000)


@pytest.mark.parametrize(
    "act",
    [
        lambda engine: engine.sessions("u", limit=0),
        lambda engine: engine.sessions("u", before="unknown"),
        lambda engine: engine.sessions("u", where="open"),
        lambda engine: engine.session("u").messages(limit="5"),
        lambda engine: engine.session("u").messages(before="unknown"),
        lambda engine: engine.session("u").describe(title=7),
        lambda engine: engine.session("u").describe(metadata={"when": object()}),
        lambda engine: engine.session("u", shared="household"),
        lambda engine: engine.tenant(None),
    ],
)
def test_a_wrong_argument_is_an_input_error(memory_engine, act):
    with pytest.raises(InputError):
        act(memory_engine)
    assert memory_engine.users() == []
