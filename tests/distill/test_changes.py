"""Which statements replace which: the model judges, and code picks the pairs and their order."""

import json
from datetime import UTC, datetime

import pytest

from llamamem.distill.changes import ENOUGH_STANDING
from llamamem.records.derived import Fact, FactBatch, FactEdit, outdated_statements, resolve_facts
from llamamem.testing import ScriptedLLM
from tests.distill.kit import Reader, claim, claims, texts, turn

WARFARIN = "I take warfarin | The user takes warfarin. | medicine"
RAMIPRIL = "I take ramipril | The user takes ramipril. | medicine"
DENVER = "I live in Denver | The user lives in Denver. | home"
PORTLAND = "We settled in Portland | The user settled in Portland. | moving"

ADDITIONS = [
    (WARFARIN, RAMIPRIL),
    (
        "I'm allergic to chickpeas | The user is allergic to chickpeas. | allergy",
        "I'm allergic to chicken | The user is allergic to chicken. | allergy",
    ),
    (
        "I bank with Chase | The user banks with Chase. | bank",
        "Actually I now bank with Ally | The user banks with Ally. | bank",
    ),
]
CHANGES = [
    (DENVER, PORTLAND),
    (
        "I'm a nurse | The user is a nurse. | job",
        "I also started at Nike | The user started at Nike. | career",
    ),
    (
        "My husband is Dan | The user's husband is Dan. | family",
        "We got divorced | The user got divorced. | divorce",
    ),
    ("I smoke | The user smokes. | habit", "I quit smoking | The user quit smoking. | health"),
    ("I love tea | The user loves tea. | tea", "I hate tea | The user hates tea. | drinks"),
    (
        "Vivo en Sevilla | El usuario vive en Sevilla. | ciudad",
        "Me he mudado a Bilbao | El usuario se ha mudado a Bilbao. | mudanza",
    ),
    ("我住在上海 | 用户住在上海。 | 住址", "我搬到成都了 | 用户搬到成都了。 | 搬家"),
]


def said(line):
    return line.split(" | ")[0]


def fact(line):
    return line.split(" | ")[1]


def tell(engine, *lines, session=None):
    for line in lines:
        engine.add(turn(said(line)), "ann", session or f"s{len(engine.sessions('ann'))}")
        engine.flush()


@pytest.fixture(params=["one batch", "in order", "backwards"])
def current_after(request, engine_with):
    def run(lines, changes):
        engine = engine_with(Reader(lines, changes))
        days = list(enumerate(lines, 1))
        for day, line in days[:: -1 if request.param == "backwards" else 1]:
            is_one = request.param == "one batch"
            engine.add(turn(said(line), day), "ann", "one" if is_one else str(day))
            if not is_one:
                engine.flush()
        engine.flush()
        assert texts(engine.facts("ann", history=True)) == list(map(fact, lines))
        return texts(engine.facts("ann"))

    return run


@pytest.mark.parametrize("pair", ADDITIONS)
def test_both_stand_where_the_model_says_so_whatever_their_topics(current_after, pair):
    assert current_after(pair, changes=[]) == list(map(fact, pair))


@pytest.mark.parametrize("pair", CHANGES)
def test_a_change_replaces_where_the_model_says_so_in_any_words(current_after, pair):
    assert current_after(pair, changes=[pair]) == [fact(pair[1])]


def test_one_change_can_end_several_facts_and_takes_them_along_when_removed(engine_with):
    lines = [
        "I am married | The user is married. | status",
        "My husband is Dan | The user's husband is Dan. | family",
        WARFARIN,
        "Dan and I divorced | The user and Dan divorced. | divorce",
    ]
    engine = engine_with(Reader(lines, [(lines[0], lines[3]), (lines[1], lines[3])]))
    tell(engine, lines[2], lines[0], lines[1], lines[3])
    assert texts(engine.facts("ann")) == [fact(lines[2]), fact(lines[3])]
    engine.remove_fact("ann", engine.facts("ann")[1].id)
    assert texts(engine.facts("ann", history=True)) == [fact(WARFARIN)]


def test_a_wrong_call_is_undone_by_a_rewind(engine_with):
    engine = engine_with(Reader([WARFARIN, RAMIPRIL], [(WARFARIN, RAMIPRIL)]))
    tell(engine, WARFARIN, RAMIPRIL, session="s")
    assert texts(engine.facts("ann")) == [fact(RAMIPRIL)]
    engine.session("ann", "s").rewind()
    assert texts(engine.facts("ann")) == [fact(WARFARIN)]


def test_a_wrong_call_is_undone_by_adding_the_fact_again(engine_with):
    stopped = "No more warfarin | The user is off warfarin. | medicine"
    changes = [(WARFARIN, RAMIPRIL), (WARFARIN, stopped)]
    engine = engine_with(Reader([WARFARIN, RAMIPRIL, stopped], changes))
    tell(engine, WARFARIN, RAMIPRIL)
    restored = engine.add_fact("ann", fact(WARFARIN))
    assert (restored.quote, restored.superseded_by) == (said(WARFARIN), None)
    assert texts(engine.facts("ann", history=True)) == [fact(WARFARIN), fact(RAMIPRIL)]
    assert engine.facts("ann") == engine.facts("ann", history=True)
    tell(engine, stopped)
    assert texts(engine.facts("ann")) == [fact(RAMIPRIL), fact(stopped)]


def test_saying_a_wrongly_retired_fact_again_retires_nothing_unasked(engine_with):
    engine = engine_with(Reader([WARFARIN, RAMIPRIL], [(WARFARIN, RAMIPRIL)]))
    tell(engine, WARFARIN, RAMIPRIL, WARFARIN)
    assert texts(engine.facts("ann")) == [fact(RAMIPRIL), fact(WARFARIN)]


def test_two_people_under_one_id_keep_their_own_facts(engine_with):
    lines = [f"My deductible is ${n} | The user's deductible is ${n}. | cover" for n in (500, 750)]
    engine = engine_with(Reader(lines, [lines, lines[::-1]]))
    for name, line in [("Ann", lines[0]), ("Bob", lines[0]), ("Bob", lines[1])]:
        engine.add([{"role": "user", "name": name, "content": said(line)}], "home")
        engine.flush()
    assert [(it.subject, it.statement) for it in engine.facts("home")] == [
        ("Ann", "Ann: The user's deductible is $500."),
        ("Bob", "Bob: The user's deductible is $750."),
    ]


def test_a_correction_from_a_worker_whose_clock_is_behind_still_wins(engine_with):
    engine = engine_with(Reader([DENVER, PORTLAND], [(DENVER, PORTLAND)]))
    for line, time in [(DENVER, "10:00:40"), (PORTLAND, "10:00:10")]:
        engine.add(
            [{"role": "user", "content": said(line), "timestamp": f"2024-05-01T{time}Z"}], "a"
        )
        engine.flush()
    assert texts(engine.facts("a")) == [fact(PORTLAND)]


def test_of_many_facts_only_the_closest_are_judged(engine_with):
    gave_up = "I gave up warfarin | The user gave up warfarin. | news"
    reader = Reader([WARFARIN, gave_up], [(WARFARIN, gave_up)])
    engine = engine_with(reader)
    tell(engine, WARFARIN)
    for number in range(50):
        engine.add_fact("ann", f"The user once ran {number} miles.")
    tell(engine, gave_up)
    assert fact(WARFARIN) not in texts(engine.facts("ann"))
    assert len(reader.judged) == 1 + ENOUGH_STANDING


def test_the_items_of_a_list_are_not_held_against_each_other(engine_with):
    words = "I'm allergic to peanuts and penicillin"
    lines = [
        f"{words} | The user is allergic to {it}. | allergy" for it in ("peanuts", "penicillin")
    ]
    engine = engine_with(Reader(lines, [lines]))
    tell(engine, lines[0])
    assert [(it.text, it.standing) for it in engine.facts("ann")] == [
        (fact(it), True) for it in lines
    ]


@pytest.mark.parametrize(
    ("lines", "shown"),
    [
        ((DENVER, PORTLAND), (said(DENVER), said(PORTLAND))),
        (
            (
                "I rent a flat for $900 and a van | The user rents a flat for $900. | rent",
                "It's $950 now | The user's flat rent is $950. | rent",
            ),
            ("The user rents a flat for $900.", "The user's flat rent is $950."),
        ),
    ],
)
def test_the_judge_sees_the_quote_only_if_it_says_just_the_fact(engine_with, lines, shown):
    tell(engine_with(reader := Reader(lines)), *lines)
    assert reader.judged == [shown]


def test_a_yes_for_facts_with_nothing_in_common_must_hold_in_both_wordings(engine_with):
    reader = Reader([DENVER, WARFARIN])
    engine = engine_with(lambda it: {"answer": "yes"} if 'Denver", then' in it else reader(it))
    tell(engine, DENVER, WARFARIN)
    assert reader.judged == [(fact(DENVER), fact(WARFARIN))]
    assert len(engine.facts("ann")) == 2


def test_a_fact_that_is_close_only_in_meaning_is_found_by_recall(make_memory_engine):
    lines = [
        "I am a vegan | The user is a vegan. | diet",
        "I eat meat again | The user eats meat again. | food",
    ]
    engine = make_memory_engine(
        llm=ScriptedLLM(background=Reader(lines, [lines])), embed_model=None
    )
    tell(engine, lines[0])
    for pastime in ("sails", "paints", "plays chess", "collects stamps", "drives a van", "skis"):
        engine.add_fact("ann", f"The user {pastime}.")
    tell(engine, lines[1])
    assert fact(lines[0]) not in texts(engine.facts("ann"))


def test_with_no_verdict_both_stand_until_a_retry(engine_with):
    reader, is_broken = Reader([DENVER, PORTLAND], [(DENVER, PORTLAND)]), True
    engine = engine_with(
        lambda it: '{"answer": "?"}' if is_broken and ", then" in it else reader(it)
    )
    tell(engine, DENVER, PORTLAND)
    assert len(engine.facts("ann")) == 2 and len(engine.status().facts.failures) == 1
    is_broken = False
    engine.flush(retry_failed=True)
    assert texts(engine.facts("ann")) == [fact(PORTLAND)]
    assert len(engine.facts("ann", history=True)) == 2


@pytest.mark.parametrize("more", [{}, {"kind": "other"}])
@pytest.mark.parametrize(
    ("pair", "standing"),
    [
        ((DENVER, "I live in Nice | The user lives in Nice. | Home"), 1),
        ((DENVER, PORTLAND), 2),
        (ADDITIONS[1], 2),
    ],
)
def test_a_script_that_only_lists_facts_decides_by_its_topics(engine_with, pair, standing, more):
    engine = engine_with(claims(*[claim(*line.split(" | "), **more) for line in pair]))
    tell(engine, *pair)
    assert texts(engine.facts("ann")) == list(map(fact, pair))[-standing:]
    assert not engine.status().facts.failures


def test_a_correction_keeps_no_word_of_an_erased_fact(engine_with):
    engine = engine_with(Reader([DENVER, PORTLAND], [(DENVER, PORTLAND)]))
    tell(engine, DENVER, PORTLAND)
    engine.erase("ann", "s0")
    assert "Denver" not in json.dumps(engine.export("ann"))


def stored(number, text, topic, gist):
    """A fact with only the fields of format version 1."""
    day = datetime(2023, 5, number, tzinfo=UTC)
    return Fact(id=str(number), text=text, quote=text, topic=topic, timestamp=day, gist=gist)


def test_facts_of_format_1_supersede_by_topic():
    rows = [("500", "cover", "a"), ("nuts", "allergy", "b"), ("$500", "cover", "a")]
    rows += [("soy", "allergy (1f)", "c"), ("750", "cover", "d"), ("900", "cover", "e")]
    *found, by_hand = [stored(n, *row) for n, row in enumerate(rows, 1)]
    log = {"s": [FactBatch(id="b", start=0, stop=9, facts=tuple(found))]}, [FactEdit(by_hand)]
    assert [(it.text, it.superseded_by) for it in resolve_facts(*log)] == [
        *[("500", "5"), ("nuts", None), ("soy", None), ("750", "6"), ("900", None)]
    ]
    assert {it.id: it.superseded_by for it in outdated_statements(*log)} == dict.fromkeys(
        "135", "6"
    )
