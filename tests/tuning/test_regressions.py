"""`check`, and what a search says after an edit. Stored times are set far from the real ones."""

from dataclasses import replace

import pytest
from support import DOUBLE, cltune, cltune_json, doubling, dump, store

import tuner
from tuner.tuning import regressions

FILE = """
import numpy as np
import tuner

x = np.arange(1000, dtype=np.float32)
space = tuner.define(
    name="twice", source={source!r}, kernel="twice", params={{"WG": {groups}}},
    args=[tuner.Out(x), tuner.In(x), np.int32(1000)],
    global_size=1000, local_size="WG", reference=lambda x: 2 * x,
)
"""


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(regressions, "_PAUSES", (0,))
    monkeypatch.setattr(regressions, "_SECONDS", 0.01)


def twice(source=DOUBLE, **changes):
    return tuner.define(**doubling(name="twice", source=source, **changes))


def test_a_slower_winner_fails_only_past_the_tolerance(device, db):
    store(db, twice(), device, None, ({"WG": 64}, 1e-5), objective="kernel")
    store(db, twice(), device, None, ({"WG": 64}, 1e5))
    before = dump(db)
    checked = tuner.check(twice())
    assert {x.objective: x.status for x in checked.winners} == {"kernel": "slower", "call": "ok"}
    assert not checked
    assert "The source is the same. The driver is the same." in str(checked)
    assert tuner.check(twice(), tolerance=1e9).ok
    assert dump(db) == before


def test_the_command_tells_what_changed(device, db, tmp_path):
    path = tmp_path / "twice.py"
    path.write_text(FILE.format(source=DOUBLE, groups=[16, 64]))
    store(db, path, replace(device, driver="Old 1.0"), None, ({"WG": 64}, 1e5))
    (winner,) = cltune_json("check", "--space", path)["winners"]
    assert (winner["status"], winner["source_changed"], winner["driver_changed"]) == (
        "ok",
        False,
        True,
    )
    path.write_text(FILE.format(source=DOUBLE.replace("i < n", "i < n - WG / 64"), groups=[16, 64]))
    printed = " ".join(cltune("check", "--space", path, status=1).stdout.split())
    assert "WRONG" in printed
    assert "The source has changed. The driver changed from Old 1.0." in printed


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"source": DOUBLE.replace("2 *", "2 * unknown *")}, "compile_error"),
        ({"params": {"WG": [16]}}, "no longer allows"),
        ({"source": DOUBLE.replace("2 *", "WG *"), "reference": None}, "values are wrong"),
    ],
)
def test_a_winner_that_an_edit_broke(device, db, changes, message):
    store(db, twice(), device, None, ({"WG": 16}, 2e5), ({"WG": 64}, 1e5))
    (winner,) = tuner.check(twice(**changes)).winners
    assert winner.status == "wrong"
    assert message in winner.message


def test_a_newer_search_replaces_the_old_winner(device, db):
    edited = twice(f"// edited\n{DOUBLE}")
    store(db, twice(), device, None, ({"WG": 64}, 1e-5), objective="kernel")
    result = tuner.search(edited, device=device, objective="kernel", trials=2)
    (note,) = (note for note in result.notes if note.startswith("Before the source changed"))
    assert "x as long" in note
    again = tuner.search(edited, device=device, objective="kernel", trials=1)
    assert not any(note.startswith("Before") for note in again.notes)
    (winner,) = tuner.check(edited, tolerance=1e3).winners
    assert (winner.status, winner.source_changed) == ("ok", False)


@pytest.mark.soak
def test_a_results_file_and_a_rule(device, db, tmp_path):
    tuner.search(
        "add", device=device, size="height=8..64,width=8..64", objective="kernel", trials=6
    )
    store(db, "add", device, "300x300", ({}, 1e-5))
    tuner.export(format="results", device=device, out=tmp_path / "tuned.jsonl")
    checked = tuner.check("add", results=tmp_path / "tuned.jsonl", db=tmp_path / "none.db")
    timed, *of_the_rule = checked.winners
    assert (timed.status, timed.size.short) == ("slower", "300x300")
    assert {(x.status, x.time_ms) for x in of_the_rule} == {("ok", None)}


def test_nothing_to_check_is_an_error():
    with pytest.raises(tuner.RequestError, match="Search that space first"):
        tuner.check("add")
