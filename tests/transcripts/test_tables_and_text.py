from datetime import UTC, datetime

import pytest

from llamamem import replay
from tests.transcripts.conftest import only_session, said, sessions, texts

TABLE = 'chat_id,speaker,message\n1,Agent,Hello\n2,CUSTOMER,Other\n1,customer,"Café\nand more"\n'
TEXTS = [["Hello", "Café\nand more"], ["Other"]]


def timed(*times):
    return "role,text,time\n" + "".join(f'user,Hi,"{time}"\n' for time in times)


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        TABLE.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.replace(",", "\t").encode("utf-16"),
        TABLE.replace(",", ", ").replace("\n", "\r"),
        TABLE.replace("chat_id,speaker,message", "Conversation ID ,Role,Text,"),
        f"sep=,\nSupport chats, March\n\n{TABLE},,\n \n",
    ],
    ids=["plain", "semicolons", "utf-16", "spaces", "headers", "title"],
)
def test_a_table_as_spreadsheets_save_it(engine, load, content):
    assert load(content).problems == []
    assert texts(engine) == TEXTS
    assert [message.role for message in sessions(engine)["1"]] == ["assistant", "user"]


def test_another_encoding_is_refused_until_it_is_named(engine, load):
    (problem,) = load(TABLE.encode("cp1252")).problems
    assert "line 4" in problem and "--encoding" in problem
    assert texts(engine) == []
    load(TABLE.encode("cp1252"), encoding="cp1252")
    assert texts(engine) == TEXTS


def test_columns_and_roles_can_be_named(engine, load):
    table = "Wer,Was\nKundin,Hallo\nBerater,Guten Tag\n"
    assert "--column" in load(table).problems[0]
    roles = {"Kundin": "user", "Berater": "assistant"}
    load(table, columns={"role": "Wer", "text": "Was"}, roles=roles)
    assert said(only_session(engine)) == [("user", "Hallo"), ("assistant", "Guten Tag")]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("1,user,a, b", "more cells"),
        ("1,boss,a", "--role 'boss=user'"),
        (",user,a", "chat_id is empty"),
        ('1,user,"a" b', "quotes"),
    ],
)
def test_a_bad_row_is_reported_and_the_rest_loads(engine, load, row, cause):
    (problem,) = load(f"chat_id,role,text\n1,user,one\n{row}\n1,bot,two\n").problems
    assert "line 3" in problem and cause in problem
    assert texts(engine) == [["one", "two"]]


def test_rows_without_a_user_belong_to_their_conversation(engine, load):
    rows = "1,,bot,Hello\n1,ann,user,I am Ann\n2,bob,user,I am Bob\n1,,bot,Hi Ann\n"
    load("chat_id,customer_id,role,text\n" + rows, user_id=None)
    assert texts(engine, "ann") == [["Hello", "I am Ann", "Hi Ann"]]
    assert texts(engine, "bob") == [["I am Bob"]]


def test_without_conversation_ids_a_reply_goes_to_whoever_spoke_last(engine, load):
    rows = "ann,user,I am Ann\n,bot,Hi Ann\n,user,I am nobody\n,bot,Hi nobody\n"
    assert "names no user" in load("user_id,role,text\n" + rows, user_id=None).problems[0]
    assert texts(engine, "ann") == [["I am Ann", "Hi Ann"]]


def test_unused_columns_and_times_without_a_date_are_counted(load):
    report = load("role,text,time,mood\nuser,Hi,10:32,calm\nbot,Hello,12.5,calm\n")
    assert (report.added, report.skipped) == (2, {"column mood": 1, "time without a date": 2})


def test_a_log_that_is_newest_first_is_turned_round(engine, load):
    load("role,text,date,time\nbot,Answer,2025-04-27,10:01\nuser,Question,2025-04-27,10:00\n")
    assert texts(engine) == [["Question", "Answer"]]


@pytest.mark.parametrize(
    "time",
    [
        "2025-04-27T22:30:00Z",
        "2025-04-28 04:00:00+05:30",
        "2025/04/27 22:30",
        "27.04.2025 22:30",
        "4/27/25 10:30 PM",
        "Apr 27, 2025 6:30 pm EDT",
        "Mon Apr 28 2025 00:30:00 GMT+0200 (Central European Summer Time)",
        "27-Apr-25 22:30",
        "2025年4月27日 22:30",
        "1745793000",
        "1745793000000",
        "45774.9375",
    ],
)
def test_spellings_of_one_time(engine, load, time):
    load(timed(time))
    assert only_session(engine)[0].timestamp == datetime(2025, 4, 27, 22, 30, tzinfo=UTC)


@pytest.mark.parametrize(
    "time", ["yesterday", "April 27", "April 2025", "2025-04-27 10:00 IST", "999999"]
)
def test_an_unclear_time_is_reported(load, time):
    assert f"line 2: the time '{time}' is unclear" in load(timed(time)).problems[0]


def test_day_and_month_are_never_guessed(engine, load):
    (problem,) = load(timed("01/02/2025")).problems
    assert "line 2" in problem and "--date-order" in problem
    assert texts(engine) == []
    load(timed("01/02/2025 09:00"), date_order="mdy", timezone="America/New_York")
    assert only_session(engine)[0].timestamp == datetime(2025, 1, 2, 14, tzinfo=UTC)


def test_times_without_a_zone_are_in_the_configs(make_memory_engine, write):
    engine = make_memory_engine({"timezone": "Asia/Tokyo", "recall": {"enabled": False}})
    replay(engine, write(timed("2025-04-27 09:00")), user_id="u")
    assert only_session(engine)[0].timestamp == datetime(2025, 4, 27, tzinfo=UTC)


def test_one_clear_date_settles_the_others(engine, load):
    load(timed("01/02/2025", "13/02/2025"))
    assert [message.timestamp.day for message in only_session(engine)] == [1, 13]


def test_unlabelled_lines_continue_the_message(engine, load):
    report = load("My chat\n\nUser: It broke.\nModel: T480\nSystem: Linux\n\nAI : Note: sorry.\n")
    expected = [("user", "It broke.\nModel: T480\nSystem: Linux"), ("assistant", "Note: sorry.")]
    assert said(only_session(engine)) == expected
    assert report.skipped == {"line above the first message": 1}


@pytest.mark.parametrize(
    "form",
    [
        "\x1b[32m[2025-04-27 22:30] {}:\x1b[0m ",
        "2025-04-27 22:30 - {}: ",
        "**{}** (27.04.2025 22:30): ",
    ],
)
def test_text_with_times(engine, load, form):
    load(f"{form.format('Customer')}Hi\n{form.format('Support')}Hello\n")
    messages = only_session(engine)
    assert said(messages) == [("user", "Hi"), ("assistant", "Hello")]
    assert messages[0].timestamp == datetime(2025, 4, 27, 22, 30, tzinfo=UTC)


def test_a_speaker_with_a_name_is_not_taken_for_the_other_side(engine, load):
    text = "Agent: Hello\nDana: Hi\nAgent: Yes?\n"
    assert "--role 'Dana=user'" in load(text).problems[0]
    load(text, roles={"Dana": "user"})
    assert [(it.role, it.name) for it in only_session(engine)][1] == ("user", "Dana")


@pytest.mark.parametrize("author", ["agent-7", "NULL", "\\N"])
def test_a_reply_with_its_authors_id_stays_in_its_conversation(engine, load, author):
    rows = f"1,ann,user,a\n1,{author},agent,Hi Ann\n2,bob,user,b\n2,{author},agent,Hi Bob\n"
    load("chat_id,user_id,role,text\n" + rows, user_id=None)
    assert engine.users() == ["ann", "bob"]
    assert texts(engine, "bob") == [["b", "Hi Bob"]]


def test_a_reply_that_names_its_user_keeps_them_in_a_shared_session(engine, load):
    rows = "main,ann,user,a\nmain,ann,bot,Hi Ann\nmain,bob,bot,Your claim is paid\n"
    load("chat_id,user_id,role,text\n" + rows, user_id=None)
    assert texts(engine, "ann") == [["a", "Hi Ann"]]
    assert texts(engine, "bob") == [["Your claim is paid"]]


@pytest.mark.parametrize(
    "rows",
    [
        "bob,user,b\nann,user,a\n,bot,Hi Bob\n,bot,Hi Ann\n",
        "ann,user,a\n,bot,Hi Ann\nbob,user,b, unquoted\n,bot,Hi Bob\n",
    ],
    ids=["across each other", "after a bad row"],
)
def test_a_reply_that_may_be_anothers_is_not_given_to_a_guess(engine, load, rows):
    assert "names no user" in load("user_id,role,text\n" + rows, user_id=None).problems[-1]
    assert "Hi Bob" not in texts(engine, "ann")[0]


def test_null_is_neither_a_user_nor_a_time(engine, load):
    table = "chat_id,user_id,role,text,time\n1,NULL,user,NULL,NULL\n2,ann,user,None,NULL\n"
    (problem,) = load(table, user_id=None).problems
    assert "names no user" in problem
    assert (engine.users(), texts(engine, "ann")) == (["ann"], [["None"]])


def test_ids_that_were_saved_as_numbers(engine, load):
    rows = "1,4.53201E+15,user,a\n2,70012.0,user,b\n3,4.53201E+15,user,c\n"
    problems = load("Ticket Number,account_id,role,text\n" + rows, user_id=None).problems
    assert ["rounded the id" in it for it in problems] == [True, True]
    assert (engine.users(), list(sessions(engine, "70012"))) == (["70012"], ["2"])


def test_a_mended_first_row_joins_its_conversation(engine, load):
    table = "chat_id,role,text\n1,user,a\n2,user,{}\n2,bot,d\n"
    load(table.format("b, c"))
    assert load(table.format('"b, c"')).added == 1
    assert texts(engine) == [["a"], ["b, c", "d"]]


def test_newest_first_holds_for_a_conversation_within_one_minute(engine, load):
    rows = ["2,bot,d,{0}:09", "2,user,c,{0}:09", "1,bot,b,{0}:01", "1,user,a,{0}:00"]
    load("\n".join(["chat_id,role,text,time", *rows]).format("2025-04-27 10"))
    assert texts(engine) == [["a", "b"], ["c", "d"]]


def test_newest_first_gives_each_reply_to_its_asker(engine, load):
    rows = [",bot,Hi Bob,{0}:03", "bob,user,b,{0}:02", ",bot,Hi Ann,{0}:01", "ann,user,a,{0}:00"]
    load("\n".join(["user_id,role,text,time", *rows]).format("2025-04-27 10"), user_id=None)
    assert (texts(engine, "ann"), texts(engine, "bob")) == ([["a", "Hi Ann"]], [["b", "Hi Bob"]])


def test_rows_out_of_time_order_get_a_note(load):
    (note,) = load(timed("2025-04-02", "2025-04-01", "2025-04-03")).notes
    assert "not in the order of their times" in note


@pytest.mark.parametrize(
    "reply",
    [
        "Here:\n| From | Value |\n| a | b |",
        "Use\nrole, text\nAI: OK",
        "```csv\ninput,output\n1,2\n```",
    ],
)
def test_a_table_in_a_message_does_not_make_the_file_csv(engine, load, reply):
    assert load(f"User: Which?\nAI: {reply}\n").problems == []
    assert said(only_session(engine))[0] == ("user", "Which?")


def test_speakers_above_a_header_do_not_make_the_file_text(engine, load):
    (note,) = load("Customer: Ann\nAgent: Bob\n" + TABLE).notes
    assert "pass --format text" in note
    assert texts(engine) == TEXTS


def test_a_line_with_a_time_like_the_others_is_a_message(engine, load):
    text = "(9:01 AM) Visitor: Hi\n10:30 Visit: late\n(9:02 AM) Agent: Yes\n(10:03 AM) Dana: No\n"
    assert "--role 'Dana=user'" in load(text).problems[0]
    assert texts(engine) == [["Hi\n10:30 Visit: late", "Yes"]]


@pytest.mark.parametrize("lines", ["Boss: a\nBoss: b\n", "Agent Smith: a\n"])
def test_what_may_be_a_third_speaker_gets_a_note(load, lines):
    (note,) = load(f"Customer: Hi\nBot: Hello\n{lines}").notes
    assert f"--role '{lines.partition(':')[0]}=user'" in note


def test_a_phones_export_with_an_address_for_a_name(engine, load):
    text = "4/27/25, 10:30\u202fPM - dana@example.com: Hi\n4/27/25, 10:31\u202fPM - Bot: Hello\n"
    load(text, roles={"dana@example.com": "user"})
    assert said(only_session(engine)) == [("user", "Hi"), ("assistant", "Hello")]
