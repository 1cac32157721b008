"""The staff page, in headless Chromium."""

import json

import pytest
from playwright.sync_api import expect, sync_playwright

from llamamem.testing import ScriptedLLM, call
from tests.distill.kit import deductibles
from tests.helpers import assistant, calls, result, turns, user
from tests.servers import find_program

# Without these, Chromium calls Google's hosts as it starts.
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
WAIT_MS = 60_000
TABS = ("Sessions", "Facts", "Recall", "Privacy")


@pytest.fixture(scope="module")
def browser():
    """It lives in this module alone, since Playwright keeps an event loop running meanwhile."""
    chromium = find_program("chromium", "chromium")
    expect.set_options(timeout=WAIT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS, timeout=WAIT_MS)
        yield browser
        browser.close()


@pytest.fixture
def scripted_llm():
    return ScriptedLLM(background=deductibles)


@pytest.fixture
def page(browser, url, engine, scripted_llm):
    engine.add([user("My deductible is $500."), assistant("Noted.")], "dana", "march")
    scripted_llm.say(call("look_up", claim_id="CLM-1"), "You would get $1,900.")
    engine.session("dana", "june").chat("What is left of CLM-1 after my deductible?")
    engine.add([user("Hello")], "sam")
    engine.flush()
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(WAIT_MS)
        page.on("pageerror", faults.append)
        page.on("console", lambda it: "Security Policy" in it.text and faults.append(it.text))
        page.on("request", lambda it: url in it.url or faults.append(it.url))
        page.goto(url)
        yield page
    assert faults == []


def sign_in(page, token="staff", customer="dana"):
    page.get_by_label("Token", exact=True).fill(f"secret-{token}")
    page.keyboard.press("Enter")
    if customer is not None:
        page.get_by_role("link", name=customer, exact=True).click()


def click(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).click()


def tab_to(page, text):
    for _ in range(40):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.innerText").startswith(text):
            return page.keyboard.press("Enter")
    raise AssertionError(f"the Tab key never reaches {text}")


def test_a_wrong_token_is_refused_and_signing_out_forgets_a_right_one(page):
    sign_in(page, "wrong", None)
    expect(page.get_by_role("alert")).to_have_text("the token is not valid")
    sign_in(page)
    page.reload()
    expect(page.get_by_text("You would get $1,900.")).to_be_visible()
    click(page, "Sign out")
    expect(page.get_by_label("Token", exact=True)).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0 and "dana" not in page.content()


def test_by_keyboard_from_the_search_box_to_why_a_reply_knew(page):
    sign_in(page, customer=None)
    expect(page.get_by_label("Find a customer")).to_be_focused()
    page.keyboard.type("DAN\n")
    expect(page.get_by_text("You would get $1,900.")).to_be_visible()
    tab_to(page, "Result of look_up")
    expect(page.locator("pre", has_text="assessed at $2,400")).to_be_visible()
    tab_to(page, "Why this reply?")
    expect(page.locator(".hits").first).to_contain_text("deductible is $500")
    expect(page.locator("figure")).to_contain_text("Recalled")
    assert page.locator(".bar .recalled").bounding_box()["width"] > 10


def test_a_fact_is_corrected_and_then_recalled(page, engine):
    sign_in(page)
    click(page, "Facts", "link")
    expect(page.locator("article q")).to_contain_text("deductible is $500")
    click(page, "march", "link")
    expect(page.locator(".sought")).to_contain_text("My deductible is $500.")
    page.go_back()
    click(page, "Correct")
    page.get_by_label("Corrected fact").fill("The user's deductible is $750.")
    page.keyboard.press("Enter")
    expect(page.locator(".history")).to_contain_text("$500")
    assert [it.text for it in engine.facts("dana")] == ["The user's deductible is $750."]
    click(page, "Recall", "link")
    page.get_by_label("What would be recalled").fill("What is my deductible?")
    click(page, "Show")
    expect(page.locator(".hits").first).to_contain_text("$750")
    click(page, "Facts", "link")
    click(page, "Remove…")
    click(page, "Remove fact")
    expect(page.get_by_text("No facts are known")).to_be_visible()


@pytest.mark.parametrize("choice", ["Approve", "Refuse"])
def test_a_waiting_call_is_decided(page, engine, scripted_llm, payments, choice):
    scripted_llm.say(call("pay", claim_id="CLM-1", amount=2**60 + 1), "That is settled.")
    engine.session("dana", "june").chat("Pay it")
    sign_in(page)
    expect(page.get_by_text("Needs approval")).to_be_visible()
    expect(page.locator("dd")).to_have_text(["CLM-1", str(2**60 + 1)])
    page.get_by_label("Reason for refusing").fill("No invoice")
    click(page, choice)
    expect(page.get_by_text("That is settled.")).to_be_visible()
    assert payments == (["CLM-1"] if choice == "Approve" else [])
    assert ("No invoice" in scripted_llm.prompts[-1]) == (choice == "Refuse")
    assert [(it.action, it.actor) for it in engine.audit("dana")] == [(choice.lower(), "staff")]


def test_a_masked_call_is_approved_with_its_real_value(page, engine, scripted_llm, payments):
    card = "4242 4242 4242 4242"
    scripted_llm.say(call("pay", claim_id="CLM-1", card=card), "That is settled.")
    engine.session("dana", "june").chat("Pay it")
    sign_in(page)
    click(page, "Approve")
    expect(page.get_by_role("alert")).to_contain_text("masked")
    page.get_by_label("card").fill(card)
    click(page, "Approve")
    expect(page.get_by_text("That is settled.")).to_be_visible()
    assert payments == [card]


def test_export_forget_and_erase_each_follow_a_preview(page, engine):
    sign_in(page)
    click(page, "Privacy", "link")
    dialog = page.get_by_role("dialog")
    click(page, "Export…")
    expect(dialog).to_contain_text("2 sessions, 6 messages and 1 fact")
    with page.expect_download() as download:
        click(page, "Download")
    assert json.loads(download.value.path().read_text())["user_id"] == "dana"
    expect(page.get_by_role("table")).to_contain_text("staff")

    page.get_by_label("Subject").fill("deductible")
    click(page, "Preview")
    expect(dialog).to_contain_text("My deductible is $500.")
    engine.add([user("A deductible that the preview did not show")], "dana", "july")
    click(page, "Forget")
    expect(page.get_by_role("status")).to_contain_text("Forgot")
    assert engine.facts("dana") == [] and engine.session("dana", "march").messages() == []

    engine.add([user("Hello")], "dana", "newest")
    click(page, "Sessions", "link")
    click(page, "Erase session…")
    expect(dialog).to_contain_text("Its 1 message")
    click(page, "Erase session")
    expect(page.get_by_role("status")).to_contain_text("The session was erased")
    assert engine.session("dana", "newest").messages() == []

    click(page, "Privacy", "link")
    click(page, "Erase customer…")
    expect(dialog).to_be_visible()
    page.keyboard.press("Enter")  # The safe choice has the focus.
    expect(dialog).to_have_count(0)
    assert len(engine.session("dana", "july").messages()) == 1
    click(page, "Erase customer…")
    click(page, "Erase everything")
    expect(page.get_by_text("1 customer")).to_be_visible()
    assert engine.users() == ["sam"]


def test_stored_text_stays_text_and_fits_a_narrow_screen(page, engine, url):
    markup = "<img src=x onerror=alert(1)><b>bold</b>/../?#&user=sam" + "W" * 120
    said = [user(markup, name=markup), calls("c", arguments=markup), result("c", markup)]
    engine.add(said, markup, markup)
    engine.add_fact(markup, markup, actor=markup)
    page.set_viewport_size({"width": 360, "height": 700})
    sign_in(page, customer=markup)
    for tab in TABS:
        click(page, tab, "link")
        if tab == "Recall":
            page.get_by_label("What would be recalled").fill("bold")
            click(page, "Show")
        expect(page.locator(".tabs + div")).to_contain_text(markup)
        assert page.locator("img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, tab
    click(page, "← All customers", "link")
    expect(page.get_by_label("Find a customer")).to_be_visible()


def test_long_lists_come_in_pages(page, engine):
    for number in range(60):
        engine.add([user("Hi")], f"user-{number:02}")
        engine.add([user("Hi")], "dana", f"call-{number:02}")
    engine.add(turns(30), "dana", "long")
    sign_in(page)
    for label, items, before, after in (
        ("More customers", "#finder li", 50, 62),
        ("Older sessions", ".sessions nav li", 30, 60),
        ("Earlier messages", ".message", 40, 60),
    ):
        expect(page.locator(items)).to_have_count(before)
        click(page, label)
        expect(page.locator(items)).to_have_count(after)


def test_a_limited_token_is_offered_only_what_it_may_do(page):
    sign_in(page, "dana-reading", None)
    expect(page.get_by_text("You would get $1,900.")).to_be_visible()
    click(page, "Privacy", "link")
    expect(page.get_by_role("button")).to_have_text(["Sign out", "Export…"])
    expect(page.get_by_label("Find a customer")).to_be_hidden()
