"""When a live turn's further messages go to the CLI. No I/O.

The CLI starts a round for any message in its queue, even after a hook's stop or `max_turns`, and merges several into
one that has only the last one's id. So a message is kept here until the CLI is about to read it: between a response's
tool results and the next request, where it is folded into the round, or between rounds, where it starts one.
"""

import uuid
from itertools import takewhile

from turnpike_core.contract.attachments import PDF
from turnpike_functions.agents.claude.messages import control_request, mark, user_message
from turnpike_functions.agents.claude.progress import Progress
from turnpike_functions.agents.claude.setup import Setup
from turnpike_functions.agents.protocol import Actions, Send
from turnpike_functions.turn.prompts import Steer


def marks(message: Steer) -> tuple[bytes, bytes]:
    """The marks of a message that was folded in, and of one that had a round of its own."""
    return mark(message.id, "source_uuid"), mark(message.id)


class Steering:
    """One turn's messages, oldest first."""

    def __init__(self, setup: Setup, progress: Progress) -> None:
        self._progress = progress
        # Another hook or the budget may end the round first, and two messages that miss it would be merged.
        self._most_at_once = 1 if setup.loads_extensions or setup.options.max_budget_usd else None
        self._held: list[Steer] = []
        self._seen: set[str] = set()

    @property
    def needs_a_round(self) -> bool:
        """Whether the next message cannot be folded in, so that the present round should end for it."""
        return not self._progress.subagents and any(not _can_be_folded(message) for message in self._urgent[:1])

    def add(self, message: Steer) -> None:
        if message.id not in self._seen:  # The CLI would drop it, and never say that it has finished with it.
            self._seen.add(message.id)
            self._held.append(message)

    def fold_in(self) -> Actions:
        """For the moment before the hook after a response's tools lets the round go on."""
        return [self._send(message) for message in list(takewhile(_can_be_folded, self._urgent))[: self._most_at_once]]

    def start_round(self) -> Actions:
        """For a main conversation that is between rounds."""
        if not self._progress.subagents:
            return [self._send(message) for message in (self._urgent or self._held)[:1]]
        # A subagent's report may start a round first, and the message would be folded into that.
        return [self._send(message) for message in self._urgent[:1] if _can_be_folded(message)]

    def withdraw(self) -> Actions:
        """Take back any message that is still in the CLI's queue, since the round is about to end the turn."""
        for message_id in sorted(self._progress.queued):
            yield control_request(uuid.uuid4().hex, {"subtype": "cancel_async_message", "message_uuid": message_id})

    @property
    def _urgent(self) -> list[Steer]:
        return [message for message in self._held if not message.at_end]

    def _send(self, message: Steer) -> Send:
        self._held.remove(message)
        self._progress.expect(message.id)
        # The CLI drops the documents of a message that it folds in, so texts go among the words. It would not fold
        # in a slash command at all, and that could change the conversation under the turn.
        attachments = [
            attached for attached in message.spec.attachments if attached.is_image or attached.media_type == PDF
        ]
        return user_message(message.id, message.prompt_with_texts, attachments, verbatim=True)


def _can_be_folded(message: Steer) -> bool:
    return all(attached.media_type != PDF for attached in message.spec.attachments)
