"""What a user sees in a notebook, and gets in pandas."""

import sys
from dataclasses import replace
from xml.etree import ElementTree

import pandas
import pytest
from support import DATA, doubling, store

import tuner
from tuner.store.starter import starter_results

MARKUP = "<b>$1 & $2</b>"
# The parameter `status` has the name of a fixed column, and its value 1 is wrong.
SOURCE = """
kernel void twice(global float *y, global const float *x, int n)
{
    y[get_global_id(0)] = (2 + status) * x[get_global_id(0)];
}
"""


def page(shown):
    """Parsing fails if a tag is not closed, or if text is not escaped."""
    return ElementTree.fromstring(f"<body>{shown._repr_html_()}</body>")


def rows(shown):
    return [[cell.text or "" for cell in row] for row in page(shown).iter("tr")]


def letters(text):
    return sorted("".join(text.split()))


def assert_shows_its_text(shown):
    assert letters("".join(page(shown).itertext())) == letters(repr(shown))


@pytest.fixture(scope="module")
def searched(tmp_path_factory, device):
    db = tmp_path_factory.mktemp("searched") / "cltune.db"
    params = {"status": [0, 1], "WG": [8]}
    return tuner.tune(
        **doubling(source=SOURCE, params=params),
        device=device,
        objective="kernel",
        trials=2,
        metrics={"rate": "1 / time_ms"},
        db=db,
    )


def test_a_result_shows_as_a_table(searched):
    result = replace(searched, notes=[MARKUP])
    assert_shows_its_text(result)
    cells = dict(rows(result))
    assert cells["Winner"].startswith("status=0 WG=8") and cells["Note"] == MARKUP
    assert not [*page(result).iter("th")]


def test_a_search_on_two_devices_and_many_searches_show_as_tables(searched):
    shared = [replace(searched.best, config={"share": share}) for share in (0.5, 1)]
    both = replace(searched, parts=[searched] * 2, best=shared[0], trials=shared)
    assert_shows_its_text(both)
    assert len([*page(both).iter("table")]) == 2
    assert both.to_pandas().share.tolist() == [0.5, 1]
    many = tuner.Results([searched, searched], failures=[], skipped=[MARKUP], notes=[])
    head, first, _ = rows(many)
    assert dict(zip(head, first, strict=True))["config"].startswith("status=0 WG=8")
    assert MARKUP in "".join(page(many).itertext())
    assert many.to_pandas().param_status.tolist() == [0, 1, 0, 1]


def test_a_lookup_shows_as_a_table(db, device):
    assert dict(rows(tuner.best("add", device=device)))["match"].startswith("default")
    store(db, "add", device, None, ({}, 2.0))
    found = replace(tuner.best("add", device=device), tuned_on=MARKUP)
    cells = dict(rows(found))
    assert cells["tuned on"] == MARKUP and "2.00 ms for a call" in cells["tuned for"]


def test_a_comparison_and_a_probe_show_as_tables(device, monkeypatch):
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    comparison = tuner.compare("add", device=["h100", "h200"], probe=True)
    comparison.devices[0] = replace(comparison.devices[0], name=MARKUP)
    figures = next(each.probe for each in starter_results() if each.probe)
    probe = tuner.Probe(device, {**figures, "failures": {"launch": MARKUP}}, 1)
    for shown, head in [(comparison, "generation"), (probe, "device read")]:
        assert_shows_its_text(shown)
        assert head in [cell.text for cell in page(shown).iter("th")]
    assert "with the wait" in [cell.text for cell in page(probe).iter("td")]


def test_each_trial_is_a_row(searched):
    frame = searched.to_pandas()
    assert frame[["param_status", "WG", "status"]].to_numpy().tolist() == [
        [0, 8, "ok"],
        [1, 8, "wrong"],
    ]
    right, wrong = searched.trials
    assert (frame.time_ms[0], frame.rate[0]) == (right.time_ms, right.metrics["rate"])
    assert frame.loc[1, ["time_ms", "rate"]].isna().all() and frame.message[1] == wrong.message
    assert replace(searched, trials=[wrong]).to_pandas().time_ms.dtype == float
    empty = replace(searched, trials=[]).to_pandas()
    assert empty.empty and {"WG", "status", "time_ms"} <= set(empty.columns)


def test_names_that_clash_keep_all_their_values(searched):
    config = {"size": 1, "param_size": 2, "rate": 3}
    trial = tuner.Trial(config, "ok", time_ms=1.0, metrics={"rate": 4.0})
    row = replace(searched, best=trial, trials=[trial]).to_pandas().iloc[0]
    assert [*row[["param_param_size", "param_size", "rate", "metric_rate"]]] == [1, 2, 3, 4]
    assert row["size"] == searched.size.text


def test_stored_trials_are_the_same_rows(searched, tmp_path):
    expected = searched.to_pandas().drop(columns="compile_s")
    stored = tuner.read_trials(db=searched.db)
    pandas.testing.assert_frame_equal(stored[expected.columns], expected)
    tuner.export(
        format="results", out=tmp_path / "lab.jsonl", db=searched.db, device=searched.device
    )
    for file in (tmp_path / "lab.jsonl", searched.db):
        frame = tuner.read_trials("twice", file=file)
        assert frame.set_index("param_status").status.to_dict() == {0: "ok", 1: "wrong"}
        assert not frame.starter.any()
    with pytest.raises(tuner.RequestError, match=r"has no search of twise.*twice"):
        tuner.read_trials("twise", file=searched.db)


def test_stored_trials_are_selected(db, device, monkeypatch):
    with pytest.raises(tuner.RequestError, match="has no search"):
        tuner.read_trials()
    store(db, "transpose", device, (8, 8), ({}, 1.0))
    store(db, "transpose", device, (8, 16), ({}, 2.0), objective="kernel")
    assert tuner.read_trials().set_index("width").time_ms.to_dict() == {8: 1, 16: 2}
    assert tuner.read_trials("transpose", size=(8, 8)).time_ms.tolist() == [1]
    assert tuner.read_trials(objective="kernel").time_ms.tolist() == [2]
    with pytest.raises(tuner.RequestError, match="No stored search fits"):
        tuner.read_trials(size=(3, 3))
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    shipped = tuner.read_trials("transpose", device="h100")
    assert len(shipped) and shipped.starter.all() and shipped.device.str.contains("H100").all()


def test_pandas_is_optional(searched, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(tuner.CltuneError, match="pip install pandas"):
        searched.to_pandas()


@pytest.mark.soak
def test_a_range_search_has_each_trials_own_size(device):
    space = DATA / "by_size.py"
    result = tuner.search(space, device=device, size="1..4000", trials=12, objective="kernel")
    assert_shows_its_text(result)
    frame, stored = result.to_pandas(), tuner.read_trials(space)
    assert frame.n.nunique() > 1
    fastest = [each.groupby("n").time_ms.min() for each in (frame, stored)]
    pandas.testing.assert_series_equal(*fastest)
