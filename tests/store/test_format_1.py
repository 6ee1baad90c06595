"""Files as the first release wrote them. They are never written again."""

import json
import sqlite3
from contextlib import closing

import pytest
from support import DATA, sql

import tuner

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
