"""The files of one `opencode run`. Its database is filled from the log, and copied back as it changes."""

import sqlite3
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from turnpike_core.contract.turns import TurnWarning
from turnpike_core.errors import DiskFull, TranscriptNotSaved
from turnpike_core.runtime.files import FULL_DISK
from turnpike_core.values import jsonio
from turnpike_core.values.units import MiB
from turnpike_functions.agents.databases import Copies
from turnpike_functions.agents.driver import ProcessFiles
from turnpike_functions.agents.opencode import history, log
from turnpike_functions.agents.opencode.database import transaction
from turnpike_functions.agents.opencode.home import MAX_OUTPUT_BYTES, Folder
from turnpike_functions.agents.opencode.log import Log, Rows
from turnpike_functions.agents.opencode.protocol import OpenCodeProtocol
from turnpike_functions.agents.protocol import Ending, input_withdrawn


class SandboxedDatabase(NamedTuple):
    """How the handler uses a database in a sandbox, which it must not open."""

    copies: Copies
    statements: Path
    """The file from which the plugin repeats what the handler has written to its copy."""


class OpenCodeFiles(ProcessFiles):
    def __init__(
        self,
        protocol: OpenCodeProtocol,
        folder: Folder,
        database: Path,
        cwd: Path,
        rows: Rows,
        sandboxed: SandboxedDatabase | None = None,
    ) -> None:
        """`rows` are those of the log, and empty for a new conversation."""
        self._copies = sandboxed.copies if sandboxed else None
        self._statements = sandboxed.statements if sandboxed else None
        self._protocol, self._folder, self._database, self._cwd, self._rows = protocol, folder, database, cwd, rows
        self._native_id = protocol.native_id
        self._log = Log(folder.log, self._native_id, rows)
        self._saved: int | None = None
        """The last change that the log has, once the database is filled."""
        self._warnings: list[TurnWarning] = []

    def load_state(self) -> None:
        now_ms, rows, self._rows = time.time_ns() // 1_000_000, self._rows, {}
        rows = rows or {self._native_id: history.new_session(self._native_id, now_ms)}
        history.drop_unfinished_compactions(rows)
        history.set_model(rows[self._native_id], self._protocol.default_model)
        with transaction(self._database, self._copies, writes=True) as database:
            history.fit(rows, database.place_of(self._cwd), self._folder.live_outputs, now_ms)
            try:
                database.put(rows.values())
            except (sqlite3.IntegrityError, OverflowError, UnicodeError) as error:
                raise log.lost(self._native_id, f"its rows do not fit this OpenCode's database ({error})") from None
            database.track_changes()
        if self._statements:
            self._statements.write_bytes(jsonio.dumps(database.writes))
        self._saved = 0

    def save_state(self) -> None:
        with suppress(OSError):  # The review reports a failure that lasts.
            self._save()

    def review(self, ending: Ending) -> Ending:
        outcome = ending.outcome
        try:
            self._save()
            self._withdraw_refused_input()
        except OSError as error:
            if not outcome.is_error:
                kind = DiskFull if error.errno in FULL_DISK else TranscriptNotSaved
                return Ending(outcome.failed(kind(f"OpenCode's conversation was not saved: {error}")))
        return replace(ending, outcome=outcome.warned(self._warnings))

    def clean_up(self, pid: int | None) -> None:
        self.save_state()  # A turn that was cut short has had no review.
        self._folder.close()

    def _save(self) -> None:
        if self._saved is None:
            return
        with transaction(self._database, self._copies) as database:
            rows, last = database.changes(self._saved)
            if rows and not self._folder.log.exists():  # A new conversation's log begins with its session.
                rows = list(database.conversation(self._native_id).values())
        for output in filter(None, map(log.output_of, rows)):
            if not self._folder.keep_output(self._folder.live_outputs / output.name):
                said = f"{output}, a tool's whole output, is over {MAX_OUTPUT_BYTES // MiB} MiB and was not kept"
                self._warnings.append(TurnWarning(code="files_left_behind", message=said))
        self._log.append(rows)
        self._saved = last

    def _withdraw_refused_input(self) -> None:
        if (error := self._protocol.progress.api_error) and error.blames_input:
            with transaction(self._database, self._copies) as database:
                rows = database.conversation(self._native_id)
            self._log.append(parts := history.without_refused_input(rows, self._native_id, media=error.names_media))
            self._warnings += [input_withdrawn("some input")] if parts else []
