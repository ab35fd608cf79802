"""AgentEvent frames as people read them: what the agent says, the tools that it calls, and the start of each result."""

import json
import textwrap
from collections.abc import Mapping
from typing import Any

from rich.cells import chop_cells
from rich.console import Console
from rich.text import Text

from turnpike_cli.terminal import line, say
from turnpike_core.queries.describing import call_summary, resolution, result_text, tool_name, what_waits
from turnpike_core.values.amounts import counted
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_list, as_object, as_objects, as_text
from turnpike_core.values.text import printable

_RESULT_LINES = 4
_ROWS_AROUND_AN_INPUT = 4  # Its heading, and the status line and the prompt below it.
_MAX_WIDTH = 400  # This is wider than a terminal. A result can be megabytes on one line.
_GUTTER, _WRAPPED_GUTTER = "  │ ", "  ↪ "


def show(frame: JsonObject, *, words: Console, work: Console, margin: str = "") -> None:
    """Print the agent's messages whole to `words`, and its tool calls and results to `work`, cut to the screen."""
    for block in as_objects(as_object(frame.get("message")).get("content")):
        if frame.get("type") == "message_complete" and block.get("type") == "text":
            _prose(as_text(block.get("text")), words, margin)
    if frame.get("type") == "input_requested":
        show_input(frame, to=work, margin=margin)
    for row in _work(frame):
        work.print(Text(margin) + row, no_wrap=True, overflow="ellipsis", soft_wrap=not work.is_terminal)


def show_end(outcome: JsonObject, facts: list[str], *, to: Console, margin: str = "") -> None:
    """How a turn ended, from its reply or its stored outcome."""
    if outcome["is_error"]:
        word, style = f"✗ failed ({outcome.get('error_code') or outcome['stop_reason']})", "red"
    else:
        word, style = ("■ stopped", "yellow") if outcome["stop_reason"] == "aborted" else ("✓ done", "green")
    to.print(Text(margin) + line(word, style) + line("".join(f" · {fact}" for fact in facts), "dim"), soft_wrap=True)
    if outcome["is_error"] and outcome["result"]:
        _prose(outcome["result"], to, margin + "  ", "red")
    for command in outcome.get("ended_commands", ()):
        to.print(line(f"{margin}  ended with the turn: {command[:_MAX_WIDTH]}", "yellow"), soft_wrap=True)
    show_warnings(outcome, to=to, margin=margin + "  ")


def show_warnings(outcome: JsonObject, *, to: Console, margin: str = "") -> None:
    """What the turn ran without, one line for each. A message may quote an agent or a server."""
    for found in outcome.get("warnings", ()):
        to.print(line(f"{margin}warning ({found['code']}): {found['message']}", "yellow"), soft_wrap=True)


def show_input(asked: Mapping[str, Any], *, to: Console, margin: str = "") -> None:
    """An input, as listed or as a frame, with its arguments whole: a person must see all that will run.

    Each of their rows is behind a gutter, so that no argument can pass for our own words, nor for another argument.
    """
    to.print(Text(margin) + line(f"? {what_waits(asked)}", "bold yellow"), soft_wrap=True)
    rows = [row for name, value in as_object(asked.get("args")).items() for row in _argument(name, value)]
    width, shown = max(2, to.width - len(margin + _GUTTER)), []
    for row in rows:
        first, *others = chop_cells(row.expandtabs(4), width) if to.is_terminal else [row]
        shown += [margin + _GUTTER + first, *(margin + _WRAPPED_GUTTER + piece for piece in others)]
    if shown:
        say("\n".join(shown), to=to)
    if to.is_terminal and len(shown) > to.height - _ROWS_AROUND_AN_INPUT:
        say(f"{margin}That is {counted(len(shown), 'row')}: scroll up to see all of it.", "bold yellow", to=to)


def show_how_to_answer(asked: Mapping[str, Any], *, to: Console) -> None:
    command = f"turnpike respond {asked['input_id']}"
    answers = " --answer TEXT" * len(as_list(asked.get("questions")))
    say(f"  {command} allow{answers}\n  {command} deny --reason TEXT", "cyan", to=to)


def _prose(text: str, to: Console, margin: str, style: str = "") -> None:
    """Print text, wrapped between words on a terminal and unwrapped in a pipe."""
    text = text.replace("\r\n", "\n")
    if to.is_terminal:
        rows = Text(printable(text)).wrap(to, max(1, to.width - len(margin)))
        text = "\n".join(row.plain.rstrip() for row in rows)
    say(textwrap.indent(text, margin), style, to=to)


def _work(frame: JsonObject) -> list[Text]:
    match frame.get("type"):
        case "function_execution_start":
            tool = tool_name(as_text(frame.get("function_id")))
            return [
                Text.assemble(
                    ("● ", "cyan"), line(tool, "bold"), " ", line(call_summary(frame.get("args"))[:_MAX_WIDTH])
                )
            ]
        case "function_execution_end":
            lines = result_text(frame).rstrip().splitlines() or ["(no output)"]
            if len(lines) > _RESULT_LINES + 1:
                lines[_RESULT_LINES:] = [f"… {counted(len(lines) - _RESULT_LINES, 'more line')}"]
            style = "red" if frame.get("is_error") else "dim"
            return [line(f"  {' ' if at else '└'} {text[:_MAX_WIDTH]}", style) for at, text in enumerate(lines)]
        case "input_resolved":
            return [line(f"  {resolution(frame)}"[:_MAX_WIDTH], "yellow")]
    return []


def _argument(name: str, value: object) -> list[str]:
    text = value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
    label, rows = f"{line(name).plain}:", printable(text).split("\n")
    return [f"{label} {rows[0]}"] if len(rows) == 1 else [label, *(f"  {row}" for row in rows)]
