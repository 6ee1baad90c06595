"""cltune's own databases and results files, into a database."""

import gzip
from dataclasses import replace

import pytest
from foreign import saved
from support import ROOT, dump, sql, store

import tuner
from tuner.store.database import writing
from tuner.store.writer import add_probe

FIGURES = {"quick": True, "bytes": 2**20, "failures": {}}


@pytest.fixture
def other(tmp_path, device):
    path = tmp_path / "other.db"
    store(path, "add", device, "64x64", ({"vec": 4}, 2.0), ({"vec": 2}, 3.0), ({"vec": 8}, None))
    with writing(path) as opened:
        add_probe(opened, device, FIGURES)
    return path


@pytest.fixture(params=["database", "gzipped database", "results", "gzipped results"])
def file(request, other, device, tmp_path):
    content = other.read_bytes()
    if "results" in request.param:
        content = tuner.export(format="results", device=device, db=other).text.encode()
    return saved(tmp_path, "file", gzip.compress(content) if "gz" in request.param else content)


def served(device):
    found = tuner.best("add", device=device, size="64x64", exact=True)
    return found.config["vec"], found.time_ms


def test_a_merged_search_is_served_and_merged_once(file, device, db):
    (done,) = tuner.import_(file)
    assert (done.searches, done.new_trials, done.new_probes) == (1, 3, 1)
    assert served(device) == (4, 2.0)
    before = dump(db)
    assert tuner.import_([file, file])[1].new_trials == 0
    assert dump(db) == before


@pytest.mark.parametrize(("own_ms", "expected"), [(1.0, (1, 1.0)), (5.0, (4, 2.0))])
def test_the_faster_winner_keeps_the_title(file, device, db, own_ms, expected):
    store(db, "add", device, "64x64", ({"vec": 1}, own_ms))
    for _ in range(2):
        tuner.import_(file)
        assert served(device) == expected
    assert sql(db, "SELECT count(*) FROM trials") == [(4,)]


def test_a_copy_is_whole_and_can_go_back(other, device, db):
    tuner.import_(other)
    assert dump(db) == dump(other)
    store(db, "add", device, "64x64", ({"vec": 16}, 1.0))
    assert tuner.import_(db, db=other)[0].new_trials == 1
    assert dump(db) == dump(other)


def test_a_failed_run_off_travels_too(other, device):
    sql(other, "UPDATE finalists SET status = 'wrong', won = 0, time_ms = NULL")
    tuner.import_(other)
    assert served(device) == (2, 3.0)


def test_another_template_is_not_taken_for_this_one(other, device):
    sql(other, "UPDATE searches SET fingerprint = 'another'")
    tuner.import_(other)
    with pytest.raises(tuner.NotTunedError, match="outdated"):
        served(device)


def test_space_selects(other, device, db):
    store(other, "transpose", replace(device, id="b", name="B"), "64x64", ({}, 1.0))
    assert tuner.import_(other, space="transpose")[0].spaces == ["transpose"]
    with pytest.raises(tuner.RequestError, match="only of add, transpose"):
        tuner.import_(other, space="gemm")
    with pytest.raises(tuner.RequestError, match="is the database itself"):
        tuner.import_(db)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("UPDATE trials SET time_ms = 0 WHERE id = 1", "wrong status or time"),
        ("UPDATE trials SET config = 'import os'", "its JSON is broken"),
        ("UPDATE searches SET objective = 'joules'", "wrong objective"),
        ("UPDATE devices SET name = char(27) || '[2J'", "not plain text"),
        ('UPDATE probes SET figures = \'{"memory": {"copy": 1}}\'', "wrong kind of value"),
        ("DROP TABLE runs", "no such table"),
        ("PRAGMA user_version = 99", "newer cltune"),
    ],
)
def test_a_damaged_database_changes_nothing(other, db, damage, message):
    sql(other, damage)
    with pytest.raises(tuner.RequestError, match=rf"other\.db.*{message}"):
        tuner.import_(other)
    assert not db.exists()


def test_the_starter_results_compare_alike_once_imported(db, monkeypatch):
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    shipped = tuner.compare("gemm", size="1024x1024x1024", objective="call")
    files = sorted((ROOT / "results").glob("*.jsonl"))
    tuner.import_([path for path in files if '"gemm"' in path.read_text()], space="gemm")
    merged = tuner.compare("gemm", size="1024x1024x1024", objective="call")
    assert {each.origin for each in merged.devices} == {"own"}
    assert merged.portability == shipped.portability
    assert [each.config for each in merged.devices] == [each.config for each in shipped.devices]
