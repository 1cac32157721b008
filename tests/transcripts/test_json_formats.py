import json
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamamem.transcripts.json_stream import JsonStream
from tests.transcripts.conftest import chat, jsonl, only_session, said, sessions, texts

ARGUMENTS = {"claim": 7}
CALL = {"id": "c1", "function": {"name": "find", "arguments": json.dumps(ARGUMENTS)}}
USE = {"type": "tool_use", "id": "c1", "name": "find", "input": ARGUMENTS}
RESULT = {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "paid"}]}


def node(parent, role, text, time=None, kind="text", **fields):
    content = {"content_type": kind, "parts": [text]}
    message = {"author": {"role": role}, "content": content, "create_time": time, **fields}
    return {"parent": parent, "message": message}


def tree(*nodes):
    mapping = {"0": {"parent": None, "message": None}}
    return mapping | {str(number): it for number, it in enumerate(nodes, 1)}


def blocks(role, text):
    return {"role": role, "blocks": [{"block_type": "text", "text": text}]}


def claude(sender, text, second):
    return {"sender": sender, "text": text, "created_at": f"2025-01-01T10:00:0{second}Z"}


# The same exchange in each format: "Where?", a call, "paid", "Paid."
EXCHANGES = {
    "openai": {"messages": [
        {"role": "user", "content": [{"type": "text", "text": "Where?"}]},
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "paid"},
        {"role": "assistant", "content": "Paid."}]},
    "openai, with function_call": [
        {"role": "user", "content": "Where?"},
        {"role": "assistant", "content": None, "function_call": CALL["function"]},
        {"role": "function", "name": "find", "content": "paid"},
        {"role": "assistant", "content": "Paid."}],
    "openai, as the Responses API": [
        {"role": "user", "content": [{"type": "input_text", "text": "Where?"}]},
        {"type": "function_call", "call_id": "c1", **CALL["function"]},
        {"type": "function_call_output", "call_id": "c1", "output": "paid"},
        {"type": "message", "role": "assistant", "content": [{"text": "Paid."}]}],
    "anthropic": {"messages": [
        {"role": "user", "content": "Where?"},
        {"role": "assistant", "content": [USE]},
        {"role": "user", "content": [RESULT]},
        {"role": "assistant", "content": [{"type": "text", "text": "Paid."}]}]},
    "chatgpt": {"current_node": "4", "mapping": tree(
        node("0", "user", "Where?"),
        node("1", "assistant", json.dumps(ARGUMENTS), recipient="find"),
        node("2", "tool", "paid"),
        node("3", "assistant", "Paid."))},
    "claude": {"uuid": "c", "chat_messages": [
        {"sender": "human", "text": "Where?", "content": []},
        {"sender": "assistant", "text": "", "content": [USE, RESULT, {"text": "Paid."}]}]},
    "sharegpt": {"conversations": [
        {"from": "human", "value": "Where?"},
        {"from": "function_call", "value": json.dumps({"name": "find", "arguments": ARGUMENTS})},
        {"from": "observation", "value": "paid"},
        {"from": "gpt", "value": "Paid."}]},
    "langchain": [
        {"type": "human", "data": {"content": "Where?"}},
        {"type": "ai", "data": {
            "content": "", "tool_calls": [{"name": "find", "args": ARGUMENTS, "id": "c1"}]}},
        {"type": "tool", "data": {"content": "paid", "tool_call_id": "c1"}},
        {"type": "AIMessageChunk", "data": {"content": "Paid."}}],
    "llamaindex": {"store": {"key": [
        blocks("user", "Where?"),
        {"role": "assistant", "content": None, "additional_kwargs": {"tool_calls": [CALL]}},
        {**blocks("tool", "paid"), "additional_kwargs": {"tool_call_id": "c1"}},
        blocks("assistant", "Paid.")]}, "class_name": "SimpleChatStore"},
}  # fmt: skip
LAYOUTS = {
    "one value": lambda it: json.dumps(it, indent=2),
    "array": lambda it: json.dumps([it]),
    "lines": jsonl,
    "encoded twice": lambda it: json.dumps(json.dumps(it)),
    "pasted": lambda it: f"```json\n// Exported by hand\n{json.dumps(it)}\n```",
    "sorted keys": lambda it: json.dumps(it, sort_keys=True),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", EXCHANGES)
def test_every_format_gives_the_same_records(engine, load, name, layout):
    content = LAYOUTS[layout](EXCHANGES[name])
    report = load(content)

    messages = only_session(engine)
    expected = [("user", "Where?"), ("assistant", ""), ("tool", "paid"), ("assistant", "Paid.")]
    assert said(messages) == expected
    (call,) = messages[1].tool_calls
    assert call["tool_name"] == "find"
    assert call["tool_kwargs"] in (ARGUMENTS, json.dumps(ARGUMENTS))
    assert call["tool_call_id"] and call["tool_call_id"] == messages[2].tool_call_id
    counts = report.user_messages, report.assistant_messages, report.tool_calls, report.tool_results
    assert (counts, report.problems) == ((1, 1, 1, 1), [])
    named = load(content, format=name.partition(",")[0])
    assert (named.added, named.already_stored, named.problems) == (0, 4, [])


def test_chatgpt_follows_the_visible_branch_and_counts_the_rest(engine, load):
    hidden = {"is_visually_hidden_from_conversation": True}
    mapping = tree(
        node("0", "user", "My profile", metadata=hidden),
        node("1", "user", "First try", 1.7e9),
        node("1", "user", "Second try", 1.7e9 + 60),
        node("3", "assistant", "Hmm", kind="thoughts"),
        node("4", "assistant", "Earlier than its parent", 1.7e9 + 30),
    )
    report = load([{"conversation_id": "c", "current_node": "5", "mapping": mapping}])

    messages = sessions(engine)["c"]
    assert said(messages) == [("user", "Second try"), ("assistant", "Earlier than its parent")]
    assert messages[1].timestamp == datetime.fromtimestamp(1.7e9 + 30, UTC)
    assert report.skipped == {"hidden message": 1, "message on another branch": 1, "thoughts": 1}


def test_a_chatgpt_tree_with_a_loop_is_reported(load):
    report = load({"current_node": "1", "mapping": tree(node("1", "user", "Hi"))})
    assert "its own ancestor" in report.problems[0]


def test_claude_messages_are_put_in_order(engine, load):
    shuffled = [
        claude("assistant", "A2", 5),
        claude("human", "Q2", 5),
        claude("human", "Q1", 1),
        claude("assistant", "A1", 2),
    ]
    export = [
        {"uuid": "c", "account": {"uuid": "ann"}, "chat_messages": shuffled},
        {"uuid": "empty", "account": {"uuid": "ann"}, "chat_messages": []},
    ]
    report = load(export, user_id=None)
    assert texts(engine, "ann") == [["Q1", "A1", "Q2", "A2"]]
    assert report.skipped == {"empty conversation": 1}


def test_anthropic_blocks_that_are_not_ours_are_counted(engine, load):
    content = [{"type": "thinking"}, {"type": "server_tool_use"}, {"type": "text", "text": "Sun."}]
    report = load({"system": "Be brief.", "messages": [{"role": "assistant", "content": content}]})
    assert said(only_session(engine)) == [("system", "Be brief."), ("assistant", "Sun.")]
    assert (report.skipped, report.tool_calls) == ({"thinking": 1, "server_tool_use": 1}, 0)


def test_parallel_calls_without_ids_get_their_own_results(engine, load):
    calls = [{"function": {"name": name, "arguments": "{}"}} for name in ("a", "b")]
    results = [{"role": "tool", "name": name, "content": {"from": name}} for name in ("b", "a")]
    load([{"role": "assistant", "tool_calls": calls}, *results])
    step, *answers = only_session(engine)
    by_id = {message.tool_call_id: message.text for message in answers}
    assert [by_id[it["tool_call_id"]] for it in step.tool_calls] == [
        '{"from": "a"}',
        '{"from": "b"}',
    ]


def test_the_eval_layout_keeps_users_sessions_speakers_and_times(engine, load):
    message = {"role": "user", "name": "Ann", "content": "Hi", "timestamp": "2023-05-08T13:56:00Z"}
    line = {"user_id": "ann", "sessions": [{"session_id": "s1", "messages": [message]}]}
    load(jsonl(line), user_id=None)
    (stored,) = sessions(engine, "ann")["s1"]
    assert (stored.name, stored.timestamp) == ("Ann", datetime(2023, 5, 8, 13, 56, tzinfo=UTC))


@pytest.mark.parametrize("wrap", [lambda rows: jsonl(*rows), lambda rows: {"messages": rows}])
def test_a_log_of_single_messages_is_gathered_by_user_and_session(engine, load, wrap):
    rows = [
        {"userId": user, "sessionId": 1, "role": "user", "content": f"{user} {number}"}
        for number in (1, 2)
        for user in ("ann", "bob")
    ]
    load(wrap(rows), user_id=None)
    assert texts(engine, "ann") == [["ann 1", "ann 2"]]
    assert texts(engine, "bob") == [["bob 1", "bob 2"]]


@pytest.mark.parametrize(
    "bad",
    ['{"messages": [', '{"messages": [{"role": "us', "not JSON", "[" * 100_000, '{"a": 1}', "7"],
    ids=lambda it: it[:20],
)
def test_a_bad_line_is_reported_and_the_rest_loads(engine, load, bad):
    report = load(jsonl(chat("one")) + bad + "\n" + jsonl(chat("two"), chat("three")))
    assert texts(engine) == [["one"], ["three"], ["two"]]
    (problem,) = report.problems
    assert "file0, line 2" in problem


def test_an_array_that_is_cut_off_loads_up_to_the_cut(engine, load):
    report = load(json.dumps([chat("one"), chat("two")])[:-20])
    assert texts(engine) == [["one"]]
    assert "item 2: not valid JSON" in report.problems[0]


def test_what_python_and_javascript_write_beyond_json_is_read(engine, load):
    report = load('[{"score": NaN, "messages": [{"role": "User", "content": "cut \\ud83d"}]}]')
    assert (texts(engine), report.problems) == ([["cut \ufffd"]], [])


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
)


@given(st.lists(JSON, max_size=5), st.integers(1, 90), st.booleans())
def test_values_do_not_depend_on_where_chunks_end(values, size, escape):
    text = "\n".join(json.dumps(value, ensure_ascii=escape) for value in values)
    stream = JsonStream(text[at : at + size] for at in range(0, len(text), size))
    found = []
    while stream.peek():
        found.append(stream.value())
    assert found == values


NAMES = "role content messages type data text from value mapping message author parent parts "
NAMES += "current_node chat_messages sender blocks store tool_calls function name id timestamp "
NAMES += "user assistant tool tool_use tool_result function_call sessions additional_kwargs"
WORDS = st.sampled_from(NAMES.split())
ODD_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=5,
)


def slots(value):
    keys = value if isinstance(value, dict) else range(len(value) if isinstance(value, list) else 0)
    for key in keys:
        yield value, key
        yield from slots(value[key])


@given(st.sampled_from(list(EXCHANGES)), ODD_VALUES, st.data())
def test_a_wrong_value_anywhere_is_read_or_reported(load, name, odd, data):
    record = json.loads(json.dumps(EXCHANGES[name]))
    holder, key = data.draw(st.sampled_from(list(slots(record))))
    holder[key] = odd
    report = load(record, dry_run=True)
    assert report.conversations or report.problems


def row(text, role="user", **fields):
    return {"role": role, "content": text, **fields}


@pytest.mark.parametrize("key", ["messages", "data", "export"])
def test_rows_in_a_wrapper_keep_their_own_sessions(engine, load, key):
    load({key: [row("a", chat_id=1), row("b", chat_id=2), row("c", chat_id=1)]})
    assert texts(engine) == [["a", "c"], ["b"]]


@pytest.mark.parametrize(("key", "fields"), [("messages", {"user_id": "ann"}), ("export", {})])
def test_rows_in_a_wrapper_keep_their_own_users(engine, load, key, fields):
    rows = [row("a", user_id="ann"), row("b", user_id="bob")]
    load({**fields, key: rows}, user_id=None, user_per_conversation=True)
    assert (texts(engine, "ann"), texts(engine, "bob")) == ([["a"]], [["b"]])


def test_a_wrappers_user_gets_the_replies_of_any_author(engine, load):
    rows = [row("a", user_id="ann"), row("b", "assistant", user_id="agent-7")]
    load({"user_id": "ann", "messages": rows}, user_id=None)
    assert (engine.users(), texts(engine, "ann")) == (["ann"], [["a", "b"]])


@pytest.mark.parametrize("key", ["dialog", "transcript", "data"])
def test_other_names_for_the_messages(engine, load, key):
    load({"id": 7, "userId": {"$oid": "ann"}, key: [row("a")]}, user_id=None)
    assert said(sessions(engine, "ann")["7"]) == [("user", "a")]


def test_a_reply_beside_the_messages_is_read_unless_they_end_in_one(engine, load):
    load(chat("a", response="b"))
    assert load(chat("c", "d", response="d")).skipped == {"reply beside the messages": 1}
    assert texts(engine) == [["a", "b"], ["c", "d"]]


def test_a_log_of_single_messages_that_is_newest_first_is_turned_round(engine, load):
    rows = [row("b", "assistant", created_at=1745793060), row("a", created_at=1745793000)]
    load({"object": "list", "data": [{**it, "thread_id": "t"} for it in rows]})
    assert texts(engine) == [["a", "b"]]
