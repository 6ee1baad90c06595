"""An application ships results files, which go in front of the starter results."""

import os

import numpy as np
import pytest
from support import cltune_json, doubling, store

import tuner
from tuner import folders


def shipped(folder, device, space, size, config):
    """Writes a results file, as the application's author would."""
    folder.mkdir(exist_ok=True)
    db, out = folder.parent / f"{folder.name}.db", folder / "tuned.jsonl"
    store(db, space, device, size, (config, 1.0))
    tuner.export(format="results", device=device, db=db, out=out)
    return out


def test_they_come_after_the_database_and_before_the_starter_results(
    device, db, tmp_path, monkeypatch
):
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    file = shipped(tmp_path / "app", device, "add", "100x100", {"vec": 2, "group": 64})

    def vec(size, **options):
        return tuner.best("add", device=device, size=size, **options).config["vec"]

    plain = vec("120x100")
    assert plain != 2
    for results in (file, str(file.parent), [file.parent, file]):
        assert (vec("100x100", results=results), vec("120x100", results=results)) == (2, 2)
    # Other spaces still get the starter results.
    assert tuner.best("histogram", results=file) == tuner.best("histogram")
    for setting in (
        file,
        file.parent,
        f"{file.parent}{os.pathsep}",
        os.pathsep.join([str(file)] * 2),
    ):
        monkeypatch.setenv("CLTUNE_RESULTS", str(setting))
        assert vec("120x100") == 2
        assert tuner.best("histogram", device="h200").match == "exact"
    monkeypatch.setenv("CLTUNE_STARTER_RESULTS", "0")
    assert (vec("120x100"), tuner.best("histogram", device=device).match) == (2, "default")
    with pytest.raises(tuner.RequestError, match="No device matches h200"):
        tuner.best("histogram", device="h200")
    assert not db.exists()
    store(db, "add", device, "100x100", ({"vec": 8}, 5.0))
    assert vec("100x100", results=file) == 8


def test_an_own_kernel_loads_with_no_database(device, tmp_path):
    space = tuner.define(**doubling(name="shipped"))
    file = shipped(tmp_path / "app", device, space, None, {"WG": 64})
    nowhere = file / "cannot" / "exist.db"
    twice = tuner.load(space, device=device, results=file, db=nowhere, exact=True)
    np.testing.assert_array_equal(twice(np.ones(1000, np.float32)), 2)
    assert (twice.found.config["WG"], twice.found.starter) == (64, True)
    by_name = cltune_json("best", "--space", "shipped", "--device", device.index, "--results", file)
    assert by_name["config"]["WG"] == 64


def test_an_exact_lookup_reads_no_starter_results(device, db, tmp_path, monkeypatch):
    (tmp_path / "damaged.jsonl").write_text("{")
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    monkeypatch.setattr(folders, "RESULTS", tmp_path)
    store(db, "add", device, "8x8", ({}, 1.0))
    assert tuner.best("add", device=device, size="8x8").match == "exact"
    assert tuner.best("add", device=device).match == "exact"


def test_a_changed_file_is_read_again(device, tmp_path):
    for vec in (2, 16):
        (tmp_path / "app.db").unlink(missing_ok=True)
        file = shipped(tmp_path / "app", device, "add", "100x100", {"vec": vec})
        assert tuner.best("add", device=device, results=file.parent).config["vec"] == vec


@pytest.mark.parametrize("function", [tuner.best, tuner.load, tuner.export, tuner.check])
def test_a_wrong_path_is_named(function, tmp_path, db, device):
    with pytest.raises(tuner.RequestError, match=r"results names .*gone.*Give a results file"):
        function("add", results=tmp_path / "gone")
    store(db, "add", device, "8x8", ({}, 1.0))
    with pytest.raises(tuner.RequestError, match=r"Cannot read the results file .*cltune\.db"):
        function("add", results=db)
