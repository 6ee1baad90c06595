import re

import pytest
from support import cltune, cltune_json

import tuner
from tuner.tuning.replay import read_table

CLEAN = "block,mode,time_ms\n16,fast,1.5\n32,fast,0.75\n64,fast,\n16,safe,12.25\n32,safe,2\n"


def saved(tmp_path, content, name="table.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


@pytest.mark.soak
def test_replay_needs_no_device_and_no_database(tmp_path, db):
    path, no_device = saved(tmp_path, CLEAN), {"OCL_ICD_VENDORS": f"{tmp_path}/"}
    times = cltune_json("replay", path, "--trials", 50, "--seed", 1, env=no_device)["times_ms"]
    assert sorted(times, key=str) == [0.75, 1.5, 12.25, 2, None]
    assert times == tuner.replay(path, seed=1).times_ms
    assert cltune_json("replay", path, "--trials", 1, "--history", path)["times_ms"] == [0.75]
    assert "100.0% after 5" in cltune("replay", path).stdout
    assert not db.exists()


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace("\n", ",seen\n").replace("time_ms,seen", "Time in ms,Remarks"),
        CLEAN.replace(",", " , ").replace("block", "Block").replace("time_ms", "TIME_MS"),
        "Measured on Monday\n\n" + CLEAN.replace("\n", ",\n\n") + ",,\n",
        CLEAN.replace("16,", '"16.0",').replace(",\n", ",NaN\n").rstrip(),
        CLEAN + CLEAN + "16,fast,9\n",
        "block;mode;Time (µs)\n16;fast;1500\n32;fast;750\n64;fast;\n16;safe;12250\n32;safe;2000\n",
    ],
)
def test_a_table_as_users_save_it(tmp_path, content):
    assert read_table(saved(tmp_path, content)) == read_table(saved(tmp_path, CLEAN, "clean.csv"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ("block,speed\n1,2\n", "Name that column time_ms"),
        ("block,time_ms\n", "has no configs"),
        ("block,block,time_ms\n1,2,3\n", "its own name"),
        (CLEAN + "8,fast,quick\n", "line 7: 'quick' is not a time"),
        (CLEAN + "8,fast,-1\n", "line 7: '-1' is not a time"),
        (CLEAN + "8,fast,1,5\n", "line 7: 4 cells"),
        (CLEAN + "8,,1\n", "line 7: mode is empty"),
        ("block;time_us\n16;1.250\n32;980\n", "line 2: 1.250 may be a decimal or thousands"),
        ("block,time_us,time_ns\n1,2,3\n", "several columns hold times"),
        ('block,time_ms\n16,980\n8,"1,250"\n', "line 3: 1,250 may be a decimal or thousands"),
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
        ("block,time_ms\n1,\n", "Every config"),
    ],
)
def test_a_bad_table_is_named(tmp_path, content, message):
    with pytest.raises(tuner.RequestError, match=re.escape(message)):
        tuner.replay(saved(tmp_path, content))


def test_history_from_another_space_is_refused(tmp_path):
    other = saved(tmp_path, "tile,time_ms\n1,2\n", "other.csv")
    with pytest.raises(tuner.RequestError, match="has no column block"):
        tuner.replay(saved(tmp_path, CLEAN), history=[other])


def test_trials_in_flight_teach_the_sampler_nothing(tmp_path):
    def replayed(best, workers):
        rows = (f"{x},{y},{1 + abs(x - best) + y}\n" for x in range(12) for y in range(12))
        path = saved(tmp_path, "".join(["x,y,time_ms\n", *rows]))
        trials = tuner.replay(path, trials=30, seed=0, workers=workers).trials
        return [(trial.config["x"], trial.config["y"]) for trial in trials]

    left, right = replayed(1, 12), replayed(10, 12)
    assert left[:16] == right[:16] and left != right
    assert len(set(left)) == 30
    assert replayed(1, 1)[:12] != replayed(10, 1)[:12]
    times = cltune_json("replay", saved(tmp_path, CLEAN), "--workers", 8)["times_ms"]
    assert len(times) == 5
