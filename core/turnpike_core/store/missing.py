"""The errors for a session or a pool that the store does not have."""

from collections.abc import Sequence
from datetime import UTC, datetime

from turnpike_core.errors import SessionExpired, UnknownPool, UnknownSession
from turnpike_core.values.text import quoted


def expired(session_id: str, at_ms: int) -> SessionExpired:
    return SessionExpired(
        f"session {quoted(session_id)} expired on {datetime.fromtimestamp(at_ms / 1000, UTC):%Y-%m-%d %H:%M} UTC, "
        "with its transcript and workspace; send new_conversation: true to use its id afresh"
    )


def missing_session(session_id: str, expired_at_ms: int | None) -> SessionExpired | UnknownSession:
    if expired_at_ms:
        return expired(session_id, expired_at_ms)
    return UnknownSession(f"there is no session {quoted(session_id)}")


def unknown_pool(pool: str, known: Sequence[str]) -> UnknownPool:
    return UnknownPool(
        f"there is no pool {quoted(pool)}; the pools are {', '.join(sorted({'default', *known}))}. "
        "List it under `pools`, or start a handler in it"
    )
