"""AgentEvent frames as people read them: what the agent says, the tools that it calls, and the start of each result."""

import json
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


class SeenMessages(set[str]):
    """The ids of the steering messages that the reader has typed or been shown. A hand-over may send one again."""

    def is_news(self, frame: JsonObject) -> bool:
        if frame.get("type") != "steering_sent":
            return True
        is_new = (message_id := as_text(frame.get("message_id"))) not in self
        self.add(message_id)
        return is_new


def show(frame: JsonObject, *, words: Console, work: Console, margin: str = "") -> None:
    """Print the agent's messages whole to `words`, and its tool calls and results to `work`, cut to the screen."""
    for block in as_objects(as_object(frame.get("message")).get("content")):
        if frame.get("type") == "message_complete" and block.get("type") == "text":
            show_words(as_text(block.get("text")), to=words, margin=margin)
    if frame.get("type") == "steering_sent":
        show_prompt(as_text(frame.get("text")), to=work, margin=margin)
    if frame.get("type") == "input_requested":
        show_input(frame, to=work, margin=margin)
    for row in _work(frame):
        work.print(_behind(margin, row), no_wrap=True, overflow="ellipsis", soft_wrap=not work.is_terminal)


def show_words(text: str, *, to: Console, margin: str = "", style: str = "") -> None:
    """Print text, wrapped between words on a terminal and unwrapped in a pipe."""
    rows = printable(text.replace("\r\n", "\n")).split("\n")
    if to.is_terminal:
        rows = [row.plain.rstrip() for row in Text("\n".join(rows)).wrap(to, max(1, to.width - len(margin)))]
    _print([Text(row, style) for row in rows], to, margin)


def show_prompt(text: str, *, to: Console, margin: str = "") -> None:
    show_words(text.strip("\r\n"), to=to, margin=f"{margin}> ", style="bold")


def has_succeeded(outcome: Mapping[str, Any]) -> bool:
    return not (outcome["is_error"] or outcome["stop_reason"] == "aborted" or _check_status(outcome))


def show_end(outcome: Mapping[str, Any], facts: list[str], *, to: Console, margin: str = "") -> None:
    """How a turn ended, from its reply or its stored outcome."""
    if outcome["is_error"]:
        word, style = f"✗ failed ({outcome.get('error_code') or outcome['stop_reason']})", "red"
    elif outcome["stop_reason"] == "aborted":
        word, style = "■ stopped", "yellow"
    elif status := _check_status(outcome):
        word, style = f"✗ check failed (exit {status})", "red"
    else:
        word, style = "✓ done, check passed" if outcome.get("check") else "✓ done", "green"
    _print([Text.assemble(line(word, style), line("".join(f" · {fact}" for fact in facts), "dim"))], to, margin)
    if outcome["is_error"] and outcome["result"]:
        show_words(outcome["result"], to=to, margin=margin + "  ", style="red")
    if _check_status(outcome) and (output := outcome["check"]["output"].rstrip()):
        show_words(output, to=to, margin=margin + _GUTTER)
    for command in outcome.get("ended_commands", ()):
        _print([line(f"  ended with the turn: {command[:_MAX_WIDTH]}", "yellow")], to, margin)
    show_warnings(outcome, to=to, margin=margin + "  ")


def show_warnings(outcome: Mapping[str, Any], *, to: Console, margin: str = "") -> None:
    """What the turn ran without, one line for each. A message may quote an agent or a server."""
    for found in outcome.get("warnings", ()):
        _print([line(f"warning ({found['code']}): {found['message']}", "yellow")], to, margin)


def show_input(asked: Mapping[str, Any], *, to: Console, margin: str = "") -> None:
    """An input, as listed or as a frame, with its arguments whole: a person must see all that will run.

    Each of their rows is behind a gutter, so that no argument can pass for our own words, nor for another argument.
    """
    _print([line(f"? {what_waits(asked)}", "bold yellow")], to, margin)
    rows = [row for name, value in as_object(asked.get("args")).items() for row in _argument(name, value)]
    width, shown = max(2, to.width - len(margin + _GUTTER)), []
    for row in rows:
        first, *others = chop_cells(row.expandtabs(4), width) if to.is_terminal else [row]
        shown += [_GUTTER + first, *(_WRAPPED_GUTTER + piece for piece in others)]
    if shown:
        _print([Text(row) for row in shown], to, margin)
    if to.is_terminal and len(shown) > to.height - _ROWS_AROUND_AN_INPUT:
        say(f"{margin}That is {counted(len(shown), 'row')}: scroll up to see all of it.", "bold yellow", to=to)


def show_how_to_answer(asked: Mapping[str, Any], *, to: Console) -> None:
    command = f"turnpike respond {asked['input_id']}"
    answers = " --answer TEXT" * len(as_list(asked.get("questions")))
    say(f"  {command} allow{answers}\n  {command} deny --reason TEXT", "cyan", to=to)


def _check_status(outcome: Mapping[str, Any]) -> int:
    """0 also for a turn that had no check."""
    return outcome["check"]["exit_code"] if outcome.get("check") else 0


def _print(rows: list[Text], to: Console, margin: str) -> None:
    to.print(Text("\n").join(_behind(margin, row) for row in rows), soft_wrap=True)


def _behind(margin: str, row: Text) -> Text:
    return Text.assemble((margin if row else margin.rstrip(), "dim"), row)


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
