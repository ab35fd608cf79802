"""The web page in Chromium: a long session, and a long list of sessions."""

import asyncio
import json
import shutil
import time
from collections.abc import AsyncIterator

from playwright.async_api import Page, async_playwright

from bench.figures import Figure
from bench.rig import Rig, rig
from turnpike_core.contract.turns import Record
from turnpike_core.store import Store
from turnpike_core.store.keys import session_key
from turnpike_core.store.transcripts import TranscriptChange
from turnpike_core.values.amounts import counted
from turnpike_web.link import link
from turnpike_web.site import session_address

_EVENTS = 20_000
_SESSIONS = 100_000
_ROUNDS = 9
_PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


async def page() -> AsyncIterator[Figure]:
    async with rig() as ours, async_playwright() as playwright:
        ours.add_noop_handler("handler")
        web = ours.fleet.add_web()
        await ours.ready()
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium") or "chromium", args=flags)
        tab = await browser.new_page(base_url=web.page_url)
        await tab.goto(link("127.0.0.1", web.page_port, web.token))

        for turns in (1, 100):
            for _ in range(turns):
                await ours.noop(f"{turns} turns", json.dumps({"events": _EVENTS // turns}))
            seconds = await _opening(tab, session_address("claude", f"{turns} turns"), ".step")
            yield Figure(
                f"Seconds to open a session with {_EVENTS:,} events in {counted(turns, 'turn')}", seconds, at_most=1
            )

        await _add_sessions(ours)
        yield Figure(f"Seconds to open a list of {_SESSIONS:,} sessions", await _opening(tab, "/", "#sessions"))
        yield Figure("Seconds to search them for the oldest", await _opening(tab, "/?q=1+turns", "#sessions"))


async def _opening(tab: Page, address: str, shown: str) -> list[float]:
    """From an empty tab until the page has loaded, run its scripts and been painted."""
    samples = []
    for _ in range(_ROUNDS):
        await tab.goto("about:blank")
        began = time.perf_counter()
        await tab.goto(address)
        await tab.evaluate(_PAINTED)
        samples.append(time.perf_counter() - began)
        if not await tab.locator(shown).count():
            raise RuntimeError(f"{address} shows no {shown}")
    return samples


async def _add_sessions(ours: Rig) -> None:
    """They are imported, and then given a prompt's excerpt of the greatest length, as a turn would leave it."""
    async with Store.open(ours.settings) as store:

        async def add(number: int) -> None:
            record = Record(session_id=f"session-{number:028}", status="done", updated_at_ms=int(time.time() * 1000))
            await store.sessions.bring_in("claude", record, TranscriptChange(), None)
            key = store.database.key("session", session_key("claude", record.session_id))
            await store.database.command(lambda redis: redis.hset(key, "last_prompt", "Fix the bug. " * 15))

        for first in range(0, _SESSIONS, 100):
            await asyncio.gather(*map(add, range(first, first + 100)))
