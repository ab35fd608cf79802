"""What a person does on the page."""

from playwright.sync_api import expect

PHONE = {"width": 360, "height": 740}
MARKUP = "<img src=x onerror=alert(1)></textarea><script>alert(2)</script>\"'&amp;"


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def follow(within, name):
    within.get_by_role("link", name=name, exact=True).click()


def confirm(page, within, name):
    press(within, name)
    press(page.get_by_role("dialog"), name)


def send(page, prompt, button="Send"):
    page.get_by_role("textbox", name="Prompt").fill(prompt)
    press(page, button)
    expect(page.get_by_role("textbox", name="Prompt")).to_have_value("")


def turn(page, number):
    return page.get_by_role("article", name=f"Turn {number}", exact=True)


def expect_state(within, state):
    expect(within.locator(".badge").first).to_have_text(state)


def download(page, name):
    with page.expect_download() as started:
        follow(page, name)
    return started.value.suggested_filename, started.value.path().read_bytes()


def assert_fits_a_phone(page):
    before = page.viewport_size
    page.set_viewport_size(PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    page.set_viewport_size(before)
