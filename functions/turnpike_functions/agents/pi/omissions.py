"""Warnings of what a turn of pi ran without."""

from collections.abc import Collection, Iterable, Iterator

from turnpike_core.agents.pi.contract import NAME
from turnpike_core.contract.attachments import Attachment
from turnpike_core.contract.turns import TurnWarning, input_not_delivered, unread_images
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_list, as_objects, as_text
from turnpike_core.values.text import quoted


def in_stderr(text: str) -> Iterator[TurnWarning]:
    for line in text.splitlines():
        if (said := line.removeprefix("Warning: ")) == line:
            continue
        if said.startswith("Could not restore model"):
            yield TurnWarning(code="model_fallback", message=said)
        else:
            yield TurnWarning(code="settings_ignored" if "settings" in said else "agent_warning", message=said)


def missing_tools(wanted: Iterable[str], known: Collection[str]) -> Iterator[TurnWarning]:
    """Patterns, removals and the tools of MCP servers, which may connect later, are passed over."""
    for name in wanted:
        if name.removeprefix("+") not in known and "*" not in name and not name.startswith(("-", "mcp__", "+mcp__")):
            yield TurnWarning(code="tool_missing", message=f"`tools` names {quoted(name)}, and pi has no such tool")


def unseen_images(images: Iterable[Attachment], model: JsonObject) -> Iterator[TurnWarning]:
    """pi keeps such images in the conversation, and sends the model a note in their place."""
    if (takes := as_list(model.get("input"))) and "image" not in takes:
        for image in images:
            yield input_not_delivered(image.origin, f"the model {quoted(as_text(model.get('id')))} takes no images")


def dropped_images(attachments: Iterable[Attachment], stored: JsonObject) -> list[TurnWarning]:
    """`stored` is the message that the attachments were sent with, as it has entered the conversation."""
    kept = sum(block.get("type") == "image" for block in as_objects(stored.get("content")))
    return unread_images(NAME, sum(attached.is_image for attached in attachments), kept)


def unanswered(title: str) -> TurnWarning:
    message = f"an extension of pi asked {quoted(title)}; nobody could answer, so the question was dismissed"
    return TurnWarning(code="question_unanswered", message=message)


def complaint(said: str) -> TurnWarning:
    """An extension's notice of trouble. pi's MCP client is an extension, and has no other way to report a server."""
    is_mcp = said.startswith(("MCP servers need attention", "MCP failed to load"))
    return TurnWarning(code="mcp_server_failed" if is_mcp else "agent_warning", message=said)


def no_run(seconds: float) -> TurnWarning:
    message = f"an extension of pi sent a message that began no run within {seconds:g} s, so the model has not seen it"
    return TurnWarning(code="agent_warning", message=message)
