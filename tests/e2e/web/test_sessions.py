"""The list of sessions, a session, and its files."""

import re
import shlex

from playwright.sync_api import expect

from tests.e2e.web.acts import MARKUP, assert_fits_a_phone, confirm, download, expect_state, follow, press, send, turn
from tests.harness import eventually, script
from tests.harness.pages import address_of
from tests.harness.sessions import MAY_RUN_COMMANDS, Session, unique


def test_a_session_is_started_followed_steered_and_stopped(page, pooled, caller, repos):
    session = Session(caller, "claude")
    page.goto("/")
    follow(page, "New session")
    page.get_by_role("textbox", name="Prompt").fill(
        script({"text": "Looking.", "shell": "cat notes"}, {"hold": "a", "shell": "true"})
    )
    page.get_by_label("Permission mode").select_option("bypassPermissions")
    page.get_by_label("Repository").fill(repos.create("r", {"notes": "one\ntwo\n"}))
    page.get_by_label("Session id").fill(session.id)
    page.get_by_label("Account").fill("research")
    page.get_by_text("More options").click()
    page.get_by_label("Check").fill("echo broken; exit 3")
    assert_fits_a_phone(page)
    press(page, "Start")

    first = turn(page, 1)
    expect(first.locator(".words")).to_contain_text("Looking.")
    expect(first.locator(".call summary")).to_have_text("Bash cat notes")
    first.locator(".output summary").click()
    expect_state(first, "Running")
    assert page.url.endswith(address_of(session))

    send(page, "ASIDE be brief", "Steer")
    expect(first.locator(".steering")).to_contain_text("ASIDE be brief")
    send(page, "never mind", "Queue")
    confirm(page, page.locator(".waiting", has_text="never mind"), "Remove")
    expect(page.locator(".waiting", has_text="never mind")).to_have_count(0)
    page.get_by_role("textbox", name="Prompt").fill("half typed")
    pooled.model.release("a")
    expect_state(first, "Done")
    assert "ASIDE be brief" in pooled.model.requests[-1].text
    expect(first.locator("footer")).to_contain_text("The check failed with status 3 broken")
    expect(first.locator("footer")).to_contain_text("on a")
    expect(first.locator("footer")).to_contain_text("$0.00")
    expect(first.locator("time").last).to_have_text(re.compile(r"^\d\d:\d\d:\d\d$"))
    expect_state(turn(page, 2), "Stopped")
    # Updates have left alone what the user had opened, and was typing.
    expect(first.locator(".output pre").first).to_be_visible()
    expect(page.get_by_role("textbox", name="Prompt")).to_have_value("half typed")
    expect(page.get_by_role("textbox", name="Prompt")).to_be_focused()

    page.get_by_role("textbox", name="Prompt").fill(script({"hold": "b"}))
    page.keyboard.press("Control+Enter")
    eventually(lambda: pooled.model.held("b"))
    confirm(page, page, "Stop")
    expect_state(turn(page, 3), "Stopped")
    send(page, script({"error": 400}))
    expect(turn(page, 4).locator(".notice.fault")).to_contain_text("Failed: request_refused")
    expect(turn(page, 4).locator(".notice.warning").last).to_contain_text("Warning: input_withdrawn")
    assert session.record["account"] == "research"
    assert_fits_a_phone(page)


def test_markup_stays_text_while_files_are_read_and_a_session_is_forked_rewound_and_deleted(page, caller):
    session, name = Session(caller, "claude", f"{MARKUP}/../?#{unique()}", **MAY_RUN_COMMANDS), "<b onclick=x>&.html"
    path = shlex.quote(f"d/{name}")
    session.run(MARKUP + script({"shell": f"mkdir d; echo {shlex.quote(MARKUP)} | tee {path}"}, {"text": MARKUP}))
    session.run(script({"shell": f"echo second >> {path}; printf '\\0\\1' > raw"}, {"text": "again"}))

    page.goto("/")
    page.keyboard.press("/")
    page.keyboard.type(session.id[-12:].upper())
    page.keyboard.press("Enter")
    expect(page.locator("#sessions tbody tr")).to_have_count(1)
    assert_fits_a_phone(page)
    follow(page, session.id)
    expect(page).to_have_title(re.compile(re.escape(session.id)))
    for part in (".prompt", ".words", ".output summary"):
        expect(turn(page, 1).locator(part)).to_contain_text(MARKUP)
    assert page.locator("main img, main script").count() == 0

    follow(turn(page, 2), "Changes")
    expect(page.locator(".diff .added")).to_have_text(["second"])
    expect(page.locator(".sheet").last).to_contain_text("It is binary")
    follow(page, "Show the whole session's")
    expect(page.locator(".diff .added")).to_have_text([MARKUP, "second"])
    expect(page.locator(".sheet h2")).to_have_text([f"d/{name}", "raw"])
    assert download(page, "Download the patch")[1].decode() == session.call("workspace::diff")["patch"]
    assert_fits_a_phone(page)
    follow(page, "Files")
    follow(page, "d/")
    follow(page, name)
    expect(page.locator(".code tr")).to_have_text([MARKUP, "second"])
    assert download(page, "Download")[1].decode() == f"{MARKUP}\nsecond\n"
    assert page.locator("main img, main script, main b").count() == 0
    assert_fits_a_phone(page)

    follow(page, "Turns")
    press(turn(page, 1), "Fork")
    page.watch.expect(409)
    page.get_by_label("The fork's id").fill(session.id)
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("belongs to another session")
    page.get_by_label("The fork's id").fill((fork := Session(caller)).id)
    page.keyboard.press("Enter")
    expect(page.locator("h1 .id")).to_have_text(fork.id)
    expect(page.locator(".masthead")).to_contain_text(f"forked from {session.id}")
    expect(page.locator(".turn .result")).to_have_text([MARKUP])
    assert fork.call("workspace::read", path=f"d/{name}")["text"] == f"{MARKUP}\n"

    follow(page.locator(".masthead"), session.id)
    confirm(page, turn(page, 1), "Rewind")
    expect(turn(page, 2)).to_contain_text("undone by a rewind")
    assert session.call("workspace::read", path=f"d/{name}")["text"] == f"{MARKUP}\n"

    press(page, "Delete")
    page.keyboard.press("Enter")  # The focus is on Cancel.
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert session.record
    confirm(page, page, "Delete")
    expect(page.get_by_role("heading", level=1)).to_contain_text("Sessions")
    assert session.record is None
    follow(page, fork.id)
    expect(page.locator(".masthead")).to_contain_text("forked from a session that is gone")

    page.watch.expect(404)
    fork.call("sessions::delete")
    expect(page.locator("main")).to_contain_text("it may have been deleted")


def test_a_live_view_catches_up_with_no_gap_or_repeat_and_a_prompt_sent_twice_runs_once(page, pooled, claude):
    says = [{"text": f"step {number}", "shell": "true"} for number in range(4)]
    claude.start(script(says[0], says[1] | {"hold": "offline"}, *says[2:], {"text": "step 4"}))
    page.goto(address_of(claude))
    expect(page.locator(".words p")).to_have_text(["step 0"])

    page.watch.expect("ERR_INTERNET_DISCONNECTED", "ERR_FAILED")
    page.context.set_offline(True)
    expect(page.get_by_role("status")).to_contain_text("The connection is lost")
    pooled.model.release("offline")
    claude.run(script({"text": "step 5"}), on_busy="enqueue")
    page.context.set_offline(False)
    expect(page.locator(".words p")).to_have_text([f"step {number}" for number in range(6)])
    expect(page.get_by_role("status")).to_be_empty()

    page.route("**/prompt", lambda route: (route.fetch(), route.abort()), times=1)  # Only the answer is lost.
    page.get_by_role("textbox", name="Prompt").fill(prompt := script({"text": "step 6"}))
    press(page, "Send")
    expect(page.locator("#composer").get_by_role("alert")).to_contain_text("It is safe to try again")
    expect_state(turn(page, 3), "Done")
    send(page, prompt)
    assert len(claude.call("turns::list")["turns"]) == 3
    expect(page.locator(".words p")).to_have_text([f"step {number}" for number in range(7)])


def test_earlier_turns_are_added_in_their_place_and_the_list_filters_and_updates(page, caller, unserved):
    session = Session(caller, "codex", pool=unserved, account=unique())
    for number in range(1, 13):
        session.call("stop", turn_id=session.start(f"prompt {number}"))
    page.goto(address_of(session))
    expect(page.locator(".turn")).to_have_count(10)
    follow(page, "Show earlier turns (2)")
    expect(page.locator(".turn .prompt .prose")).to_have_text([f"prompt {number}" for number in range(1, 13)])
    page.get_by_role("textbox", name="Prompt").fill("prompt 13")
    follow(page, "Turn 2")
    expect(page.locator(".turn .prompt .prose")).to_have_text(["prompt 1", "prompt 2"])
    assert page.locator("main").get_attribute("data-every") is None  # No update takes it to the latest turns.
    follow(page, "Go to the latest turn")
    expect(page.get_by_role("textbox", name="Prompt")).to_have_value("prompt 13")
    press(page, "Send")
    expect(page.locator("#held-up")).to_contain_text("The pool has no handler")
    expect(page.locator(".turn")).to_have_count(11)

    follow(page, "Sessions")
    page.get_by_label("Account").fill(session.fields["account"])
    page.get_by_label("Agent").select_option("Codex")
    page.get_by_label("State").select_option("Queued")
    press(page, "Search")
    expect(page.locator("#sessions tbody tr")).to_contain_text([f"{session.id} prompt 13 Queued Codex"])
    session.call("stop")
    expect(page.locator("main")).to_contain_text("No session matches")
