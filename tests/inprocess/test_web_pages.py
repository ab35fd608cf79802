"""What the web page's views hold and its forms do, where no browser is needed to tell."""

import json
import re
import uuid

import pytest

from tests.harness import eventually, script
from tests.harness.pages import Pages, address_of
from tests.harness.sessions import Session, unique
from turnpike_core.store.keys import session_key
from turnpike_web import app
from turnpike_web.site import Fields


@pytest.fixture(scope="module")
def web(running_pooled):
    pages = Pages(running_pooled.add_web())
    eventually(lambda: "Start" in pages.get("/new").all(r">(Start)</button>"))
    return pages


def listed(answer):
    return answer.all(r'<td class="lead">\s*<a href="/sessions/[^"]*">(.*?)</a>')


def words(answer):
    return answer.all(r'class="step words">\s*<p class="prose">(.*?)</p>')


def says(*numbers):
    *steps, last = ({"text": f"w{number}", "shell": "true"} for number in numbers)
    return [*steps, {"text": last["text"]}]


def test_the_list_pages_by_last_use_across_agents_and_is_searched_in_any_case(web, caller, monkeypatch):
    monkeypatch.setattr("turnpike_web.pages.sessions._ROWS", 2)
    monkeypatch.setattr("turnpike_core.store.catalog._AT_ONCE", 3)
    account = unique()
    made = [Session(caller, agent, account=account) for agent in ("claude", "codex", "claude", "codex", "claude")]
    for session in made:
        session.run("plain")
    made[1].run("Die  ÜBERSETZUNG\n(50%)")

    pages = [web.get("/", account=account)]
    while pages[-1].all(">Older<"):
        pages.append(web.get(pages[-1].link("Older")))
    assert [name for page in pages for name in listed(page)] == [made[at].id for at in (1, 4, 3, 2, 0)]
    assert listed(web.get("/", q="die übersetzung (50%")) == [made[1].id]
    assert listed(web.get("/", account=account, agent="codex", state="done")) == [made[1].id, made[3].id]
    assert "No session matches" in web.get("/", account=account, pool="batch").text

    made[4].run()  # It ended the first page, and moves to the top.
    assert listed(web.get(pages[0].link("Older"))) == [made[3].id, made[2].id]
    monkeypatch.setattr("turnpike_web.pages.sessions._SEARCH_SECONDS", 0)
    assert listed(web.get(web.get("/", q=made[0].id).link("Keep looking"))) == [made[0].id]


def test_sessions_that_the_first_release_added_or_removed_are_indexed(fleet):
    fleet.add_services()
    kept, removed = Session(caller := fleet.caller()), Session(caller)
    kept.run()
    fleet.redis.delete(fleet.key("recent"))
    fleet.redis.zadd(fleet.key("recent"), {session_key("claude", removed.id): 1})
    pages = Pages(fleet.add_web())
    eventually(lambda: fleet.redis.zrange(fleet.key("recent"), 0, -1) == [session_key("claude", kept.id).encode()])
    assert listed(pages.get("/")) == [kept.id]


def test_a_long_turn_is_read_backwards_and_caught_up_with_in_pieces(web, pooled, claude, monkeypatch):
    monkeypatch.setattr("turnpike_web.timeline._EVENTS_OF_THE_LAST", 5)
    monkeypatch.setattr("turnpike_web.timeline._NEW_EVENTS", 4)
    monkeypatch.setattr("turnpike_web.timeline.TURNS", 2)
    steps = says(*range(8))
    first = claude.start(script(*steps[:4], steps[4] | {"hold": "half"}, *steps[5:]))
    eventually(lambda: claude.frame_types().count("function_execution_end") == 4)
    page = opened = web.get(address_of(claude))
    seen = words(page)
    assert 0 < len(seen) < 4
    while page.all("Show earlier steps"):
        seen = words(page := web.get(page.link("Show earlier steps"))) + seen
    assert seen == ["w0", "w1", "w2", "w3"]

    for _ in range(3):
        claude.call("stop", turn_id=claude.start("dropped", on_busy="enqueue"))
    last = [claude.start(script(*says(number)), on_busy="enqueue") for number in (8, 9, 10)][-1]
    for address in (address_of(claude), *opened.all('data-next="(.*?)"')):
        waiting = web.get(address).all(r'Waiting</p>\s*<p class="prose">(.*?)</p>')
        assert waiting == [script(*says(number)) for number in (8, 9, 10)]
    pooled.model.release("half")
    claude.settled(last)
    page = opened
    while page is opened or page.all('data-every="0"'):
        seen += words(page := web.get(*page.all('data-next="(.*?)"')))
        assert page.all('id="turns" class="turns" data-adds')
    assert seen == [f"w{number}" for number in range(11)]
    [onward] = page.all('data-next="(.*?)"')
    assert words(web.get(onward)) == []

    claude.call("sessions::rewind", after_turn_id=first)
    redrawn = web.get(onward)
    assert (words(redrawn), redrawn.all("data-adds")) == (["w9", "w10"], [])


def test_a_turn_whose_events_have_expired_shows_its_result_and_not_a_later_turns_events(web, pooled, claude):
    claude.run(script(*says(1)))
    key = session_key("claude", claude.id)
    eventually(lambda: pooled.redis.zscore(pooled.key("undelivered"), key) is None)
    pooled.redis.unlink(pooled.key("feed", key), pooled.key("feed", key, "agent"), pooled.key("feed", key, "raw"))
    opened = web.get(address_of(claude))
    for page in (opened, web.get(*opened.all('data-next="(.*?)"'))):
        assert page.all('class="prose result">(.*?)</p>') == ["w1"]
    claude.run(script(*says(2)))
    page = web.get(address_of(claude))
    assert (page.all('class="prose result">(.*?)</p>'), words(page)) == (["w1"], ["w2"])


def test_the_last_mode_is_offered_and_steering_and_stopping_do_no_more_than_they_say(web, claude, unserved):
    here, first = address_of(claude), claude.start(permission_mode="plan", pool=unserved)
    for other in ({"permission": "default"}, {"permission": "plan", "model": "another"}):
        assert web.prompt(f"{here}/prompt", on_busy="steer", status=409, **other)["code"] == "cannot_steer"
    web.prompt(f"{here}/prompt", on_busy="steer", permission="plan")
    claude.start(on_busy="steer")
    page = web.get(here)
    assert page.all('<option value="(\\w+)" selected>') == ["plan"]
    assert (page.text.count("Steering, not yet read"), page.all("/remove")) == (2, [])

    [stop] = page.all('data-action="([^"]*/stop[^"]*)"')
    claude.call("stop", turn_id=first)
    web.post(stop)
    second = claude.start(permission_mode="default")
    assert "nothing was stopped" in web.post(stop, status=409)["message"]
    assert claude.result(second)["state"] == "queued"
    claude.call("stop")
    assert web.get(address_of(claude.fork())).all('<option value="(\\w+)" selected>') == ["default"]


def test_a_steering_message_that_a_hand_over_repeats_is_shown_once(web, pooled, claude, unserved):
    turn_id, key = claude.start(pool=unserved), session_key("claude", claude.id)
    frame = json.dumps({"type": "steering_sent", "message_id": "m", "text": "be brief"})
    for seq in range(2):
        pooled.redis.xadd(pooled.key("feed", key, "agent"), {"e": frame, "turn": turn_id, "at": 1}, id=f"{seq}-1")
    assert web.get(address_of(claude)).text.count("Steered be brief") == 1
    claude.call("stop")


def test_long_texts_are_cut_and_can_be_read_whole_as_plain_text(web, claude):
    prompt = "\u202e<p>" * 2000 + script({"shell": r"printf '\033[31m'; seq 9000"}, {"text": "done"})
    claude.run(prompt)
    page = web.get(address_of(claude))
    assert len(page.body) < 60_000
    assert "\u202e" not in page.html
    whole = [web.get(address) for address in page.all('class="whole" href="(.*?)"')]
    assert [answer.html for answer in whole] == [f"{prompt}\n\ndone", "\n".join(map(str, range(1, 9001)))]
    assert {answer.headers.get_content_type() for answer in whole} == {"text/plain"}


def test_odd_files_are_listed_read_and_compared(web, claude, monkeypatch, tmp_path):
    monkeypatch.setattr("turnpike_web.pages.files._ENTRIES", 4)
    commands = r"""mkdir z; echo in > z/inner; printf 'x\r\n-- y' > "$(printf 'caf\351\n"1"')"; ln -s /etc/passwd out"""
    claude.run(script({"shell": f"{commands}; touch a b; seq 99999 > z/long"}, {"text": "done"}))
    files = f"{address_of(claude)}/files"
    odd = web.get(web.get(files).link(r"caf\xe9"))
    assert odd.all(r"</td><td>(.*?)</td>") == ["x", "-- y"]
    download = web.get(odd.link("Download"))
    assert (download.body, download.headers.get_content_disposition()) == (b"x\r\n-- y", "attachment")
    assert "leaves the workspace" in web.get(files, path="out").text
    assert web.get(f"{address_of(claude)}/file", 409, path="out")
    assert web.get(web.get(files).link("More")).link("z/")
    long = web.get(files, path="z/long")
    assert long.link("inner")
    assert "This is the start of the file" in long.text
    changes = web.get(f"{address_of(claude)}/changes")
    assert changes.all(r'class="added">.*?<td>(.*?)</td>') == [r"x\r", "-- y", "/etc/passwd"]
    assert "2 more files in the patch" in changes.text

    (in_place := Session(claude.caller, cwd=str(tmp_path))).run()
    for view in ("files", "changes"):
        assert f"It works in {tmp_path}" in web.get(f"{address_of(in_place)}/{view}").text


def test_the_inbox_pages_through_all_agents_and_the_first_answer_stands(web, caller, monkeypatch):
    monkeypatch.setattr("turnpike_web.pages.inbox._OF_AN_AGENT", 1)
    waiting = []
    for agent in ("claude", "claude", "codex"):
        (session := Session(caller, agent)).start(script({"shell": "true"}, {"text": "done"}), on_input="wait")
        waiting.append(f"/inbox/{agent}/{session.open_input()['input_id']}")
    pages = [web.get("/inbox")]
    while pages[-1].all("Later ones"):
        pages.append(web.get(pages[-1].link("Later ones")))
    assert [action for page in pages for action in page.all('action="(/inbox/.*?)"')] == waiting
    for action in waiting:
        web.post(action, decision="deny")
    assert web.post(waiting[0], decision="allow", status=409)["message"].startswith("This was denied already")


@pytest.mark.parametrize(("ticked", "answer"), [('"Redis"', "Redis"), ("", "Kafka")])
def test_a_question_with_one_choice_gets_one_answer(web, claude, ticked, answer):
    question = {"question": "Which?", "options": [{"label": "Redis"}]}
    claude.start(script({"tool": "ask", "input": {"questions": [question]}}, {"text": "done"}), on_input="wait")
    form = ("question", '"Which?"'), ("one-1", ticked), ("words", "Kafka")
    web.post(f"/inbox/claude/{claude.open_input()['input_id']}", *form, decision="allow")
    assert [frame["answers"] for frame in claude.events() if "answers" in frame] == [{"Which?": answer}]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": " \ufeff"}, "The prompt is empty"),
        ({"agent": "nobody"}, 'does not serve "nobody"'),
        ({"repo": "https://user:secret@git.example/a"}, "holds credentials"),
        ({"repo": "/etc"}, "not under TURNPIKE_REPO_PATHS"),
        ({"ref": "main"}, "needs workspace.repo"),
        ({"pool": "nowhere"}, 'no pool "nowhere"'),
        ({"permission": "anything"}, "permission_mode"),
        ({"more": "{on_crash: 1}"}, "not JSON"),
        ({"more": "[]"}, "must be a JSON object"),
        ({"more": '{"on_crahs": "continue"}'}, '"on_crahs"'),
        ({"more": '{"model": "a"}', "model": "b"}, "the form gives already"),
    ],
)
def test_a_form_that_cannot_be_honoured_names_the_cause_and_starts_nothing(web, claude, fields, cause):
    assert cause in web.prompt("/new", status=None, **{"agent": "claude", "session_id": claude.id} | fields)["message"]
    assert claude.record is None


def test_a_new_session_is_started_once_and_never_in_anothers_place(web, claude):
    form = {"agent": "claude", "session_id": claude.id, "attempt": uuid.uuid4().hex}
    assert web.prompt("/new", **form) == web.prompt("/new", **form)
    assert web.prompt("/new", **form | {"attempt": uuid.uuid4().hex}, status=409)["code"] == "session_exists"
    claude.settled(form["attempt"])
    assert len(claude.call("turns::list")["turns"]) == 1


def test_no_address_or_form_ends_in_a_fault(web, claude):
    claude.run()
    names = {name for model in Fields.__subclasses__() for name in model.model_fields}
    for junk in ("-1", "9" * 30, "%00%FF/..", "a.1.b.1"):
        for path in {*app._VIEWS, *app._ACTIONS} - {"/sessions/{session}/delete"}:
            address = re.sub(r"\{.*?\}", "9" * 30, path.replace("/sessions/{session}", address_of(claude)))
            if path in app._ACTIONS:
                answer = web.post(
                    f"{address}?turn={junk}&handler={junk}", *dict.fromkeys(names, junk).items(), status=None
                )
                assert answer.get("code") != "internal_error", path
            for name in _fields_of(app._VIEWS[path]) if path in app._VIEWS else ():
                assert web.get(f"{address}?{name}={junk}", None).status < 500, (path, name)


def _fields_of(page):
    models = (model for model in Fields.__subclasses__() if model.__module__ == page.__module__)
    return {name for model in models for name in model.model_fields}
