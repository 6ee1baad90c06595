import itertools
import math
import random
from dataclasses import replace

import pytest
from foreign import saved, table
from support import cltune, cltune_json, doubling, sql, store

import tuner
from tuner.reporting.building import importance
from tuner.trial import Trial


def imported(folder, **tables):
    files = [saved(folder, f"stencil-{name}.csv", text) for name, text in tables.items()]
    tuner.import_(files, from_file_names=True)


def shares(comparison):
    return [[cell.share or cell.state for cell in row] for row in comparison.portability]


def test_the_matrix_and_the_compromise_agree_with_plain_arithmetic(tmp_path):
    rng, configs = random.Random(1), list(itertools.product(range(6), range(5)))
    order = ["W6600", "MI250X", "W7800", "GTX 1080", "A100", "RTX_4090", "H100", "Mystery"]
    times = {name: {config: rng.uniform(1, 9) for config in configs} for name in order}
    rows = {
        name: "".join(f"{a},{b},{ms}\n" for (a, b), ms in times[name].items()) for name in order
    }
    imported(tmp_path, **{name: "a,b,time_ms\n" + rows[name] for name in sorted(order)})
    comparison = tuner.compare("stencil")
    winners = {name: min(configs, key=times[name].get) for name in order}

    def reached(config):
        return [times[name][winners[name]] / times[name][config] for name in order]

    assert [(d.name, tuple(d.config.values())) for d in comparison.devices] == [*winners.items()]
    assert shares(comparison) == [reached(winner) for winner in winners.values()]
    best = min(configs, key=lambda config: sum(1 / share for share in reached(config)))
    assert tuple(comparison.compromise.config.values()) == best
    assert comparison.compromise.shares == reached(best)


def test_a_cell_is_never_guessed(tmp_path):
    imported(tmp_path, a=table([1, 2, 4]), b=table(["compile", 1]), c=table([0, 2, 1]))
    comparison = tuner.compare("stencil")
    assert shares(comparison) == [
        [1, "infeasible", "not measured"],
        [0.5, 1, 0.5],
        [0.25, "not measured", 1],
    ]
    assert [each.changed for each in comparison.devices] == [[], ["tile"], ["block", "tile"]]
    assert "A on B: compile_error" in " ".join(str(comparison).split())


def test_what_a_device_cannot_run_is_infeasible(device, db):
    small = replace(device, id="s", name="Small", max_group_size=16, memory={"copy": 2**30})
    store(db, "add", replace(device, id="a", name="A1"), "64x64", ({"memory_in": "use_host"}, 1))
    store(db, "add", replace(device, id="b", name="A2"), "64x64", ({"group": 64}, 1))
    store(db, "add", small, "64x64", ({}, 1))
    column = [row[2] for row in tuner.compare("add").portability]
    assert [cell.state for cell in column] == ["infeasible", "infeasible", "measured"]
    assert column[0].cause == "the device lacks use_host"


def test_only_like_is_compared_with_like(device, db):
    a, b, c = (replace(device, id=name, name=name) for name in "abc")
    for each in (a, b):
        store(db, "add", each, "64x64", ({}, 1))
    store(db, "add", c, "64x64", ({}, 1))
    sql(db, "UPDATE searches SET fingerprint = 'old' WHERE device_id = 'c'")
    store(db, "add", c, "32x32", ({}, 1))
    store(db, "add", c, "64x64", ({}, 1), objective="kernel")
    store(db, "add", c, "64x64", ({}, 1), dtype="float64")
    comparison = tuner.compare("add")
    assert [each.name for each in comparison.devices] == ["a", "b"]
    assert sorted(comparison.left_out) == [
        "Another dtype, on c: --dtype float64",
        "Another objective, on c: --objective kernel",
        "Another size, on c: --size height=32,width=32",
        "Another template, on c: --template old",
    ]
    assert "another version" in tuner.compare("add", template="old").notes[0]
    assert [each.name for each in tuner.compare("add", device=["b", "a"]).devices] == ["b", "a"]
    for request, message in [
        ({"size": "8x8"}, "height=32,width=32"),
        ({"device": "z"}, "Name one"),
    ]:
        with pytest.raises(tuner.RequestError, match=message):
            tuner.compare("add", **request)


def test_one_device_under_two_drivers(device, db):
    for driver, vec in (("Mesa 9.2", 2), ("Mesa 10.1", 4)):
        store(
            db, "add", replace(device, name="X @ 2GHz", driver=driver), "64x64", ({"vec": vec}, 1)
        )
    store(db, "add", replace(device, id="other", name="Other"), "64x64", ({}, 1))
    both = tuner.compare("add", device="x @ 2ghz").devices
    assert [(d.driver, d.changed) for d in both] == [("Mesa 9.2", []), ("Mesa 10.1", ["vec"])]
    assert [d.driver for d in tuner.compare("add", device="2ghz@10.1").devices] == ["Mesa 10.1"]


def test_importance_finds_the_parameters_that_matter():
    rng, trials = random.Random(0), []
    for _ in range(400):
        config = {name: rng.choice([1, 2, 4]) for name in ("big", "small", "idle")}
        # This one goes along with the weightiest, as happens in a search.
        config["follower"] = config["big"] if rng.random() < 0.8 else 1
        ms = config["big"] ** 2 * config["small"] * math.exp(rng.gauss(0, 0.05))
        trials.append(Trial(config, "ok", time_ms=ms))
    found = importance([*trials, Trial(config, "wrong")], list(config))
    assert found.trials == 400
    assert found.shares["big"] > found.shares["small"] > 0.15
    assert max(found.shares["idle"], found.shares["follower"]) < 0.01
    assert importance(trials[:12], list(config)).shares == {}


def test_strategies_that_only_change_together_still_matter():
    trials = [
        Trial({"vec": vec, "memory_in": way, "memory_out": way}, "ok", time_ms=ms + 1 / vec)
        for vec in range(1, 17)
        for way, ms in (("copy", 9), ("use_host", 1))
    ]
    found = importance(trials, ["vec", "memory_in", "memory_out"]).shares
    assert found["memory_in"] == pytest.approx(found["memory_out"])
    assert found["memory_in"] > 0.4


def test_measuring_fills_the_cells_of_the_device_here(device, db):
    broken = doubling()["source"].replace("2 * x[i]", "(WG == 8 ? 3 : 2) * x[i]")
    space = tuner.define(**doubling(source=broken, params={"WG": [8, 16, 64]}))
    for name, group in (("a", 16), ("b", 8), ("c", 64)):
        there = device if name == "a" else replace(device, id=name, name=name)
        store(db, space, there, None, ({"WG": group}, 1), objective="kernel")
    order = [device, "b", "c"]
    assert [row[0] for row in shares(tuner.compare(space, device=order))][1:] == [
        "not measured"
    ] * 2
    column = [row[0] for row in tuner.compare(space, device=order, measure=True).portability]
    assert [(cell.state, cell.cause) for cell in column[1:]] == [
        ("infeasible", "wrong"),
        ("measured", ""),
    ]
    assert tuner.best(space, device=device).config["WG"] == 16
    assert "Nothing was left" in tuner.compare(space, measure=True).notes[0]


def test_a_fresh_install_shows_the_shipped_devices_with_no_opencl(tmp_path, db, monkeypatch):
    monkeypatch.delenv("CLTUNE_RESULTS")
    monkeypatch.setenv("OCL_ICD_VENDORS", f"{tmp_path}/")
    text = cltune("compare", "--space", "convolution", "--probe").stdout
    assert text.index("EPYC") < text.index("Xeon") < text.index("H100") < text.index("H200")
    assert all(word in text for word in ("memory_in", "of the roofline", "Left out", "Zero-copy"))
    document = cltune_json("compare", "--space", "gemm", "--device", "gpu", "--probe")
    assert [len(document[part]) for part in ("devices", "portability", "probes")] == [2, 2, 2]
    assert not db.exists()


def test_names_stay_text_in_the_terminal(tmp_path):
    for name in ("<script>", "=1+1", "[bold]x", "\x1b[2Jy"):
        tuner.import_(saved(tmp_path, "a.csv", table()), space="stencil", device_name=name)
    text = cltune("compare", "--space", "stencil").stdout
    assert all(name in text for name in ("<script>", "=1+1", "[bold]x", "\\x1b[2Jy"))
    with pytest.raises(tuner.RequestError, match="no kernel that cltune can run"):
        tuner.compare("stencil", measure=True)


def test_results_with_no_stated_size_can_be_selected(tmp_path):
    imported(tmp_path, a=table())
    tuner.import_(
        saved(tmp_path, "b.csv", table()), space="stencil", device_name="b", size=9, dtype="f4"
    )
    assert tuner.compare("stencil", size=9).left_out == [
        "Another size and dtype, on a: --size '' --dtype ''"
    ]
    assert tuner.compare("stencil", size="", dtype="").devices[0].name == "a"
