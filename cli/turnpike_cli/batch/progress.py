"""What a batch says on stderr while it runs: a line for each row that ends, and on a terminal a bar below those."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from turnpike_cli.batch import report
from turnpike_cli.batch.attempts import Standing, total
from turnpike_cli.terminal import err, line
from turnpike_core.values.amounts import dollars, duration

_ROWS_SHOWN = 8
_BAR_WIDTH = 24


class Progress:
    def __init__(self) -> None:
        self._all: list[Standing] = []
        self._ours: list[Standing] = []
        self._ended: Counter[bool] = Counter()
        """The rows that have ended in this run, by whether they succeeded."""
        self._told: set[str] = set()
        self._began = time.monotonic()

    @contextmanager
    def showing(self, standings: list[Standing], ours: list[Standing]) -> Iterator[None]:
        """`ours` are the rows that this run works on."""
        self._all, self._ours = standings, ours
        if not (ours and err.is_interactive):
            yield
            return
        live = Live(console=err, get_renderable=self._bar, transient=True, redirect_stdout=False, redirect_stderr=False)
        live.start(refresh=True)
        try:
            yield
        finally:
            with suppress(OSError):
                live.stop()

    def tell(self, text: str) -> None:
        self._print(line(text, "dim"))

    def tell_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self.tell(text)

    def finished(self, standing: Standing) -> None:
        self._ended[standing.outcome == "succeeded"] += 1
        count = line(f"[{self._ended.total()}/{len(self._ours)}] ", "dim")
        detail = f": {report.brief(standing.detail)}" if standing.detail else ""
        self._print(count + line(f"{standing.job.name} ") + report.styled(standing.outcome) + line(detail))
        if standing.last and not standing.obstacle:
            for warning in standing.last.warnings:
                self._print(line(f"  warning: {report.brief(warning['message'])}", "yellow"))

    def _print(self, text: Text) -> None:
        with suppress(OSError):  # The batch goes on when whoever read its progress has left.
            err.print(text, soft_wrap=True)

    def _bar(self) -> RenderableType:
        """This runs in a thread of rich's, so it only reads."""
        active = [standing for standing in self._ours if standing.activity]
        succeeded, others = self._ended[True], self._ended[False]
        cost = total([standing.cost_usd for standing in self._all])
        facts = [f"{succeeded + others}/{len(self._ours)}", f"{others} failed" if others else ""]
        facts += ["" if cost is None else dollars(cost), duration((time.monotonic() - self._began) * 1000)]
        bar = Table.grid(padding=(0, 2))
        bar.add_row(ProgressBar(len(self._ours), succeeded + others, _BAR_WIDTH), " · ".join(filter(None, facts)))
        rows = [line(f"  {standing.job.name}  ") + line(standing.activity, "dim") for standing in active[:_ROWS_SHOWN]]
        more = [line(f"  and {len(active) - _ROWS_SHOWN} more", "dim")] if active[_ROWS_SHOWN:] else []
        return Group(bar, *rows, *more)
