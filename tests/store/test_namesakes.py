"""Virtual CPUs of two generations report one name, and so have one id."""

from dataclasses import replace

import pytest
from support import sql, store

import tuner
from tuner import folders

EPYCS = sorted(folders.RESULTS.glob("amd-epyc-*.jsonl"))
TRIALS = (
    "SELECT architecture, count(DISTINCT config || time_ms) FROM trials "
    "JOIN searches ON searches.id = search_id "
    "JOIN devices ON devices.id = device_id GROUP BY architecture"
)


@pytest.mark.parametrize("files", [EPYCS, EPYCS[::-1]])
def test_an_import_keeps_them_apart(db, tmp_path, files):
    apart = []
    for file in files:
        tuner.import_(file, space="add", db=tmp_path / f"{file.stem}.db")
        apart += sql(tmp_path / f"{file.stem}.db", TRIALS)
    tuner.import_(files, space="add")
    assert sql(db, TRIALS) == sorted(apart)
    assert [each.new_trials for each in tuner.import_(files[::-1], space="add")] == [0, 0]
    tuner.import_(db, db=tmp_path / f"{files[1].stem}.db")
    assert sql(tmp_path / f"{files[1].stem}.db", TRIALS) == sorted(apart)
    names = {each.short_name for each in tuner.compare("add").devices}
    assert names == {"EPYC (haswell)", "EPYC (skylake-avx512)"}
    assert tuner.export("add", device="all", size="any").text


def test_each_one_gets_its_own_winner_from_a_shared_database(device, db, tmp_path):
    old, new = (replace(device, name="AMD EPYC", architecture=name) for name in ("zen2", "zen4"))
    store(db, "add", old, "64x64", ({"vec": 4}, 2))
    assert tuner.best("add", device=new, size="64x64").match == "same_vendor"
    store(db, "add", replace(old, driver="PoCL 7"), "64x64", ({}, 3))
    store(db, "add", new, "64x64", ({"vec": 8}, 1))
    for each, vec in ((old, 4), (new, 8)):
        assert tuner.best("add", device=each, size="64x64", exact=True).config["vec"] == vec
        assert tuner.best("add", device=each, size="64x65").config["vec"] == vec
    assert sql(db, TRIALS) == [("zen2", 2), ("zen4", 1)]
    with pytest.raises(tuner.RequestError, match=r"(?s)zen2, for AMD EPYC.*zen4, for AMD EPYC"):
        tuner.export("add", format="csv")
    assert "zen4" in tuner.export("add", format="t4", device="zen4").text
    page = tuner.report(tmp_path / "page.html").read_text("utf-8")
    assert "3 searches" in page and "zen2" in page and "zen4" in page


def test_each_one_gets_its_own_memory_strategies(device, db):
    old, new = (replace(device, name="AMD EPYC", architecture=name) for name in ("zen2", "zen4"))
    pairs = ((old, "map"), (new, "use_host"))
    for each, strategy in pairs:
        store(db, "add", each, "64x64", ({"memory_in": strategy}, 1))
    for each, strategy in pairs:
        assert tuner.best("transpose", device=each).config["memory_in"] == strategy


def test_a_driver_that_does_not_know_the_architecture_has_the_same_cpu(device, db):
    cpu = replace(device, name="AMD EPYC", architecture="zen2")
    store(db, "add", cpu, "64x64", ({}, 1))
    store(db, "add", replace(cpu, architecture="AMD EPYC", driver="Intel"), "64x64", ({}, 1))
    store(db, "add", cpu, "32x32", ({}, 1))
    assert sql(db, "SELECT id, architecture FROM devices") == [(device.id, "zen2")]
