"""A steering message as Codex is given it. Nothing here does I/O."""

from pathlib import Path

from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_list, as_text
from turnpike_functions.agents.codex.command import clean
from turnpike_functions.turn.prompts import Steer

MARK_START = "<message_id>"


def mark(message: Steer) -> str:
    """This is part of the message. Codex's own note of the id is in a later line, which a checkpoint could lack."""
    return f"{MARK_START}{message.id}</message_id>"


def items(message: Steer, cwd: Path) -> list[JsonObject]:
    own = map(as_text, as_list(message.spec.request.get("images")))
    images = [*own, *(attached.data_url for attached in message.spec.attachments if attached.is_image)]
    texts = (clean(message.prompt_with_texts), mark(message))
    return [*(_image(clean(image), cwd) for image in images), *({"type": "text", "text": text} for text in texts)]


def _image(image: str, cwd: Path) -> JsonObject:
    if image[:5].lower() == "data:":
        return {"type": "image", "url": image}
    return {"type": "localImage", "path": str(cwd / image)}
