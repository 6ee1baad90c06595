"""Files as the first release wrote them. They are never written again."""

import json
import sqlite3
from contextlib import closing

import pytest
from support import DATA, sql

import tuner
from tuner.store.database import writing

FIRST = DATA / "format_1"


@pytest.fixture
def old(tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as connection:
        connection.executescript((FIRST / "database.sql").read_text())
    return tmp_path / "old.db"


def test_a_database_opens_whole(old):
    ((config, time_ms),) = sql(old, "SELECT config, time_ms FROM best")
    (optimum,) = tuner.compare("many", db=old).devices
    assert (optimum.config, optimum.time_ms, optimum.trials) == (json.loads(config), time_ms, 2)
    assert tuner.import_(old)[0].new_trials == 2


def test_a_results_file_holds_what_its_database_did(old):
    assert tuner.import_(FIRST / "results.jsonl")[0].new_trials == 2
    assert (
        tuner.compare("many").devices[0].config == tuner.compare("many", db=old).devices[0].config
    )
    assert tuner.import_(FIRST / "results.jsonl", db=old)[0].new_trials == 0


def test_a_writer_migrates_to_format_2_and_a_reader_needs_no_migration(old, device):
    tables = [name for (name,) in sql(old, "SELECT name FROM sqlite_master WHERE type = 'table'")]
    before = {name: sql(old, f"SELECT * FROM {name}") for name in tables}
    for name in ("trials", "finalists"):
        before[name] = [(*row, "{}") for row in before[name]]
    assert tuner.best("add", device=device, db=old).match == "default"
    assert sql(old, "PRAGMA user_version") == [(1,)]
    with writing(old):
        pass
    assert sql(old, "PRAGMA user_version") == [(2,)]
    assert {name: sql(old, f"SELECT * FROM {name}") for name in tables} == before
    with writing(old.with_name("new.db")):
        pass
    schema = "SELECT name, sql FROM sqlite_master ORDER BY name"
    assert sql(old, schema) == sql(old.with_name("new.db"), schema)
