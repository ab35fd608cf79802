"""A turn on the screen while it runs."""

import time
from typing import Self

from rich.console import Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from turnpike_cli import frames
from turnpike_cli.terminal import dollars, duration, err, line, out
from turnpike_core.agents import AGENTS
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.text import printable

_DRAFT_LINES = 8


class Display:
    """On a terminal, a temporary status line says what the turn is doing, under the message that is being written.

    Elsewhere the agent's words go to stdout and all else to stderr, unless `together`.
    """

    def __init__(self, agent: str, *, margin: str = "", together: bool = False, silent: bool = False) -> None:
        self._contract = AGENTS[agent].contract
        self.animated = not silent and out.is_terminal and err.is_terminal and not out.is_dumb_terminal
        self.stopping = False
        self._work = out if together or self.animated else err
        self._margin, self._silent = margin, silent
        self._began = time.monotonic()
        self._doing = "Calling"
        self._draft: dict[int, str] = {}
        self._draft_from = 0
        self._spinner = Spinner("dots", style="cyan")
        self._live = Live(
            console=out,
            get_renderable=self._status_lines,
            refresh_per_second=12,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def __enter__(self) -> Self:
        if self.animated:
            self._live.start(refresh=True)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._live.stop()

    def frame(self, frame: JsonObject) -> None:
        if not self._silent:
            frames.show(frame, words=out, work=self._work, margin=self._margin)

    def raw(self, seq: int, line: JsonObject) -> None:
        # `_draft` is replaced and never changed, since `Live` reads it from a thread.
        if self._contract.ends_draft(line):
            self._draft_from = max(self._draft_from, seq)
            self._draft = {at: text for at, text in self._draft.items() if at > seq}
        elif seq >= self._draft_from and (text := self._contract.draft_text(line)):
            self._draft = self._draft | {seq: text}

    def running(self, handler: str) -> None:
        self._doing = f"Running on handler {handler}"

    def waiting(self, reason: str) -> None:
        if reason != self._doing and not self.animated:
            err.print(line(f"{self._margin}{reason}.", "dim"), soft_wrap=True)
        self._doing = reason

    def end(self, reply: JsonObject, cost_before: float | None, *, figures: bool = True) -> None:
        """A reply has only the session's total cost, so the turn's own is known only with `cost_before`."""
        facts = [f"handler {reply['handler']}"] if reply.get("handler") else []
        if figures:
            facts.append(duration((time.monotonic() - self._began) * 1000))
        if figures and (total := reply.get("total_cost_usd")):
            in_all = f"{dollars(total)} in all"
            if cost_before is None:
                facts.append(in_all)
            else:
                facts.append(dollars(total - cost_before) + (f" ({in_all})" if cost_before else ""))
        frames.show_end(reply, facts, to=self._work, margin=self._margin)

    def _status_lines(self) -> RenderableType:
        doing = "Stopping; Ctrl-C again leaves at once" if self.stopping else self._doing
        self._spinner.text = line(f"{doing} · {time.monotonic() - self._began:.0f}s", "dim")
        draft = self._draft
        text = "".join(draft[seq] for seq in sorted(draft))[-_DRAFT_LINES * out.width :]
        rows = Text(printable(text)).wrap(out, out.width)[-_DRAFT_LINES:] if text else []
        return Group(*rows, Text(self._margin, end=""), self._spinner)
