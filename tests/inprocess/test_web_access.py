"""Who may use the web page."""

import re

import pytest

from tests.harness import eventually
from tests.harness.pages import Pages
from turnpike_core.errors import ConfigError
from turnpike_web import app


@pytest.fixture(scope="module")
def pages(running_pooled):
    return Pages(running_pooled.add_web(web_names="Turnpike.example:8443"))


@pytest.fixture(scope="module")
def cookie(pages):
    return pages.request("GET", f"/?token={pages.web.token}").headers["Set-Cookie"].partition(";")[0]


def test_every_address_wants_the_token(pages, cookie):
    origin = f"http://127.0.0.1:{pages.web.page_port}"
    routes = [("GET", path) for path in app._VIEWS] + [("POST", path) for path in (*app._ACTIONS, "/sign-in")]
    for method, path in routes:
        address = re.sub(r"\{.*?\}", "1", path)
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer"}, {"Cookie": f"{cookie}0"}):
            assert pages.request(method, address, Origin=origin, **headers).status == 401, (method, path, headers)
        assert pages.request(method, f"{address}?token=wrong%FF").status == 401
    assert pages.request("POST", f"/fleet/pools/default/resume?token={pages.web.token}", Origin=origin).status == 401
    assert pages.request("GET", "/static/../access.py").status == 404


def test_the_link_signs_in_and_leads_on_to_this_site_without_its_token(pages):
    for address, onward in (("/spend?days=7&", "/spend?days=7"), ("//elsewhere.example/?", "/elsewhere.example/")):
        answer = pages.request("GET", f"{address}token={pages.web.token}", X_Forwarded_Proto="https")
        assert (answer.status, answer.headers["Location"]) == (303, onward)
    name_and_value, *attributes = answer.headers["Set-Cookie"].split("; ")
    assert {"HttpOnly", "SameSite=strict", "Secure"} <= set(attributes)
    assert pages.web.token not in name_and_value
    assert pages.request("GET", "/", Cookie=name_and_value).status == 200
    assert pages.web.token not in pages.web.log


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:1", 200),
        ("[::1]:1", 200),
        ("turnpike.EXAMPLE", 200),
        ("rebound.example", 421),
        ("localhost.rebound.example", 421),
        ("rebound.example@localhost", 421),
        ("[", 421),
    ],
)
def test_it_answers_only_under_its_own_names(pages, host, status):
    assert pages.request("GET", "/", Host=host, Authorization=f"Bearer {pages.web.token}").status == status


def test_no_other_site_can_read_or_act_with_a_browsers_cookie(pages, cookie):
    resume, own = "/fleet/pools/default/resume", f"http://127.0.0.1:{pages.web.page_port}"
    assert pages.request("POST", resume, Cookie=cookie, Origin=own, Sec_Fetch_Site="same-origin").status == 200
    assert pages.request("POST", resume, Cookie=cookie).status == 401
    foreign = [{"Origin": origin} for origin in ("http://elsewhere.example", "http://127.0.0.1:1", "null")]
    for headers in (*foreign, {"Sec_Fetch_Site": "cross-site"}, {"Sec_Fetch_Site": "same-site"}):
        for method, address in (("POST", resume), ("GET", "/fleet")):
            assert pages.request(method, address, Cookie=cookie, **headers).status == 403
    assert pages.request("GET", "/inbox?after=1", Sec_Fetch_Site="cross-site").link("Go on") == "/inbox?after=1"


def test_every_answer_forbids_inline_scripts_framing_and_sniffing(pages):
    for answer in (pages.get("/"), pages.get("/nothing", 404), pages.get("/static/page.js"), pages.request("GET", "/")):
        policy = dict(rule.split(" ", 1) for rule in answer.headers["Content-Security-Policy"].split("; "))
        assert set(policy.values()) == {"'none'", "'self'"}
        assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
        assert answer.headers["X-Content-Type-Options"] == "nosniff"


def test_without_a_token_one_is_made_and_printed_and_a_taken_port_is_named(fleet, capsys):
    web = fleet.add_web(web_token=None)
    link = eventually(lambda: re.search(r"Open http://127.0.0.1:(\d+)(/\?token=\S{32})\n", capsys.readouterr().out))
    assert int(link[1]) == web.page_port
    assert Pages(web).request("GET", link[2]).status == 303
    with pytest.raises(ConfigError, match=f"cannot listen on 127.0.0.1:{web.page_port}"):
        fleet.add_web("second", wait=False, web_port=web.page_port).wait()
    web.stop()
