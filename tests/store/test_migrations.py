"""Files as earlier releases wrote them. They are never written again."""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from support import DATA, ROOT, dump, sql, store

import tuner
from tuner.hardware.identity import Model
from tuner.store import database
from tuner.store.database import writing
from tuner.store.migrations import current_device
from tuner.store.records import StoredDevice

FIRST = DATA / "format_1"
SECOND = ROOT / "tests" / "compatibility" / "release_0_2" / "files"
# One APU, as two versions of Mesa name it, with the ids that release 0.1 made of those names.
NAMES = {
    "9207a909cdcf": "AMD Radeon Graphics (gfx1103_r1)",
    "49f1959bc83f": "AMD Radeon 780M (phoenix)",
}
OLDER_ID, NEWER_ID = NAMES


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


def test_a_reader_leaves_the_file_as_it_is(old, device):
    before = old.read_bytes()
    assert tuner.best("add", device=device, db=old).match == "default"
    assert tuner.compare("many", db=old).devices[0].metrics == {}
    assert {path.name: path.read_bytes() for path in old.parent.iterdir()} == {old.name: before}


def test_a_reader_migrates_one_copy_until_the_file_changes(old, monkeypatch):
    copies, copy = [], database._copy_in_memory
    monkeypatch.setattr(database, "_copy_in_memory", lambda x: copies.append(x) or copy(x))
    counts = [tuner.compare("many", db=old).devices[0].trials for _ in range(2)]
    assert (counts, len(copies)) == ([2, 2], 1)
    sql(old, "UPDATE searches SET space = 'renamed'")
    assert tuner.compare("renamed", db=old).devices[0].trials == 2


@pytest.mark.parametrize(("start", "new_columns"), [(1, ("{}", "{}")), (2, ("{}",))])
def test_a_writer_migrates_to_format_3(old, start, new_columns):
    if start == 2:
        shutil.copyfile(SECOND / "database.sqlite", old)
    assert sql(old, "PRAGMA user_version") == [(start,)]
    tables = [name for (name,) in sql(old, "SELECT name FROM sqlite_master WHERE type = 'table'")]
    before = {name: sql(old, f"SELECT * FROM {name}") for name in tables}
    for name in ("trials", "finalists"):
        before[name] = [(*row, *new_columns) for row in before[name]]
    with writing(old):
        pass
    assert sql(old, "PRAGMA user_version") == [(3,)]
    assert {name: sql(old, f"SELECT * FROM {name}") for name in tables} == before
    with writing(old.with_name("new.db")):
        pass
    schema = "SELECT name, sql FROM sqlite_master ORDER BY name"
    assert sql(old, schema) == sql(old.with_name("new.db"), schema)


@pytest.fixture
def apu(device):
    today = Model("AMD", "gfx1103", compute_units=6, gibibytes=0, is_cpu=False).id
    return replace(
        device, id=today, name=NAMES[NEWER_ID], vendor="AMD", kind="apu", compute_units=12
    )


def store_under(old_id, db, apu, *timed):
    store(db, "add", replace(apu, id="so far", name=NAMES[old_id]), "8x8", *timed)
    sql(db, "UPDATE devices SET id = ? WHERE id = 'so far'", old_id)
    sql(db, "UPDATE searches SET device_id = ? WHERE device_id = 'so far'", old_id)


def test_results_under_an_old_id_are_found_and_a_writer_moves_them(db, apu):
    store_under(OLDER_ID, db, apu, ({"vec": 4}, 1), ({"vec": 2}, 2))
    before = db.read_bytes()
    found = tuner.best("add", device=apu, size="8x8")
    assert (found.match, found.config["vec"]) == ("exact", 4)
    assert tuner.compare("add", device=apu.id).devices[0].trials == 2
    with pytest.raises(tuner.RequestError, match=f"on a device that matches {OLDER_ID!r}"):
        tuner.compare("add", device=OLDER_ID)
    assert db.read_bytes() == before

    store(db, "add", apu, "8x8", ({"vec": 8}, 3))
    assert sql(db, "SELECT id FROM devices") == [(apu.id,)]
    assert sql(db, "SELECT device_id, count(*) FROM searches, trials") == [(apu.id, 3)]


def test_one_search_under_two_ids_keeps_the_trials_of_both(db, apu):
    store(db, "add", apu, "8x8", ({"vec": 2}, 2))
    store_under(OLDER_ID, db, apu, ({"vec": 4}, 1))
    (read,) = tuner.compare("add").devices
    assert (read.trials, read.config["vec"]) == (2, 4)
    with writing(db):
        pass
    assert sql(db, "SELECT device_id, time_ms FROM best") == [(apu.id, 1)]
    assert tuner.compare("add").devices == [read]


def test_two_old_ids_of_one_device_become_one_on_import(db, apu, tmp_path):
    older, newer, results = tmp_path / "older.db", tmp_path / "newer.db", tmp_path / "a.jsonl"
    store_under(OLDER_ID, older, apu, ({"vec": 4}, 1))
    store(newer, "add", apu, "8x8", ({"vec": 2}, 2))
    text = tuner.export(format="results", device=apu, db=newer).text
    results.write_text(text.replace(apu.id, NEWER_ID))
    before = dump(older)
    tuner.import_([older, results])
    assert sql(db, "SELECT device_id, count(*) FROM searches, trials") == [(apu.id, 2)]
    assert dump(older) == before


def test_an_old_id_without_results_makes_a_reader_copy_nothing(db, apu, monkeypatch):
    store_under(OLDER_ID, db, apu, ({}, 1))
    sql(
        db,
        "INSERT INTO devices SELECT ?, name, vendor, kind, architecture, limits FROM devices",
        apu.id,
    )
    sql(db, "UPDATE searches SET device_id = ?", apu.id)
    monkeypatch.delattr(database, "_copy_in_memory")
    assert tuner.best("add", device=apu, size="8x8").match == "exact"


@pytest.mark.parametrize(
    ("name", "its_id"),
    [("a76", "2107c0612ac3"), ("-cortex-a76", "9ef6511df1cd"), ("0xd0b", "86977b02401d")],
)
def test_each_released_id_of_an_arm_cpu_leads_to_todays(name, its_id):
    limits = json.dumps({"compute_units": 4, "global_memory": 2**33})
    today = Model("Arm", "a76", compute_units=4, gibibytes=0, is_cpu=True).id
    assert current_device(StoredDevice(its_id, name, "Arm", "cpu", "", limits)).id == today
