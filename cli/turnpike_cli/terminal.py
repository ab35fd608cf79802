"""What commands print with. Text from users and agents stays text: it is never markup, nor an escape sequence."""

import errno
import json
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from turnpike_core.values.text import printable


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Raise, where rich would exit at once, because the command may first have to stop a turn."""
        self.quiet = True
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))


out = _Console(markup=False, emoji=False, highlight=False)
err = _Console(markup=False, emoji=False, highlight=False, stderr=True)

STATUS_STYLES = {"working": "yellow", "done": "green", "error": "red"}


def line(text: object, style: str = "") -> Text:
    """The text on one line, with newlines and control characters escaped."""
    return Text(printable(str(text)).replace("\n", "\\n").replace("\t", " "), style)


def say(text: str, style: str = "", *, to: Console = out) -> None:
    """Print the text and leave its wrapping to the terminal, so that ids and commands can be copied."""
    to.print(Text(printable(text), style), soft_wrap=True)


def note(text: str) -> None:
    say(text, "dim", to=err)


def working(text: str, *, shown: bool = True) -> AbstractContextManager[object]:
    """Show a spinner and the text while the block runs, on a terminal only."""
    return out.status(line(text, "dim"), spinner_style="cyan") if shown and out.is_terminal else nullcontext()


def print_json(value: object) -> None:
    """Print one line of ASCII, which can hold no escape sequence for a terminal."""
    sys.stdout.write(json.dumps(value) + "\n")
    sys.stdout.flush()


def table(*columns: str, numbers: Iterable[str] = (), ids: Iterable[str] = ()) -> Table:
    """The columns in `numbers` are aligned right. When room is short, only the columns in `ids` are wrapped."""
    made = Table(box=None, pad_edge=False, header_style="dim")
    for column in columns:
        justify = "right" if column in numbers else "left"
        made.add_column(column, justify=justify, no_wrap=column not in ids, overflow="fold")  # type: ignore[arg-type]
    return made


def facts(rows: Mapping[str, str | Text | None]) -> Table:
    """A table of names and values. A value of None leaves its row out."""
    made = table("name", "value", ids=["value"])
    made.show_header = False
    for name, value in rows.items():
        if value is not None:
            made.add_row(line(name, "dim"), value if isinstance(value, Text) else line(value))
    return made


def print_table(made: RenderableType) -> None:
    """In a pipe a row is one line, however long."""
    if out.is_terminal:
        out.print(made)
        return
    for row in out.render_lines(made, out.options.update_width(100_000), pad=False):
        say("".join(segment.text for segment in row).rstrip())
