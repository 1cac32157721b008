"""One exchange a row, in every kind of file, and rows that say which row they answer."""

import csv
import io
import json
from datetime import UTC, datetime

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from llamamem.transcripts import table_files
from tests.transcripts.conftest import chat, hinted, jsonl, only_session, said, sessions, texts

ROLE_PLAY = "Like this:\nCustomer: Is it far?\nAgent: Not at all."
ROWS = [
    {"Time": datetime(2025, 6, 1, 9), "User ID": 7, "Query": "Café?", "Bot Reply": ROLE_PLAY},
    {"Time": datetime(2025, 6, 1, 10), "User ID": 8, "Query": "Hello?", "Bot Reply": None},
    {"Time": datetime(2025, 6, 2, 9), "User ID": 7, "Query": "Thanks", "Bot Reply": "Welcome"},
]


def as_csv(rows):
    text = io.StringIO()
    csv.writer(text).writerows([list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue()


def as_xlsx(rows):
    book, data = openpyxl.Workbook(), io.BytesIO()
    sheet = book.active
    for cells in [["Chat report"], [], list(rows[0]), *(list(row.values()) for row in rows)]:
        sheet.append(cells)
    book.create_sheet("Totals", 0).append(["chats", len(rows)])
    book.save(data)
    return data.getvalue()


def as_parquet(rows):
    parquet.write_table(pyarrow.Table.from_pylist(rows), data := io.BytesIO())
    return data.getvalue()


def as_json(rows):
    return json.dumps(rows, default=str)


KINDS = [as_csv, as_xlsx, as_parquet, as_json, lambda rows: jsonl(*json.loads(as_json(rows)))]
EVERY_KIND = pytest.mark.parametrize("save", KINDS, ids=["csv", "xlsx", "parquet", "json", "jsonl"])


@EVERY_KIND
@pytest.mark.parametrize("step", [1, -1], ids=["oldest first", "newest first"])
def test_one_exchange_a_row(engine, load, save, step):
    content = save([row | {"score": 0.5} for row in ROWS[::step]])
    report = load(content, user_id=None)
    assert (report.problems, report.notes) == ([], [])
    messages = only_session(engine, "7")
    roles = ["user", "assistant"] * 2
    assert said(messages) == list(
        zip(roles, ["Café?", ROLE_PLAY, "Thanks", "Welcome"], strict=True)
    )
    assert messages[1].timestamp == datetime(2025, 6, 1, 9, tzinfo=UTC)
    assert texts(engine, "8") == [["Hello?"]]
    assert load(content, user_id=None).added == 0


@pytest.mark.parametrize("save", [as_csv, as_json])
@pytest.mark.parametrize(
    "names",
    [
        "question answer",
        "prompt completion",
        "input output",
        "user_input ai_output",
        "userMessage assistantMessage",
        "message response",
        "user bot",
        "Human AI",
        "original_question rag_answer",
        "Pregunta Respuesta",
    ],
)
def test_the_usual_names(engine, load, save, names):
    report = load(save([dict(zip(names.split(), ["Why?", "So."], strict=True))]))
    assert said(only_session(engine)) == [("user", "Why?"), ("assistant", "So.")]
    assert (report.problems, report.notes) == ([], [])


@pytest.mark.parametrize("save", [as_csv, as_json])
@pytest.mark.parametrize("column", ["user", "username"])
def test_a_user_beside_a_question_is_who_asked(engine, load, save, column):
    load(save([{column: it, "message": it, "response": "Hi"} for it in ("ann", "bo")]), None)
    assert (texts(engine, "ann"), texts(engine, "bo")) == ([["ann", "Hi"]], [["bo", "Hi"]])


@EVERY_KIND
def test_other_columns_are_refused_until_the_hint_is_followed(engine, load, save):
    content = save([{"n": number, "said": "Hi", "got": ROLE_PLAY} for number in range(2)])
    problem = load(content).problems[0]
    assert "n, said, got" in problem and texts(engine) == []
    options = hinted(problem.partition(", or ")[2], question="said", answer="got")
    assert load(content, **options).problems == []
    assert texts(engine) == [["Hi", ROLE_PLAY] * 2]


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("chat_id,role,payload\n1,user,Hi\n", "no text among chat_id, role, payload"),
        ("chat_id,text\n1,Hi\n", "no role among"),
        ("question,solution\nWhy?,So.\n", "no answer among"),
    ],
)
def test_a_missing_column_is_named(load, table, cause):
    assert cause in load(table).problems[0]


def test_a_table_without_a_header_is_read_by_column_numbers(engine, load):
    table = "2025-06-01,Why?,So.\n2025-06-02,When?,Now.\n"
    assert "NAME is a column's number" in load(table).problems[0]
    load(table, columns={"time": "1", "question": "2", "answer": "3"})
    assert texts(engine) == [["Why?", "So.", "When?", "Now."]]


@pytest.mark.parametrize("save", [as_csv, as_json])
@pytest.mark.parametrize(
    "row",
    [
        {"question": "Why?", "answer": "Expected", "model_output_x": "", "final_response": "So."},
        {"role": "user", "text": "Why?", "response": "So."},
    ],
    ids=["two answers", "a role and an answer"],
)
def test_a_second_reading_gets_a_note_whose_hint_works(engine, load, save, row):
    (note,) = load(save([row]), dry_run=True).notes
    assert load(save([row]), **hinted(note)).problems == []
    assert texts(engine) == [["Why?", "So."]]


def test_columns_name_keys_and_paths_in_json(engine, load):
    rows = [{"by": "user", "payload": {"words": "Hi"}}, {"by": "bot", "payload": {"words": "Yes"}}]
    columns = {"role": "by", "text": "payload.words", "user": "owner", "time": "wen"}
    (note,) = load({"owner": "ann", "events": rows}, None, columns=columns).notes
    assert "no record has the key 'wen'" in note
    assert texts(engine, "ann") == [["Hi", "Yes"]]


@pytest.mark.parametrize(
    "record",
    [
        {"session_id": "s", "interactions": [{"user": "Why?", "bot": "So."}]},
        {"s": [{"query": "Why?", "response": {"answer": "So.", "sources": []}}]},
        {"s": {"title": "Reasons", "messages": chat("Why?", "So.")["messages"]}},
        {"id": "s", "history": [["Why?", "So."]]},
        {"id": "s", "history": [{"user": "Why?"}, {"bot": "So."}]},
        {"id": "s", "history": [["user", "Why?"], ["ai", "So."]]},
        {"id": "s", "history": [], "prompt": "Why?", "response": "So."},
    ],
)
def test_exchanges_inside_a_conversation(engine, load, record):
    assert load(record).problems == []
    assert said(sessions(engine)["s"]) == [("user", "Why?"), ("assistant", "So.")]


def test_thoughts_at_the_start_of_a_reply_are_left_out(engine, load):
    report = load(as_csv([{"query": "Hi", "response": "<think>\nA greeting.\n</think>\n\nHello"}]))
    assert (texts(engine), report.skipped) == ([["Hi", "Hello"]], {"thinking": 1})


def test_an_instruction_is_asked_with_its_input(engine, load):
    load([{"instruction": "Translate", "input": "Hello", "output": "Olá"}])
    assert texts(engine) == [["Translate\n\nHello", "Olá"]]


def test_a_parquet_cell_may_hold_a_conversation(engine, load):
    load(as_parquet([chat("a", "b", id="1"), chat("c", id="2")]))
    assert texts(engine) == [["a", "b"], ["c"]]


def test_an_id_that_excel_has_rounded_is_refused(load):
    report = load(as_xlsx([{"user_id": 4532010000000000, "question": "a", "answer": "b"}]), None)
    assert "row 4: a spreadsheet rounded the id" in report.problems[0]


@pytest.mark.parametrize("save", [as_xlsx, as_parquet])
def test_a_missing_library_names_the_extra(load, monkeypatch, save):
    monkeypatch.setattr(table_files, "find_spec", lambda name: None)
    assert "install the `tables` extra" in load(save(ROWS)).problems[0]


POSTS = [
    (1, "ann", True, "Where is my parcel?", None),
    (2, "bo", True, "My code is 4411", None),
    (3, "shop", False, "At the depot.", 1),
    (4, "shop", False, "Code 4411 works.", 2),
    (5, "cy", True, "Mine too?", 3),
    (6, "shop", False, "Yours has left.", 5),
]


def posts(rows):
    names = ("post_id", "author_id", "inbound", "text", "in_reply_to_post_id")
    return [dict(zip(names, row, strict=True)) for row in rows]


@pytest.mark.parametrize("save", [as_csv, as_json])
@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize("roles", [{}, {"True": "user", "False": "assistant"}])
def test_a_reply_goes_to_the_customer_whom_it_answers(engine, load, save, step, roles):
    columns = {"user": "author_id", "role": "inbound"}
    assert load(save(posts(POSTS[::step])), None, columns=columns, roles=roles).problems == []
    assert {user: texts(engine, user) for user in engine.users()} == {
        "ann": [["Where is my parcel?", "At the depot."]],
        "bo": [["My code is 4411", "Code 4411 works."]],
        "cy": [["Mine too?", "Yours has left."]],
    }
    assert {message.name for message in only_session(engine, "bo")} == {None}


def test_each_thread_is_a_conversation_even_with_no_user_column(engine, load):
    load(as_csv(posts(POSTS[:4])))
    assert [len(it) for it in texts(engine)] == [2, 2]


def test_a_reply_to_a_missing_post_is_nobodys(engine, load):
    report = load(as_csv(posts([POSTS[0], POSTS[3]])), None, columns={"user": "author_id"})
    assert "names no user" in report.problems[0]
    assert (engine.users(), texts(engine, "ann")) == (["ann"], [["Where is my parcel?"]])
