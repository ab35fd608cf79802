"""The lines that the protocol sends to the CLI, and the marks that they leave in its transcript."""

from collections.abc import Iterable

from turnpike_core.contract.attachments import TEXT, Attachment
from turnpike_core.values.jsonio import JsonObject
from turnpike_functions.agents.protocol import Send

TITLE = "Claude Code"


def user_message(
    message_id: str, text: str, attachments: Iterable[Attachment], *, verbatim: bool, notice: str = ""
) -> Send:
    # The text comes last, since the CLI looks only there for commands and mentions.
    content = [*([_text(notice)] if notice else []), *map(_block, attachments), _text(text)]
    return Send(
        {
            "type": "user",
            "uuid": message_id,
            "session_id": "",
            "parent_tool_use_id": None,
            "message": {"role": "user", "content": content},
            **({"client_composed": True} if verbatim else {}),
        }
    )


def control_request(request_id: str, request: JsonObject) -> Send:
    return Send({"type": "control_request", "request_id": request_id, "request": request})


def to_sdk(request_id: str, **answer: object) -> Send:
    """The answer to one of the SDK's callbacks."""
    return Send({"type": "sdk", "id": request_id, **answer})


def mark(message_id: str, key: str = "uuid") -> bytes:
    # The key is included, since a queue entry or a later message names the id too.
    return f'"{key}":"{message_id}"'.encode()


def _text(text: str) -> JsonObject:
    return {"type": "text", "text": text}


def _block(attached: Attachment) -> JsonObject:
    encoding = "text" if attached.media_type == TEXT else "base64"
    source = {"type": encoding, "media_type": attached.media_type, "data": attached.data}
    if attached.is_image:
        return {"type": "image", "source": source}
    return {"type": "document", "source": source} | ({"title": attached.title} if attached.title else {})
