"""Searches for energy and for a user's metrics, from the request to the exports."""

import csv
import io
import json
from dataclasses import replace

import numpy as np
import pytest
from counters import counting, zone
from support import DOUBLE, by_delay, cltune, cltune_json, delaying, doubling, sql, tune

import tuner
from tuner.measure.rounds import RunOffRounds
from tuner.trial import Timing, Trial, energy_front

TWO_SPEEDS = delaying(1000, 100)


@pytest.fixture
def power(tmp_path, monkeypatch):
    """The processor draws 100 W, and only 1 W with the slow config."""
    drawn, burst = [100], RunOffRounds._burst

    def take_burst(rounds, entrant, *rest):
        drawn[0] = 1 if entrant.config.get("DELAY") == 1000 else 100
        return burst(rounds, entrant, *rest)

    monkeypatch.setattr(RunOffRounds, "_burst", take_burst)
    monkeypatch.setenv("CLTUNE_SYSFS", str(tmp_path))
    with counting({zone(tmp_path, "intel-rapl:0", "package-0"): lambda: drawn[0]}):
        yield


@pytest.mark.soak
def test_a_slow_config_wins_by_its_energy_and_is_served_only_on_request(
    power, db, tmp_path, script_times
):
    script_times(by_delay)
    source = DOUBLE.replace("if (i < n)", "(void)DELAY; if (i < n)")
    space = tuner.define(**doubling(**TWO_SPEEDS, source=source, name="slowly"))
    per_joule = {"per_joule": "1000 / energy_j"}
    result = tuner.search(
        space, device="cpu", objective="kernel:energy", metrics=per_joule, trials=2
    )
    best, (fastest, last) = result.best, result.front
    assert (best.config, fastest.config, last) == ({"DELAY": 1000}, {"DELAY": 100}, best)
    assert best.metrics["watts"] == pytest.approx(1, rel=0.3)
    assert best.metrics["per_joule"] == 1000 / best.energy_j
    assert "less time than the winner" in result.details()
    assert "W: with DELAY=100" in result.details()
    assert sql(db, "SELECT objective, metrics ->> 'energy_j' FROM best") == [
        ("kernel:energy", pytest.approx(best.energy_j))
    ]

    assert tuner.best(space, device="cpu").match == "other_objective"
    tuner.search(space, device="cpu", objective="kernel", trials=2)
    assert tuner.best(space, device="cpu").config == {"DELAY": 100}
    found = tuner.best(space, device="cpu", objective="kernel:energy")
    assert (found.config, found.match, found.metrics) == (best.config, "exact", best.metrics)
    tuned, x = tuner.load(space, device="cpu", objective="kernel:energy"), np.ones(1000, "f")
    assert (tuned(x) == 2).all() and tuned.found.config["DELAY"] == 1000

    wanted = {"device": "cpu", "objective": "kernel:energy"}
    assert "#define DELAY 1000" in tuner.export(space, format="c", **wanted).text
    table = csv.DictReader(io.StringIO(tuner.export(space, format="csv", **wanted).text))
    assert {row["DELAY"]: float(row["metric:energy_j"]) for row in table} == {
        str(trial.config["DELAY"]): pytest.approx(trial.energy_j, rel=1e-3)
        for trial in result.front
    }
    t4 = json.loads(tuner.export(space, format="t4", **wanted).text)["results"][0]
    assert {"energy_j": "J", "watts": "W"}.items() < {
        (each["name"], each["unit"]) for each in t4["measurements"]
    }
    tuner.export(format="results", device="cpu", out=tmp_path / "mine.jsonl")
    for source in (tmp_path / "mine.jsonl", db):
        other = tmp_path / f"from {source.suffix}.db"
        tuner.import_(source, db=other)
        carried = tuner.best(space, db=other, **wanted)
        assert carried.config == best.config
        assert carried.metrics == pytest.approx(best.metrics, rel=1e-3)
    tuner.report(out=tmp_path / "report.html")
    assert "Time against energy" in (tmp_path / "report.html").read_text()


@pytest.mark.soak
def test_the_command_tunes_a_whole_call_for_energy(power):
    request = ["--space", "add", "--device", "cpu", "--size", "64x64", "--objective", "energy"]
    done = cltune("search", *request, "--trials", 1, "--memory", "copy")
    assert "a call at" in done.stdout and "The energy is from powercap" in done.stdout
    found = cltune_json("best", *request)
    assert found["metrics"]["watts"] == pytest.approx(100, rel=0.3)


@pytest.mark.parametrize(
    ("expression", "delay", "direction"),
    [
        ("n_items / kernel_ms", 100, "highest"),
        ("time_ms / DELAY ** 2", 1000, "lowest"),
        (lambda DELAY: 500 - DELAY, 1000, "lowest"),
    ],
)
def test_a_metric_decides_in_the_direction_that_saves_time(
    expression, delay, direction, script_times
):
    script_times(by_delay)
    figure = {"metrics": {"mine": expression}, "constants": {"n_items": 1000}}
    result = tune(**TWO_SPEEDS, **figure, objective="kernel:mine")
    assert result.best.config == {"DELAY": delay}
    assert f"The aim is the {direction} mine." in result.notes
    assert all("mine" in trial.metrics for trial in result.trials)
    assert tuner.best(result.space, device="cpu", objective="mine").config == {"DELAY": delay}


def test_a_search_says_if_its_metric_never_had_a_value(script_times):
    script_times(by_delay)
    result = tune(**TWO_SPEEDS, metrics={"mine": "1 / (DELAY - DELAY)"}, objective="kernel:mine")
    assert any("No config has a value for mine" in note for note in result.notes)


def test_the_fastest_trial_does_not_win_a_tie_as_a_stored_winner_would(script_times):
    script_times(by_delay)
    request = {**TWO_SPEEDS, "params": {"DELAY": [100, 1000]}, "objective": "kernel:mine"}
    result = tune(**request, metrics={"mine": "200_000 - DELAY"})
    assert (result.best.config, len(result.ties)) == ({"DELAY": 1000}, 1)


def test_a_metric_that_cannot_be_computed_is_left_out_and_cannot_win():
    result = tune(metrics={"mine": "-1 / (64 - WG)"}, objective="kernel:mine")
    assert result.best.config == {"WG": 16}
    assert {t.config["WG"]: t.metrics for t in result.trials} == {16: {"mine": -1 / 48}, 64: {}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metrics": {"rate": "1 / tim_ms"}}, "tim_ms"),
        ({"metrics": {"rate": "flops / time_ms"}}, "does not state"),
        ({"metrics": {"WG": "time_ms"}}, "WG is taken"),
        ({"metrics": {"a:b": "time_ms"}}, "no colon"),
        ({"metrics": {"rate": "__import__('os')"}}, "The metric rate"),
        ({"metrics": {"rate": "1"}, "objective": "rat"}, "energy, rate"),
        ({"metrics": {"rate": "1"}, "objective": "kernel:rat"}, "not given"),
    ],
)
def test_a_wrong_metric_is_refused_before_any_trial(changes, message, db):
    with pytest.raises(tuner.RequestError, match=message):
        tune(**changes)
    assert not db.exists()


def test_a_range_takes_no_metric():
    with pytest.raises(tuner.RequestError, match="time alone"):
        tuner.search("add", device="cpu", size="height=8..64", metrics={"twice": "2 * time_ms"})


def test_the_front_has_no_config_that_a_faster_one_beats():
    def trial(ms, joules):
        timed = Trial.timed({"ms": ms}, "ok", [Timing(0, ms, 0)])
        return replace(timed, metrics={"energy_j": joules} if joules else {})

    trials = [trial(3, 5), trial(1, 9), trial(2, 9.2), trial(4, 5), trial(0.5, None), trial(5, 1)]
    assert [each.time_ms for each in energy_front(trials)] == [1, 3, 5]
    assert [each.time_ms for each in energy_front(trials, 1.04)] == [1, 2, 3, 4, 5]


def test_the_study_has_the_cost_as_its_value_and_the_real_times_beside_it(script_times):
    script_times(by_delay)
    result = tune(**TWO_SPEEDS, metrics={"mine": "10_000 / DELAY"}, objective="kernel:mine")
    recorded = [(each.value, each.user_attrs["kernel_ms"]) for each in result.study.trials]
    assert recorded == [(pytest.approx(10), 11), (pytest.approx(100), 2)]
