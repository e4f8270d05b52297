"""The web UI in a real browser."""

import re
import shutil
import time

import pytest
import slmzoo
from chat_helpers import ANSWERS
from playwright.sync_api import expect, sync_playwright
from serving_helpers import is_busy, run_server, write_served_models
from slmzoo.inference.request_state import OutputToken
from slmzoo.records.run_record import read_record
from slmzoo.serving.highlighting import MAX_BITS, STYLE, SURPRISE, TranscriptEntry, render_transcript

pytestmark = pytest.mark.slow
QUESTION = "Balk dun sest!"
PHONE = {"viewport": {"width": 390, "height": 700}, "has_touch": True}


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not path:
        pytest.skip("Chromium is not on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="module")
def server(browser, get_trained_directory, chat_model_directory, classifier_directory, session_directory):
    models = write_served_models(session_directory, get_trained_directory("mor-token"), chat_model_directory)
    with run_server(*models, classifier_directory) as process:
        yield process


@pytest.fixture
def open_page(browser):
    """A function that opens a server's page. The test fails if the page requests another site."""
    contexts = []
    external_urls = []

    def open_url(url, **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.route(lambda target: not target.startswith(url), reject_request)
        page.goto(url)
        expect(page.get_by_label("Prompt or message")).to_be_visible()
        return page

    def reject_request(route):
        external_urls.append(route.request.url)
        route.abort()

    yield open_url
    for context in contexts:
        context.close()
    assert not external_urls


@pytest.fixture
def page(open_page, server):
    page = open_page(server.url)
    set_greedy_sampling(page, 12)
    return page


def set_greedy_sampling(page, token_count):
    if not page.get_by_label("number input for Temperature").is_visible():
        page.get_by_text("Sampling", exact=True).click()
    page.get_by_label("number input for Temperature").fill("0")
    page.get_by_label("number input for New tokens").fill(str(token_count))


def select_model(page, label, option):
    page.get_by_label(label, exact=True).click()
    page.get_by_role("option", name=option).click()


def send_text(page, text):
    expect(page.locator("#send")).not_to_have_text("Generating\u2026")
    page.get_by_label("Prompt or message").fill(text)
    page.locator("#send").click()


def start_endless_generation(page):
    select_model(page, "Model", "endless")
    set_greedy_sampling(page, 100_000)
    send_text(page, "The")
    expect(page.locator("#left .reply")).not_to_be_empty()


def test_first_screen_on_phone_starts_with_prompt(open_page, server, get_trained_directory):
    page = open_page(server.url, **PHONE)
    expect(page.get_by_role("heading", level=1)).to_be_in_viewport()
    box = page.get_by_label("Prompt or message")
    expect(box).to_have_value(read_record(get_trained_directory("mor-token")).example.prompt)
    expect(page.locator("#send")).to_be_in_viewport()
    assert box.bounding_box()["y"] < page.get_by_label("Model", exact=True).bounding_box()["y"]
    expect(page.get_by_text("the less the model expected")).to_be_visible()
    expect(page.get_by_label("Beside it")).to_have_value("chat (can chat)")


def test_continuation_equals_generate_and_prompt_stays_text(page, get_trained_directory):
    prompt = "नमस्ते <img src=x onerror='window.ran=1'> ${window.ran=1} {{value}}"
    page.get_by_label("Prompt or message").fill(prompt)
    page.get_by_label("Prompt or message").press("Enter")
    expected = slmzoo.generate(get_trained_directory("mor-token"), prompt, temperature=0, max_new_tokens=12)
    expect(page.locator("#left .transcript")).to_have_text(expected)
    expect(page.locator("#right .said")).to_have_text(prompt)
    assert page.evaluate("window.ran") is None and not page.locator(".transcript img").count()
    expect(page.locator("#left .legend")).to_contain_text("bits a token")
    page.get_by_label("Depth").check()
    expect(page.locator("#left .legend")).to_contain_text("Passes")
    expect(page.locator("#left .token").first).to_have_attribute("title", re.compile("depth [1-5]"))

    select_model(page, "Model", "endless")
    expect(page.locator("#left .transcript")).to_have_text("")
    expect(page.locator("#right .said")).to_have_text(prompt)


def test_merged_tokens_join_prompt_and_show_mean_surprise_on_tap(browser):
    tokens = [OutputToken(1, "ी", logprob=-7.0), OutputToken(2, "ं", logprob=-6.86), OutputToken(3, " में", logprob=-1.0)]
    with browser.new_context(**PHONE) as context:
        page = context.new_page()
        page.set_content(f"<style>{STYLE}</style>{render_transcript([TranscriptEntry('भारत', tokens)], SURPRISE)}")
        expect(page.locator(".said")).to_have_text("भार")
        merged = page.locator(".token").first
        expect(merged).to_have_text("तीं")
        merged.tap()
        shown = merged.evaluate("element => getComputedStyle(element, '::after').content")
        assert "10.0 bits" in shown and MAX_BITS > 10


def test_chat_survives_model_change_and_reports_context(page):
    page.get_by_label("Chat", exact=True).check()
    send_text(page, " ")
    for count in (1, 2):
        send_text(page, QUESTION)
        expect(page.locator("#right .reply")).to_have_count(count)
        expect(page.locator("#right .reply").first).to_have_text(ANSWERS[1])
        expect(page.get_by_label("Prompt or message")).to_have_value("")
    expect(page.locator("#left .notice")).to_contain_text("no chat template")
    select_model(page, "Beside it", "endless")
    expect(page.locator("#right .transcript")).to_have_text("")
    select_model(page, "Beside it", "chat")
    expect(page.locator("#right .said")).to_have_text([QUESTION] * 2)

    for count in range(3, 30):
        send_text(page, QUESTION)
        expect(page.locator("#right .reply")).to_have_count(count)
        if page.locator("#right .notice").count():
            break
    expect(page.locator("#right .notice").first).to_contain_text("exceeds this model's context")
    page.get_by_role("button", name="Clear").click()
    expect(page.locator("#right .transcript")).to_have_text("")


def test_text_that_reaches_context_gets_notice(page):
    set_greedy_sampling(page, 5000)
    send_text(page, "The")
    expect(page.locator("#left .notice")).to_contain_text("reached this model's context")


def test_long_stream_follows_color_choice_and_keeps_stop_in_view(page, server):
    start_endless_generation(page)
    expect(page.locator("#send")).to_have_text("Generating\u2026")
    stop = page.get_by_role("button", name="Stop")
    get_position = "element => element.getBoundingClientRect().top + window.scrollY"
    position = stop.evaluate(get_position)
    expect(page.locator("#left .token").nth(300)).to_be_attached()
    assert stop.evaluate(get_position) == position
    assert page.locator("#left").bounding_box()["height"] < page.viewport_size["height"]

    page.get_by_label("Depth").check()
    expect(page.locator("#left .legend")).to_contain_text("does not choose its depth")
    length = len(page.locator("#left .reply").text_content())
    page.wait_for_function("length => document.querySelector('#left .reply').textContent.length > length", arg=length)
    assert "bits" not in page.locator("#left .legend").text_content()
    assert any(is_busy(server) for _ in range(20))
    stop.click()
    expect(page.locator("#send")).to_have_text("Generate")
    assert not all(is_busy(server) for _ in range(20))


def test_suggestions_follow_typing_and_are_accepted(page, get_trained_directory):
    page.get_by_label("Suggest words").check()
    box = page.get_by_label("Prompt or message")
    box.fill("The ")
    box.press_sequentially("cl")
    expected = slmzoo.suggest(get_trained_directory("mor-token"), "The cl")
    buttons = page.locator("#suggestions button")
    expect(buttons).to_have_text(expected)
    buttons.first.click()
    expect(box).to_have_value(f"The {expected[0]} ")


def test_classifier_shows_labels_as_text(page, classifier_directory):
    page.get_by_label("Classify").check()
    expect(page.get_by_label("Model", exact=True)).to_have_value("topics (classifier)")
    send_text(page, "a crow and an owl")
    scores = slmzoo.classify(classifier_directory, "a crow and an owl").scores
    expect(page.locator("#left .label")).to_have_text([f"{label} {score:.0%}" for label, score in scores.items()])


def test_page_reconnects_and_server_exits_quietly(open_page, get_trained_directory):
    """`run_server` fails on a traceback, and stops each server while the page is open."""
    model = get_trained_directory("mor-token")
    with run_server(model) as server:
        page = open_page(server.url)
        set_greedy_sampling(page, 5)
        send_text(page, "First")
        expect(page.locator("#left .said")).to_have_text("First")
        page.context.set_offline(True)
        time.sleep(3)
        page.context.set_offline(False)
        send_text(page, "Second")
        expect(page.locator("#left .said")).to_have_text("Second")
    with run_server(model, port=server.url.rpartition(":")[2]):
        send_text(page, "Third")
        expect(page.locator("#left .said")).to_have_text("Third")
