"""The exports and logs of particular programs, with the quirks that real ones have."""

import json
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.dialects.test_intake import HISTORIES
from tests.transcripts.conftest import jsonl, only_session, said, sessions, texts

# A question was edited, and the reply to the edit was made twice: (id, parent, is user, text).
TREE = [
    ("a", None, True, "Take 500 mg?"),
    ("b", "a", False, "500 mg noted."),
    ("c", None, True, "Take 50 mg?"),
    ("d", "c", False, "First try."),
    ("e", "c", False, "50 mg noted."),
]
NEWEST = [("user", "Take 50 mg?"), ("assistant", "50 mg noted.")]


def at(id):
    return f"2025-03-01T10:00:{ord(id) - 97:02}Z"


def role(is_user):
    return "user" if is_user else "assistant"


def claude(tree):
    root = "00000000-0000-4000-8000-000000000000"
    messages = [
        {"uuid": id, "parent_message_uuid": parent or root, "created_at": at(id)}
        | {"sender": "human" if is_user else "assistant", "text": text}
        for id, parent, is_user, text in tree
    ]
    return [{"uuid": "s", "chat_messages": messages}]


def chatgpt(tree):
    def message(id, is_user, text):
        return {
            "author": {"role": role(is_user)},
            "content": {"parts": [text]},
            "create_time": at(id),
        }

    nodes = {id: {"parent": up or "root", "message": message(id, *it)} for id, up, *it in tree}
    return [{"id": "s", "mapping": {"root": {"parent": None}, **nodes}}]


def open_webui(tree, current=None):
    messages = {
        id: {"id": id, "parentId": parent, "role": role(is_user), "content": text}
        | {"timestamp": datetime.fromisoformat(at(id)).timestamp()}
        for id, parent, is_user, text in tree
    }
    return [{"id": "s", "chat": {"history": {"currentId": current, "messages": messages}}}]


def librechat_rows(tree):
    root = "00000000-0000-0000-0000-000000000000"
    return [
        {"messageId": id, "parentMessageId": parent or root, "conversationId": "s", "text": text}
        | {"isCreatedByUser": is_user, "sender": "Ann" if is_user else "o3", "createdAt": at(id)}
        for id, parent, is_user, text in tree
    ]


def librechat(tree):
    return {"conversationId": "s", "messages": librechat_rows(tree)}


def librechat_nested(tree):
    rows = librechat_rows(tree)
    for row in rows:
        row["children"] = [it for it in rows if it["parentMessageId"] == row["messageId"]]
    return {
        "conversationId": "s",
        "messagesTree": [it for it in rows if it["parentMessageId"][0] == "0"],
    }


TREES = [claude, chatgpt, open_webui, librechat, librechat_rows, librechat_nested]


@pytest.mark.parametrize("export", TREES)
@pytest.mark.parametrize("step", [1, -1], ids=["in order", "reversed"])
def test_only_the_newest_branch_is_kept(engine, load, export, step):
    report = load(export(TREE[::step]))
    messages = sessions(engine)["s"]
    assert said(messages) == NEWEST
    assert messages[1].timestamp == datetime(2025, 3, 1, 10, 0, 4, tzinfo=UTC)
    assert (report.skipped, report.notes) == ({"message on another branch": 3}, [])


@given(st.sampled_from(TREES), st.lists(st.integers(0, 99), max_size=8))
def test_a_tree_keeps_the_ancestors_of_its_newest_message(load, export, choices):
    tree, depths = [("a", None, True, "0")], [1]
    for number, choice in enumerate(choices, 1):
        parent, _, is_user, _ = tree[choice % number]
        tree.append((chr(97 + number), parent, not is_user, str(number)))
        depths.append(depths[choice % number] + 1)
    report = load(export(tree), dry_run=True)
    assert report.added == depths[-1] == len(tree) - report.skipped["message on another branch"]


def test_pasted_json_is_not_taken_for_text_because_a_key_is_a_speakers_name(engine, load):
    load(f"// My chats\n```json\n{json.dumps(open_webui(TREE), indent=2)}\n```")
    assert said(only_session(engine)) == NEWEST


def test_the_branch_that_the_file_marks_wins(engine, load):
    load(open_webui(TREE, current="b"))
    assert texts(engine) == [["Take 500 mg?", "500 mg noted."]]


def test_messages_whose_links_were_never_filled_in_are_a_list(engine, load):
    load(claude([(id, None, *rest) for id, _, *rest in TREE[:4]]))
    assert len(only_session(engine)) == 4


def test_a_missing_parent_loses_nothing_and_gets_a_note(engine, load):
    (note,) = load(claude([*TREE[:2], ("c", "gone", True, "And?")])).notes
    assert "parent is missing" in note and len(only_session(engine)) == 3


def test_chatgpts_marks_leave_clean_text(engine, load):
    text = (
        'Visit \ue200entity\ue202["city","Porto","in Portugal"]\ue201 in May. '
        "\ue200cite\ue202turn0search1\ue202turn0news2\ue201\n"
        "\ue203Book \ue200url\ue202a room\ue202https://example.com\ue201.\ue204 【3†source】"
    )
    load(chatgpt([("a", None, False, text)]))
    assert texts(engine) == [["Visit Porto in May.\nBook a room."]]


def test_open_webui_keeps_thoughts_in_the_reply(engine, load):
    reply = (
        '<details type="reasoning" done="true">\n<summary>Thought</summary>\n> Hm\n</details>\nNo.'
    )
    report = load(open_webui([TREE[0], ("b", "a", False, reply)]))
    assert (texts(engine), report.skipped) == ([["Take 500 mg?", "No."]], {"reasoning": 1})


def test_librechat_keeps_calls_and_results_in_the_reply(engine, load):
    export = librechat([TREE[0], ("b", "a", False, "")])
    call = {"id": "c1", "name": "dose", "args": "{}", "output": "50"}
    export["messages"][1]["content"] = [
        {"type": "think", "think": "Hm"},
        {"type": "tool_call", "tool_call": call},
        {"type": "text", "text": {"value": "No."}},
    ]
    load(export)
    assert said(only_session(engine))[1:] == [
        ("assistant", ""),
        ("tool", "50"),
        ("assistant", "No."),
    ]


def test_a_claude_code_session(engine, load):
    def event(id, parent, kind, content, **fields):
        message = {"message": {"role": kind, "content": content}} if content else {}
        links = {"uuid": id, "parentUuid": parent, "sessionId": "s", "timestamp": at(id)}
        return {"type": kind, "userType": "external", **links, **message, **fields}

    def use(id):
        return [{"type": "tool_use", "id": id, "name": "Read", "input": {}}]

    def result(id):
        return [{"type": "tool_result", "tool_use_id": id, "content": id}]

    log = jsonl(
        {"type": "file-history-snapshot", "messageId": "a", "snapshot": {}},
        {"type": "queue-operation", "sessionId": "s", "content": "Queued"},
        event("a", None, "user", "Caveat", isMeta=True),
        event("b", "a", "user", "<command-name>/clear</command-name>"),
        event("c", "b", "user", "Read them"),
        event("d", "c", "assistant", [{"type": "thinking", "thinking": "Hm"}]),
        event("e", "d", "assistant", use("one")),
        event("f", "e", "assistant", use("two")),
        event("g", "e", "user", result("one")),
        event("h", None, "user", "A subagent's task", isSidechain=True),
        event("i", "f", "user", result("two")),
        event("j", "i", "assistant", "Read."),
        event("k", "j", "user", "Taken back"),
        event("l", "j", "user", "Now fix them"),
        event("m", None, "system", None, subtype="compact_boundary", logicalParentUuid="l"),
        event("n", "m", "user", "Summary so far", isCompactSummary=True),
        event("o", "n", "assistant", "Fixed."),
        {"type": "summary", "summary": "Fixes", "leafUuid": "o"},
    )
    assert load(log, None, user_per_conversation=True).problems == []
    messages = only_session(engine, "s")
    expected = ["Read them", "", "one", "two", "Read.", "Now fix them", "Fixed."]
    assert [message.text for message in messages] == expected
    assert len(messages[1].tool_calls) == 2


@pytest.mark.parametrize("name", [it for it in HISTORIES if "," in it])
def test_the_dumps_of_client_libraries(engine, load, name):
    assert load(HISTORIES[name]()).problems == []
    assert [it.text for it in only_session(engine)] == ["Where?", "", "paid", "paid", "Paid."]


def output(text):
    return [
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
    ]


@pytest.mark.parametrize(
    "logged",
    [
        lambda asked, reply: {
            "input": [{"role": "user", "content": asked}],
            "output": output(reply),
        },
        lambda asked, reply: {"object": "response", "input": asked, "output": output(reply)},
        lambda asked, reply: {"request": {"input": asked}, "response": {"output": output(reply)}},
        lambda asked, reply: {
            "body": {"messages": [{"role": "user", "content": asked}]},
            "response": {
                "body": {"choices": [{"message": {"role": "assistant", "content": reply}}]}
            },
        },
        lambda asked, reply: {
            "contents": [{"role": "user", "parts": [{"text": asked}]}],
            "candidates": [
                {"content": {"parts": [{"text": "Hm", "thought": True}, {"text": reply}]}}
            ],
        },
    ],
    ids=["input and output", "a response", "a request and a response", "a batch", "gemini"],
)
def test_a_log_of_calls_keeps_each_question_with_its_answer(engine, load, logged):
    assert load(jsonl(logged("a", "b"), logged("c", "d"))).problems == []
    assert texts(engine) == [["a", "b"], ["c", "d"]]


def test_responses_that_name_the_one_before_are_one_conversation(engine, load):
    def call(id, before, asked, items):
        request = {"input": asked, "previous_response_id": before}
        return {"request": request, "response": {"id": id, "output": items}}

    search = {"type": "web_search_call", "id": "w", "status": "completed"}
    custom = {"type": "custom_tool_call", "call_id": "c", "name": "sql", "input": "SELECT 1"}
    result = {"type": "custom_tool_call_output", "call_id": "c", "output": "1"}
    log = jsonl(
        call("r1", None, "Count", [search, custom]),
        call("r2", None, "Other", output("Yes")),
        call("r3", "r1", [result], output("One")),
    )
    report = load(log)
    assert (report.problems, report.tool_calls, report.skipped) == ([], 1, {"web_search_call": 1})
    assert texts(engine) == [["Count", "", "1", "One"], ["Other", "Yes"]]


def test_a_codex_session(engine, load):
    def asked(text):
        return {
            "type": "message",
            "role": "user",
            "content": [{"type": "input_text", "text": text}],
        }

    events = [
        ("session_meta", {"id": "s"}),
        ("response_item", asked("<environment_context>zsh</environment_context>")),
        ("response_item", asked("Fix it")),
        ("event_msg", {"type": "user_message", "message": "Fix it"}),
        ("response_item", *output("Fixed.")),
    ]
    log = jsonl(*({"timestamp": at("a"), "type": kind, "payload": it} for kind, it in events))
    assert load(log).problems == []
    assert texts(engine) == [["Fix it", "Fixed."]]


MESSAGES = {"messages": [{"type": "human", "content": "a"}, {"type": "ai", "content": "b"}]}


@pytest.mark.parametrize(
    "thread",
    [
        {"thread_id": "t", "metadata": {"user_id": "ann"}, "values": MESSAGES},
        {"values": MESSAGES, "checkpoint": {"thread_id": "t"}, "metadata": {"user_id": "ann"}},
        {
            "config": {"configurable": {"thread_id": "t", "user_id": "ann"}},
            "checkpoint": {"id": "x", "channel_values": MESSAGES},
        },
    ],
    ids=["thread", "state", "checkpoint"],
)
def test_langgraph_threads(engine, load, thread):
    assert load([thread, {"thread_id": "new", "values": None}], None).problems == []
    assert said(sessions(engine, "ann")["t"]) == [("user", "a"), ("assistant", "b")]


GEMINI = {
    "contents": [
        {"role": "user", "parts": ["Open?"]},
        {"role": "model", "parts": [{"text": None, "function_call": {"name": "hours"}}]},
        {"role": "user", "parts": [{"function_response": {"name": "hours", "response": 9}}]},
        {"role": "model", "parts": [{"text": "At nine."}]},
    ],
    "ai-studio": {"systemInstruction": {}, "chunkedPrompt": {"chunks": [
        {"role": "user", "driveImage": {"id": "1"}},
        {"role": "user", "text": "Open?"},
        {"role": "model", "text": "Hm", "isThought": True},
        {"role": "model", "text": "At nine.", "parts": [{"text": "At "}, {"text": "nine."}]}]}},
    "takeout": [
        {"header": "Gemini Apps", "title": "Used Gemini Apps", "time": at("b")},
        {"header": "Gemini Apps", "title": "Prompted Open?", "time": at("a"),
         "safeHtmlItem": [{"html": "<p>At <b>nine</b>&#46;</p>"}]}],
    "cli": {"sessionId": "s", "projectHash": "h", "messages": [
        {"type": "info", "content": "Signed in"},
        {"type": "user", "content": "Open?"},
        {"type": "gemini", "toolCalls": [{"id": "1", "name": "hours", "result": []}]},
        {"type": "gemini", "content": "At nine.", "thoughts": [{"subject": "Hm"}]}]},
}  # fmt: skip


@pytest.mark.parametrize("name", GEMINI)
def test_gemini(engine, load, name):
    assert load(GEMINI[name]).problems == []
    spoken = [it for it in said(only_session(engine)) if it[0] != "tool" and it[1]]
    assert spoken == [("user", "Open?"), ("assistant", "At nine.")]


MEMORIES = [
    {"id": "1", "memory": "Is vegetarian", "user_id": "ann", "created_at": "2024-07-20T01:30:00Z"},
    {"id": "2", "memory": "Has a dog", "user_id": "bo", "role": "user", "updated_at": None},
]


@pytest.mark.parametrize("export", [MEMORIES, {"results": MEMORIES, "relations": []}])
def test_mem0s_memories_load_as_facts(engine, load, export):
    assert load(export, None, dry_run=True).facts == 2
    assert engine.users() == []
    for _ in range(2):
        assert load(export, None).problems == []
    (fact,) = engine.facts("ann", history=True)
    assert (fact.text, [it.text for it in engine.facts("bo")]) == ("Is vegetarian", ["Has a dog"])
    assert fact.timestamp == datetime(2024, 7, 20, 1, 30, tzinfo=UTC)
    engine.remove_fact("ann", fact.id)
    assert (load(export, None).facts_added, engine.facts("ann")) == (0, [])
