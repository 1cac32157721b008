"""The pure parts: numbers, replies and quoting."""

import json
from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamamem.distill.fact_finding import FactsReply
from llamamem.distill.figures import unsupported
from llamamem.distill.gist import gist
from llamamem.distill.json_replies import BadReply, parse
from llamamem.distill.transcript import quoted, shorten
from llamamem.records.tokens import count_tokens

MONDAY = date(2023, 5, 8)
REPLY = json.dumps({"facts": [{"quote": "a {brace} </think>", "fact": "Something."}]})


@pytest.mark.parametrize(
    ("claim", "source"),
    [
        ("pays $1,200", "I pay 1200 dollars"),
        ("pays 1200", "I pay $1,200.00"),
        ("pays 1200 euros", "je paie 1 200 €"),
        ("pays 1,200 euros", "ich zahle 1.200 €"),
        ("saves $20,000", "saving $20k"),
        ("owes 1.5 million", "$1,500,000"),
        ("has 3 children", "I have three kids"),
        ("has three children", "I have 3 kids"),
        ("pays $750", "seven hundred and fifty dollars"),
        ("hat 3 Kinder", "ich habe drei Kinder"),
        ("paga 750", "pago setecientos cincuenta"),
        ("owes 2,000,000", "I owe two million"),
        ("is in 4th grade", "she is in fourth grade"),
        ("one of them came for the third time", "they came"),
        ("ran a 5K", "I ran a 5k"),
        ("meets at 3:00 PM, or 15:00", "see you at 3pm"),
        ("claim CLM-48213", "it's clm 48213"),
        ("phone 555-0142", "call 5550142"),
        ("a 30-day rental", "30 days"),
        ("called on 8 May 2023, or 2023-05-08", "hello"),
        ("born on 1990-03-04", "born March 4th, 1990"),
    ],
)
def test_a_number_in_another_format_is_supported(claim, source):
    assert unsupported(claim, source, [MONDAY]) == []


@pytest.mark.parametrize(
    ("claim", "source"),
    [
        ("pays $750", "I pay $500"),
        ("pays $50", "I pay $500"),
        ("pays $200", "I pay $1,200"),
        ("pays $500", "I pay $5.00"),
        ("saves $20k", "saving $20"),
        ("claim CLM-48231", "claim CLM-48213"),
        ("claim POL-48213", "claim CLM-48213"),
        ("seat 12C", "seat 12B"),
        ("mail a@example.com", "mail b@example.com"),
        ("has four children", "I have three kids"),
        ("has 5 children", "I have kids"),
        ("has 5 children", "I may have kids"),
        ("called on 9 May 2023", "hello"),
    ],
)
def test_an_invented_number_is_caught(claim, source):
    assert unsupported(claim, source, [MONDAY])


@settings(derandomize=True, max_examples=200)
@given(st.text("0123456789,.-@ kmAB٣ſ") | st.text())
def test_any_text_supports_itself(text):
    assert unsupported(text, text) == []


@pytest.mark.parametrize(
    "reply",
    [
        REPLY,
        f"```json\n{REPLY}\n```",
        f"Sure {{thing}}! Here it is: {REPLY} Anything else?",
        f'<think>Perhaps {{"facts": []}}?</think>\n{REPLY}',
        f'Perhaps {{"facts": [ ?</think>{REPLY}',
        f'The form is {{"facts": []}}, so: {REPLY}',
    ],
)
def test_json_is_found_in_its_wrapping(reply):
    assert [claim.fact for claim in parse(reply, FactsReply).facts] == ["Something."]


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "I cannot help with that.",
        REPLY[:-2],
        '<think>Perhaps {"facts": []}',
        f'The form is {{"facts": []}}, so: {REPLY[:20]}',
        '{"facts": "none"}',
        '{"facts": ["The user is tall."]}',
        '{"facts":' * 20_000,
        "{" * 1_000_000,
    ],
    ids=lambda reply: reply[:20],
)
def test_an_unusable_reply_is_an_error_and_not_an_empty_result(reply):
    with pytest.raises(BadReply):
        parse(reply, FactsReply)


@settings(derandomize=True, max_examples=100)
@given(st.text() | st.text('"\\\n\u2028<|> a'))
def test_quoted_text_is_one_string_on_one_line(text):
    line = quoted(text)
    assert len(line.splitlines()) == 1
    assert "<|" not in line
    assert isinstance(json.loads(line), str)


@pytest.mark.parametrize("filler", ["word ", "x", "字", " "])
def test_a_giant_text_keeps_its_start_and_end(filler):
    short = shorten(f"Start here {filler * 200_000} the end", 100)
    assert count_tokens(short) <= 110
    assert short.startswith("Start here") and short.endswith("the end")


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("The user has a peanut allergy.", "User is allergic to peanuts", True),
        ("The user's deductible is $1,200.", "The user has a $1200 deductible", True),
        ("The deductible is $500.", "The deductible is $750.", False),
        ("The balance is $500.", "The balance is -$500.", False),
        ("The user smokes.", "The user doesn't smoke.", False),
        ("The user lives in Boston.", "The user lived in Boston.", False),
        ("The user prefers tea to coffee.", "The user prefers coffee to tea.", False),
        ("The user's blood type is A.", "The user's blood type is B.", False),
        ("用户对花生过敏", "用户对青霉素过敏", False),
    ],
)
def test_a_gist_tells_a_repeat_from_a_change(first, second, same):
    assert (gist(first) == gist(second)) == same
