"""Importing and exporting one agent's sessions."""

from collections.abc import Awaitable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from turnpike_cli.migrate import transcripts
from turnpike_cli.migrate.records import StateRecords
from turnpike_cli.migrate.transcripts import Ahead
from turnpike_core.contract.turns import Record
from turnpike_core.errors import InvalidRequest, TranscriptLost, TranscriptTooLarge
from turnpike_core.runtime.threads import in_thread
from turnpike_core.store import Store
from turnpike_core.store.keys import SessionKey, session_key
from turnpike_core.store.sessions import SessionView
from turnpike_core.values.jsonio import JsonObject
from turnpike_functions.agents.driver import Driver
from turnpike_functions.transcripts.borrowing import take_over
from turnpike_functions.transcripts.files import path_in
from turnpike_functions.transcripts.mirror import Mirror
from turnpike_functions.transcripts.restoring import StoredTranscript
from turnpike_functions.transcripts.staging import install, staging

Result = Literal["copied", "same", "kept", "diverged", "busy", "incomplete", "failed"]


@dataclass(frozen=True)
class MoveReport:
    result: Result
    note: str = ""

    @property
    def needs_attention(self) -> bool:
        return self.result not in ("copied", "same", "kept")


_BUSY = MoveReport("busy", "it has a live turn; run this again when that has ended")
_DIVERGED = MoveReport("diverged", "each side has turns that the other lacks; both are left as they are")


@dataclass(frozen=True)
class Mover:
    store: Store
    agent: Driver
    max_transcript_bytes: int
    dry_run: bool

    async def import_session(self, value: object, *, pool: str | None, workspaces: bool) -> MoveReport:
        """Import the session of a stock worker's record."""
        return await _or_failed(self._import(value, pool, workspaces))

    async def export_session(self, session_id: str, state: StateRecords) -> MoveReport:
        return await _or_failed(self._export(session_id, state))

    async def _import(self, value: object, pool: str | None, workspaces: bool) -> MoveReport:
        stock = self.agent.entry.contract.read_record(value)
        ours = await self.store.sessions.read(self._key(stock), manifest=True)
        if ours.live:
            return _BUSY
        await self._collect(stock, ours.record)
        ahead = await self._ahead(stock, ours)
        if ahead is Ahead.BOTH:
            return _DIVERGED
        if ahead is Ahead.TURNPIKE:
            return MoveReport("kept", "Turnpike's has gone further")
        # A record is imported even without its transcript, so that its next turn fails and does not begin afresh.
        lost = stock.native_id and not (ours.manifest or self.agent.transcript_files(stock.native_id))
        incomplete = MoveReport("incomplete", f"its transcript is not under {self.agent.home}; import it where it is")
        if ahead is Ahead.NEITHER:
            return incomplete if lost else MoveReport("same")

        mirror = Mirror(self.agent, None, {}, self.max_transcript_bytes)
        change = (await in_thread(mirror.growth, stock.native_id)).change
        record = self._imported(stock, ours.record, pool, workspaces)
        name = self.agent.entry.contract.name
        if not self.dry_run and not await self.store.sessions.bring_in(name, record, change, ours.last_lease):
            return _BUSY
        if stock.status == "working" and not lost:
            return MoveReport("copied", "it was in a turn; if the stock worker still runs, import it again later")
        return incomplete if lost else MoveReport("copied")

    def _imported(self, stock: Record, ours: Record | None, pool: str | None, workspaces: bool) -> Record:
        ours = ours or Record(session_id=stock.session_id)
        return stock.model_copy(
            update={
                "cwd": "" if not stock.cwd and (workspaces or ours.cwd == "") else self._directory(stock),
                "pool": pool or ours.pool,
                "account": ours.account,
                "status": "error" if stock.status == "working" else stock.status,
                "turns": max(stock.turns, ours.turns),
                "cost_usd": max(stock.cost_usd, ours.cost_usd),  # A stock worker may drop the cost from its record.
                "updated_at_ms": max(stock.updated_at_ms, ours.updated_at_ms),
            }
        )

    def _directory(self, stock: Record) -> str | None:
        """An empty or relative `cwd` is within the stock worker's own directory, which only the transcript names."""
        if stock.native_id and not Path(stock.cwd or "").is_absolute():
            return transcripts.directory_of(self.agent, stock.native_id) or stock.cwd or None
        return stock.cwd or None

    async def _export(self, session_id: str, state: StateRecords) -> MoveReport:
        contract = self.agent.entry.contract
        ours = await self.store.sessions.read(session_key(contract.name, session_id), manifest=True)
        if ours.record is None:
            return MoveReport("failed", "it has just been deleted")
        if ours.live:
            return _BUSY
        stock = await state.get(contract, session_id)
        if ours.borrowed_id and not (stock and stock.native_id) and not self.dry_run:
            has_ids = await self._give_own_ids(ours.record, ours, ours.borrowed_id)
            return await self._export(session_id, state) if has_ids else _BUSY
        await self._collect(ours.record)
        ahead = await self._ahead(stock, ours)
        if ahead is Ahead.BOTH:
            return _DIVERGED
        if ahead is Ahead.STOCK:
            return MoveReport("kept", "the stock worker's has gone further")
        if ours.record.native_id and not ours.manifest:
            return MoveReport("incomplete", "its transcript is not in Redis")
        if ahead is Ahead.NEITHER:
            await self._deliver(ours.record)  # An earlier export may have been cut short after it wrote the files.
            # The state mirror cannot name local files, and the stock worker would not find the conversation.
            if not self.dry_run and (local_fields := self._local_fields(ours.record)):
                await state.set(contract, ours.record, local_fields)
            return MoveReport("same")

        if not self.dry_run:
            if ours.record.native_id:
                await self._write_files(self._stored(ours.record, ours, ours.record.native_id))
            await self._deliver(ours.record)
            await state.set(contract, ours.record, self._local_fields(ours.record))
        if ours.record.cwd == "" and ours.snapshot:
            return MoveReport("copied", "its files stay in its workspace; `turnpike workspace export` writes them out")
        return MoveReport("copied")

    async def _collect(self, *records: Record | None) -> None:
        for native_id in {record.native_id for record in records if record and record.native_id}:
            await in_thread(self.agent.collect, native_id)

    async def _deliver(self, record: Record) -> None:
        if record.native_id and not self.dry_run:
            await in_thread(self.agent.deliver, record.native_id, record.cwd or "")

    def _local_fields(self, record: Record) -> JsonObject:
        return self.agent.local_record_fields(record.native_id) if record.native_id else {}

    async def _write_files(self, stored: StoredTranscript) -> None:
        home, local = self.agent.home, self.agent.transcript_files(stored.native_id)
        for name, old_name in transcripts.moved(local, stored.manifest, stored.native_id).items():
            install(path_in(home, old_name), path_in(home, name))  # The CLI would resume a copy at the old path.
        async with staging(home, stored.incarnation) as folder:
            # The files that `_ahead` reads come last, so that an export that was cut short is taken up again.
            for name in sorted(stored.manifest, key=lambda name: name.endswith(".jsonl")):
                if not transcripts.is_equal(path := path_in(home, name), stored.manifest[name]):
                    install(await stored.download(name, folder), path)

    async def _give_own_ids(self, record: Record, ours: SessionView, borrowed_id: str) -> bool:
        """Do for a fork what its first handler would, so that both sides have one id. False if it has run since."""
        lent = self._stored(record, ours, borrowed_id)
        workspace = self.agent.settings.workspaces_dir / lent.session
        made: list[str] = []
        try:
            change = await take_over(self.agent, lent, Path(record.cwd or workspace), workspace, made.append)
            if await self.store.sessions.bring_in(self.agent.entry.contract.name, record, change, ours.last_lease):
                made.clear()
            return not made
        finally:
            for native_id in made:
                await in_thread(self.agent.forget, native_id)

    async def _ahead(self, stock: Record | None, ours: SessionView) -> Ahead:
        """Which side has gone further. Transcripts decide first, as the state mirror makes both records look alike."""
        if (record := ours.record) is None:
            return Ahead.STOCK
        if ours.borrowed_id:  # A fork that has not run has a conversation, and no stock worker can have that one.
            return Ahead.BOTH if stock and stock.native_id else Ahead.TURNPIKE
        files = Ahead.NEITHER
        if record.native_id:
            files = await transcripts.compare(self.agent, self._stored(record, ours, record.native_id))
        if stock is None or (record.native_id and not stock.native_id):
            return files if Ahead.STOCK in files else Ahead.TURNPIKE
        if stock.native_id == record.native_id:
            return files or _further(stock.updated_at_ms, record.updated_at_ms)
        if record.native_id is None and ours.last_lease is None:  # Turnpike has never prompted this session.
            return Ahead.STOCK
        # One side has forked or begun a new conversation. It is ahead only if its files, turns and time all say so.
        turns = _further(stock.turns, record.turns) or Ahead.BOTH
        return files | turns | _further(stock.updated_at_ms, record.updated_at_ms)

    def _stored(self, record: Record, ours: SessionView, native_id: str) -> StoredTranscript:
        return StoredTranscript(self.store.transcripts, self._key(record), ours.incarnation, native_id, ours.manifest)

    def _key(self, record: Record) -> SessionKey:
        return session_key(self.agent.entry.contract.name, record.session_id)


def _further(stock: int, turnpike: int) -> Ahead:
    return Ahead.NEITHER if stock == turnpike else Ahead.STOCK if stock > turnpike else Ahead.TURNPIKE


async def _or_failed(moving: Awaitable[MoveReport]) -> MoveReport:
    """Report one session's error as its result, so that the other sessions are still moved."""
    try:
        return await moving
    except (InvalidRequest, TranscriptLost, TranscriptTooLarge, OSError) as error:
        return MoveReport("failed", str(error))
