"""The outcomes of a batch, for a spreadsheet, for a program and for a person."""

from collections import Counter
from typing import NamedTuple

from rich.text import Text

from turnpike_cli.batch.attempts import Attempt, Outcome, Standing, total
from turnpike_cli.batch.output import TABLE, Output
from turnpike_cli.terminal import line, out, print_table, say, table
from turnpike_core.contract.replies import WarningFields
from turnpike_core.values.amounts import counted, dollars, duration
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.tables import Cell, as_csv
from turnpike_core.values.text import printable

_CELL_CHARACTERS = 30_000  # Excel holds 32,767 in a cell.
_BRIEF_CHARACTERS = 240
_COLUMN_CHARACTERS = 72
_STYLES = {"succeeded": "green", "running": "yellow", "incomplete": "yellow", "pending": "dim"}


class Result(NamedTuple):
    """A row of the table."""

    line: int
    name: str
    repo: str | None
    ref: str | None
    outcome: Outcome
    detail: str
    error_code: str | None
    check_exit_code: int | None
    files_changed: int | None
    patch: str | None
    attempts: int
    cost_usd: float | None
    seconds: float | None
    session_id: str | None
    warnings: list[WarningFields]
    result: str


def _result(standing: Standing, output: Output) -> Result:
    job, last = standing.job, standing.last or Attempt(key=standing.job.key, number=0)
    return Result(
        line=job.line,
        name=job.name,
        repo=job.workspace.get("repo"),
        ref=job.workspace.get("ref"),
        outcome=standing.outcome,
        detail=standing.detail,
        error_code=standing.obstacle[1] if standing.obstacle else last.error_code,
        check_exit_code=last.check_exit_code,
        files_changed=last.files_changed,
        patch=output.patch_name(standing),
        attempts=len(standing.attempts),
        cost_usd=standing.cost_usd,
        seconds=last.seconds,
        session_id=last.id if standing.last else None,
        warnings=last.warnings,
        result=last.result,
    )


def as_table(standings: list[Standing], output: Output) -> bytes:
    return as_csv([Result._fields, *(map(_cell, _result(standing, output)) for standing in standings)])


def _cell(value: Cell | list[WarningFields]) -> Cell:
    """People also read the table with `cat`."""
    if isinstance(value, list):
        value = "\n".join(f"{warning['code']}: {warning['message']}" for warning in value)
    return _shortened(printable(value), _CELL_CHARACTERS) if isinstance(value, str) else value


def as_json(standings: list[Standing], former: list[Attempt], output: Output) -> JsonObject:
    return {
        "directory": str(output.directory),
        "outcomes": Counter(standing.outcome for standing in standings),
        "total_cost_usd": total([standing.cost_usd for standing in standings]),
        "former_rows_cost_usd": total([attempt.cost_usd for attempt in former]),
        "rows": [_result(standing, output)._asdict() for standing in standings],
    }


def show(standings: list[Standing], former: list[Attempt], output: Output) -> None:
    numbers = "line", "files", "attempts", "time", "cost"
    made = table("line", "name", "outcome", *numbers[1:], "detail", numbers=numbers, ids=["name", "detail"])
    for row in (_result(standing, output) for standing in standings):
        files = "" if row.files_changed is None else row.files_changed
        time = "" if row.seconds is None else duration(row.seconds * 1000)
        cost = "" if row.cost_usd is None else dollars(row.cost_usd)
        cells = (
            files,
            row.attempts,
            time,
            cost,
            brief(row.detail, _COLUMN_CHARACTERS if out.is_terminal else _BRIEF_CHARACTERS),
        )
        made.add_row(line(row.line, "dim"), line(row.name), styled(row.outcome), *map(line, cells))
    print_table(made)
    summary = tally(standings)
    if (spent := total([standing.cost_usd for standing in standings])) is not None:
        summary += f" · {dollars(spent)} over all attempts"
    if spent := total([attempt.cost_usd for attempt in former]):
        summary += f", and {dollars(spent)} on rows that were since edited or removed"
    say(f"\n{summary}")
    if not output.read_only:
        say(f"The table is {output.directory / TABLE}, with the patches beside it.")


def tally(standings: list[Standing]) -> str:
    outcomes = Counter(standing.outcome for standing in standings).most_common()
    return f"{counted(len(standings), 'row')}: {', '.join(f'{count:,} {outcome}' for outcome, count in outcomes)}"


def styled(outcome: Outcome) -> Text:
    return line(outcome, _STYLES.get(outcome, "red"))


def brief(text: str, limit: int = _BRIEF_CHARACTERS) -> str:
    return _shortened(" ".join(text.split()), limit)


def _shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 1]}…"
