import resource
import time

import psutil
import pytest
from support import (
    DATA,
    DOUBLE,
    HANGING,
    MANY,
    cltune,
    cltune_json,
    repeats,
    sql,
    start,
    statuses,
    stored_trials,
    tune,
    wait_until,
)

import tuner
from tuner.tuning.optimizer import Optimizer


def many(**options):
    return tuner.search(DATA / "many.py", **{"device": "cpu", "objective": "kernel", **options})


def test_a_search_goes_on_and_only_its_own(db):
    first, second = many(trials=8, seed=1), many(trials=8, seed=1)
    assert (len(second.trials), second.resumed, len(second.study.trials)) == (8, 8, 16)
    assert not repeats(db)
    assert many(trials=1, size=500).resumed == many(trials=1, objective="call").resumed == 0

    fresh = many(trials=2, fresh=True)
    assert (fresh.resumed, fresh.trials[0].config) == (0, first.trials[0].config)
    assert second.best.config in [trial.config for trial in fresh.finalists]
    assert many(trials=1).resumed == 2


def test_mending_the_space_has_failures_tried_again():
    with pytest.raises(tuner.CltuneError, match="2 wrong"):
        tune(reference=lambda x: 3 * x)
    with pytest.raises(tuner.CltuneError, match="2 wrong"):
        tune(global_size=100)
    assert all(trial.right for trial in tune().trials)
    assert tune().resumed == 2


def test_a_search_without_a_reference_resumes_past_a_crashing_first_config():
    source = DOUBLE.replace(
        "y[i] =", "if (V == 0) *(volatile __global int *)8 = 1; y[i] = (V == 2) +"
    )
    space = {"source": source, "params": {"V": range(4)}, "local_size": None, "reference": None}
    first = tune(**space, trials=2, sampler="exhaustive")
    assert statuses(first, "V") == {0: "crash", 1: "ok"}
    assert "No reference was given" in str(first)
    assert {t.config["V"]: t.right for t in tune(**space).trials} == {2: False, 3: True}


@pytest.mark.soak
def test_a_full_disk_keeps_every_finished_trial(db):
    many(trials=1)

    def fill_at_a_megabyte():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))

    with start(*MANY, "--trials", "5000", preexec_fn=fill_at_a_megabyte) as search:
        messages = search.communicate(timeout=200)[1]
    assert search.returncode == 1
    assert "Trials stored so far are kept" in messages
    assert "Traceback" not in messages
    assert sql(db, "PRAGMA integrity_check") == [("ok",)]
    kept = stored_trials(db)
    assert kept > 5
    assert many(trials=1).resumed == kept


@pytest.mark.soak
def test_two_searches_and_readers_share_a_new_database(db):
    searches = [start(*MANY, "--trials", "150", "--size", size) for size in ("1000", "2000")]
    wait_until(lambda: stored_trials(db))
    while any(search.poll() is None for search in searches):
        assert tuner.best("many").config.keys() == {"A", "B"}
        time.sleep(0.02)
    for search in searches:
        messages = search.communicate()[1]
        assert search.returncode == 0, messages
    assert sql(db, "SELECT count(*) FROM trials GROUP BY search_id") == [(150,), (150,)]


@pytest.mark.soak
def test_memory_and_open_files_stay_level_over_a_thousand_trials(new_workers):
    me, readings, seen = psutil.Process(), [], []

    def read(trial):
        seen.append(None)
        if len(seen) in (300, 1000):
            family = [me, *me.children()]
            readings.append(
                [sum(p.memory_info().rss for p in family), sum(p.num_fds() for p in family)]
            )

    files = me.num_fds()
    many(trials=1000, objective="first-call", sampler="model", on_trial=read, seed=0)
    (early_bytes, early_files), (late_bytes, late_files) = readings
    assert late_bytes - early_bytes < 40 * 2**20
    assert late_files - early_files <= 3
    assert me.num_fds() <= files + 1
    assert not me.children()


@pytest.mark.parametrize("kind", ["text", "byte", "sqlite", "newer"])
def test_another_file_is_refused_and_left_untouched(db, kind):
    if kind == "newer":
        sql(db, f"PRAGMA application_id = {int.from_bytes(b'CLTN')}")
        sql(db, "PRAGMA user_version = 99")
    elif kind == "sqlite":
        sql(db, "CREATE TABLE trials (mine)")
    else:
        db.write_text("notes\n" * 500 if kind == "text" else "x")
    before = db.read_bytes()
    cause = "newer cltune" if kind == "newer" else "not a cltune database"
    assert cause in cltune("search", *MANY, status=2).stderr
    with pytest.raises(tuner.RequestError, match=cause):
        tuner.best("convolution")
    assert db.read_bytes() == before
    assert [path.name for path in db.parent.iterdir()] == [db.name]


@pytest.mark.soak
def test_the_time_limit_ends_a_search_whose_variants_hang():
    report = cltune_json("search", *HANGING, "--time", "4", "--timeout", "600")
    assert report["trials"] == {"ok": 1}


def test_ctrl_c_before_a_resumed_search_has_its_optimizer(monkeypatch):
    def interrupt(*given):
        raise KeyboardInterrupt

    many(trials=1)
    monkeypatch.setattr(Optimizer, "__init__", interrupt)
    with pytest.raises(tuner.Interrupted):
        many(trials=1)
