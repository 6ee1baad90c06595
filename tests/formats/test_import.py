"""Other tuners' files, in and out."""

import codecs
import csv
import gzip
import io
import json
import re
from dataclasses import replace

import foreign
import pytest
from foreign import saved
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cltune, cltune_json, dump, sql, store

import tuner
from tuner.formats import json_formats
from tuner.opencl import discovery

NAMES = {"space": "stencil", "device_name": "GTX 1080"}
FILES = {
    "cache": foreign.kernel_tuner(),
    "cache with __error__": foreign.kernel_tuner(key="__error__"),
    "cache left open": foreign.kernel_tuner(closed=False),
    "cache with half a line": foreign.kernel_tuner(closed=False) + '\n"8,1": {"Block": 8, "ti',
    "cache with sorted keys": json.dumps(json.loads(foreign.kernel_tuner()), sort_keys=True),
    "cache from Notepad": codecs.BOM_UTF8 + foreign.kernel_tuner().replace("\n", "\r\n").encode(),
    "t4": foreign.t4(),
    "t4 in microseconds": foreign.t4("Microseconds", 1000),
    "ktt": foreign.ktt(),
    "list": foreign.tune_kernel(),
    "clblast": foreign.clblast(),
    "cltune": foreign.clblast(sample="stencil", device="GTX 1080", vendor="NVIDIA"),
    "csv": foreign.table(),
    "csv from Excel": codecs.BOM_UTF8 + foreign.table().replace("\n", "\r\n").encode(),
}


def times(db):
    return [ms for (ms,) in sql(db, "SELECT time_ms FROM trials ORDER BY id")]


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzipped"])
@pytest.mark.parametrize("name", FILES)
def test_each_format_imports_once_and_replays(tmp_path, db, name, pack):
    content = FILES[name] if isinstance(FILES[name], bytes) else FILES[name].encode()
    path = saved(tmp_path, "results", pack(content))
    assert tuner.import_(path, **NAMES)[0].new_trials == 6
    assert times(db) == [3.0, 1.5, 0.75, None, None, 2.0]
    before = dump(db)
    assert tuner.import_(path, **NAMES)[0].new_trials == 0
    assert dump(db) == before
    (optimum,) = tuner.compare("stencil").devices
    assert ([*optimum.config.values()], optimum.generation) == ([32, 1], "Pascal")
    assert sorted(tuner.replay(path).times_ms, key=str) == [0.75, 1.5, 2.0, 3.0, None, None]


def test_what_a_file_says_is_kept(tmp_path, db):
    tuner.import_([saved(tmp_path, name, FILES[name]) for name in ("cache", "clblast")])
    assert sql(db, "SELECT space, device, size, dtype, objective FROM best ORDER BY search_id") == [
        ("stencil", "GTX 1080", "x=512,y=256", "", "kernel"),
        ("stencil", "GTX 1080", "m=512", "float64", "kernel"),
    ]
    failures = sql(db, "SELECT status FROM trials WHERE status != 'ok' AND search_id = 1")
    assert failures == [("compile_error",), ("launch_error",)]


def test_a_finished_cache_adds_only_what_is_new(tmp_path, db):
    text = FILES["cache"]
    (first,) = tuner.import_(saved(tmp_path, "a.json", text[: text.index('"32,2"') + 20]))
    assert (first.new_trials, "had not ended" in first.notes[0]) == (3, True)
    assert tuner.import_(saved(tmp_path, "a.json", text))[0].new_trials == 3


def test_competing_kernels_are_a_parameter(tmp_path):
    tuner.import_(saved(tmp_path, "a.json", foreign.clblast(["Fast", "Fast", "Tiled"] * 2)))
    assert tuner.compare("stencil").devices[0].config["kernel"] == "Tiled"


def test_formats_meet_in_one_comparison_whatever_their_letter_case(tmp_path):
    tuner.import_(saved(tmp_path, "a.json", FILES["cache"]))
    tuner.import_(
        saved(tmp_path, "stencil-A100.csv", foreign.table([1, 2, 4])),
        size="512x256",
        from_file_names=True,
    )
    shares = [[cell.share for cell in row] for row in tuner.compare("stencil").portability]
    assert shares == [[1, 0.25], [0.25, 1]]


def test_missing_names_are_asked_for(tmp_path, db):
    t4, named = saved(tmp_path, "t4.json", FILES["t4"]), saved(tmp_path, "a.json", FILES["cache"])
    nameless = saved(tmp_path, "b.json", foreign.kernel_tuner(device=""))
    assert "Give --space NAME and --device-name NAME" in cltune("import", t4, status=2).stderr
    with pytest.raises(tuner.RequestError, match=r"b\.json names no device"):
        tuner.import_([named, nameless])
    other = saved(tmp_path, "c.json", foreign.kernel_tuner(device="A100"))
    with pytest.raises(tuner.RequestError, match="would make them one"):
        tuner.import_([named, other], device_name="Mine")
    assert not db.exists()
    done = cltune_json("import", named, nameless, "--device-name", "MI250X")
    assert [file["devices"] for file in done["files"]] == [["GTX 1080"], ["MI250X"]]
    assert tuner.import_(named, device_name="Mine")[0].devices == ["Mine"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        (b"gr\xf6\xdfe,time\n1,2\n", "not UTF-8"),
        ("Dear diary\n", "no format that cltune knows"),
        ('{"name": "package"}', "it is JSON, but not"),
        (FILES["t4"][:-200], "cut short"),
        (FILES["t4"] * 2, "more follows the end"),
        (foreign.t4(unit="") * 2, "more follows the end"),
        (FILES["t4"].replace("miliseconds", "ticks"), "'ticks' is no unit"),
        (FILES["t4"].replace('"invalidity"', '"validity"'), "'invalidity' is missing"),
        (FILES["cache"].replace('"tile": 2,', '"tile" 2,', 1), "its JSON is broken at"),
        (FILES["clblast"].replace("0.75", "[]"), "the wrong kind of value"),
        (gzip.compress(FILES["cache"].encode())[:-30], "cut short"),
        (b"SQLite format 3\0" + b"x" * 5000, "not a cltune database"),
    ],
    ids=lambda each: each if isinstance(each, str) and len(each) < 30 else "",
)
def test_a_bad_file_changes_nothing(tmp_path, db, content, message):
    tuner.import_(saved(tmp_path, "first.json", FILES["clblast"]))
    before, good = dump(db), saved(tmp_path, "good.json", FILES["cache"])
    with pytest.raises(tuner.RequestError, match=rf"bad\.file.*{re.escape(message)}"):
        tuner.import_([good, saved(tmp_path, "bad.file", content)], **NAMES)
    assert dump(db) == before


@pytest.mark.parametrize("name", ["cache", "t4", "ktt", "list", "clblast", "csv"])
@settings(max_examples=40)
@given(data=st.data())
def test_damage_gives_a_result_or_a_message(tmp_path, name, data):
    text = FILES[name]
    at = data.draw(st.integers(0, len(text)))
    patch = data.draw(
        st.sampled_from(["", '"', "[", "}", ",", "-", "null", "1e999", "\0", "\\ud800"])
    )
    path = saved(tmp_path, "damaged", text[:at] + patch + text[at + data.draw(st.integers(0, 9)) :])
    try:
        assert tuner.import_(path, **NAMES)[0].searches == 1
    except tuner.RequestError as error:
        assert "damaged" in str(error)


@pytest.mark.parametrize("name", ["cache", "t4", "list"])
def test_values_that_straddle_the_readers_buffer(tmp_path, db, monkeypatch, name):
    monkeypatch.setattr(json_formats, "_CHUNK", 67)
    tuner.import_(saved(tmp_path, "a.json", FILES[name]), **NAMES)
    assert times(db) == [3.0, 1.5, 0.75, None, None, 2.0]


def test_a_file_past_the_limit_is_refused(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(2 * 2**30 + 1)
    with pytest.raises(tuner.RequestError, match="over the limit of 2 GiB"):
        tuner.import_(tmp_path / "huge.csv", **NAMES)


def test_a_table_of_kernel_tuners_results(tmp_path, db):
    text = ",block,time,times,compile_time,GFLOP/s\n0,16,2.5,[2.5],900,3\n1,32,1.5,[1.5],800,5\n"
    (done,) = tuner.import_(saved(tmp_path, "a.csv", text), **NAMES)
    assert sql(db, "SELECT config, time_ms FROM best") == [('{"block": 32}', 1.5)]
    assert "times, compile_time, gflop/s" in done.notes[1]


def test_imported_results_are_never_served(device, tmp_path):
    """Not even under a built-in's name, with its parameters, and with this device's name."""
    store(tmp_path / "other.db", "add", device, "64x64", ({"vec": 8}, 1.0))
    tuner.export("add", format="csv", out=tmp_path / "add.csv", db=tmp_path / "other.db")
    tuner.import_(tmp_path / "add.csv")
    assert tuner.compare("add").devices[0].name == device.name
    assert tuner.best("add", device=device, size="64x64").match == "default"
    tuner.import_(tmp_path / "add.csv", space="unknown")
    with pytest.raises(tuner.RequestError, match="Unknown space"):
        tuner.load("unknown")


@pytest.mark.parametrize("format", ["t4", "csv"])
def test_what_is_exported_with_no_device_imports_the_same(tmp_path, db, monkeypatch, format):
    tuner.import_(saved(tmp_path, "a.json", FILES["cache"]), device_name="=1+1")
    out, other = tmp_path / "out", tmp_path / "other.db"
    monkeypatch.setattr(discovery, "_platforms", lambda: [])
    cltune("export", "--space", "stencil", "--format", format, "--out", out)
    tuner.import_(out, db=other)
    for query in ("SELECT config, status, time_ms FROM trials", "SELECT * FROM best"):
        assert sql(other, query) == sql(db, query)
    assert tuner.import_(out)[0].new_trials == 0


def test_a_formula_stays_text_in_a_table(tmp_path):
    text = "mode,offset,time_ms\n@SUM(A1),-1,2\n"
    tuner.import_(saved(tmp_path, "a.csv", text), space="+x", device_name="=1+1")
    (row,) = csv.DictReader(io.StringIO(tuner.export("+x", format="csv").text))
    cells = [row[name] for name in ("space", "device", "mode", "offset")]
    assert cells == ["'+x", "'=1+1", "'@SUM(A1)", "-1"]


def test_own_trials_as_t4(device, db):
    store(db, "add", device, "64x64", ({"vec": 8}, 1.0), ({"vec": 2}, None))
    store(db, "add", replace(device, id="other", name="Other"), "64x64", ({"vec": 4}, 3.0))
    with pytest.raises(tuner.RequestError, match="Several devices fit"):
        tuner.export("add", format="t4")
    right, wrong = json.loads(tuner.export("add", format="t4", device=device.index).text)["results"]
    assert (right["configuration"]["vec"], right["times"]["runtimes"]) == (8, [1.0])
    assert (wrong["invalidity"], wrong["correctness"]) == ("correctness", 0)
    assert tuner.replay(space="add", device="other").times_ms == [3.0]
    assert tuner.replay(db, device=device.id).optimum.config["vec"] == 8
