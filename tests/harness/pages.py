"""The web page as a script uses it: plain requests with the bearer token, and no browser."""

import html
import http.client
import json
import re
import uuid
from contextlib import closing
from dataclasses import dataclass
from urllib.parse import urlencode

from tests.harness.waiting import TIMEOUT, scaled
from turnpike_web.site import session_address


def address_of(session):
    return session_address(session.agent, session.id)


@dataclass(frozen=True)
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def html(self):
        return self.body.decode()

    @property
    def text(self):
        return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", self.html)).split())

    @property
    def json(self):
        return json.loads(self.body)

    def all(self, pattern):
        return [html.unescape(found) for found in re.findall(pattern, self.html, re.DOTALL)]

    def link(self, text):
        [address] = self.all(rf'href="([^"]*)">{re.escape(text)}')
        return address


class Pages:
    def __init__(self, web):
        self.web = web

    def request(self, method, address, body=None, **headers):
        """With exactly these headers, whose underscores stand for hyphens."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.web.page_port, timeout=scaled(TIMEOUT))) as server:
            server.request(method, address, body, {name.replace("_", "-"): value for name, value in headers.items()})
            response = server.getresponse()
            return Answer(response.status, response.headers, response.read())

    def get(self, address, status=200, **query):
        address += f"?{urlencode(query)}" if query else ""
        answer = self.request("GET", address, Authorization=f"Bearer {self.web.token}")
        assert status in (None, answer.status), answer.text
        return answer

    def post(self, address, *pairs, status=200, **fields):
        headers = {"Authorization": f"Bearer {self.web.token}", "Content_Type": "application/x-www-form-urlencoded"}
        answer = self.request("POST", address, urlencode([*pairs, *fields.items()]), **headers)
        assert status in (None, answer.status), answer.text
        return answer.json

    def prompt(self, address, prompt="hi", **fields):
        """Send a form that begins a turn. Its `attempt` is the turn's id."""
        fields = {"attempt": uuid.uuid4().hex} | fields
        return self.post(address, prompt=prompt, **fields) | {"turn_id": fields["attempt"]}
