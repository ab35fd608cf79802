"""The fields of a run request that every agent has."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, model_validator

from turnpike_core.contract.accounts import Account
from turnpike_core.contract.base import Payload
from turnpike_core.contract.files import SentFiles
from turnpike_core.contract.inputs import InputTimeout, OnInput
from turnpike_core.contract.workspace import WorkspaceSource
from turnpike_core.values.units import Name


def _fits_an_argument(text: str) -> str:
    if "\0" in text:
        raise ValueError("must not contain a NUL character")
    if len(text.encode(errors="replace")) > 32_000:
        raise ValueError("must be at most 32,000 bytes long")
    return text


# Text that becomes a path or an argument of a command.
Argument = Annotated[str, AfterValidator(_fits_an_argument)]
TurnId = Annotated[str, Field(min_length=1, max_length=200)]
# A word that is only compared with ours, such as a role, a cursor or an epoch.
Word = Annotated[str, Field(max_length=1000)]


class Message(Payload):
    role: Word
    content: Any = None


class RunRequest(Payload):
    stored_apart: ClassVar[tuple[str, ...]] = ("prompt", "messages", "files")
    """The fields that a `TurnSpec` holds in forms of its own."""

    session_id: str | None = None
    """Names the conversation; reuse it to continue. Without it a new session starts."""
    prompt: str | None = None
    """What to ask the agent."""
    messages: list[Message] | None = None
    """In place of `prompt`: the last message with the role `user` is the prompt."""
    files: SentFiles = Field(default=[])
    """Files to write into the session's workspace before the prompt, as `{path, text}` or `{path, base64}`."""
    model: Argument | None = None
    """The model to use. It sticks to the session."""
    cwd: Argument | None = None
    """A directory on the handler to work in. It sticks to the session. Without one the session has a workspace."""
    iii_context: bool | None = None
    """Teach the agent to use the iii bus. By default as configured."""
    turn_id: TurnId | None = None
    """Makes a retry safe: a call that repeats it joins that turn or returns its outcome."""
    on_busy: Literal["reject", "enqueue", "interrupt", "steer"] = "reject"
    """If the session has a live turn: `reject` this one, `enqueue` it, `interrupt` that one, or `steer` that one."""
    on_input: OnInput | None = None
    """If a call needs a person: `deny` it, or `wait` for `respond`. By default as configured."""
    input_timeout_ms: InputTimeout | None = None
    """How long an input waits before it is denied. By default as configured, which is a day."""
    on_crash: Literal["fail", "continue"] = "fail"
    """If the handler is lost: `fail` the turn, or `continue` it elsewhere from its last checkpoint."""
    pool: Name | None = None
    """The pool of handlers to run in. It sticks to the session."""
    account: Account | None = None
    """A label for whose money the session spends. Its first turn fixes this, and its forks inherit it."""
    workspace: WorkspaceSource | None = None
    """Start the session's workspace from `{repo, ref?, setup?, keep?}`."""
    check: Argument | None = None
    """A shell command to run in the turn's directory after a success. The reply's `check` tells of it."""
    new_conversation: bool = False
    """Forget the session's conversation and begin another. Its workspace, totals and feeds stay."""
    max_duration_ms: PositiveInt | None = Field(None, le=2**40)
    """End the turn once it has run for this long."""
    max_session_cost_usd: PositiveFloat | None = None
    """End the turn once the session has cost this much in all."""
    parent_session_id: str | None = None
    """Show this session in the console as a child of that one."""

    @model_validator(mode="after")
    def _one_place_to_work(self) -> Self:
        if self.cwd and self.workspace:
            raise ValueError("cwd and workspace exclude each other: a cwd is your own directory, and is never cloned")
        return self

    @property
    def format_2_fields(self) -> list[str]:
        """The fields in use that a handler of format 1 would get wrong. With any, the turn is admitted in format 2."""
        in_use: dict[str, object] = {
            "account": self.account,
            "check": self.check,
            "files": self.files,
            "on_busy": self.on_busy == "steer",
            "images": self.image_urls,
            "workspace.keep": self.workspace and self.workspace.keep is not None,
        }
        return [name for name, value in in_use.items() if value]

    @property
    def image_urls(self) -> list[str]:
        """The data URLs that are to become the turn's attachments."""
        return []

    @property
    def last_user_message(self) -> Message | None:
        return next((message for message in reversed(self.messages or []) if message.role == "user"), None)


class RequestWithImages(RunRequest):
    """For an agent whose stock worker has no `images` of its own."""

    stored_apart = (*RunRequest.stored_apart, "images")

    images: list[str] = Field(default=[])
    """Images to attach to the prompt, as data URLs of PNG, JPEG, GIF or WebP."""

    @property
    def image_urls(self) -> list[str]:
        return self.images
