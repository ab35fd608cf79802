"""A turn on the screen while it runs."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from rich.console import Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from turnpike_cli import frames
from turnpike_cli.terminal import err, line, out, say
from turnpike_core.agents import AGENTS
from turnpike_core.values.amounts import dollars, duration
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
        self.hint = ""
        self.messages = frames.SeenMessages()
        self._work = out if together or self.animated else err
        self.aside = out if self.animated else err
        """Where to print beside the turn. Only the console that has the status line keeps clear of that."""
        self._margin, self._silent = margin, silent
        self._began = time.monotonic()
        self._doing = "Calling"
        self._draft: dict[int, str] = {}
        self._draft_from = 0
        self._typing = ""
        self._held: list[JsonObject] | None = None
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

    @contextmanager
    def holding_back(self) -> Iterator[None]:
        """Show nothing of the agent's until the block ends. Between an input and its prompt, it could pass for that."""
        self._held = held = list[JsonObject]()
        try:
            yield
        finally:
            self._held = None
            for frame in held:
                self.frame(frame)

    def frame(self, frame: JsonObject) -> None:
        if self._held is not None:
            self._held.append(frame)
        # An input is shown by whoever attends to it, and only while it is open.
        elif not self._silent and frame.get("type") != "input_requested" and self.messages.is_news(frame):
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

    def note(self, text: str) -> None:
        say(text, "dim", to=self.aside)

    def typing(self, text: str) -> None:
        if text != self._typing:
            self._typing = text
            self._live.refresh()

    def typed(self, text: str) -> None:
        say(text, "italic")

    def typing_ended(self) -> None:
        self.hint = self._typing = ""

    def not_sent(self, text: str, why: str) -> None:
        say(f"Not sent ({why}): {text}", "yellow")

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
        self._began = time.monotonic()

    def _status_lines(self) -> RenderableType:
        doing = "Stopping; Ctrl-C again leaves at once" if self.stopping else self._doing
        typing, draft = self._typing, self._draft if self._held is None else {}
        hint = f" · {self.hint}" if self.hint and not (typing or self.stopping) else ""
        self._spinner.text = line(f"{doing} · {time.monotonic() - self._began:.0f}s{hint}", "dim")
        written = _last_rows("".join(draft[seq] for seq in sorted(draft)))
        return Group(*written, Text(self._margin, end=""), self._spinner, *_last_rows(typing and f"{typing}█"))


def _last_rows(text: str) -> list[Text]:
    return list(Text(printable(text[-_DRAFT_LINES * out.width :])).wrap(out, out.width))[-_DRAFT_LINES:] if text else []
