"""The web page in the system's Chromium."""

import re
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.harness.waiting import TIMEOUT, scaled

_FLAGS = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-gpu", "--disable-quic", "--no-zygote"]
_FAILED_REQUEST = re.compile(r"Failed to load resource: (?:the server responded with a status of (\d+)|net::(\w+))")


@contextmanager
def chromium():
    """While this is open the thread has a running event loop, so no async test can run on it."""
    program = shutil.which("chromium")
    assert program, "Chromium is not installed; infra/tools.sh installs it"
    expect.set_options(timeout=scaled(TIMEOUT) * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_FLAGS)


class Watch:
    """What a page must never do: log an error, open a script's dialog, or ask another origin for anything."""

    def __init__(self, page, origin):
        self._origin, self._faults, self._expected = origin, [], set()
        page.on("console", self._logged)
        page.on("pageerror", lambda error: self._faults.append(f"uncaught: {error}"))
        page.on("dialog", lambda dialog: (self._faults.append(f"a script ran: {dialog.message}"), dialog.dismiss()))
        page.on("request", self._requested)

    def expect(self, *failures):
        """Chromium logs each request that fails. A test that has one fail names its status, or its network error."""
        self._expected.update(map(str, failures))

    def check(self):
        faults, self._faults, self._expected = self._faults, [], set()
        assert not faults, faults

    def _logged(self, message):
        failed = _FAILED_REQUEST.match(message.text)
        if message.type in ("error", "warning") and not (failed and (failed[1] or failed[2]) in self._expected):
            self._faults.append(f"{message.text} ({message.location['url']})")

    def _requested(self, request):
        if not request.url.startswith(f"{self._origin}/"):
            self._faults.append(f"a request went to {request.url}")
