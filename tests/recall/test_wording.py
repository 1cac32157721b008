"""Dates, earlier conversations, languages and keywords, as they are read from text."""

from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamamem.recall.dates import dates_in, local_date, pin_dates, with_digits
from llamamem.recall.keywords import document_vector, query_vector
from llamamem.recall.languages import language_of
from llamamem.recall.passages import message_passages
from llamamem.recall.ranking.question import read_question
from llamamem.recall.ranking.timeframe import within
from llamamem.recall.table import PassageTable
from llamamem.records.message import new_message, text_block

WEDNESDAY = date(2025, 6, 11)
NOW = datetime(2025, 6, 11, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    ("text", "first", "last"),
    [
        ("on 2024-02-03?", "2024-02-03", None),
        ("the 3rd of February 2024", "2024-02-03", None),
        ("Feb. 3, 2024", "2024-02-03", None),
        ("16.01.2024", "2024-01-16", None),
        ("May sixteenth", "2025-05-16", None),
        ("Friday the twenty-third of May", "2025-05-23", None),
        ("on the 5th?", "2025-06-05", None),
        ("yesterday", "2025-06-10", None),
        ("the day before yesterday", "2025-06-09", None),
        ("3 days ago", "2025-06-08", None),
        ("twenty-one days ago", "2025-05-21", None),
        ("a couple of days ago", "2025-06-09", None),
        ("last Thursday", "2025-06-05", None),
        ("on Monday", "2025-06-09", None),
        ("Monday last week", "2025-06-02", None),
        ("last week", "2025-06-02", "2025-06-08"),
        ("the week before last", "2025-05-26", "2025-06-01"),
        ("two weeks ago", "2025-05-25", "2025-05-31"),
        ("over the weekend", "2025-06-07", "2025-06-08"),
        ("the past 7 days", "2025-06-04", "2025-06-11"),
        ("in the last two weeks", "2025-05-28", "2025-06-11"),
        ("since Monday", "2025-06-09", "2025-06-11"),
        ("in May", "2025-05-01", "2025-05-31"),
        ("last month", "2025-05-01", "2025-05-31"),
        ("between March 3 and April 2", "2025-03-03", "2025-04-02"),
        ("from March to April", "2025-03-01", "2025-04-30"),
        ("in 2023", "2023-01-01", "2023-12-31"),
    ],
)
def test_the_days_that_a_question_names(text, first, last):
    ((likeliest, *_),), _ = dates_in(with_digits(text), WEDNESDAY, [2023, 2025])
    assert tuple(map(str, likeliest)) == (first, last or first)


@pytest.mark.parametrize(
    "text",
    ["May I ask Jan about 31 February or 0000-00-00?", "I swim every Monday", "many days ago"],
)
def test_what_only_looks_like_a_date_is_none(text):
    assert dates_in(with_digits(text), WEDNESDAY, [2025])[0] == []


PIECES = "last next since between and to 0 99 999999 1st 9999 may monday week years ago the of"
phrases = st.lists(st.sampled_from([*PIECES.split(), "session", "0001-01-01", "9999-12-31"]))


@given(phrases.map(" ".join), st.sampled_from(["UTC", "Pacific/Kiritimati", "America/Adak"]))
def test_no_mixture_of_time_words_is_an_error(text, zone):
    asked = read_question(text, calls(), NOW.astimezone(ZoneInfo(zone)))
    assert all(period.start < period.stop for period in asked.periods)
    assert pin_dates(once := pin_dates(text, WEDNESDAY), WEDNESDAY) == once


def test_a_message_is_dated_in_the_users_zone_or_else_its_own():
    late = datetime(2025, 6, 11, 5, tzinfo=UTC)
    assert local_date(late, ZoneInfo("America/Denver")) == date(2025, 6, 10)
    assert local_date(late.astimezone(ZoneInfo("America/Denver")), UTC) == date(2025, 6, 10)


def said(text, when):
    return new_message("user", [text_block(text)], when)


def calls():
    """Sessions "1" to "5" on five days, and one that is going on."""
    table = PassageTable()
    for name, days in [("2", 8), ("1", 10), ("3", 6), ("4", 4), ("5", 2), ("now", 0.01)]:
        table.extend(message_passages([said("Hello.", NOW - timedelta(days))], name, 0))
    return table


@pytest.mark.parametrize(
    ("question", "sessions"),
    [
        ("What did we talk about last time?", "5"),
        ("Where did we leave off?", "5"),
        ("Remind me what we covered when we last spoke", "5"),
        ("Summarise my last three calls", "345"),
        ("Recap our previous 2 conversations, please", "45"),
        ("What did we discuss two sessions ago?", "4"),
        ("What came up in the call before last?", "4"),
        ("What was said in our second to last chat?", "4"),
        ("What did we discuss in our second session?", "2"),
        ("What did we talk about the first time we spoke?", "1"),
        ("What happened in session 3?", "3"),
        ("What did we discuss 9 sessions ago?", ""),
        ("What did we talk about four days ago?", "4"),
        ("What did we talk about seven days ago?", "23"),
        ("What did we talk about yesterday?", ""),
        ("Worüber haben wir letztes Mal gesprochen?", "5"),
        ("¿De qué hablamos la última vez?", "5"),
        ("我们上次聊了什么？", "5"),
    ],
)
def test_the_conversations_that_a_recap_asks_for(question, sessions):
    table = calls()
    asked = read_question(question, table, NOW, "now")
    rows = within(table, asked.periods).nonzero()[0]
    assert asked.is_recap
    assert "".join(sorted(table.passages[row].session_id for row in rows)) == sessions


def test_a_session_that_is_taken_up_again_has_several_conversations():
    days = [said(f"Day {n}.", NOW - timedelta(n)) for n in (9, 5, 0)]
    table = PassageTable(message_passages(days, "default", 0))
    asked = read_question("What did we discuss last time?", table, NOW, "default")
    assert within(table, asked.periods).tolist() == [False, True, False]


@pytest.mark.parametrize(
    "question",
    [
        "When was the last time I went skiing?",
        "What did I say about rent last time?",
        "And today?",
        "Can we talk today?",
    ],
)
def test_a_question_with_a_subject_is_no_recap(question):
    assert not read_question(question, calls(), NOW).is_recap


@pytest.mark.parametrize(
    ("text", "language"),
    [
        ("I flew to Los Angeles with my son", "english"),
        ("Wie hoch ist meine Selbstbeteiligung?", "german"),
        ("¿Cuándo termina la póliza?", "spanish"),
        ("Je suis allergique aux noix", "french"),
        ("Где мой полис CLM-48213?", "russian"),
        ("我的 iPhone 保单在哪里？", "other"),
        ("CLM-48213", None),
        ("", None),
    ],
)
def test_languages(text, language):
    assert language_of(text) == language


@pytest.mark.parametrize(
    ("stored", "asked"),
    [
        ("I insured the houses", "Is my house insurance paid?"),
        ("Ich habe die Wohnungen verkauft", "Wo ist meine Wohnung?"),
        ("Yo trabajaba en la fábrica", "¿Dónde es mi trabajo?"),
        ("J'ai vendu mes chevaux", "Où est mon cheval ?"),
        ("Я купил новую машину", "Где машина?"),
        ("Ich habe die Wohnungen verkauft", "Wohnung"),
    ],
)
def test_forms_of_a_word_match_in_its_language(stored, asked):
    assert set(document_vector(stored)[0]) & set(query_vector(asked, [language_of(stored)])[0])


@pytest.mark.parametrize(
    ("stored", "asked"),
    [("Das ist mein Auto", "Wo ist mein Hund?"), ("这是我的车", "我的狗是哪个？")],
)
def test_a_languages_commonest_words_match_nothing(stored, asked):
    assert not set(document_vector(stored)[0]) & set(query_vector(asked)[0])
