"""An event as consumers receive it."""

from turnpike_core.values.jsonio import JsonObject


def event_id(session_id: str, epoch: str, seq: int) -> str:
    return f"{session_id}-{epoch}-{seq:08d}"


def envelope(agent: str, session_id: str, epoch: str, seq: int, event: JsonObject) -> JsonObject:
    return {
        "session_id": session_id,
        "event_id": event_id(session_id, epoch, seq),
        "seq": seq,
        "epoch": epoch,
        "source": agent,
        "event": event,
    }
