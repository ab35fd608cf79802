"""A row as the request that it makes, and the key by which a later run knows it again."""

import hashlib
import json
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

from turnpike_cli.batch.rows import BadLine, Cells, Row, Sheet
from turnpike_core.agents import AGENTS
from turnpike_core.config.settings import Settings
from turnpike_core.contract.workspace import WorkspaceSource, check_source
from turnpike_core.errors import ConfigError, InvalidRequest
from turnpike_core.values.amounts import counted
from turnpike_core.values.jsonio import JsonObject
from turnpike_core.values.shapes import as_object

PREFIX = "batch-"
_OF_THE_WORKSPACE = ("repo", "ref", "setup")
_NAME_CHARACTERS = 48  # At four bytes each, a file's name stays under 255.
_FAULTS_SHOWN = 20
# Only the relay knows which transports and paths it allows. The other rules for a source hold everywhere.
_ANY_SOURCE = Settings.model_construct(repo_transports=("https", "http", "ssh", "git"), repo_paths=("/",))


@dataclass(frozen=True)
class Job:
    line: int
    key: str
    """Follows from the work that is asked for, and not from the row's place, its name or its file."""
    name: str
    """For people and for files. No other job of the batch has it, in any case of letters."""
    request: JsonObject

    @property
    def workspace(self) -> Cells:
        return dict(self.request["workspace"])


@dataclass(frozen=True)
class Order:
    """What the command line says about every row."""

    agent: str
    cells: Cells
    """For the rows that leave these empty."""
    fields: JsonObject
    round: str = ""
    scripted: bool = False
    """A trial against the scripted model must not pass for the real work."""


def plan(path: Path, sheet: Sheet, order: Order) -> list[Job]:
    """Raises `ConfigError`, which names each bad row."""
    jobs: dict[str, Job] = {}
    faults = []
    has_repos = any("repo" in row.cells for row in sheet.rows)
    for row in sheet.rows:
        cells = sheet.defaults | order.cells | row.cells
        try:
            if has_repos and "repo" not in cells:
                raise BadLine(row.line, "it has no repo, though other rows have one")
            job = _job(row, cells, order)
            if (first := jobs.setdefault(job.key, job)) is not job:
                raise BadLine(row.line, f"it has the same repo, ref, prompt and check as line {first.line}; keep one")
        except BadLine as fault:
            faults.append(f"{path}, {fault}")
    if faults:
        more = f", of which these are the first {_FAULTS_SHOWN}" if faults[_FAULTS_SHOWN:] else ""
        heading = f"nothing was started, because of {counted(len(faults), 'bad row')}{more}:"
        raise ConfigError("\n".join([heading, *faults[:_FAULTS_SHOWN]]))
    uses = Counter(job.name.casefold() for job in jobs.values())
    return [job if uses[job.name.casefold()] == 1 else _with_own_name(job) for job in jobs.values()]


def _job(row: Row, cells: Cells, order: Order) -> Job:
    if not row.cells.keys() & {"repo", "ref", "prompt"}:
        raise BadLine(row.line, "it has neither a repo nor a prompt")
    if "prompt" not in cells:
        raise BadLine(row.line, "it has no prompt; give it one, or give --prompt")
    if re.match(r"[^/]*:.*\s", cells.get("repo", "")):
        raise BadLine(row.line, "repo is a URL with a space in it; give a ref in a column of its own")
    # Without a workspace, even an empty one, all rows would work in a configured `cwd` and leave no patch.
    source = as_object(order.fields.get("workspace")) | {
        name: cells[name] for name in _OF_THE_WORKSPACE if name in cells
    }
    fields = {name: cell for name, cell in cells.items() if name not in (*_OF_THE_WORKSPACE, "name")}
    request = order.fields | fields | {"workspace": source}
    try:
        AGENTS[order.agent].contract.request_model.parse(request)
        check_source(WorkspaceSource.parse(source), _ANY_SOURCE)
    except InvalidRequest as error:
        raise BadLine(row.line, str(error).removeprefix("invalid request: ").replace("workspace.", "")) from None

    # How the work is done is left out, so that a higher cap or another model repeats only the rows that failed.
    work = [source.get("repo"), source.get("ref"), *map(request.get, ("prompt", "check", "files", "images"))]
    digest = hashlib.sha256(json.dumps([order.agent, order.round, order.scripted, work]).encode()).hexdigest()[:16]
    repo = re.split("[/:]", source.get("repo", "").rstrip("/").removesuffix(".git").rstrip("/"))[-1]
    key = PREFIX + "-".join([*re.findall("[a-z0-9]+", repo.lower()[:24]), digest])
    own_repo = repo if "repo" in row.cells else ""
    name = cells.get("name") or own_repo or row.cells.get("prompt") or row.cells.get("ref", "")
    return Job(row.line, key, _file_name(name) or digest, request)


def _file_name(text: str) -> str:
    """Letters, digits and a few signs: nothing that a shell, a terminal or a spreadsheet would act on."""
    kept = (c if unicodedata.category(c)[0] in "LMN" or c in "._" else " " for c in unicodedata.normalize("NFC", text))
    return "-".join("".join(kept).split()).lstrip(".-")[:_NAME_CHARACTERS].rstrip(".-")


def _with_own_name(job: Job) -> Job:
    return replace(job, name=f"{job.name}+{job.key[-8:]}")  # No name has a `+` of its own.
