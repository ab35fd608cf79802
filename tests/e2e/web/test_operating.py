"""Signing in, the inbox, the fleet and spend."""

import csv

from playwright.sync_api import expect

from tests.e2e.web.acts import MARKUP, assert_fits_a_phone, confirm, download, expect_state, follow, press, turn
from tests.harness import eventually, script
from tests.harness.pages import address_of
from tests.harness.sessions import CLAUDE_REQUEST_USD, Session, unique


def test_the_token_signs_in_and_the_keyboard_and_both_colour_schemes_work(page, pooled):
    page.context.clear_cookies()
    page.watch.expect(401)
    page.goto("/fleet")
    page.get_by_label("Token").fill("not the tökén")
    press(page, "Sign in")
    expect(page.get_by_role("alert")).to_have_text("That is not this page's token.")
    page.get_by_label("Token").fill(f" {pooled.web.token} ")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("Fleet")
    assert page.evaluate("document.cookie") == ""

    for name in ("Skip to the content", "Turnpike", "Sessions", "Inbox"):
        page.keyboard.press("Tab")
        expect(page.locator(":focus")).to_contain_text(name)
    backgrounds = set()
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2

    page.context.clear_cookies()
    expect(page.get_by_role("status")).to_contain_text("You are signed out")


def test_approvals_questions_and_plans_are_answered(page, pooled, caller):
    allowed, denied = f"touch '<i>{unique()}' # \u202e\nls", f"touch {unique()}"
    options = [{"label": label, "description": MARKUP} for label in ("Redis", "SQS", "Kafka")]
    question = {"question": "Which\nqueues?", "header": "Queues", "options": options, "multiSelect": True}
    steps = [{"shell": allowed}, {"shell": denied}]
    steps += [{"tool": "AskUserQuestion", "input": {"questions": [question]}}]
    steps += [{"tool": "EnterPlanMode"}, {"tool": "ExitPlanMode"}, {"text": "finished"}]
    page.goto("/inbox")
    expect(page.locator("main")).to_contain_text("Nothing waits for you")
    session = Session(caller, "claude")
    turn_id = session.start(script(*steps), permission_mode="default", on_input="wait")

    card = page.locator(".input:not(.gone)")
    expect(card).to_contain_text("Bash needs approval")
    assert card.locator("pre").first.text_content() == allowed.replace("\u202e", "\\u202e")
    expect(page).to_have_title("(1) Inbox · Turnpike")
    assert_fits_a_phone(page)
    card.get_by_label("Reason").press("Enter")  # This must not press Allow.
    press(card, "Allow")
    expect(card).to_contain_text(denied)
    expect(page.locator(".input.gone")).to_contain_text("This waits no longer")
    card.get_by_label("Reason").fill("not on Fridays")
    press(card, "Deny")

    expect(card.locator("legend")).to_have_text("Which queues?")
    expect(card.locator(".choice").first).to_contain_text(MARKUP)
    page.watch.expect(409)
    press(card, "Answer")
    expect(card.get_by_role("alert")).to_contain_text("Each question needs an answer")
    card.get_by_label("Redis").check()
    card.get_by_label("Kafka").check()
    card.get_by_label("Your own answer").fill("and cron")
    press(card, "Answer")

    expect(card).to_contain_text("A plan to approve")
    follow(card, session.id)
    expect_state(turn(page, 1), "Needs input")
    press(card, "Allow")
    assert session.outcome(turn_id)["result"] == "finished"
    answers = ["allowed", "denied: not on Fridays", "answered: Redis, Kafka, and cron", "allowed"]
    expect(page.locator(".answered p")).to_have_text(answers)
    assert "not on Fridays" in pooled.model.requests[-1].text
    assert [entry["path"][:3] for entry in session.call("workspace::list")["entries"]] == ["<i>"]


def test_a_pool_is_paused_and_resumed_and_a_handler_drained(page, pooled, caller, add_handlers):
    pool, handler = add_handlers(agents="claude,codex", codex_executable="/nowhere/codex")
    page.goto("/fleet")
    pools, row = page.locator(f"#pool-{pool}"), page.locator("#handlers tr", has_text=handler.name)
    expect(row).to_contain_text("/nowhere/codex")
    press(pools, "Pause")
    expect_state(pools, "Paused")
    session = Session(caller, "claude", pool=pool)
    turn_id = session.start(script({"hold": "fleet", "text": "done"}))
    expect(page.locator("#findings")).to_contain_text(f"{pool} is paused, with 1 turn queued")
    press(pools, "Resume")
    expect(page.locator("#running tr", has_text=session.id)).to_contain_text(handler.name)
    assert_fits_a_phone(page)
    pooled.model.release("fleet")
    session.settled(turn_id)

    confirm(page, row, "Drain")
    assert handler.wait() == 0
    expect(row).to_have_count(0)


def test_spend_is_charted_against_its_budget_and_exported_as_text(page, caller, live):
    account = f"=cmd|'<i>'!{unique()}"
    live(accounts={account: {"budget_usd": 2 * CLAUDE_REQUEST_USD, "per": "day"}})
    eventually(lambda: any(found["name"] == account for found in caller.call("turnpike::fleet")["accounts"]))
    session = Session(caller, "claude", account=account)
    session.run()
    page.goto(address_of(session))
    follow(page, account)
    page.get_by_label("Period").select_option("Last 7 days")
    press(page, "Show")
    expect(page.locator("#chart [data-day]")).to_have_count(7)
    expect(page.locator(".total")).to_have_text("$0.0006")
    expect(page.locator(".budgets li")).to_contain_text([account])
    bar, limit = page.locator("#chart rect").bounding_box(), page.locator("#chart line.limit").bounding_box()
    assert abs((bar["y"] + bar["height"] - limit["y"]) / bar["height"] - 2) < 0.05
    assert_fits_a_phone(page)

    name, data = download(page, "Export CSV")
    [row] = csv.DictReader(data.decode("utf-8-sig").splitlines())
    assert name.endswith(".csv")
    assert (row["account"], row["agent"], float(row["cost_usd"])) == (f"'{account}", "claude", CLAUDE_REQUEST_USD)
