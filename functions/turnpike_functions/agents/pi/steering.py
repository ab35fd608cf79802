"""The further messages of one turn, on their way through pi's queues."""

from collections.abc import Iterator

from turnpike_core.values import jsonio
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_text
from turnpike_functions.agents.protocol import Send
from turnpike_functions.turn.prompts import Steer

_ID = "turnpikeSteerId"


def mark(message: Steer) -> bytes:
    return jsonio.dumps({_ID: message.id})[1:-1]


def command(message: Steer, text: str, images: list[JsonObject]) -> JsonObject:
    """pi's messages have no id, and their text may be expanded. So the id travels as a last, empty block.

    pi passes that block on as it is, and extension.js makes it a field of the message before anything is stored.
    """
    tag = {"type": "text", "text": "", _ID: message.id}
    return {"type": "follow_up" if message.at_end else "steer", "message": text, "images": [*images, tag]}


class Steering:
    """pi keeps a queued message until a run takes it, even if that is the next turn's run."""

    def __init__(self) -> None:
        self._early: list[Steer] = []
        self._queued: dict[str, Steer] = {}
        self._is_prompted = self._is_closed = False

    @property
    def may_be_queued(self) -> bool:
        """Whether pi was sent a message that has not entered the conversation."""
        return bool(self._queued)

    def add(self, message: Steer) -> list[Steer]:
        """Returns what is to be sent now. A message waits for the prompt, ahead of which pi may be reloading."""
        if not self._is_closed:
            self._early.append(message)
        return self.prompted() if self._is_prompted else []

    def prompted(self) -> list[Steer]:
        due, self._early, self._is_prompted = self._early, [], True
        self._queued |= {message.id: message for message in due}
        return due

    def taken(self, stored: JsonObject) -> Steer | None:
        """Note that a user's message has entered the conversation. Returns None if it is not one of these."""
        return self._queued.pop(as_text(stored.get(_ID)), None)

    def close(self) -> None:
        self._early, self._is_closed = [], True

    def withdraw(self) -> Iterator[Send]:
        """Leave the messages to whoever comes next. pi would take them even after an abort."""
        self.close()
        if self._queued:
            yield Send({"type": "clear_queue"})
