"""What a handler says to an agent: a caller's words, or its own when a turn is continued."""

from collections.abc import Iterable
from dataclasses import dataclass

from turnpike_core.contract.attachments import TEXT, Attachment
from turnpike_core.contract.inputs import Answer, Input
from turnpike_core.contract.turns import TurnSpec
from turnpike_core.values import jsonio
from turnpike_core.values.text import is_blank, quoted

CARRY_ON = (
    "Your work was paused to move it to another machine; nobody asked you to stop. Carry on with the request above "
    "from where you were. Do not repeat finished steps, and if one was cut short, check its effect first."
)
SEE_ATTACHED = "See what is attached."  # No CLI runs a prompt without words.

_WAITED = "Your work was paused to wait for a person; nobody asked you to stop."
_ARGS_SHOWN = 20_000


@dataclass(frozen=True)
class Steer:
    """A further message for a live turn. Of its request, only the words and the attachments count."""

    id: str
    """A UUID, which is the same on every handler."""
    spec: TurnSpec
    at_end: bool = False
    """The model is to get it when it would otherwise stop, and not after its present tool calls."""

    @property
    def prompt(self) -> str:
        return words_of(self.spec)

    @property
    def prompt_with_texts(self) -> str:
        return with_texts(self.prompt, self.spec.attachments)


def words_of(spec: TurnSpec) -> str:
    return SEE_ATTACHED if spec.attachments and is_blank(spec.prompt) else spec.prompt


def with_texts(words: str, attachments: Iterable[Attachment]) -> str:
    texts = (attached for attached in attachments if attached.media_type == TEXT)
    documents = (f"<document name={quoted(text.title or text.origin)}>\n{text.data}\n</document>" for text in texts)
    return "\n\n".join((words, *documents))


def denial(answer: Answer) -> str:
    """What the model reads of a denial."""
    if answer.by == "timeout":
        return "denied: nobody answered within input_timeout_ms"
    return f"denied by a person: {answer.reason}" if answer.reason else "denied by a person"


def after_waiting(asked: Input, answer: Answer) -> str:
    """For a CLI that cannot take up a call where it left it, so that the model has to make the call again."""
    args = jsonio.dumps(asked.args).decode()
    call = f"The call to {asked.function_id} with {args[:_ARGS_SHOWN]}{'...' * (len(args) > _ARGS_SHOWN)}"
    if answer.decision == "deny":
        return f"{_WAITED} {call} has not run, and was {denial(answer)}\nCarry on with the request above without it."
    return (
        f"{_WAITED} {call} has not run yet.\nIt is now allowed: make the same call again, with exactly the same "
        "arguments, and then carry on with the request above. Do not repeat finished steps."
    )
