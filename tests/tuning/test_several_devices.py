"""What a search does with several devices once each is tuned."""

from dataclasses import replace

import numpy as np
import pytest
from several import numbers, smoothed, smoothing
from support import cltune, sql

import tuner
from tuner.runtime.placement import CallToPlace, OnDevice
from tuner.space.size import Size
from tuner.trial import Timing
from tuner.tuning import several_devices

N = 100_003


@pytest.mark.soak
def test_the_share_is_searched_and_stored(db, both, timings):
    space, limits = smoothing(), {"memory": "use_host", "set": {"share": "0.25,0.5", "chunks": 1}}
    result = tuner.search(space, device="cpu+gpu", size=N, trials=1, **limits)
    assert sorted(trial.config["share"] for trial in result.trials) == [0, 0.25, 0.5, 1]
    assert [part.device for part in result.parts] == both
    assert "device='cpu+dgpu'" in str(result)
    assert len(sql(db, "SELECT * FROM shares")) == 3
    sql(db, "UPDATE shares SET share = 0.75 WHERE arrays = 'new results'")
    smooth, x = tuner.load(space, device="cpu+gpu"), numbers(N)
    del timings[:]
    np.testing.assert_array_equal(smooth(x), smoothed(x))
    assert smooth.share == 0.75
    smooth(x, out=x.copy())
    assert smooth.share == result.best.config["share"] and not timings


@pytest.mark.parametrize(("half_ms", "share"), [(6, 0.5), (9.8, 0), (15, 0)])
def test_a_call_is_shared_only_for_a_clear_gain(db, both, monkeypatch, half_ms, share):
    """The second device alone takes 10 ms."""

    def ms_of(choice):
        if isinstance(choice, OnDevice):
            return 20 if choice.index == 0 else 10
        return half_ms if choice.fraction == 0.5 else 17

    def scripted(call, routes, pool, seconds):
        return {choice: [Timing(0, ms_of(choice), 0)] * 6 for choice in routes}

    monkeypatch.setattr(CallToPlace, "time_in_turn", scripted)
    limits = {"memory": "use_host", "set": {"share": "0.25,0.5", "chunks": 1}}
    result = tuner.search(smoothing(), device="cpu+gpu", size=4096, trials=1, **limits)
    assert (result.best.config, result.baseline.time_ms) == ({"share": share}, 10)
    assert sql(db, "SELECT DISTINCT share FROM shares") == [(share,)]


def test_a_lead_changes_hands_only_where_that_is_clear(device):
    cpu, gpu = device, replace(device, index=9)
    times = {64: (1, 3), 128: (2, 4), 256: (5, 5.2), 512: (20, 8), 1024: (80, 20)}
    table = {Size({"n": n}, "f4"): dict(zip((cpu, gpu), x, strict=True)) for n, x in times.items()}
    assert several_devices._in_words(table, {cpu: "A", gpu: "B"}) == (
        "A wins from 64, and B from 256. At 1024 it is 4.0x as fast as the next."
    )


@pytest.mark.soak
def test_a_search_on_all_devices_says_which_wins(cpu):
    request = ["--space", "add", "--size", "height=64,width=64", "--trials", 1]
    two = {"POCL_DEVICES": "pthread basic"}
    lines = cltune("search", "--device", "all", *request, env=two).stdout.partition(
        "Fastest device"
    )
    text = " ".join(lines[2].split())
    assert "add: " in text and "from 64x64" in text and "tuned.empty()" in text
