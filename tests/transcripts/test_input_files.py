import gzip
import io
import json
import sys
import zipfile

import pytest

from llamamem import InputError, replay
from llamamem.records.codec import MAX_RECORD_BYTES
from llamamem.transcripts import input_files, json_stream
from tests.transcripts.conftest import chat, jsonl, texts


def zipped(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


EXPORT = zipped(
    {
        "conversations.json": json.dumps([chat("Hi")]),
        "user.json": '{"id": "user-1"}',
        "files/cat.png": b"\x89PNG\r\n\xff\xfe",
        "__MACOSX/._conversations.json": b"\0\5",
    }
)


def test_an_export_is_read_without_what_lies_beside_it(engine, load):
    report = load(EXPORT)
    assert (texts(engine), report.problems) == ([["Hi"]], [])
    assert report.skipped == {"other file *.json": 1, "other file *.png": 1}


@pytest.mark.parametrize("data", [EXPORT, gzip.compress(b"User: Hi"), b"User: Hi"])
def test_standard_input(engine, monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    replay(engine, "-", user_id="u")
    assert texts(engine) == [["Hi"]]


def test_a_folder_with_good_broken_and_other_files(engine, write):
    write(chat("Hi", "One"), "a/chat.json")
    write(chat("Hi", "Two"), "b/chat.json")
    write(chat("Hidden"), ".git/chat.json")
    write("user: admin", "settings.yaml")
    write("## Input\nA file\n## Output\nA chart", "README.md")
    write("2025-01-01 10:00:00 ERROR: down\n" * 2, "server.log")
    folder = write('{"messages": ', "broken.json").parent
    seen = []

    report = replay(engine, folder, user_id="u", progress=lambda *it: seen.append(it))

    assert texts(engine) == [["Hi", "One"], ["Hi", "Two"]]
    assert ["broken.json" in problem for problem in report.problems] == [True]
    assert seen == sorted(seen) and seen[0][0] < seen[-1][0] == seen[-1][1]


def test_a_missing_path_stops_the_run_before_it_stores(engine, write):
    with pytest.raises(InputError, match="nowhere: No such file"):
        replay(engine, write(chat("Hi")), "nowhere", user_id="u")
    assert texts(engine) == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [("", "empty"), ("[]", "no conversation"), (EXPORT[:200], "zip"), (b"\x1f\x8b\x08", "ended")],
)
def test_input_with_nothing_to_read_is_a_problem(load, content, cause):
    assert cause in load(content).problems[0]


@pytest.mark.parametrize(
    "options",
    [
        {"format": "xml"},
        {"encoding": "hex"},
        {"roles": {"a": "b"}},
        {"timezone": "Mars"},
        {"usr": 1},
    ],
)
def test_a_bad_option_is_refused(load, options):
    with pytest.raises(InputError, match=next(iter(options)).rstrip("s")):
        load(chat("Hi"), **options)


def test_a_line_in_another_encoding_is_not_misread(engine, load):
    lines = '{"messages": [{"role": "user", "content": "café"}]}\n' + jsonl(chat("tea"))
    assert "line 1: it has bytes in another encoding" in load(lines.encode("cp1252")).problems[0]
    assert texts(engine) == [["tea"]]


def test_a_message_past_the_limits_is_refused_and_the_rest_loads(engine, load):
    deep = {"name": "f", "input": {"a": json.loads("[" * 150 + "]" * 150)}}
    record = chat("one", "x" * (MAX_RECORD_BYTES + 1), "two")
    record["messages"].append({"role": "assistant", "tool_calls": [deep]})
    large, nested = load(record).problems
    assert "message 2" in large and "over 20,000,000" in large
    assert "message 4" in nested and "nested" in nested
    assert texts(engine) == [["one", "two"]]


def test_a_conversation_past_the_limit_is_stepped_over(engine, load, monkeypatch):
    monkeypatch.setattr(json_stream, "MAX_CONVERSATION_CHARS", 300_000)
    report = load(jsonl(chat("x" * 2_000_000), chat("next")))
    assert "line 1: a conversation is at most" in report.problems[0]
    assert texts(engine) == [["next"]]


@pytest.mark.parametrize("pack", [gzip.compress, lambda data: zipped({"a.json": data})])
def test_an_archive_that_unpacks_too_far_is_refused(load, monkeypatch, pack):
    monkeypatch.setattr(input_files, "MAX_CONVERSATION_CHARS", 1000)
    assert "unpacks to over 500 times" in load(pack(b"[" + b" " * 3_000_000)).problems[0]


def test_standard_input_is_read_whole_after_a_look_ahead(engine, monkeypatch):
    lines = jsonl(*(chat("x" * 1000, id=number, user_id="ann") for number in range(600)))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines.encode())))
    report = replay(engine, "-", user_id="u")
    assert (report.added, report.problems) == (600, [])


def test_the_privacy_portals_archives_within_an_archive(engine, load):
    upload = zipped({"faq.csv": "question,answer\nNot said,by anyone\n"})
    portal = {
        "report.html": "<html/>",
        "User Profile/profile.json": '{"plan": "free"}',
        "User Online Activity/Conversations_1-chatgpt-0001.zip": EXPORT,
        "User Online Activity/Files_1-files-0001.zip": upload,
    }
    assert load(zipped(portal)).problems == []
    assert texts(engine) == [["Hi"]]


def test_archives_within_archives_share_one_limit(load, monkeypatch):
    monkeypatch.setattr(input_files, "MAX_CONVERSATION_CHARS", 1000)
    bomb = zipped({f"{number}.json": b"[" + b" " * 3_000_000 + b"]" for number in range(5)})
    assert "unpacks to over 500 times" in load(zipped({"a.zip": bomb})).problems[0]


def test_archives_nested_too_deep_are_refused(load):
    data = zipped({"a.json": json.dumps(chat("Hi"))})
    for _ in range(input_files.MAX_ARCHIVE_DEPTH):
        data = zipped({"a.zip": data})
    assert "nested more than 3 deep" in load(data).problems[0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (zipped({"xl/workbook.xml": "<workbook/>"}), "workbook is damaged"),
        (zipped({"[Content_Types].xml": "<Types/>"}), "save it as plain text"),
        (b"\xd0\xcf\x11\xe0 old", "save it as xlsx or CSV"),
        (b"PAR1 cut", "Parquet file is damaged"),
    ],
    ids=["xlsx", "docx", "xls", "parquet"],
)
def test_office_and_parquet_files_that_cannot_be_read(load, content, cause):
    assert cause in load(content).problems[0]
