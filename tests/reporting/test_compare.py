import itertools
import math
import random
from dataclasses import replace

import pytest
from foreign import saved, table
from operations import problem_of
from support import cltune, cltune_json, doubling, sql, store

import tuner
from tuner import folders
from tuner.reporting.importance import Fit
from tuner.store import results_file
from tuner.store.database import writing
from tuner.store.writer import SearchWriter
from tuner.trial import Timing, Trial


def imported(folder, **tables):
    files = [saved(folder, f"stencil-{name}.csv", text) for name, text in tables.items()]
    tuner.import_(files, from_file_names=True)


def flat(comparison):
    return " ".join(str(comparison).split())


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
    assert "a on b: compile_error" in flat(comparison.details())


def test_what_a_device_cannot_run_is_infeasible(device, db):
    small = replace(device, id="s", name="Small", max_group_size=16, memory={"copy": 2**30})
    store(db, "add", replace(device, id="a", name="A1"), "64x64", ({"memory_in": "use_host"}, 1))
    store(db, "add", replace(device, id="b", name="A2"), "64x64", ({"group": 64}, 1))
    store(db, "add", small, "64x64", ({}, 1))
    column = [row[2] for row in tuner.compare("add").portability]
    assert [cell.state for cell in column] == ["infeasible", "infeasible", "measured"]
    assert column[0].cause == "the device lacks use_host"


def test_options_select_like_with_like_and_name_your_devices_that_they_leave_out(device, db):
    a, b, c = (replace(device, id=name, name=name) for name in "abc")
    for each in (a, b):
        store(db, "add", each, "64x64", ({}, 1))
    store(db, "add", c, "64x64", ({}, 1))
    sql(db, "UPDATE searches SET fingerprint = 'old' WHERE device_id = 'c'")
    store(db, "add", c, "32x32", ({}, 1))
    store(db, "add", c, "64x64", ({}, 1), objective="kernel")
    store(db, "add", c, "64x64", ({}, 1), dtype="float64")
    comparison = tuner.compare("add")
    assert [(d.name, d.differs) for d in comparison.devices] == [
        ("a", []),
        ("b", []),
        ("c", ["template"]),
    ]
    assert sorted(comparison.left_out) == [
        "Another dtype, on c: --dtype float64",
        "Another objective, on c: --objective kernel",
        "Another size, on c: --size height=32,width=32",
    ]
    current = tuner.compare("add", template=comparison.template, size="64x64", objective="call")
    assert [d.name for d in current.devices] == ["a", "b", "c"]
    assert current.devices[2].differs == ["dtype"]
    small = tuner.compare("add", size="32x32")
    assert [each.name for each in small.devices] == ["c"]
    (line,) = small.missing
    assert line.endswith("--size height=64,width=64") and line in str(small)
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
    found = Fit([*trials, Trial(config, "wrong")], list(config)).importance
    assert found.trials == 400
    assert found.shares["big"] > found.shares["small"] > 0.15
    assert max(found.shares["idle"], found.shares["follower"]) < 0.01
    assert Fit(trials[:12], list(config)).importance.shares == {}


def test_strategies_that_only_change_together_still_matter():
    trials = [
        Trial({"vec": vec, "memory_in": way, "memory_out": way}, "ok", time_ms=ms + 1 / vec)
        for vec in range(1, 17)
        for way, ms in (("copy", 9), ("use_host", 1))
    ]
    found = Fit(trials, ["vec", "memory_in", "memory_out"]).importance.shares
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
    # A second run can correct a noisy time. The wrong config is not run again.
    assert "Measured 1 other winner" in tuner.compare(space, measure=True).notes[0]


def test_a_fresh_install_shows_the_shipped_devices_with_no_opencl(tmp_path, db, monkeypatch):
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    monkeypatch.setenv("OCL_ICD_VENDORS", f"{tmp_path}/")
    text = cltune("compare", "--space", "convolution", "--probe", "--verbose").stdout
    text = text[text.index("Devices") :]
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


def test_the_summary_names_what_differs_and_matters_and_what_carrying_over_costs(tmp_path):
    def timed(best_block, best_idle):
        rows = (
            f"{block},{idle},{(1 + (block != best_block)) * (1 + (idle != best_idle) / 100)}"
            for block, idle in itertools.product((16, 32), (0, 1))
        )
        return "\n".join(["block,idle,time_ms", *rows])

    imported(tmp_path, P100=timed(16, 0), V100=timed(32, 1))
    assert tuner.compare("stencil").summary == (
        "From P100 to V100, the winners differ in 2 parameters, above all: block from 16 to 32 "
        "(with 16, V100 loses 50% in one trial). The winner of P100 loses 50% of the speed on "
        "V100, and the winner of V100 loses 50% of the speed on P100. The best kernels are level."
    )
    imported(tmp_path, A100=timed(32, 0))
    comparison = tuner.compare("stencil")
    assert (
        "Across 3 devices, the winners differ in 2 parameters, above all in block."
        in comparison.summary
    )
    assert "differ in idle, but no one change is known to cost 5%" in comparison.steps[1]


def test_a_change_is_judged_by_its_two_values_and_not_by_the_worst_one():
    rng = random.Random(0)
    trials = [
        Trial({"group": group, "twin": vec, "vec": vec}, "ok", time_ms=ms * rng.gauss(1, 0.03))
        for group, ms in ((1, 9), (16, 1), (64, 1), (256, 1.25))
        for vec in [1, 2] * 10
    ]
    fit = Fit(trials, ["group", "twin", "vec"])
    assert fit.importance.shares["group"] > 0.9
    assert fit.cost("group", 16, 64) == 0
    assert fit.cost("group", 16, 256) == pytest.approx(0.2, abs=0.02)
    assert fit.cost("group", 16, 8) is fit.cost("vec", 1, 2) is None


def test_kernel_figures_never_come_from_chunks(device, db):
    size, chunked = "2048x2048", {"vec": 4, "chunks": 4}
    store(db, "add", device, size, (chunked, (0.2, 0.6, 0.2)))
    assert (tuner.compare("add").devices[0].gbs, "their sum" in str(tuner.compare("add"))) == (
        None,
        True,
    )
    for trial, objective, expected in [
        (({"vec": 8}, (2, 0.3, 2)), "call", (8, 0.3, "other kernel")),
        (({"vec": 4}, (2, 0.2, 2)), "call", (4, 0.2, "one piece")),
        (({"vec": 2}, 0.1), "kernel", (2, 0.1, "kernel search")),
    ]:
        store(
            db,
            "add",
            device,
            size,
            *[(chunked, (0.2, 0.6, 0.2))] * (objective == "call"),
            trial,
            objective=objective,
        )
        (optimum,) = tuner.compare("add", objective="call").devices
        assert (optimum.kernel_config["vec"], optimum.kernel_ms, optimum.kernel_source) == expected
        assert optimum.gbs == pytest.approx(3 * 4 * 2048**2 / expected[1] / 1e6)
        assert (optimum.config["vec"], optimum.time_ms) == (4, 1)


def test_another_tuners_parameter_may_be_called_chunks(tmp_path):
    imported(tmp_path, a="chunks,time_ms\n1,2\n4,1\n")
    assert tuner.compare("stencil").devices[0].kernel_ms == 1


def test_the_shipped_gpus_compare_by_their_kernels_and_the_hosts_are_named(monkeypatch):
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    calls, kernels = (
        tuner.compare("convolution", device="gpu", size="2048x2048x7", objective=objective)
        for objective in ("call", "kernel")
    )
    for call, kernel in zip(calls.devices, kernels.devices, strict=True):
        assert (call.kernel_config, call.roofline_share) == (kernel.config, kernel.roofline_share)
    assert "the hosts may have differed" in flat(calls.details())
    fast, slow = sorted(kernels.devices, key=lambda each: each.kernel_ms)
    gain = slow.kernel_ms / fast.kernel_ms
    assert f"The best kernel is {gain:.2f}x as fast on {fast.short_name}" in calls.summary


def test_a_winner_that_a_later_run_off_timed_otherwise_is_named(device, db):
    first, second = (replace(device, id=name, name=name) for name in ("A1", "A2"))
    store(db, "add", first, "64x64", ({"vec": 4}, 1.5))
    store(db, "add", second, "64x64", ({"vec": 4}, 1.5))
    problem = problem_of("add", first, "64x64")
    with writing(db) as opened:
        writer = SearchWriter(opened, problem, fresh=False, timeout=30)
        again = Trial.timed({**problem.baseline, "vec": 4}, "ok", [Timing(0, 3.25, 0)])
        writer.add_run_off([again], None)
    text = flat(tuner.compare("add"))
    assert "The winner of A1 took 1.50 ms in its search and 3.25 ms later" in text
    assert "The winner of A2 took" not in text


def test_a_device_with_too_few_trials_gets_words_and_no_empty_column(tmp_path):
    many = "".join(f"{n % 3},{n // 3},{1 + n % 3 + n / 99}\n" for n in range(30))
    imported(tmp_path, Many="block,tile,time_ms\n" + many, Few=table())
    _, matters = tuner.compare("stencil").details().split("What matters")
    assert "Too few trials to tell: Few has 4." in matters
    assert matters.count("Few") == 1


def test_a_kind_selects_imported_devices_by_their_names(device, db, tmp_path):
    kinds = {"A100": "dgpu", "RTX_3090": "dgpu", "MI250X": "dgpu", "Radeon 780M": "apu"}
    kinds |= {"Xeon Gold 6130": "cpu", "Mystery": ""}
    imported(tmp_path, **dict.fromkeys(kinds, table()))
    assert {each.name: each.kind for each in tuner.compare("stencil").devices} == kinds
    gpus = tuner.compare("stencil", device="gpu")
    assert {each.name for each in gpus.devices} == {*list(kinds)[:4]}
    assert gpus.left_out == ["Mystery, whose name does not tell its kind: --device Mystery"]
    store(db, "add", device, "64x64", ({}, 1))
    tuner.import_(saved(tmp_path, "a.csv", table()), space="add", device_name="Xeon")
    assert tuner.replay(space="add", device="cpu").times_ms == [1]


def test_short_names_are_short_and_distinct(tmp_path):
    names = {
        "AMD Ryzen 9 7950X 16-Core Processor": "Ryzen 9 7950X",
        "Intel(R) Core(TM) i7-8700K CPU @ 3.70GHz": "Core i7-8700K",
        "NVIDIA GeForce RTX 3060 Laptop GPU": "RTX 3060 Laptop",
        "Tesla V100-SXM2-16GB": "V100",
        "NVIDIA A100-PCIE-40GB": "A100 (NVIDIA A100-PCIE-40GB)",
        "NVIDIA A100-SXM4-80GB": "A100 (NVIDIA A100-SXM4-80GB)",
        "AMD": "AMD",
    }
    for name in names:
        tuner.import_(saved(tmp_path, "a.csv", table()), space="stencil", device_name=name)
    assert {each.name: each.short_name for each in tuner.compare("stencil").devices} == names


@pytest.mark.parametrize("architecture", ["skylake-avx512", "znver1"])
def test_a_namesake_lends_its_roofline_and_cells_only_to_its_own_generation(
    db, monkeypatch, architecture
):
    monkeypatch.delenv("CLTUNE_STARTER_RESULTS")
    shipped = results_file.read(folders.RESULTS / "amd-epyc-pocl-3.1-debian-skylake-avx512.jsonl")
    search = next(each for each in shipped.searches if each.space == "add")
    mine = replace(shipped.device.as_device(shipped.driver), architecture=architecture)
    store(db, "add", mine, None, (next(search.candidates()).config, 9))
    comparison = tuner.compare("add", objective="call")
    (own,) = [each for each in comparison.devices if each.origin == "own"]
    is_alike = architecture == shipped.device.architecture
    assert len(comparison.devices) == (5 if is_alike else 6)
    assert (own.roofline_share is not None) == is_alike
    on_own = [row[comparison.devices.index(own)] for row in comparison.portability[-3:]]
    assert any(cell.state == "measured" for cell in on_own) == is_alike


def test_a_slow_run_off_does_not_flatter_the_configs_that_were_not_in_it(device, db):
    first, second = (replace(device, id=name, name=name) for name in ("A1", "A2"))
    store(db, "add", first, "64x64", ({"vec": 4}, 1), ({"vec": 2}, 2))
    store(db, "add", second, "64x64", ({"vec": 2}, 1))
    sql(db, "UPDATE finalists SET time_ms = 3")
    assert tuner.compare("add").portability[1][0].share == 0.5
