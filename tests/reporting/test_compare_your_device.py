"""The first comparison of a new user: their own device beside the shipped ones."""

import shlex
from dataclasses import replace

import pytest
from support import cltune, doubling, sql, store

import tuner

SHIPPED = ["Xeon", "H100", "H200"]


@pytest.fixture
def mine(device, monkeypatch):
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    return replace(device, id="mine", name="AMD Ryzen 7 7840U", architecture="znver4")


def flat(shown):
    return " ".join(str(shown).split())


def own_of(comparison):
    (own,) = [each for each in comparison.devices if each.origin == "own"]
    assert {*SHIPPED} <= {each.short_name for each in comparison.devices}
    return own


@pytest.mark.parametrize("space", ["convolution", "gemm", "add", "histogram"])
def test_the_answer_is_about_your_device_and_fits_a_screen(mine, db, space):
    store(db, space, mine, None, ({}, 500))
    comparison = tuner.compare(space)
    assert own_of(comparison).differs == []
    assert "as fast as on your Ryzen 7 7840U" in comparison.summary
    assert "Your Ryzen 7 7840U has tried only 1 config, so it may look too slow" in flat(comparison)
    lines = cltune("compare", "--space", space).stdout.splitlines()
    assert len(lines) <= 45 and max(map(len, lines)) <= 100
    assert "(yours)" in flat(comparison)
    assert "What matters" in cltune("compare", "--space", space, "--verbose").stdout


def test_without_a_search_it_says_how_to_add_your_device(mine):
    (suggestion,) = tuner.compare("convolution").suggestions
    assert suggestion.command == "cltune search --space convolution"


@pytest.mark.parametrize(
    ("size", "options", "differs", "said", "mark"),
    [
        ("500x500", {}, ["size"], "ran at height=500,width=500", "other size"),
        (None, {"dtype": "float64"}, ["dtype"], "ran with float64", "other type"),
        (None, {"objective": "stream"}, ["objective"], "under --objective stream", "objective"),
    ],
)
def test_your_device_is_shown_with_what_differs(mine, db, size, options, differs, said, mark):
    store(db, "add", mine, size, ({}, 5), **options)
    comparison = tuner.compare("add")
    assert own_of(comparison).differs == differs
    assert said in comparison.summary and mark in flat(comparison)
    # A ratio of times is only given for the same work.
    assert ("as on your" in comparison.summary) == (differs == ["objective"])
    assert comparison.suggestions[0].command == "cltune search --space add --device mine"


def test_shipped_devices_without_such_a_search_are_named(mine, db):
    store(db, "add", mine, None, ({}, 5), objective="kernel")
    text = flat(tuner.compare("add"))
    assert "timing the kernel without transfers" in text
    assert "and Xeon: no such search ships with cltune" in text


def test_your_search_of_an_older_template_is_shown(mine, db):
    store(db, "convolution", mine, None, ({}, 5))
    sql(db, "UPDATE searches SET fingerprint = 'older'")
    comparison = tuner.compare("convolution")
    assert (own_of(comparison).differs, own_of(comparison).template) == (["template"], "older")
    assert "your Ryzen 7 7840U ran another version of the kernel's source" in comparison.summary


def test_a_changed_template_keeps_every_device_and_can_still_be_measured(device, db, tmp_path):
    source = doubling()["source"]
    older = tuner.define(**doubling(params={"WG": [8, 16, 64]}))
    newer = tuner.define(
        **doubling(
            source=source.replace("2 * x[i]", "SCALE * x[i]"),
            params={"WG": [8, 16, 64], "SCALE": [2]},
        ),
    )
    for name, group in (("B", 16), ("C", 64)):
        there = replace(device, id=name, name=name)
        store(db, older, there, None, ({"WG": group}, 1), ({"WG": 8}, 2), objective="kernel")
    store(db, newer, device, None, ({"WG": 8}, 1), objective="kernel")
    order = [device, "B", "C"]
    for space in (newer, newer.name):
        comparison = tuner.compare(space, device=order)
        assert [each.differs for each in comparison.devices] == [["template"], [], []]
        assert comparison.devices[0].config == {"WG": 8, "SCALE": 2}
    page = tuner.report(tmp_path / "page.html", space=newer).read_text()
    assert "ran a newer version of the kernel" in page and "on B, with an earlier source" in page
    measured = tuner.compare(newer, device=order, measure=True)
    assert "ran a newer version of the kernel's source" in measured.summary
    assert [cell.share for cell in measured.portability[0]] == [1, 0.5, 0.5]
    assert [row[0].state for row in measured.portability] == ["measured"] * 3


def test_a_device_on_which_nothing_worked_is_named(mine, db):
    store(db, "add", mine, None, ({}, 1))
    sql(db, "DELETE FROM finalists")
    sql(db, "UPDATE trials SET status = 'wrong', time_ms = NULL")
    assert "AMD Ryzen 7 7840U" in flat(tuner.compare("add"))


def test_the_table_and_the_count_of_differences_are_of_the_winners(mine):
    for space in ("convolution", "gemm"):
        comparison = tuner.compare(space, device=["h100", "h200"])
        first, second = (tuner.best(space, device=name).config for name in ("h100", "h200"))
        differing = {name for name in first if first[name] != second[name]}
        assert {*comparison.differing} == differing
        assert f"differ in {len(differing)} parameters" in comparison.summary
        for name in first:
            star = "*" if name in differing else ""
            assert f" {name} {first[name]} {star}{second[name]} " in flat(comparison.details())


def test_the_suggested_command_times_the_other_winners_here(device, db):
    other = replace(device, id="other", name="Other")
    store(db, "add", device, "64x64", ({}, 1))
    store(db, "add", other, "64x64", ({"vec": 4}, 1))
    command = next(x.command for x in tuner.compare("add").suggestions if "--measure" in x.command)
    assert "Measured 1 other winner" in cltune(*shlex.split(command)[1:]).stdout
