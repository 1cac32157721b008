"""Secrets are not recalled, summarised, read for facts or embedded. All values are made up."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from stdnum import luhn

from llamamem.privacy.masking import KINDS, masked, without_secrets
from llamamem.testing import KeywordEmbedding
from tests.helpers import assistant, calls, result, turns, user
from tests.privacy.kit import said

# The secret is between the bars.
SECRETS = [
    "My card is |4111 1111 1111 1111|, thanks",
    "|4111111111111111|.",
    "pay with |5555-5555-5555-4444| 12/28",
    "Use |4242 4242 4242 4242| 123 for order 5",
    "2027 |4012 8888 8888 1881|",
    "amex |3782 822463 10005|",
    "我的卡号是|４１１１１１１１１１１１１１１１|谢谢",
    '{"card_number": |6011111111111117|}',
    "the CVV is |737|",
    "My PIN: |4821|",
    "|536-22-1847| is mine",
    "SSN: |078-05-1120|",
    "my social security number is |536221847|",
    "ssn |536 22 1847|",
    "My SIN is |130 692 544|",
    "CPF |390.533.447-05|",
    "mi DNI es |54362315K|",
    "身份证|11010519491231002X|",
    "Aadhaar |2341 2341 2346|",
    "NI number |QQ 12 34 56 C|",
    "passport number |X1234567|",
    "Send it to |DE89 3704 0044 0532 0130 00| by Friday",
    "iban |gb82west12345698765432| and more",
    "|FR14 2004 1010 0505 0001 3M02 606|",
    "key |sk-proj-" + "aB3" * 12 + "|.",
    "|sk_live_" + "4eC39HqLyj" * 2 + "|",
    "|AKIA" + "IOSFODNN7EXAMPLE|",
    "|ghp_" + "x1Y2" * 9 + "|",
    "|eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxMjMifQ.c2lnbmF0dXJl|",
    "Authorization: Bearer |" + "9f8e" * 8 + "|",
    "API_KEY=|" + "a1b2" * 8 + "|",
    "My password is |Tr0ub4dor&3|.",
    "the password for my bank is |hunter2|",
    "postgres://app:|s3cret|@db/main",
    "-----BEGIN PRIVATE KEY-----|\nMIIEvQIBADANBg\nkqhkiG9w0BAQ==\n|-----END PRIVATE KEY-----",
]
HARMLESS = [
    "Claim CLM-4111111111111111 and CLM-536-22-1847",
    "My order number is 4111 1111 1111 1111",
    "policy no. 536-22-1847, claim #536-22-1847",
    "4111 1111 1111 1112 has a wrong check digit",
    "Tracking 9400111899223197428490, IMEI 490154203237518",
    "1704067200006 is a time, 0.4111111111111111 a share, and 536221847 a number",
    "On 2024-03-01 call 415-555-0132 about $1,250,000.00",
    "DE89 3704 0044 0532 0130 01",
    "000-12-3456",
    "My password is wrong, the secret is butter, and the token is expired",
    "password = request.form['password']; api_key = os.environ['KEY1234567890123']",
    "sk-learn-is-a-library-for-python and a risk-assessment-2024-for-everyone",
    "550e8400-e29b-41d4-a716-446655440000",
    "Write to dana@example.com",
]


@pytest.mark.parametrize("case", SECRETS)
def test_a_secret_is_masked_and_nothing_else(case):
    before, secret, after = case.split("|")
    hidden = "".join(it if it in " \n-" else "*" for it in secret)
    assert without_secrets(before + secret + after) == before + hidden + after


@pytest.mark.parametrize("text", HARMLESS)
def test_other_numbers_are_untouched(text):
    assert without_secrets(text) == text


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("email", "To d.o'neil+x@mail.example.co.uk.", "To " + "*" * 29 + "."),
        ("phone", "Call (415) 555-0132.", "Call ***** ***-****."),
        (
            "phone",
            "+44 20 7946 0958 or phone: 4155550132",
            "*** ** **** **** or phone: " + "*" * 10,
        ),
        ("phone", "On 2024-03-01, order 4155550132", "On 2024-03-01, order 4155550132"),
    ],
)
def test_the_kinds_that_are_only_masked_on_request(kind, text, expected):
    assert masked(text, [KINDS[kind]]) == expected


@given(st.lists(st.sampled_from(SECRETS + HARMLESS) | st.text(max_size=8), max_size=5))
def test_masking_keeps_the_length(parts):
    text = " ".join(parts).replace("|", "")
    assert len(masked(text, KINDS.values())) == len(text)


@given(st.integers(4 * 10**14, 5 * 10**14 - 1), st.sampled_from(["", " ", "-"]))
def test_any_valid_card_is_masked(number, gap):
    digits = str(number) + luhn.calc_check_digit(str(number))
    card = gap.join(digits[at : at + 4] for at in range(0, 16, 4))
    assert not any(map(str.isdigit, without_secrets(f"Use {card}, please")))


@pytest.mark.parametrize(
    "unit", ["1", "1 ", "a", "a.", "sk-", "eyJ", "password:", "://a:", "AB12 1111", "a@"]
)
def test_the_cost_is_linear(unit):
    def seconds(repeats):
        start = time.thread_time()
        masked(unit * repeats, KINDS.values())
        return time.thread_time() - start

    seconds(10)
    assert seconds(8000) < 40 * seconds(500) + 0.05


def test_a_secret_stays_in_its_own_session(make_memory_engine, scripted_llm):
    embedded = []

    class Watched(KeywordEmbedding):
        def _get_text_embedding(self, text):
            embedded.append(text)
            return super()._get_text_embedding(text)

        _get_query_embedding = _get_text_embedding

    engine = make_memory_engine({"window": {"token_limit": 200}}, embed_model=Watched())
    first = engine.session("dana", "first")
    engine.add([user("Hello"), assistant("Hello")], "dana", "earlier")
    first.chat("My SSN is 536-22-1847, for claim CLM-48213")
    first.chat("Did you get it?")
    assert (
        "536-22-1847" in scripted_llm.prompts[-1].text
        and "536-22-1847" in said(engine, "dana", "first")[0]
    )
    step = [calls("c", arguments='{"ssn": "536221847"}'), result("c", "SSN 536-22-1847 found")]
    engine.add([user("Check it"), *step, assistant("Checked"), *turns(20)], "dana", "first")
    engine.add_fact("dana", "The user's SSN is 536-22-1847", standing=True)
    engine.flush()

    engine.session("dana", "second").chat("What is my SSN, for claim CLM-48213?")
    prompt = scripted_llm.prompts[-1].text
    assert "My SSN is ***-**-****, for claim CLM-48213" in prompt
    background = [it.text for it in scripted_llm.background_prompts]
    found = [hit.text for hit in engine.search("SSN 536-22-1847", "dana", 20)]
    assert background and embedded and found
    assert not [text for text in (prompt, *background, *embedded, *found) if "1847" in text]
