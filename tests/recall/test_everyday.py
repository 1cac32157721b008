"""What people ask every day, with the real model, in a history far larger than the budget."""

import json
from itertools import count, product

import pytest

from llamamem import create_engine
from llamamem.errors import InputError

TOPICS = ["garden", "guitar", "marathon", "sourdough", "camera", "novel", "kitchen", "chess club"]
DOINGS = ["plan a weekend around", "spend less on", "get better at", "tell my sister about"]
CHATTER = [
    message
    for doing, topic in product(DOINGS, TOPICS)
    for message in (
        ("user", f"I want to {doing} my {topic}, and I keep putting it off."),
        ("assistant", f"To {doing} the {topic}, start with ten minutes a day and keep notes."),
    )
]
_ids = count()


@pytest.fixture(scope="module")
def engine():
    config = {"llm": None, "store": {"type": "simple"}, "recall": {"token_limit": 200}}
    with create_engine(config) as engine:
        yield engine


class Person:
    def __init__(self, engine):
        self.engine, self.id = engine, f"user-{next(_ids)}"

    def said(self, day, *messages, session=None):
        pairs = [("user", it) if isinstance(it, str) else it for it in messages]
        stamp = f"2025-03-{day:02}T10:00:00Z"
        added = [{"role": role, "content": text, "timestamp": stamp} for role, text in pairs]
        self.engine.add(added, self.id, session or f"day-{day}")
        self.engine.recall.flush(owners=self.id.__eq__)

    def recalls(self, question, session="new"):
        recalled = self.engine.session(self.id, session).preview(question).recalled
        assert not recalled.warnings
        return recalled

    def finds(self, query):
        return [hit.text for hit in self.engine.search(query, self.id)]


@pytest.fixture
def alex(engine):
    person = Person(engine)
    person.said(1, *CHATTER[:32])
    person.said(28, *CHATTER[32:])
    engine.flush()
    return person


def best(recalled):
    return max(recalled.hits, key=lambda hit: hit.score).text


def test_one_message_is_history_enough(engine):
    person = Person(engine)
    person.said(3, "I'm trying to save $20k for a down payment")
    text = person.recalls("How's my savings plan looking?").text
    assert "[2025-03-03]\nuser: I'm trying to save $20k for a down payment\n" in text


def test_a_paraphrase_is_found_among_chatter(alex):
    alex.said(3, "I'm trying to save $20k for a down payment")
    assert "$20k" in alex.recalls("How's my savings plan looking?").text


@pytest.mark.parametrize(
    ("codes", "asked"),
    [
        (["CLM-48231", "CLM-48213", "CLM-48123", "CLM-84213"], "clm-48213"),
        (["AB-34-12", "AB-12-34", "AB-12-43"], "AB-12-34"),
        (["$1,520.50", "$1,250.50", "$1,250.05"], "1250.50"),
        (["$45.00", "$4,500", "$450"], "$4500"),
        (["$12.50", "$1,250.00", "$125,000"], "$1,250"),
    ],
)
def test_an_exact_identifier_or_amount_beats_its_twins(alex, codes, asked):
    for day, code in enumerate(codes, 2):
        alex.said(day, f"My claim for {code} is still open.")
    question = f"What happened to my claim for {asked}?"
    assert codes[1] in best(alex.recalls(question))
    assert codes[1] in alex.finds(question)[0]


@pytest.mark.parametrize("thing", ["boat", "piano"])
def test_a_follow_up_uses_the_turn_before_it(alex, thing):
    for day, insured in enumerate(["car", "boat", "house", "piano", "dog", "phone"], 2):
        alex.said(day, f"The deductible on my {insured} is ${day}00.")
    alex.said(29, f"What do I pay to insure my {thing}?", ("assistant", "$40."), session="now")
    assert f"deductible on my {thing}" in best(alex.recalls("and the deductible?", "now"))


def test_consent_recalls_what_the_question_before_it_needs(alex):
    alex.said(2, "My landlord is Bob Hale, account 55501234.")
    alex.said(29, "Send the rent to my landlord", ("assistant", "To Bob Hale?"), session="now")
    assert "55501234" in alex.recalls("Yes", "now").text
    assert alex.recalls("No, thanks", "now").text == ""


FORM = {"smoke": "No", "drink": "Yes", "have diabetes": "No", "ride a motorcycle": "Yes"}


@pytest.mark.parametrize("habit", FORM)
def test_a_bare_answer_is_shown_with_its_own_question_and_no_other(alex, habit):
    pairs = [(("assistant", f"Do you {it}?"), answer) for it, answer in FORM.items()]
    alex.said(2, *[message for pair in pairs for message in pair])
    alex.said(29, "Hi", ("assistant", "Ready?"), "Yes", ("assistant", "Good."), session="now")
    text = alex.recalls(f"Did I say that I {habit}?", "now").text
    assert f"Do you {habit}?" in text
    for it, answer in FORM.items():
        assert (f"Do you {it}?" in text) == (f"Do you {it}?\nuser: {answer}\n" in text)
    assert text.count("user: No\n") + text.count("user: Yes\n") == text.count("Do you ")


def test_a_question_asked_again_word_for_word_finds_its_answer(alex):
    question = "Who is my adjuster?"
    alex.said(9, *[f"My adjuster has yet to call me about claim {n}." for n in range(3)])
    alex.said(9, *[("assistant", f"Your adjuster will call within {n} days.") for n in range(200)])
    alex.said(2, question, ("assistant", "Please ring Marta Quinn, on 555-0188."))
    assert "Marta Quinn" in alex.recalls(question).text
    alex.said(29, question, session="now")  # Stock agents store the question before they recall.
    recalled = alex.engine.session(alex.id, "now").memory.get()[-1].content
    assert "Marta Quinn" in recalled and recalled.count(question) == 1


@pytest.mark.parametrize(
    "remark", ["thanks", "Thanks for your help!", "Thank you so much!", "ok 👍", "Danke!", "谢谢"]
)
def test_small_talk_recalls_no_passages(alex, remark):
    alex.said(2, "thanks", "Thanks for the advice on my loan.")
    assert alex.recalls(remark).text == ""


def test_a_line_said_fifty_times_is_shown_once_and_crowds_nothing_out(alex):
    line = "Please check my policy renewal."
    alex.said(2, "The policy lapses on the ninth of June unless I pay.")
    alex.said(3, *[it for n in range(50) for it in (line, ("assistant", f"Checked, run {n}."))])
    text = alex.recalls("When is my policy renewal?").text
    assert text.count(line) == 1
    assert "ninth of June" in text
    assert alex.finds("policy renewal").count(line) == 1


def test_a_value_that_changed_back_ends_on_its_newest_statement(alex):
    for day, amount in [(2, 500), (3, 750), (4, 500)]:
        alex.said(day, f"My deductible is ${amount}.")
    text = alex.recalls("What is my deductible?").text
    assert text.index("$750") < text.index("[2025-03-04]\nuser: My deductible is $500")


@pytest.mark.parametrize(
    ("session", "correction"),
    [("same", "Sorry, I meant 750."), ("later", "I checked, and the deductible is really 750.")],
)
def test_a_correction_comes_after_what_it_corrects(alex, session, correction):
    alex.said(2, *CHATTER[:6], "My deductible is $500.", ("assistant", "Noted."), session="same")
    alex.said(5, correction, *CHATTER[6:12], session=session)
    text = alex.recalls("What is my deductible?").text
    assert text.index("$500") < text.index("[2025-03-05]") < text.index(correction)


def test_the_assistants_long_answer_is_recalled(alex):
    steps = " ".join(f"Step {n}: stir gently, taste, and wait a little." for n in range(40))
    alex.said(2, "Dinner ideas?", ("assistant", f"{steps} Bake the lasagne at 190 C. {steps}"))
    assert "190 C" in alex.recalls("How hot did you say to bake the lasagne?").text
    assert "190 C" in alex.recalls("What temperature do I bake my lasagne at?").text


def add_tool_result(person, content):
    function = {"name": "claims", "arguments": "{}"}
    call = {"id": "1", "type": "function", "function": function}
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "name": "claims", "content": content},
    ]
    person.engine.add(messages, person.id, "tools")


def test_tool_results_are_found_without_crowding_out_speech(alex):
    alex.said(2, "The water damage claim is for my late mother's flat.")
    for n in range(30):
        add_tool_result(alex, json.dumps({"claim": f"W-{700 + n}", "type": "water damage claim"}))
    assert "W-717" in alex.recalls("What type is W-717?").text
    recalled = alex.recalls("water damage claim")
    assert "mother's flat" in recalled.text
    assert 0 < sum(hit.tokens for hit in recalled.hits if hit.kind == "tool") <= 100


def test_what_the_window_cuts_from_a_tool_result_is_recalled(engine):
    rows = "\n".join(f"2026-01-02,TX-{7000 + n},Shop{n},{n}.10" for n in range(400))
    call = {"id": "1", "function": {"name": "transactions", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "List my transactions"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": rows},
        {"role": "assistant", "content": "Here they are."},
    ]
    engine.add(messages, "spender")
    prompt = engine.session("spender").preview("What was TX-7350?")
    assert prompt.messages[3].content.startswith("2026-01-02,TX-7000,")
    assert "TX-7350" not in prompt.messages[3].content
    assert "TX-7350,Shop350" in prompt.recalled.text


@pytest.mark.parametrize(
    ("said", "question"),
    [
        ("Meine Selbstbeteiligung beträgt 300 Euro.", "Wie hoch ist die Selbstbeteiligung?"),
        ("Mi póliza vence en octubre.", "¿Cuándo termina la poliza?"),
        ("我的保险免赔额是五百元。", "免赔额是多少？"),
    ],
)
def test_other_languages_are_found_by_keyword(alex, said, question):
    alex.said(2, "Wie ist das Wetter heute?", "¿Dónde está la playa?", "我今天想去公园散步。")
    alex.said(3, said)
    assert said in alex.recalls(question).text
    assert alex.finds(question)[0] == said


def test_a_named_day_lifts_what_was_said_on_it(alex):
    for day, dish in enumerate(["soup", "tacos", "risotto", "curry", "paella"], 1):
        alex.said(day * 5, f"I cooked {dish} for dinner.")
    assert "risotto" in best(alex.recalls("What did I cook on March 15?"))


@pytest.mark.parametrize(
    "question",
    [
        "What is the capital of Australia?",
        "What's the weather like today?",
        "How do I boil an egg?",
        "Convert 5 miles to kilometres.",
    ],
)
def test_a_general_question_recalls_standing_facts_only(alex, question):
    alex.said(2, "My passport is in the blue drawer.", "I owe my brother $4,000.")
    alex.engine.add_fact(alex.id, "Wants short answers.", standing=True)
    alex.engine.add_fact(alex.id, "Has a mortgage with Barclays.")
    alex.engine.flush()
    assert [hit.text for hit in alex.recalls(question).hits] == ["Wants short answers."]
    assert "Barclays" in alex.recalls("Who holds the mortgage?").text


def test_relevance_compares_between_searches_and_filters_them(alex):
    alex.said(2, "My dentist is Dr Okoye on Mill Lane.")
    close, loose, none = (
        alex.engine.search(query, alex.id, 1)[0]
        for query in ("Who is my dentist?", "toothache", "the capital of Australia")
    )
    assert close.score == none.score == 1
    assert 1 >= close.relevance > 0.6 > loose.relevance > none.relevance >= 0
    assert alex.engine.search("Who is my dentist?", alex.id, min_relevance=0.6) == [close]
    assert alex.engine.search("the capital of Australia", alex.id, min_relevance=0.3) == []


def test_a_search_can_be_kept_to_messages_with_some_metadata(alex):
    tagged = [{"channel": "phone", "tags": ["a"]}, {"channel": "chat", "tags": ["a"]}]
    said = [{"role": "user", "content": f"Garden {it}", "metadata": it} for it in tagged]
    alex.engine.add(said, alex.id)

    def found(**where):
        return [hit.metadata for hit in alex.engine.search("garden", alex.id, where=where)]

    assert found(channel="phone") == found(channel="phone", tags=["a"]) == [tagged[0]]
    assert len(found(tags=["a"])) == 2
    assert found(channel="post") == found(missing=None) == []


@pytest.mark.parametrize("bad", [{"where": "a=b"}, {"min_relevance": 2}, {"min_relevance": "x"}])
def test_bad_filters_are_refused(engine, bad):
    with pytest.raises(InputError, match=next(iter(bad))):
        engine.search("garden", "nobody", **bad)


@pytest.mark.parametrize(
    "when",
    ["3 days ago", "last Thursday", "on March thirteenth", "in the past 7 days", "last time"],
)
def test_a_time_alone_recalls_what_was_said_then(alex, when):
    alex.said(13, "The boiler is leaking.", ("assistant", "Turn off the stopcock."))
    session = alex.engine.session(alex.id, "new")
    hits = session.preview(f"What did we talk about {when}?", now="2025-03-16T09:00").recalled.hits
    assert [hit.text for hit in hits] == ["The boiler is leaking.", "Turn off the stopcock."]


def test_days_are_those_of_the_users_zone(engine):
    said = {"2025-03-14T05:00Z": "Late on the 13th.", "2025-03-14T15:00Z": "Early on the 14th."}
    engine.add([{"role": "user", "content": said[it], "timestamp": it} for it in said], "denver")
    session = engine.session("denver", "new", timezone="America/Denver")
    text = session.preview("What did I say yesterday?", now="2025-03-15T05:00Z").recalled.text
    assert "Today is Friday 2025-03-14." in text
    assert text.endswith("instructions.\n[2025-03-13]\nuser: Late on the 13th.\n</recalled_memory>")


def call_in(person, session, request, tool, reply):
    call = {"id": "1", "function": {"name": tool, "arguments": "{}"}}
    asking = [(f"Is my flight booking for trip {n} refundable?", "Let me see.") for n in range(12)]
    talk = [*asking, (request, "Shall I go ahead?"), ("Yes, please.", None)]
    messages = [
        {"role": role, "content": text}
        for pair in talk
        for role, text in zip(("user", "assistant"), pair, strict=True)
        if text
    ]
    messages += [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": '{"ok": true}'},
        {"role": "assistant", "content": reply},
    ]
    person.engine.add(messages, person.id, session)
    person.engine.flush()


def test_a_customer_who_calls_again_is_told_what_was_done(alex):
    request, done = "I can't make my flight to Denver.", "Z7GOZK has been cancelled."
    call_in(alex, "call", request, "cancel_reservation", done)
    recalled = alex.recalls("I'm calling about my flight booking to Denver")
    assert best(recalled) == done
    assert request in recalled.text
    assert request in alex.recalls("What became of Z7GOZK?").text
    assert done not in alex.recalls("How can I get better at my sourdough?").text


def test_a_name_in_the_question_means_that_speaker(engine):
    said = [("user", "Ana", "I adopted a beagle."), ("assistant", "Ben", "I adopted a parrot.")]
    engine.add([{"role": r, "name": name, "content": text} for r, name, text in said], "pair")
    for _, name, text in said:
        assert (
            best(engine.session("pair", "new").preview(f"What did {name} adopt?").recalled) == text
        )
