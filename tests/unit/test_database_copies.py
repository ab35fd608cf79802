"""Reading a database that a sandbox writes."""

import os
import sqlite3
from contextlib import closing

import pytest

from turnpike_functions.agents import databases
from turnpike_functions.agents.databases import Copies

MAX_BYTES = 2**22


@pytest.fixture
def live(tmp_path):
    with closing(sqlite3.connect(tmp_path / "live", isolation_level=None)) as database:
        database.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL; CREATE TABLE t (a)")
        yield database


@pytest.fixture
def read(tmp_path):
    copies = Copies(tmp_path / "private", MAX_BYTES)

    def read(first="SELECT 1", mode="ro"):
        with copies.opened(tmp_path / "live", mode, 5) as database, database:
            database.execute(first)
            return [value for (value,) in database.execute("SELECT a FROM t")]

    return read


def test_a_copy_has_every_commit_through_restarts_of_the_log_and_no_write_reaches_the_original(live, read):
    written = []
    for step, checkpoint in enumerate((None, "PASSIVE", None, "RESTART", None, "TRUNCATE", None)):
        written.append(f"{step}" * (300_000 if step == 1 else 5))
        live.execute("INSERT INTO t VALUES (?)", written[-1:])
        if checkpoint:
            live.execute(f"PRAGMA wal_checkpoint({checkpoint})")
        assert read() == written
    assert read("DELETE FROM t", "rw") == []
    live.executescript("BEGIN; INSERT INTO t VALUES ('not committed')")
    assert read() == written


def test_a_log_that_starts_again_during_the_copy_loses_no_row(live, read, monkeypatch):
    live.executescript("CREATE TABLE other (a); INSERT INTO t VALUES (1)")
    frames = databases._frames

    def restarting_first(wal):
        monkeypatch.setattr(databases, "_frames", frames)
        live.executescript("PRAGMA wal_checkpoint(RESTART); INSERT INTO other VALUES (2)")
        return frames(wal)

    monkeypatch.setattr(databases, "_frames", restarting_first)
    assert read() == [1]


def test_no_file_beside_the_database_is_opened_but_its_log(live, read, tmp_path):
    live.execute("INSERT INTO t VALUES (1)")
    os.mkfifo(tmp_path / "live-journal")
    try:
        assert read() == [1]
    finally:
        (tmp_path / "live-journal").unlink()


@pytest.mark.parametrize(
    "schema",
    [
        "DROP TABLE t; CREATE VIEW T AS SELECT 1 a",
        "DROP TABLE t; CREATE TABLE t (b, a AS (printf('%9d', b))); INSERT INTO t VALUES (1)",
        "INSERT INTO t VALUES (x'00')",
        "DROP TABLE t; CREATE TABLE t (b); WITH n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n LIMIT 2000)"
        f" INSERT INTO t SELECT i FROM n; ALTER TABLE t ADD a DEFAULT '{'a' * 10_000}'",
    ],
    ids=["a view", "a computed column", "binary data", "a default that outgrows the file"],
)
def test_a_schema_is_not_obeyed(live, read, schema):
    live.executescript(schema)
    with pytest.raises(OSError, match="cannot be used"):
        read()


def test_a_trigger_does_not_run(live, read):
    live.execute("CREATE TRIGGER more AFTER INSERT ON t BEGIN INSERT INTO t VALUES (2); END")
    assert read("INSERT INTO t VALUES (1)", "rw") == [1]


@pytest.mark.parametrize(("name", "size", "said"), [("live-wal", None, "regular"), ("live", 2**40, "more than")])
def test_a_pipe_or_a_vast_file_is_an_error(tmp_path, read, name, size, said):
    (tmp_path / "live").touch()
    os.truncate(tmp_path / name, size) if size else os.mkfifo(tmp_path / name)
    with pytest.raises(OSError, match=said):
        read()
