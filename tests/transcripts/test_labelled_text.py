"""Text transcripts: headings, phones' exports, times on lines of their own, and close calls."""

from datetime import UTC, datetime

import pytest

from tests.transcripts.conftest import hinted, only_session, said, texts

EXCHANGE = [("user", "Open?"), ("assistant", "At nine.")]
SHOP = {"Inês": "user", "+351 912 000 000": "assistant"}


@pytest.mark.parametrize(
    "text",
    [
        "## USER\n\nOpen?\n\n## MODEL\n\nAt nine.\n",
        "# Hours\n\n### 👤 You\nOpen?\n\n---\n\n### 🤖 ChatGPT\nAt nine.\n\n---\n",
        "**User:** Inês\n**Model:** gpt-4o\n\n## Prompt:\nOpen?\n\n## Response:\nAt nine.\n",
        "---\ntitle: Hours\nmodel: gpt-4o\n---\n#### You said:\nOpen?\n#### Claude said:\nAt nine.",
        "**User**\n\nOpen?\n\n**Assistant**\n\nAt nine.\n",
        "_**User**_\n\nOpen?\n\n---\n\n_**Agent (fast)**_\n\nAt nine.\n",
        "### 1. human — 2025-02-03 08:15\nOpen?\n### 2. assistant — 2025-02-03 08:16\nAt nine.",
        "User\nOpen?\n\nChatGPT\nAt nine.\n",
        "# you asked\n\nOpen?\n\n---\n\n# chatgpt response\n\nAt nine.\n",
        "## Turn 1\n### User\nOpen?\n### Assistant\nAt nine.\n## Turn 2\n",
        "Q1: Open?\nA1: At nine.\n",
        "[USER] Open?\n[BOT] At nine.\n",
        "User Input: Open?\nBot Response: At nine.\n==========\n",
        "2025-02-03 08:15:00,123 - INFO - User: Open?\n2025-02-03 08:15:01,001 - INFO - Saved\n"
        "2025-02-03 08:15:01,456 - INFO - Bot: At nine.\n",
        "2025-02-03 08:15:00 | User: Open? | Bot: At nine.\n",
        "```\nUser: Open?\nAI: At nine.\n",
    ],
)
def test_ways_to_label_a_speaker(engine, load, text):
    report = load(text)
    assert said(only_session(engine)) == EXCHANGE
    assert (report.problems, report.notes) == ([], [])


@pytest.mark.parametrize(
    ("label", "reply"),
    [
        ("## {}\n", "## Plan\nUser: Hi\nAssistant: Hello\n### User\nThe person."),
        ("## {}\n", "```md\n## User\nHi\n```"),
        ("{}: ", "Roles:\n- User: can read\n- Assistant: can write"),
        ("{}: ", "A play:\n**User:** Hi\n**Assistant:** Hello"),
        ("{}: ", "```\nUser: Hi\nAssistant: Hello\n```"),
    ],
)
def test_a_label_in_another_style_or_in_code_is_part_of_the_message(engine, load, label, reply):
    user, assistant = label.format("User"), label.format("Assistant")
    notes = load(f"{user}Show me\n{assistant}{reply}\n{user}Thanks\n").notes
    assert texts(engine) == [["Show me", reply, "Thanks"]]
    assert "continue the message above" in notes[0]


@pytest.mark.parametrize("label", ["Asistant", "Assitant", "**Assistant**"])
def test_a_misspelt_label_is_read_with_a_note(engine, load, label):
    text = f"User: a\n\n{label}: b\n\nUser: c\n\nAssistant: d\n"
    (note,) = load(text).notes
    assert label.strip("*") in note and "line 3" in note
    assert [message.role for message in only_session(engine)] == ["user", "assistant"] * 2


def test_the_note_about_a_misspelt_label_can_be_followed(engine, load):
    text = "User: a\nAssistance: needed\nUser: c\nAssistant: d\n"
    (note,) = load(text, dry_run=True).notes
    assert load(text, **hinted(note)).notes == []
    assert texts(engine) == [["a\nAssistance: needed", "c", "d"]]


def test_a_plural_is_no_misspelling(engine, load):
    load("**User**\nWho?\n**Bot**\nThese:\n**Users**\nAll of them")
    assert texts(engine) == [["Who?", "These:\n**Users**\nAll of them"]]


def test_a_time_counts_with_or_without_its_fraction(engine, load):
    load("[2025-02-03 08:15:00]\nUser: a\nBot: b\n[2025-02-04 08:15:00.123]\nUser: c\n")
    assert [(it.text, it.timestamp.day) for it in only_session(engine)] == [
        ("a", 3),
        ("b", 3),
        ("c", 4),
    ]


def test_a_stranger_where_a_turn_is_missing_gets_a_note(engine, load):
    text = "User: a\nSam: b\nUser: c\nBot: d\n"
    (note,) = load(text, dry_run=True).notes
    load(text, **hinted(note))
    assert texts(engine) == [["a", "b", "c", "d"]]


def test_two_labels_for_one_side_get_a_note(engine, load):
    text = "User: A script?\nAI: Here:\nAgent: Good morning\n"
    (note,) = load(text, dry_run=True).notes
    load(text, **hinted(note))
    assert texts(engine) == [["A script?", "Here:\nAgent: Good morning"]]


@pytest.mark.parametrize(
    "form",
    [
        "2025-02-{day} 08:15:00\nUser: Open?\nAI: At nine.\n------\n",
        "Timestamp: 2025-02-{day}T08:15:00\nUser: Open?\nAI: At nine.\n\n",
        "=== Session started at February {day}, 2025 8:15 AM ===\nUser: Open?\nAI: At nine.\n",
        "User: Open?\nAI: At nine.\nTime: 2025-02-{day} 08:15\n\n",
        "--- 2025-02-{day} ---\n[08:15] User: Open?\n[08:15] AI: At nine.\n",
        "## User\n*2025-02-{day} 08:15*\n\nOpen?\n## AI\n*2025-02-{day} 08:15*\n\nAt nine.\n",
    ],
)
def test_a_time_on_a_line_of_its_own(engine, load, form):
    report = load(form.format(day=13) + form.format(day=20))
    messages = only_session(engine)
    assert (said(messages), report.notes) == (EXCHANGE * 2, [])
    days = [datetime(2025, 2, day, 8, 15, tzinfo=UTC) for day in (13, 13, 20, 20)]
    assert [message.timestamp for message in messages] == days


def test_a_time_that_may_be_part_of_a_reply_stays_with_a_note(engine, load):
    (note,) = load("User: When?\nAI: Your slot is\n2025-02-03 08:15\nUser: Thanks\n").notes
    assert "2025-02-03 08:15" in note
    assert texts(engine) == [["When?", "Your slot is\n2025-02-03 08:15", "Thanks"]]


@pytest.mark.parametrize(
    ("stamp", "picture"),
    [
        ("\u200e[3/14/25, 9:05:00\u202fPM] ", "\u200eimage omitted"),
        ("[14.03.25, 21:05:00] ", "\u200e<attached: 00000012-PHOTO.jpg>"),
        ("[14.3.2025 klo 21.05.00] ", "\u200ekuva jätetty pois"),
        ("14/03/2025, 21:05 - ", "<Media omitted>"),
        ("14/3/25, 9:05 p.\xa0m. - ", "<Multimedia omitido>"),
        ("2025-03-14, 9:05 p.m. - ", "IMG-20250314-WA0001.jpg (file attached)"),
    ],
)
def test_whatsapp(engine, load, stamp, picture):
    lines = [
        "Messages and calls are end-to-end encrypted. Tap to learn more.",
        "Inês: My list:\nUser: not a label\n",
        f"\u202a+351 912 000 000\u202c: {picture}",
        'Inês changed the subject to "Order: 12"',
        "\u202a+351 912 000 000\u202c: Got it <This message was edited>",
    ]
    text = "".join(f"{stamp}{line}\n" for line in lines)
    assert "--role 'Inês=user'" in load(text).problems[0]
    assert load(text, roles=SHOP).problems == []
    messages = only_session(engine)
    assert said(messages) == [("user", "My list:\nUser: not a label"), ("assistant", "Got it")]
    assert messages[1].timestamp == datetime(2025, 3, 14, 21, 5, tzinfo=UTC)


def test_a_name_after_a_time_keeps_its_first_letters(engine, load):
    text = "2025-04-27 10:30 Tom: a\n2025-04-27 10:31 Amy: b\n"
    load(text, roles={"Tom": "user", "Amy": "assistant"})
    assert [message.name for message in only_session(engine)] == ["Tom", "Amy"]


def test_a_speaker_can_be_left_out(engine, load):
    text = "".join(f"3/14/25, 9:05 PM - {name}: Hi\n" for name in ("Inês", "🌷", "Bot"))
    report = load(text, roles={"Inês": "user", "🌷": ""})
    assert (report.problems, report.skipped, report.added) == ([], {"speaker 🌷": 1}, 2)
