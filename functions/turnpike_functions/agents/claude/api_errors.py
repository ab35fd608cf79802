"""What a failed request to the model's API means to a caller, read from the CLI's report of it. No I/O."""

import re
from dataclasses import dataclass
from typing import Self

from turnpike_core.errors import (
    AuthFailed,
    ContextTooLong,
    ModelNotFound,
    ModelUnavailable,
    OutputTooLarge,
    QuotaExceeded,
    RateLimited,
    RequestRefused,
    TurnFailed,
)
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object, as_objects, as_text

_BY_STATUS: dict[int | None, type[TurnFailed]] = {
    401: AuthFailed,
    402: QuotaExceeded,
    403: AuthFailed,
    404: ModelNotFound,
    408: ModelUnavailable,
    429: RateLimited,
}
# The API answers most of these with a plain 400, and the CLI gives some of them no kind of their own.
_BY_WORDS: tuple[tuple[re.Pattern[str], type[TurnFailed]], ...] = (
    (re.compile(r"^Not logged in|disabled organization|organization has been disabled"), AuthFailed),
    (re.compile(r"(prompt|input) is too long|context (window )?limit|context length", re.IGNORECASE), ContextTooLong),
    (re.compile(r"credit balance|usage limit|spend(ing)? limit", re.IGNORECASE), QuotaExceeded),
    (re.compile(r"model identifier is invalid|invalid model", re.IGNORECASE), ModelNotFound),
)
_BY_KIND: dict[str, type[TurnFailed]] = {
    "authentication_failed": AuthFailed,
    "oauth_org_not_allowed": AuthFailed,
    "account_on_hold": AuthFailed,
    "verification_required": AuthFailed,
    "cloud_credential_error": AuthFailed,
    "billing_error": QuotaExceeded,
    "rate_limit": RateLimited,
    "model_not_found": ModelNotFound,
    "overloaded": ModelUnavailable,
    "server_error": ModelUnavailable,
    "max_output_tokens": OutputTooLarge,
    "invalid_request": RequestRefused,
}
_NAMES_A_MESSAGE = re.compile(r"\bmessages\.\d")
_NAMES_A_SETTING = re.compile(
    r"\b(anthropic-beta|beta flag|max_tokens|budget_tokens|output_config|output_format|tool_choice)\b"
    r"|\b(tools|system)(\.\d|: )|\bthinking(\.\w|: )|\b(context_management|effort parameter|adaptive thinking)\b"
)
_NAMES_MEDIA = re.compile(r"(?<![a-z])(image|document|pdf|media)s?(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class ApiError:
    status: int | None
    kind: str
    """The CLI's own name for the error."""
    text: str

    @classmethod
    def of(cls, status: object, kind: object, text: str) -> Self:
        return cls(status if type(status) is int else None, as_text(kind), text[:2000])

    @classmethod
    def in_transcript(cls, entry: JsonObject) -> Self | None:
        if entry.get("isApiErrorMessage") is not True:
            return None
        blocks = as_objects(as_object(entry.get("message")).get("content"))
        return cls.of(entry.get("apiErrorStatus"), entry.get("error"), "".join(as_text(b.get("text")) for b in blocks))

    @property
    def failure(self) -> type[TurnFailed] | None:
        by_words = next((failure for words, failure in _BY_WORDS if words.search(self.text)), None)
        named = _BY_STATUS.get(self.status) or by_words or _BY_KIND.get(self.kind)
        if named or self.status is None:
            return named
        return RequestRefused if 400 <= self.status < 500 else ModelUnavailable

    @property
    def blames_input(self) -> bool:
        """Whether the API would refuse every later request that held the same input."""
        if self.failure is ContextTooLong:
            return self.kind != "max_output_tokens"
        blames_setting = _NAMES_A_SETTING.search(self.text) and not _NAMES_A_MESSAGE.search(self.text)
        return self.failure is RequestRefused and self.status is not None and not blames_setting

    @property
    def names_media(self) -> bool:
        return bool(_NAMES_MEDIA.search(self.text))
